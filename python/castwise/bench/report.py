"""A comparison as a table."""

import platform
from dataclasses import dataclass

import torch
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from castwise._native import native
from castwise.bench.measure import Result

_LABELS = {"fp32": "fp32", "stock": "stock autocast", "castwise": "castwise"}


@dataclass(frozen=True)
class Summary:
    workload: str
    task: str
    dtype: str
    machine: str
    results: list[Result]


def machine(device: torch.device) -> str:
    if device.type == "cpu":
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads, {native.cpu_path()}"
    else:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return f"{hardware}; PyTorch {torch.__version__}"


def table(summary: Summary) -> Group:
    rows = Table("", box=box.SIMPLE_HEAD)
    for heading in ("time", "vs fp32", "vs stock", "peak memory", "error"):
        rows.add_column(heading, justify="right")
    stock = next(result for result in summary.results if result.engine == "stock")
    for result in summary.results:
        rows.add_row(
            _LABELS[result.engine],
            f"{result.seconds * 1e3:,.1f} ms",
            f"{result.speedup:.3g}x",
            f"{stock.seconds / result.seconds:.3g}x",
            f"{result.peak_bytes / 1e6:,.0f} MB",
            "not finite" if result.error is None else f"{result.error:.1e}",
            style="bold" if result.engine == "castwise" else None,
        )
    title = f"{summary.workload}: {summary.task} in {summary.dtype}"
    return Group(Text(title, style="bold"), Text(summary.machine, style="dim"), rows)
