"""Timing several calls against each other."""

import statistics
import time
from collections.abc import Callable

import castwise


def medians(calls: dict[str, Callable[[], object]], seconds: float = 0.15) -> dict[str, float]:
    """In turn, three rounds. Only the names that say so run with castwise installed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in list(calls.items()) * 3:
        castwise.install() if "castwise" in name else castwise.uninstall()
        call()
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}
