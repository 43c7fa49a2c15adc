"""Giving ops rules, and the ways to name an op."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from castwise._compile import invalidating_compiled_code
from castwise._handle import Handle
from castwise._native import native


def register(op: object, rule: str, *, args: Iterable[str] | None = None) -> Handle:
    """Give an op a rule on every device, with or without `install()`.

    `op` is "ns::name", "ns::name.overload", a `torch.ops` object or a `torch.library.custom_op`.
    `rule` is "lower", "fp32", "widest", "follow" or "keep". `args` names the arguments to cast;
    by default all are.
    """
    name = op_name("castwise.register", op)
    names = [args] if isinstance(args, str) else list(args or ())
    if not all(isinstance(text, str) for text in (rule, *names)):
        raise TypeError(
            f"castwise.register: the rule and the args are names; got {rule!r} and {args!r}"
        )
    if args is not None and not names:
        raise ValueError('castwise.register: args is empty; the rule that casts nothing is "keep"')
    with invalidating_compiled_code():
        registration = native.register_rule(name, rule, names)
    return Handle(invalidating_compiled_code()(registration.remove))


def rule(op: object) -> str:
    """The latest registered rule of an op, or else the table's."""
    return native.rule(op_name("castwise.rule", op))


def op_name(caller: str, op: object) -> str:
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverload):
        return f"{op._schema.name}.{op._overloadname}"
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op._qualified_op_name)
    if isinstance(op, str):
        return op
    raise TypeError(
        f'{caller}: expected a name such as "aten::mm" or an op such as torch.ops.aten.mm; '
        f"got {op!r}"
    )


def find_overload(name: str) -> "torch._ops.OpOverload[..., Any] | None":
    """The op called "ns::name" or "ns::name.overload"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    found = getattr(
        getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
    )
    return found if isinstance(found, torch._ops.OpOverload) else None
