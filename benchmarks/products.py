"""Times 16-bit products against fp32 and stock PyTorch: fixed shapes, then a random sweep."""

import itertools
import random
import statistics
from collections.abc import Callable

import torch
import typer
from timing import medians

from castwise._tensors import relative_error
from castwise.bench.measure import engine
from castwise.bench.report import machine

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Each operand is stored by rows (n) or by columns (t).
LAYOUTS = ["nt", "nn", "tn", "tt"]
SHAPES = [(64, 768, 768), (128, 3072, 768), (512, 768, 1024), (128, 128, 128)]
BEYOND_CACHE = 512 << 20

Call = Callable[[], torch.Tensor]


def operand(rows: int, cols: int, order: str) -> torch.Tensor:
    return torch.randn(rows, cols) if order == "n" else torch.randn(cols, rows).T


def compare(
    shape: tuple[int, int, int], layout: str, dtype: torch.dtype, cold: bool = False
) -> tuple[float, float, float]:
    """castwise's speed over fp32's and over stock's, and its error over stock's."""
    m, n, k = shape
    a, b = operand(m, k, layout[0]), operand(k, n, layout[1])

    def product_in(kind: torch.dtype) -> Call:
        left, copies = a.to(kind), BEYOND_CACHE // b.nbytes if cold else 1
        rights = itertools.cycle([b.to(kind, copy=True) for _ in range(copies)])
        return lambda: left @ next(rights)

    low = product_in(dtype)
    calls = {"fp32": product_in(torch.float32), "stock": low, "castwise": low}
    fp32, stock, ours = medians(calls, 0.2).values()
    errors = []
    for name in ("stock", "castwise"):
        with engine(name, "cpu", dtype):
            errors.append(relative_error([low()], [a @ b]))
    return fp32 / ours, stock / ours, errors[1] / errors[0]


def print_row(shape: tuple[int, int, int], name: str, results: list[tuple[float, ...]]) -> None:
    """The range over the layouts."""
    cells = [f"{min(column):.2f} to {max(column):.2f}" for column in zip(*results, strict=True)]
    print(f"| {' x '.join(map(str, shape))} | {name} | {' | '.join(cells)} |", flush=True)


def print_fixed_shapes() -> None:
    print("| m x n x k | dtype | vs fp32 | vs stock | error vs stock's |\n|---|---|---|---|---|")
    for (name, dtype), shape in itertools.product(DTYPES.items(), SHAPES):
        print_row(shape, name, [compare(shape, layout, dtype) for layout in LAYOUTS])
    for name, dtype in DTYPES.items():
        shape = (1, 4096, 4096)
        print_row(shape, f"{name}, cold", [compare(shape, x, dtype, True) for x in LAYOUTS[:2]])


def print_sweep(count: int, seed: int) -> None:
    draw, rows = random.Random(seed), []
    while len(rows) < count:
        m, n, k = (round(2 ** draw.uniform(0, 12)) for _ in range(3))
        if 1e6 < m * n * k < 2e8:
            layout, name = draw.choice(LAYOUTS), draw.choice(list(DTYPES))
            ratios = compare((m, n, k), layout, DTYPES[name])[:2]
            rows.append((*ratios, f"{m} x {n} x {k} {layout} {name}"))
    print(f"\nOf {count} random products, the ten worst against fp32:")
    for over_fp32, over_stock, label in sorted(rows)[:10]:
        print(f"  {label}: {over_fp32:.2f}x fp32, {over_stock:.1f}x stock")
    print(f"The median is {statistics.median(row[0] for row in rows):.2f}x fp32.")
    print(f"The worst against stock is {min(row[1] for row in rows):.2f}x.")


def main(fixed: bool = True, sweep: int = 40, seed: int = 0) -> None:
    torch.manual_seed(seed)
    print(machine(torch.device("cpu")), end="\n\n")
    if fixed:
        print_fixed_shapes()
    if sweep:
        print_sweep(sweep, seed)


if __name__ == "__main__":
    typer.run(main)
