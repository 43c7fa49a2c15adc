"""Finds out what an op's own autocast kernel does, by running it on fake tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

#: The dispatcher's name for each device's backend.
BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
_PLACEHOLDERS = {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": ""}


class Casts(NamedTuple):
    """The arguments that a kernel narrows and widens."""

    lowered: tuple[str, ...] = ()
    widened: tuple[str, ...] = ()


def has_autocast_kernel(op: OpOverload[..., Any], device: str) -> bool:
    if device not in BACKENDS:
        return False
    name, key = op.name(), f"Autocast{BACKENDS[device]}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@contextlib.contextmanager
def region_on_any_device(device: str, dtype: torch.dtype) -> Iterator[None]:
    """torch.autocast turns itself off for a device that the machine lacks."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


def casts_of(op: OpOverload[..., Any], device: str) -> Casts | None:
    """None if the kernel cannot be followed: it may need real shapes, or call other ops."""
    if not has_autocast_kernel(op, device):
        return Casts()
    from_wide, from_narrow = (_arriving(op, device, d) for d in (torch.float32, torch.bfloat16))
    if from_wide is None or from_narrow is None:
        return None
    return Casts(
        tuple(name for name, dtype in from_wide.items() if dtype.itemsize == 2),
        tuple(name for name, dtype in from_narrow.items() if dtype == torch.float32),
    )


class _Arrival(BaseException):
    """Ends the call before the op runs. No `except Exception` in the kernel can swallow it."""


class _Interceptor(TorchDispatchMode):
    def __init__(self, op: OpOverload[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.op = op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self.op:
            return func(*args, **(kwargs or {}))
        names = (argument.name for argument in func._schema.arguments)
        raise _Arrival(dict(zip(names, args, strict=False)) | (kwargs or {}))


def _placeholder(kind: Any, tensor: torch.Tensor) -> object:
    if isinstance(kind, torch.ListType):
        return [_placeholder(kind.getElementType(), tensor)]
    if isinstance(kind, torch.OptionalType):
        return _placeholder(kind.getElementType(), tensor)
    return tensor.clone() if isinstance(kind, torch.TensorType) else _PLACEHOLDERS.get(str(kind))


def _arriving(
    op: OpOverload[..., Any], device: str, dtype: torch.dtype
) -> dict[str, torch.dtype] | None:
    """The dtypes in which the op gets its tensors, when the caller's all have `dtype`."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    try:
        with torch.inference_mode(), FakeTensorMode():
            tensor = torch.empty(1, 1, 1, 1, dtype=dtype, device=device)
            arguments = {a.name: _placeholder(a.type, tensor) for a in op._schema.arguments}
            with _Interceptor(op), region_on_any_device(device, torch.bfloat16):
                op(**arguments)
    except _Arrival as arrival:
        return {
            name: leaf.dtype
            for name, value in arrival.args[0].items()
            for leaf in pytree.tree_leaves(value)
            if isinstance(leaf, torch.Tensor)
        }
    except Exception:
        return None
    return None
