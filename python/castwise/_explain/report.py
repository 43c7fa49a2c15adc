"""What `explain` found. docs/explain.md describes each field."""

import dataclasses
import html
import json
import math
import os
from typing import Any, Self

import torch

from castwise import _files
from castwise._explain import page, text


@dataclasses.dataclass(frozen=True)
class _Figures:
    input_dtypes: list[str]
    output_dtypes: list[str]
    casts: int
    cast_bytes: int
    peak: float
    fp32_peak: float
    fp32_rms: float
    is_low: bool
    overflows: bool
    underflow: float
    added_error: float
    error: float


@dataclasses.dataclass(frozen=True)
class Op(_Figures):
    op: str
    module: str
    source: str
    backward_of: str | None
    rule: str
    multiply_adds: int
    inherited_error: float
    lacks_rule: bool


@dataclasses.dataclass(frozen=True)
class Module(_Figures):
    name: str
    parent: str | None
    ops: int
    is_leaf: bool


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    module: str
    op: str
    source: str
    message: str
    fix: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    model: str
    dtype: str
    error: float
    low_share: float
    underflow: float
    loss_scale: float
    findings: list[Finding]
    notes: list[str]
    suspects: list[str]
    modules: list[Module]
    ops: list[Op]

    @classmethod
    def of(cls, model: str, dtype: torch.dtype, error: float, found: dict[str, Any]) -> Self:
        names = {index: each["name"] for index, each in enumerate(found["modules"])}
        ops = [Op(**each | {"module": names[each["module"]]}) for each in found["ops"]]
        modules = [
            Module(**each | {"parent": names.get(each["parent"])}) for each in found["modules"]
        ]
        report = cls(
            model,
            str(dtype).removeprefix("torch."),
            error,
            found["low_share"],
            found["underflow"],
            found["loss_scale"],
            [],
            text.notes(ops),
            [names[index] for index in found["suspects"]],
            [module for module in modules if module.ops],
            ops,
        )
        for each in found["findings"]:
            op = ops[each["op"]]
            amplifier = None if each["amplifier"] is None else ops[each["amplifier"]]
            words = text.word(report, each["kind"], op, amplifier)
            report.findings.append(Finding(each["kind"], op.module, op.op, op.source, *words))
        return report

    @property
    def first_overflow(self) -> Op | None:
        """The first op with an inf or a NaN that fp32 does not have."""
        return next((op for op in self.ops if op.overflows), None)

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """An error that is not finite is null."""

        def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs
            }

        fields = dataclasses.asdict(self, dict_factory=finite)
        first = next((op for op in fields["ops"] if op["overflows"]), None)
        whole = {"format": "castwise-report", "version": 1, "first_overflow": first, **fields}
        _files.write_text(path, json.dumps(whole, indent=1, allow_nan=False) + "\n")

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file."""
        _files.write_text(path, page.render(self))

    def __repr__(self) -> str:
        return text.summary(self)

    def _repr_html_(self) -> str:
        document = html.escape(page.render(self))
        look = 'sandbox="allow-scripts" style="width: 100%; height: 46em; border: 0"'
        return f'<div><iframe {look} srcdoc="{document}"></iframe></div>'
