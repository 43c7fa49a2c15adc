"""Converts real models, runs them in a process without castwise, and times them."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from real_models import Example, examples
from timing import medians
from torch import nn
from torch.utils._pytree import tree_leaves

import castwise
from castwise._convert import convert_exported
from castwise._tensors import relative_error
from castwise.bench.report import machine
from castwise.cli import Dtype

HEADINGS = (
    "Model | Convert | Casts | MB | Error | Eager's error | vs fp32 | vs stock autocast"
    " | Installed: vs fp32 | vs eager | vs compile"
)
PLAIN = """
import sys, torch
program = torch.export.load(sys.argv[1])
torch.save(program.module()(*program.example_inputs[0]).detach(), sys.argv[2])
assert "castwise" not in sys.modules
"""


class FirstOutput(nn.Module):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.model, self.names = example[0], list(example[1])

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return tree_leaves(self.model(**dict(zip(self.names, inputs, strict=True))))[0]


@torch.no_grad()
def row(example: Example, dtype: torch.dtype, compiled: bool, folder: Path) -> list[str]:
    model, inputs = FirstOutput(example), tuple(example[1].values())
    files = [folder / name for name in ("fp32.pt2", "low.pt2", "output.pt")]
    torch.export.save(torch.export.export(model, inputs), files[0])
    program, start = torch.export.load(files[0]), time.perf_counter()
    conversion = convert_exported(program, dtype, castwise.Plan([]))
    seconds = time.perf_counter() - start
    torch.export.save(conversion.program, files[1])
    subprocess.run([sys.executable, "-c", PLAIN, *files[1:]], check=True)

    module, eager = conversion.program.module(), torch.autocast("cpu", dtype)(model)
    calls = {
        "fp32": lambda: model(*inputs),
        "stock": lambda: eager(*inputs),
        "converted": lambda: module(*inputs),
        "castwise eager": lambda: eager(*inputs),
        "castwise converted": lambda: module(*inputs),
    }
    times = medians(calls, 1.5)
    ours, versus_compiled = times["castwise converted"], ""
    if compiled:
        fast = torch.compile(eager)
        pair = {"castwise": lambda: fast(*inputs), "castwise converted": lambda: module(*inputs)}
        theirs, again = medians(pair, 1.5).values()
        versus_compiled = f"{theirs / again:.2f}x"
    return [
        f"{seconds:.1f} s",
        f"{conversion.casts_before_passes} → {conversion.casts}",
        " → ".join(f"{file.stat().st_size / 1e6:.0f}" for file in files[:2]),
        *(
            f"{relative_error([y], [model(*inputs)]):.1e}"
            for y in (torch.load(files[2]), eager(*inputs))
        ),
        *(f"{times[name] / times['converted']:.2f}x" for name in ("fp32", "stock")),
        *(f"{times[name] / ours:.2f}x" for name in ("fp32", "castwise eager")),
        versus_compiled,
    ]


def print_scaling() -> None:
    for layers in (100, 1000):
        model = nn.Sequential(
            *(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.LayerNorm(8)))
        )
        program, start = torch.export.export(model, (torch.ones(2, 8),)), time.perf_counter()
        castwise.convert(program, torch.bfloat16)
        print(f"Converting {len(program.graph.nodes)} nodes: {time.perf_counter() - start:.1f} s")

    native = castwise._C
    kind, low, wide = native.Kind, native.Dtype.FP16, native.Dtype.FP32
    cycle = [
        (kind.CAST, wide),
        (kind.VIEW, wide),
        (kind.JOIN, wide),
        (kind.CAST, low),
        (kind.OTHER, low),
    ]
    graph = [native.Node(kind.INPUT, low, 64, True, [], 0, [], [])]
    for at, (what, dtype) in enumerate(cycle * 20_000):
        moved, aliased = int(what in (kind.VIEW, kind.JOIN)), [0] * (what == kind.VIEW)
        graph.append(native.Node(what, dtype, 64, True, [at], moved, aliased, []))
    start = time.perf_counter()
    left = len(native.optimize(graph))
    print(f"The passes take {len(graph)} nodes to {left} in {time.perf_counter() - start:.2f} s")


def main(
    only: Annotated[list[str] | None, typer.Argument()] = None,
    dtype: Dtype = Dtype.BF16,
    compiled: bool = True,
) -> None:
    print(f"| {HEADINGS} |\n{'|---' * 11}|")
    for label, example in examples(only):
        with tempfile.TemporaryDirectory() as folder:
            cells = row(example, dtype.torch_dtype, compiled, Path(folder))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    print_scaling()
    print(machine(torch.device("cpu")))


if __name__ == "__main__":
    typer.run(main)
