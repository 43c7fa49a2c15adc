"""Times convolutions, attention, recurrent layers and norms in a region, and prints a table."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer
from timing import medians
from torch import nn
from torch.nn import functional

from castwise.bench.measure import ENGINES, engine
from castwise.bench.report import machine
from castwise.cli import Dtype

Case = tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]
attention = functional.scaled_dot_product_attention


def cases() -> dict[str, Case]:
    images = (8, 64, 56, 56)
    lstm, gru = nn.LSTM(256, 256), nn.GRU(256, 256)
    channels_last = nn.Conv2d(64, 64, 3, padding=1).to(memory_format=torch.channels_last)
    return {
        "Conv1d, 256 channels": (nn.Conv1d(256, 256, 3), [(4, 256, 500)]),
        "Conv2d 3 x 3, 64 channels": (nn.Conv2d(64, 64, 3, padding=1), [images]),
        "Conv2d 3 x 3, channels last": (channels_last, [images]),
        "Conv2d 3 x 3, 256 channels": (nn.Conv2d(256, 256, 3, padding=1), [(8, 256, 14, 14)]),
        "Conv2d 3 x 3, stride 2": (nn.Conv2d(64, 128, 3, 2, 1), [images]),
        "Conv2d 7 x 7, 3 channels": (nn.Conv2d(3, 64, 7, 2, 3), [(4, 3, 224, 224)]),
        "Conv2d 1 x 1": (nn.Conv2d(64, 256, 1), [images]),
        "Conv2d, depthwise": (nn.Conv2d(64, 64, 3, padding=1, groups=64), [images]),
        "Conv2d, depthwise 7 x 7": (
            nn.Conv2d(384, 384, 7, padding=3, groups=384),
            [(8, 384, 14, 14)],
        ),
        "ConvTranspose2d": (nn.ConvTranspose2d(64, 64, 4, 2, 1), [(4, 64, 28, 28)]),
        "Conv3d": (nn.Conv3d(32, 32, 3), [(1, 32, 16, 28, 28)]),
        "Attention, 128 tokens": (attention, [(2, 12, 128, 64)] * 3),
        "Attention, 1,024 tokens, causal": (
            partial(attention, is_causal=True),
            [(1, 8, 1024, 64)] * 3,
        ),
        "Attention, 1 query on 2,048 keys": (attention, [(1, 16, 1, 64), *[(1, 16, 2048, 64)] * 2]),
        "LSTM": (lambda x: lstm(x)[0], [(32, 32, 256)]),
        "GRU": (lambda x: gru(x)[0], [(32, 32, 256)]),
        "LayerNorm": (nn.LayerNorm(1024), [(8192, 1024)]),
        "Softmax": (partial(torch.softmax, dim=-1), [(16, 1024, 1024)]),
    }


def ratios(case: Case, dtype: torch.dtype, backward: bool) -> str:
    """Each engine gets inputs of the dtype that the layer before would give it."""
    function, shapes = case

    def call_for(name: str) -> Callable[[], torch.Tensor]:
        kind = torch.float32 if name == "fp32" else dtype
        inputs = [torch.randn(shape).to(kind).requires_grad_(backward) for shape in shapes]
        if isinstance(function, nn.Conv2d) and not function.weight.is_contiguous():
            inputs[0].data = inputs[0].data.contiguous(memory_format=torch.channels_last)
        with engine(name, "cpu", dtype) as region, region:
            gradient = torch.randn_like(function(*inputs))

        def call() -> torch.Tensor:
            with torch.set_grad_enabled(backward), region:
                out: torch.Tensor = function(*inputs)
            if backward:
                out.backward(gradient)
            return out

        return call

    fp32, stock, ours = medians({name: call_for(name) for name in ENGINES}).values()
    return f"{fp32 / ours:.2f}x | {stock / ours:.1f}x"


def main(
    only: Annotated[list[str] | None, typer.Argument(help="Words in the rows to run.")] = None,
    dtype: Dtype = Dtype.BF16,
) -> None:
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # The first one imports sympy.
    print(f"| Op | vs fp32 | vs stock | With backward: vs fp32 | vs stock |\n{'|---' * 5}|")
    for label, case in cases().items():
        if not only or any(word in label for word in only):
            cells = (ratios(case, dtype.torch_dtype, backward) for backward in (False, True))
            print(f"| {label} | {' | '.join(cells)} |", flush=True)
    print(f"\n{machine(torch.device('cpu'))}")


if __name__ == "__main__":
    typer.run(main)
