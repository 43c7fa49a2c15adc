from castwise.cli import main

main()
