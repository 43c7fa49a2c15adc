"""A report in words."""

import collections
import glob
import io
import math
import os
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from castwise._explain.report import Op, Report

_SHOWN_FINDINGS, _SHOWN_MODULES = 3, 6


def number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.2g}"


def error(value: float) -> str:
    return f"{value:.1e}" if 0 < value < math.inf else number(value)


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.0f} kB"


def dtypes(names: list[str]) -> str:
    return "+".join(name.replace("bfloat", "bf").replace("float", "fp") for name in names) or "-"


def source(line: str) -> str:
    return line.rpartition(f"site-packages{os.sep}")[2]


def _place(op: "Op") -> str:
    within = f"in {op.module}" if op.module else "in the top module"
    return (
        f"{op.op}, in the backward of {op.backward_of} {within},"
        if op.backward_of
        else f"{op.op} {within}"
    )


def _keep_fp32(op: "Op") -> str:
    if op.module:
        return f"castwise.keep_fp32(model, {glob.escape(op.module)!r})"
    advice = "with torch.autocast(device, enabled=False):  # around that line, on .float() inputs"
    return advice if op.rule == "lower" else "x = x.float()  # for each 16-bit input of that line"


def word(report: "Report", kind: str, op: "Op", amplifier: "Op | None") -> tuple[str, str]:
    """A finding's message, and the line that fixes it."""
    fix = _keep_fp32(op)
    scaler = (
        f"scaler = torch.amp.GradScaler(device, init_scale=2.0**{math.log2(report.loss_scale):.0f})"
    )
    if kind == "underflow":
        lost = f"{report.underflow:.0%} of the {report.dtype} gradients underflow to zero"
        return f"{lost}; {_place(op)} loses {op.underflow:.0%}.", scaler
    if kind == "inexact":
        return f"{_place(op)} is {op.added_error:.0%} off by itself.", fix
    if amplifier is not None:
        if amplifier.op == "aten::binary_cross_entropy":
            fix = "loss = F.binary_cross_entropy_with_logits(logits, target)  # and no sigmoid"
        return (
            f"{_place(op)} rounds to {report.dtype}, and {amplifier.op} turns an error of "
            f"{amplifier.inherited_error:.2%} into {amplifier.error:.0%}.",
            fix,
        )
    limit = torch.finfo(getattr(torch, report.dtype)).max
    cause = "gives inf or NaN where fp32 does not."
    if op.fp32_peak > limit:
        reach = f"it reaches {number(op.fp32_peak)}, and {report.dtype} ends at {number(limit)}"
        cause = f"overflows: {reach}."
    return f"{_place(op)} {cause}", scaler if op.backward_of and report.loss_scale < 1 else fix


def notes(ops: "list[Op]") -> list[str]:
    """What costs speed, and may be meant."""
    wide = collections.Counter(_place(op) for op in ops if op.rule == "lower" and not op.is_low)
    unruled = dict.fromkeys(op.op for op in ops if op.lacks_rule)
    return [
        *(f'{name} has no rule: castwise.register("{name}", "lower")' for name in unruled),
        *(f"{place} stayed in fp32" + f" ({n} calls)" * (n > 1) for place, n in wide.items()),
    ]


def headline(report: "Report") -> str:
    state = "is not finite" if math.isinf(report.error) else f"is {error(report.error)} from fp32's"
    return f"The result {state}. {report.low_share:.0%} of the matmul work is in {report.dtype}."


def summary(report: "Report") -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    lines = []
    for finding in report.findings[:_SHOWN_FINDINGS]:
        lines += [finding.message, f"  at  {source(finding.source)}", f"  fix {finding.fix}"]
    if (more := len(report.findings) - _SHOWN_FINDINGS) > 0:
        lines.append(f"... and {more} more in .findings")
    lines = [*(lines or ["No finding."]), "", f"{report.model}: {headline(report)}", ""]

    table = Table(box=None, pad_edge=False)
    table.add_column("module")
    for heading in ("in", "out", "fp32 peak", "adds", "error", "casts"):
        table.add_column(heading, justify="right")
    leaves = {module.name: module for module in report.modules}
    for module in (leaves[name] for name in report.suspects[:_SHOWN_MODULES]):
        figures = (number(module.fp32_peak), error(module.added_error), error(module.error))
        kinds = (dtypes(module.input_dtypes), dtypes(module.output_dtypes))
        table.add_row(Text(module.name or "(top)"), *kinds, *figures, size(module.cast_bytes))
    file = io.StringIO()
    Console(file=file, width=200, color_system=None, force_jupyter=False).print(table)
    lines += file.getvalue().splitlines()
    if report.notes:
        rest = len(report.notes) - _SHOWN_FINDINGS
        lines += [
            "",
            *report.notes[:_SHOWN_FINDINGS],
            *[f"... and {rest} more in .notes"] * (rest > 0),
        ]
    return "\n".join(line.rstrip() for line in lines)
