"""Runs bitsandbytes' own 4-bit layers on castwise's CPU kernels while castwise is installed.

Its ops are no place to do that: its layer repacks the weight in place on some CPUs, and its
backward pass builds the dense weight before any op could step in.
"""

import contextlib
import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from castwise._native import native, ops

_undo = contextlib.ExitStack()
_patched: set[ModuleType] = set()
_REPACKS = "support_avx512bf16_for_cpu"


def take_over() -> None:
    _watch_for_import()
    if hasattr(sys.modules.get("bitsandbytes"), "matmul_4bit"):
        _patch(sys.modules["bitsandbytes"])


def hand_back() -> None:
    _undo.close()


@functools.cache
def _watch_for_import() -> None:
    import wrapt

    wrapt.register_post_import_hook(_patch, "bitsandbytes")


def _patch(bnb: ModuleType) -> None:
    if not native.is_installed() or bnb in _patched:
        return
    hand_back()
    _patched.add(bnb)
    _undo.callback(_patched.clear)
    theirs = bnb.matmul_4bit

    @functools.wraps(theirs)
    def matmul_4bit(
        A: Tensor, B: Tensor, quant_state: Any, out: Any = None, bias: Tensor | None = None
    ) -> Any:
        if out is not None or not _is_ours(A, quant_state):
            return theirs(A, B, quant_state, out, bias)
        state, inner = quant_state, quant_state.state2
        nested = (inner.absmax, inner.code, state.offset) if state.nested else (None, None, None)
        weight = (B, state.absmax, *nested, state.shape, state.blocksize, state.quant_type)
        return ops.linear_4bit.default(*weight, A, bias)

    vars(bnb)["matmul_4bit"] = matmul_4bit
    _undo.callback(setattr, bnb, "matmul_4bit", theirs)

    # Each layer keeps its own answer, for after uninstall().
    never = property(lambda _: False, lambda layer, value: vars(layer).update({_REPACKS: value}))
    setattr(bnb.nn.Linear4bit, _REPACKS, never)
    _undo.callback(delattr, bnb.nn.Linear4bit, _REPACKS)

    quantizer = torch.ops.bitsandbytes.quantize_4bit.default
    if not quantizer.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
        library = torch.library.Library("bitsandbytes", "IMPL", "CPU")
        library.impl(
            quantizer,
            functools.partial(_quantize, torch.library.get_kernel(quantizer, "CPU")),
            with_keyset=True,
        )
        _undo.callback(library._destroy)


def _quantize(
    theirs: Any, keys: Any, dense: Tensor, blocksize: int, quant_type: str, storage: torch.dtype
) -> Any:
    try:
        return tuple(ops.quantize_4bit(dense, blocksize, quant_type, False, storage))
    except ValueError:  # bitsandbytes accepts inf and NaN, and words its own errors.
        return theirs.call_boxed(keys, dense, blocksize, quant_type, storage)


def _is_ours(input: Tensor, state: Any) -> bool:
    return (
        input.is_cpu
        and state is not None
        and not getattr(state, "packing_format_for_cpu", False)
        and len(state.shape) == 2
        and input.shape[-1:] == (state.shape[1],)
        and state.absmax.dtype == (torch.uint8 if state.nested else torch.float32)
        and (not state.nested or state.state2.blocksize == 256)
    )
