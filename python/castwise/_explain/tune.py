import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from castwise._engine import check_region_dtype, engine_in_force
from castwise._explain.explain import examine
from castwise._explain.subject import Subject
from castwise._keep_fp32 import keep_fp32_on_this_thread
from castwise._native import native
from castwise._plan import Plan
from castwise._progress import status
from castwise._tensors import worst_error

Kwargs = Mapping[str, Any]


def tune(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor | list[tuple[Any, ...]],
    kwargs: Kwargs | list[Kwargs] | None = None,
    *,
    dtype: torch.dtype,
    tolerance: float,
) -> Plan:
    """Find leaf modules to keep in fp32, so that each output is within `tolerance` of fp32's.

    None of them can be dropped. For several batches, give a list of argument tuples, a list of
    `kwargs`, or both. Raises ValueError if keeping every leaf in fp32 is not enough.
    """
    check_region_dtype("castwise.tune", dtype)
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ValueError(
            f"castwise.tune: tolerance is a relative error, such as 0.01; got {tolerance!r}"
        )
    subjects = [Subject("castwise.tune", model, *batch) for batch in _batches(args, kwargs)]
    errors: dict[frozenset[str], float] = {}

    with engine_in_force(), status("Looking for the losses") as show:
        reports, references = zip(*(examine(subject, dtype) for subject in subjects), strict=True)
        if not all(references):
            raise ValueError("castwise.tune: the model returns no floating-point tensor")
        worst_first = sorted(reports, key=lambda report: -report.error)
        ranked = list(dict.fromkeys(name for report in worst_first for name in report.suspects))
        errors[frozenset()] = worst_first[0].error
        probe = native.Probe(str)

        def error_with(chosen: list[int]) -> float:
            names = frozenset(ranked[index] for index in chosen)
            if names not in errors:
                show(f"Trial {len(errors)}: {len(names)} of {len(ranked)} modules in fp32")
                with keep_fp32_on_this_thread(model, sorted(names)):
                    runs = (each.run(dtype, probe, native.Run.UNMEASURED) for each in subjects)
                    errors[names] = max(map(worst_error, runs, references))
            return errors[names]

        found = native.minimal_subset(len(ranked), lambda chosen: error_with(chosen) <= tolerance)
    if found is None:
        raise ValueError(
            f"castwise.tune: the tolerance {tolerance:g} cannot be met. With every leaf module in "
            f"fp32 the error is {errors[frozenset(ranked)]:.2g}; it comes from ops outside them, "
            "which castwise.explain names"
        )
    kept = {ranked[index] for index in found}
    names = [name for name, _ in model.named_modules() if name in kept]
    return Plan(names, reports[0].dtype, tolerance, error_with(found))


def _batches(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    all_args = args if isinstance(args, list) else None
    all_kwargs = kwargs if isinstance(kwargs, list) else None
    counts = {len(each) for each in (all_args, all_kwargs) if each is not None} or {1}
    if len(counts) > 1 or 0 in counts:
        sizes = " and ".join(map(str, sorted(counts)))
        raise ValueError(f"castwise.tune: the lists of batches have the lengths {sizes}")
    count = counts.pop()
    return list(zip(all_args or [args] * count, all_kwargs or [kwargs] * count, strict=True))
