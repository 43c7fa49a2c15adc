"""Timing several calls against each other."""

import statistics
import time
from collections.abc import Callable

import castwise

ROUNDS = 5


def medians(calls: dict[str, Callable[[], object]], seconds: float = 0.4) -> dict[str, float]:
    """Each gets about `seconds`, in turn. Only names that say so run with castwise installed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in list(calls.items()) * ROUNDS:
        if len(times[name]) >= 3 and sum(times[name]) > seconds:
            continue
        castwise.install() if "castwise" in name else castwise.uninstall()
        call()
        end = time.perf_counter() + seconds / ROUNDS
        while (start := time.perf_counter()) < end:
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}
