"""Times castwise.explain against the two plain runs, and prints what it finds in real models."""

from typing import Annotated, Any

import torch
import typer
from real_models import Example, examples
from timing import medians
from torch.utils._pytree import tree_leaves

import castwise
from castwise.cli import Dtype


def loss(output: Any) -> torch.Tensor:
    return tree_leaves(output)[0].float().square().mean() * 1024


def cells(example: Example, dtype: torch.dtype, backward: bool) -> str:
    model, inputs = example

    def explain() -> castwise.Report:
        return castwise.explain(model, (), inputs, dtype=dtype, loss=loss if backward else None)

    def plain() -> None:
        for enabled in (False, True):
            with torch.set_grad_enabled(backward), torch.autocast("cpu", dtype, enabled):
                value = loss(model(**inputs))
            if backward:
                torch.autograd.grad(value, [*model.parameters()], allow_unused=True)

    runs, report = medians({"castwise runs": plain, "castwise report": explain}).values()
    found = ", ".join(f"{each.kind} at {each.module}" for each in explain().findings[:2])
    return f"{report:.1f} s | {report / runs:.1f}x | {found or 'none'}"


def main(
    only: Annotated[list[str] | None, typer.Argument()] = None, dtype: Dtype = Dtype.BF16
) -> None:
    print(
        "| Model | Report | vs plain runs | Findings | With backward | vs plain runs | Findings |"
    )
    print("|---" * 7 + "|")
    for label, example in examples(only):
        both = (cells(example, dtype.torch_dtype, backward) for backward in (False, True))
        print(f"| {label} | {' | '.join(both)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
