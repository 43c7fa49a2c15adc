"""A progress bar on a terminal or in a notebook, and nothing in a log."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    return track(items, description, console=console, transient=True) if shown else items


@contextlib.contextmanager
def status(first: str) -> Iterator[Callable[[str], None]]:
    """For work of unknown length. Gives a function that changes the text."""
    from rich.console import Console

    with Console(stderr=True).status(first) as spinner:
        yield spinner.update
