"""Times each public call on a small and a large input, beside what one would use without it."""

import copy
import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import bitsandbytes as bnb
import torch
import typer
from timing import medians
from torch import nn

import castwise
from castwise.bench.report import machine

Call = Callable[[], object]
#: A label, castwise's call, and the peer's name and call. The peer runs without castwise.
Row = tuple[str, Call, str, Call]


@dataclasses.dataclass(frozen=True)
class Size:
    rows: int
    width: int
    layers: int

    def input(self) -> torch.Tensor:
        return torch.randn(self.rows, self.width)

    def linear(self) -> nn.Linear:
        return nn.Linear(self.width, self.width)

    def model(self) -> nn.Sequential:
        blocks = ((self.linear(), nn.GELU(), nn.LayerNorm(self.width)) for _ in range(self.layers))
        return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


SIZES = [Size(4, 64, 1), Size(256, 1024, 24)]


def scale_by(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return x * factors


ruled = torch.library.custom_op("timed::ruled", scale_by, mutates_args=())
stock_ruled = torch.library.custom_op("timed::stock_ruled", scale_by, mutates_args=())
ruled.register_fake(scale_by)
castwise.register(ruled, "lower")
torch.library.register_autocast(stock_ruled, "cpu", torch.bfloat16)


def in_region(call: Call, backward: bool = False) -> Call:
    def run() -> None:
        with torch.set_grad_enabled(backward), torch.autocast("cpu"):
            result = call()
        if backward:
            result.sum().backward()

    return run


def engine(size: Size, _: Path) -> Iterator[Row]:
    model, x, layer = size.model(), size.input(), size.linear()
    infer, train = (in_region(lambda: model(x), backward) for backward in (False, True))
    yield "A model in a region", infer, "stock autocast", infer
    yield "The same, with backward", train, "stock autocast", train
    outside = torch.no_grad()(lambda: layer(x))
    yield "An fp32 layer outside a region", outside, "PyTorch", outside
    calls = [in_region(lambda op=op: op(x, x)) for op in (ruled, stock_ruled)]
    yield "A custom op with a rule", calls[0], "`register_autocast`", calls[1]

    def by_hand() -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return model(x.float())

    kept = copy.deepcopy(model)
    castwise.keep_fp32(kept, "")
    yield (
        "A `keep_fp32` module",
        in_region(lambda: kept(x)),
        "a disabled region",
        in_region(by_hand),
    )
    yield (
        "`check_autocast`",
        lambda: castwise.testing.check_autocast(ruled, (x, x)),
        "`opcheck`",
        lambda: torch.library.opcheck(ruled, (x, x)),
    )


def four_bits(size: Size, _: Path) -> Iterator[Row]:
    x, model = size.input().bfloat16(), size.model()
    ours = castwise.quantize(size.linear())
    theirs = bnb.nn.Linear4bit(size.width, size.width, True, x.dtype, quant_type="nf4")
    theirs = theirs.to("cpu").eval()
    weight, state = copy.deepcopy((theirs.weight.data, theirs.weight.quant_state))
    peer = "bitsandbytes"
    yield "`Linear4bit`", in_region(lambda: ours(x)), peer, in_region(lambda: theirs(x))
    yield (
        "`dequantize`",
        ours.dequantize,
        peer,
        lambda: bnb.functional.dequantize_4bit(weight, state),
    )

    def their_quantize() -> None:
        for block in copy.deepcopy(model):
            bnb.functional.quantize_4bit(block[0].weight.data, None, None, 64, True, "nf4")

    yield (
        "`quantize` of a copy",
        lambda: castwise.quantize(copy.deepcopy(model)),
        peer,
        their_quantize,
    )
    packed = castwise.quantize(copy.deepcopy(model))
    calls = [lambda each=each: each.load_state_dict(each.state_dict()) for each in (packed, model)]
    yield "Saving and loading a 4-bit state", calls[0], "a dense one", calls[1]


def tools(size: Size, folder: Path) -> Iterator[Row]:
    model, args, low = size.model(), (size.input(),), torch.float16
    program = torch.export.export(model, args)
    yield (
        "`convert`",
        lambda: castwise.convert(program, low),
        "`export`",
        lambda: torch.export.export(model, args),
    )
    run = torch.no_grad()(lambda: model(*args))
    yield "`explain`", lambda: castwise.explain(model, args, dtype=low), "an fp32 run", run
    report = castwise.explain(model, args, dtype=low)
    yield "`to_html`", lambda: report.to_html(folder / "report.html"), "an fp32 run", run
    yield "`to_json`", lambda: report.to_json(folder / "report.json"), "an fp32 run", run
    model[-1][0].weight.data *= 1e6
    yield (
        "`tune`",
        lambda: castwise.tune(model, args, dtype=low, tolerance=0.02),
        "an fp32 run",
        run,
    )


def set_up(folder: Path) -> dict[str, Call]:
    def python(*arguments: object) -> Call:
        command = [sys.executable, *map(str, arguments)]
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    (script := folder / "script.py").write_text("import torch")
    model = SIZES[-1].model()
    plan = castwise.Plan([name for name, _ in model.named_modules() if name.endswith(".0")])
    plan.save(path := folder / "plan.json")
    return {
        "`uninstall` and `install`": lambda: (castwise.uninstall(), castwise.install()),
        "`register` and `remove`": lambda: castwise.register("aten::gelu", "fp32").remove(),
        "`rule`": lambda: castwise.rule("aten::gelu"),
        "`Plan.load`, `apply` and `remove`": lambda: castwise.Plan.load(path).apply(model).remove(),
        "`python script.py`, which imports torch": python(script),
        "`castwise run script.py`": python("-m", "castwise", "run", script),
        "`castwise rules`": python("-m", "castwise", "rules"),
        "`castwise check`": python("-m", "castwise", "check"),
    }


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def main(
    only: Annotated[list[str] | None, typer.Argument(help="Words in the rows to run.")] = None,
) -> None:
    def is_wanted(label: str) -> bool:
        return not only or any(word in label for word in only)

    with tempfile.TemporaryDirectory() as folder:
        print(f"| Call | Peer | Small | Peer's | Large | Peer's |\n{'|---' * 6}|")
        for group in (engine, four_bits, tools):
            for rows in zip(*(group(size, Path(folder)) for size in SIZES), strict=True):
                if is_wanted(rows[0][0]):
                    pairs = [medians({"castwise": row[1], "peer": row[3]}) for row in rows]
                    cells = [duration(each) for pair in pairs for each in pair.values()]
                    print(f"| {rows[0][0]} | {rows[0][2]} | {' | '.join(cells)} |", flush=True)
        print("\n| Call | Time |\n|---|---|")
        for label, call in set_up(Path(folder)).items():
            if is_wanted(label):
                print(f"| {label} | {duration(medians({'castwise': call})['castwise'])} |")
    print(f"\n{machine(torch.device('cpu'))}")


if __name__ == "__main__":
    typer.run(main)
