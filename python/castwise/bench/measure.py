"""Times fp32, stock autocast and castwise in one process, in turn."""

import contextlib
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from castwise._engine import install, is_installed, uninstall
from castwise._tensors import relative_error
from castwise.bench.workloads import Region, Workload

ENGINES = ("fp32", "stock", "castwise")
MOST_ROUNDS = 50


@dataclass(frozen=True)
class Result:
    engine: str
    seconds: float  # The median step.
    steps: int
    speedup: float  # Over fp32.
    peak_bytes: int  # The weights, and the most that one step allocates in tensors.
    error: float | None  # Relative to fp32, in the 2-norm. None if not finite.


@contextlib.contextmanager
def engine(name: str, device: str, dtype: torch.dtype) -> Iterator[Region]:
    """Puts an engine in place, and gives the region to enter. fp32 runs without castwise."""
    was_installed = is_installed()
    (install if name == "castwise" else uninstall)()
    try:
        yield torch.autocast(device, dtype=dtype, enabled=name != "fp32")
    finally:
        (install if was_installed else uninstall)()


def compare(
    workload: Workload,
    dtype: torch.dtype,
    seconds: float,
    show: Callable[[str], None] = lambda _: None,
) -> list[Result]:
    device = workload.device
    show("Warming up")
    with engine("fp32", device.type, dtype) as region:
        reference = workload.step(region)

    peaks, errors = {}, {}
    for name in ENGINES:
        show(f"Measuring the memory and error of {name}")
        with engine(name, device.type, dtype) as region:
            outputs, peaks[name] = _with_peak_memory(workload, region)
        errors[name] = relative_error(outputs, reference)
        del outputs

    times: dict[str, list[float]] = {name: [] for name in ENGINES}
    for turn, name in itertools.product(range(MOST_ROUNDS), ENGINES):
        if turn == 0 or sum(times[name]) < seconds:
            show(f"Timing {name}, round {turn + 1}")
            with engine(name, device.type, dtype) as region:
                times[name].append(_time(workload, region))

    medians = {name: statistics.median(times[name]) for name in ENGINES}
    return [
        Result(
            name,
            medians[name],
            len(times[name]),
            medians["fp32"] / medians[name],
            workload.weight_bytes + peaks[name],
            errors[name] if math.isfinite(errors[name]) else None,
        )
        for name in ENGINES
    ]


def _time(workload: Workload, region: Region) -> float:
    synchronize = torch.get_device_module(workload.device).synchronize
    synchronize()
    start = time.perf_counter()
    workload.step(region)
    synchronize()
    return time.perf_counter() - start


def _with_peak_memory(workload: Workload, region: Region) -> tuple[list[torch.Tensor], int]:
    if workload.device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(workload.device)
        before = torch.accelerator.memory_allocated(workload.device)
        outputs = workload.step(region)
        return outputs, torch.accelerator.max_memory_allocated(workload.device) - before

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces itself otherwise.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        outputs = workload.step(region)
    assert profiler.kineto_results is not None
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return outputs, max(itertools.accumulate(event.nbytes() for event in changes), default=0)
