"""Lets peft merge a LoRA adapter into a 4-bit layer, which it would take for a dense one."""

import functools
from types import ModuleType
from typing import Any

from torch import nn


@functools.cache
def allow_merging(kind: type[Any]) -> None:
    """For layers of this kind only, whenever peft is imported."""
    import wrapt

    def on_dense_weight(method: Any, adapter: Any, args: Any, kwargs: Any) -> Any:
        layer = adapter.get_base_layer()
        if not isinstance(layer, kind):
            return method(*args, **kwargs)
        dense = layer.dequantize()
        packed, layer.weight = layer.weight, nn.Parameter(dense.clone(), requires_grad=False)
        try:
            result = method(*args, **kwargs)
            if not layer.weight.equal(dense):
                packed = layer._quantised().weight
            return result
        finally:
            layer.weight = packed

    def patch(lora: ModuleType) -> None:
        for name in ("merge", "unmerge"):
            wrapt.wrap_function_wrapper(lora.Linear, name, on_dense_weight)

    wrapt.register_post_import_hook(patch, "peft.tuners.lora.layer")
