"""The autocast transform."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from castwise._engine import check_region_dtype, engine_in_force
from castwise._plan import Plan
from castwise._tensors import tensors_in

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from castwise._graph.program import Conversion


def convert(
    program: "ExportedProgram | nn.Module",
    dtype: torch.dtype,
    *,
    args: tuple[Any, ...] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> "ExportedProgram":
    """Turn an fp32 program into a mixed-precision one that runs on plain PyTorch.

    A module is first exported with `args`, `kwargs` and `dynamic_shapes`. The modules that `plan`
    lists stay in fp32. What is given is left unchanged.
    """
    from castwise._graph.program import convert_program

    check_region_dtype("castwise.convert", dtype)
    plan = plan if isinstance(plan, Plan) else Plan([]) if plan is None else Plan.load(plan)
    has_example = args is not None or kwargs is not None
    if isinstance(program, torch.export.ExportedProgram):
        if has_example or dynamic_shapes is not None:
            raise TypeError("castwise.convert: example arguments are for a module, not a program")
        return convert_exported(program, dtype, plan).program
    if not isinstance(program, nn.Module):
        kind = type(program).__name__
        raise TypeError(f"castwise.convert: expected an ExportedProgram or a module; got {kind}")
    if not has_example:
        raise TypeError("castwise.convert: a module needs example inputs; pass args=(...)")

    tensors = [*tensors_in((args, kwargs)), *program.parameters()]
    with engine_in_force():
        # Under autocast, code that asks for a tensor's dtype gets eager mode's answer.
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.apply(program))
            for device in {tensor.device.type for tensor in tensors} - {"meta"}:
                stack.enter_context(torch.autocast(device, dtype=dtype))
            exported = torch.export.export(
                program, args or (), kwargs, dynamic_shapes=dynamic_shapes
            )
        return convert_program(exported, dtype, set(plan.fp32_modules), has_regions=True).program


def convert_exported(program: "ExportedProgram", dtype: torch.dtype, plan: Plan) -> "Conversion":
    from castwise._graph.program import convert_program

    plan.check_names({entry.fqn for entry in program.module_call_graph})
    with engine_in_force():
        return convert_program(program, dtype, set(plan.fp32_modules), has_regions=False)
