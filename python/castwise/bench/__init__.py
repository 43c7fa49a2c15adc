"""What `castwise bench` runs, how it measures, and how it reports."""
