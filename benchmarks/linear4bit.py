"""Times the 4-bit layer beside fp32, PyTorch's int4 kernel and bitsandbytes."""

import copy
import itertools
from collections.abc import Callable
from typing import Annotated

import bitsandbytes as bnb
import torch
import typer
from timing import medians
from torch import nn

import castwise
from castwise.bench.report import machine

BEYOND_CACHE = 400 << 20
Layer = Callable[[torch.Tensor], torch.Tensor]


def int4(dense: torch.Tensor) -> tuple[Layer, torch.Tensor, torch.Tensor]:
    codes = torch.randint(0, 16, dense.shape, dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(dense.shape[1] // 64, dense.shape[0], 2).bfloat16()
    return lambda x, w, s: torch._weight_int4pack_mm_for_cpu(x, w, 64, s), packed, scales


def contenders(dense: torch.Tensor, dtype: torch.dtype) -> dict[str, list[Layer]]:
    rows, cols = dense.shape
    ours = castwise.nn.Linear4bit(cols, rows, False, dtype, quant_type="nf4")
    ours.load_state_dict({"weight": dense})
    theirs = bnb.nn.Linear4bit(cols, rows, False, dtype, quant_type="nf4").to("cpu").eval()
    plain = nn.Linear(cols, rows, False)
    copies = BEYOND_CACHE // ours.weight.nbytes
    product, *parts = int4(dense)
    int4_parts = [copy.deepcopy(parts) for _ in range(copies)]
    return {
        "castwise": [copy.deepcopy(ours) for _ in range(copies)],
        "fp32": [copy.deepcopy(plain) for _ in range(copies // 8)],
        "int4": [lambda x, each=each: product(x, *each) for each in int4_parts],
        "bitsandbytes": [copy.deepcopy(theirs) for _ in range(copies)],
        "their layer on castwise": [copy.deepcopy(theirs) for _ in range(copies)],
    }


@torch.no_grad()
def main(
    rows: Annotated[list[int] | None, typer.Argument()] = None,
    out_features: int = 4096,
    in_features: int = 4096,
    dtype: str = "bfloat16",
) -> None:
    dense, kind = torch.randn(out_features, in_features), getattr(torch, dtype)
    layers = contenders(dense, kind)
    for layer in layers["bitsandbytes"]:
        layer(torch.ones(1, in_features))  # On some CPUs, the first call repacks.
    size = sum(t.nbytes for t in layers["castwise"][0].state_dict().values())
    print(f"| Rows | castwise | GB/s | vs {' | vs '.join(list(layers)[1:])} |\n{'|---' * 7}|")
    for count in rows or [1, 8, 32, 256]:

        def call_for(name: str, count: int = count) -> Callable[[], object]:
            x = torch.randn(count, in_features)
            x = x.to({"fp32": torch.float32, "int4": torch.bfloat16}.get(name, kind))
            turn = itertools.cycle(layers[name])
            return lambda: next(turn)(x)

        ours, *others = medians({name: call_for(name) for name in layers}).values()
        ratios = " | ".join(f"{other / ours:.2f}x" for other in others)
        print(f"| {count} | {ours * 1e3:.2f} ms | {size / ours / 1e9:.1f} | {ratios} |", flush=True)

    memory = torch.ones(BEYOND_CACHE // 4)
    quantize = torch.ops.castwise.quantize_4bit
    ours, theirs, reading = medians(
        {
            "castwise": lambda: quantize(dense, 64, "nf4", True, torch.uint8),
            "theirs": lambda: bnb.functional.quantize_4bit(dense, None, None, 64, True, "nf4"),
            "reading": memory.sum,
        }
    ).values()
    print(f"\nQuantising takes {ours * 1e3:.0f} ms: {theirs / ours:.1f}x bitsandbytes' speed.")
    print(f"torch.sum reads {BEYOND_CACHE / reading / 1e9:.0f} GB/s.")
    print(machine(torch.device("cpu")))


if __name__ == "__main__":
    typer.run(main)
