"""A model with one batch, which can be run again and again without a trace."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from castwise import _select
from castwise._keep_fp32 import keep_fp32_on_this_thread
from castwise._native import native
from castwise._tensors import floats_in, tensors_in
from castwise.nn import Linear4bit

Loss = Callable[[Any], Tensor]
_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)


def users_line() -> str:
    """The innermost that is neither PyTorch's nor castwise's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return line.encode(errors="replace").decode()


class Subject:
    def __init__(
        self,
        caller: str,
        model: nn.Module,
        args: object,
        kwargs: Mapping[str, Any] | None,
        loss: Loss | None = None,
    ) -> None:
        _select.check_model(caller, model)
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
            raise TypeError(
                f"{caller}: args must be a tuple and kwargs a mapping; "
                f"got {type(args).__name__} and {type(kwargs).__name__}"
            )
        for layer in model.modules():
            if isinstance(layer, Linear4bit):
                layer._quantised()  # Its first call would, and the first run must change nothing.
        self.caller, self.model, self.loss = caller, model, loss
        self.args, self.kwargs = tuple(args), dict(kwargs or {})
        given = tensors_in((self.args, self.kwargs))
        self.leaves = [t for t in (*model.parameters(), *given) if t.requires_grad]
        self.devices = {t.device for t in (*model.parameters(), *model.buffers(), *given)}
        #: Whether a run may write to a tensor that was there before it.
        self.writes = True

    def run(
        self, dtype: torch.dtype | None, probe: "native.Probe", kind: "native.Run"
    ) -> list[Tensor]:
        """In a region of `dtype`, or in fp32. Returns the floating-point outputs, or the loss."""
        with contextlib.ExitStack() as stack:
            self._preserve(stack)
            if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if dtype is None:
                stack.enter_context(keep_fp32_on_this_thread(self.model, [""]))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.loss is not None))
            if kind != native.Run.UNMEASURED:
                stack.enter_context(_naming_modules(self.model, probe))
            with contextlib.ExitStack() as watching:
                if kind != native.Run.UNMEASURED or self.writes:
                    probe.start(kind)
                    watching.callback(probe.stop)
                    stack.callback(lambda: setattr(self, "writes", probe.undo()))
                with self._region(dtype):
                    result = self.model(*self.args, **self.kwargs)
                    result = result if self.loss is None else self.loss(result)
                if self.loss is not None:
                    with self._region(None):
                        self._backward(result)
            # Copies, because an output may be an input or a buffer that is about to be restored.
            return [t.detach().clone() for t in floats_in(result)]

    def _backward(self, loss: object) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"{self.caller}: loss(output) must give one number; got {got}")
        if not loss.requires_grad or not self.leaves:
            raise ValueError(f"{self.caller}: the loss depends on nothing that requires a gradient")
        torch.autograd.grad(loss, self.leaves, allow_unused=True)

    @contextlib.contextmanager
    def _region(self, dtype: torch.dtype | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device in {"cpu", *(device.type for device in self.devices)} - {"meta"}:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield

    def _preserve(self, stack: contextlib.ExitStack) -> None:
        """The random state, and which tensor each buffer is. The probe restores their values."""
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in self.devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for module in self.model.modules():
            if module._buffers:
                stack.callback(_rebind, module._buffers, dict(module._buffers))


def _rebind(buffers: Any, before: dict[str, Any]) -> None:
    for name, tensor in before.items():
        buffers[name] = tensor


@contextlib.contextmanager
def _naming_modules(model: nn.Module, probe: "native.Probe") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not name or isinstance(module, torch.jit.ScriptModule):
                continue

            def enter(*_: object, name: str = name) -> None:
                probe.enter_module(name)

            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(
                module.register_forward_hook(lambda *_: probe.leave_module(), always_call=True)
            )
        yield
