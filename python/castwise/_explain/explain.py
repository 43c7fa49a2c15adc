from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from castwise._engine import check_region_dtype, engine_in_force
from castwise._explain.report import Report
from castwise._explain.subject import Loss, Subject, users_line
from castwise._native import native
from castwise._tensors import worst_error


def explain(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype,
    loss: Loss | None = None,
) -> Report:
    """Run the model in fp32 and under autocast, and report where precision is lost.

    `loss` maps the model's output to a number; with it, the backward pass is covered too. The
    model, its inputs and the random state are left as they were.
    """
    check_region_dtype("castwise.explain", dtype)
    subject = Subject("castwise.explain", model, args, kwargs, loss)
    with engine_in_force():
        return examine(subject, dtype)[0]


def examine(subject: Subject, dtype: torch.dtype) -> tuple[Report, list[Tensor]]:
    """The report, and the fp32 outputs."""
    probe = native.Probe(users_line)
    reference = subject.run(None, probe, native.Run.FP32)
    outputs = subject.run(dtype, probe, native.Run.AUTOCAST)
    name = type(subject.model).__name__
    return Report.of(name, dtype, worst_error(outputs, reference), probe.report()), reference
