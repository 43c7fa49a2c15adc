"""Running chosen submodules in fp32 inside an autocast region."""

import contextlib
import functools
import glob
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from castwise import _select
from castwise._handle import Handle
from castwise._tensors import tensors_in
from castwise.nn import Linear4bit

_NARROW = (torch.float16, torch.bfloat16)
#: Where a module may compute although none of its arguments is there.
_ACCELERATORS = ("cuda", "xpu", "mps")


def keep_fp32(model: nn.Module, patterns: str | Iterable[str] | None = None) -> Handle:
    """Run the submodules whose names match a glob in fp32, with autocast off inside them.

    Their inputs and any 16-bit weights are widened. By default they are those that a transformers
    model lists as fp32. Removing the handle gives the weights their dtypes back.
    """
    return _keep_fp32(model, patterns, thread=None)


def keep_fp32_on_this_thread(model: nn.Module, names: Iterable[str]) -> Handle:
    """For a trial run, by exact names. Other threads may be serving the same model."""
    return _keep_fp32(model, [glob.escape(name) for name in names], threading.get_ident())


def _keep_fp32(
    model: nn.Module, patterns: str | Iterable[str] | None, thread: int | None
) -> Handle:
    _select.check_model("castwise.keep_fp32", model)
    chosen: Sequence[nn.Module | torch.Tensor] = (
        _select.listed_as_fp32(model)
        if patterns is None
        else _select.matching("castwise.keep_fp32", model, patterns)
    )
    packed = {id(layer.weight) for layer in model.modules() if isinstance(layer, Linear4bit)}
    undo = contextlib.ExitStack()
    for item in {id(item): item for item in chosen}.values():
        if isinstance(item, nn.Module):
            for module in _callable_parts(item):
                undo.callback(_Fp32Forward(module, thread).remove)
        for tensor in _select.state_of(item):
            if tensor.dtype in _NARROW and id(tensor) not in packed:
                undo.callback(_set_dtype, tensor, tensor.dtype)
                _set_dtype(tensor, torch.float32)
    return Handle(undo.close)


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """A container such as ModuleList is never called; its children are."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _set_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """In place, so that optimizers and tied modules keep the same tensor."""
    grad, tensor.grad = tensor.grad, None
    tensor.data = tensor.data.to(dtype)
    if grad is not None:
        tensor.grad = grad.to(dtype)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


class _Fp32Forward:
    """Stands in for one module's `forward`. Hooks would not restore autocast after Ctrl-C."""

    #: The only thread that it applies to, if not to all.
    thread: int | None = None

    def __init__(self, module: nn.Module, thread: int | None) -> None:
        self.module, self.thread = module, thread
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        self.active = True
        module.forward = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read the signature of `forward` through this."""
        return self.replaced or functools.partial(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active or (self.thread is not None and self.thread != threading.get_ident()):
            return self.__wrapped__(*args, **kwargs)
        devices = {
            "cpu",
            *(device for device in _ACCELERATORS if torch.is_autocast_enabled(device)),
        }

        def widen(value: object) -> object:
            tensors = [value] if isinstance(value, torch.Tensor) else tensors_in(value)
            devices.update([tensor.device.type for tensor in tensors])
            # Only an argument with something to widen is rebuilt: the module may write to a list.
            if not any(tensor.dtype in _NARROW for tensor in tensors):
                return value
            return pytree.tree_map_only(torch.Tensor, _widen, value)

        widened = [widen(value) for value in args]
        named = {name: widen(value) for name, value in kwargs.items()}
        return _without_autocast(
            sorted(devices - {"meta"}), lambda: self.__wrapped__(*widened, **named)
        )

    def remove(self) -> None:
        self.active = False  # Something else may have wrapped this since.
        forward = vars(self.module).get("forward")
        while isinstance(forward, _Fp32Forward) and not forward.active:
            forward = forward.replaced
        if forward is None:
            vars(self.module).pop("forward", None)
        else:
            self.module.forward = forward


def _without_autocast(devices: list[str], run: Callable[[], Any]) -> Any:
    """By recursion, because torch.compile cannot trace autocast on an ExitStack."""
    if not devices:
        return run()
    with torch.autocast(devices[0], enabled=False):
        return _without_autocast(devices[1:], run)
