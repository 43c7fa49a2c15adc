"""Turning a model's linear layers into 4-bit ones."""

import collections
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from castwise import _select
from castwise._progress import progress
from castwise.nn import Linear4bit, _packed

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    quant_type: str = "nf4",
    compute_dtype: torch.dtype | None = None,
    skip: str | Iterable[str] | None = None,
    *,
    compress_statistics: bool = True,
    quant_storage: torch.dtype = torch.uint8,
    blocksize: int = 64,
) -> Model:
    """Turn the model's `nn.Linear` and GPT-2 `Conv1D` layers into `Linear4bit`, in place.

    `skip` has globs for the submodules to leave dense. By default they are a transformers model's
    output head and what it lists as fp32. A layer that is tied to one that stays dense, or to an
    embedding, stays dense too. After an error, the model is as it was.
    """
    _select.check_model("castwise.quantize", model)
    options = (compute_dtype, compress_statistics, quant_type, quant_storage)
    Linear4bit(1, 1, False, *options, "meta", blocksize=blocksize)
    ties = _ties(model, skip)
    for name, layers in ties.items():
        _check(name, layers[0].weight)

    for layers in progress(list(ties.values()), "Quantising"):
        dense = _dense_weight(layers[0])
        packed = _packed.pack(dense, blocksize, quant_type, compress_statistics, quant_storage)
        packed = packed._replace(weight=nn.Parameter(packed.weight, requires_grad=False))
        for layer in layers:
            # The same object, so that its hooks and every reference to it carry over.
            layer.__class__ = Linear4bit
            assert isinstance(layer, Linear4bit)
            layer.out_features, layer.in_features = packed.shape
            layer._configure(*options, blocksize)
            layer._adopt(packed, _packed.header_of(packed, dense.dtype))
    _leave_fused_paths(model)
    return model


def _is_conv1d(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _dense_weight(layer: nn.Module) -> torch.Tensor:
    weight = layer.get_parameter("weight")
    return weight.t() if _is_conv1d(layer) else weight


def _ties(model: nn.Module, skip: str | Iterable[str] | None) -> dict[str, list[nn.Module]]:
    """The layers to convert, grouped by weight, under the name of each group's first."""
    if skip is None:
        getters = (getattr(m, "get_output_embeddings", None) for m in model.modules())
        heads = [get() for get in getters if get]
        skipped = [*_select.listed_as_fp32(model), *heads]
    else:
        skipped = [*_select.matching("castwise.quantize", model, skip)]
    dense = {id(t) for item in skipped if item is not None for t in _select.state_of(item)}

    users: dict[int, dict[str, nn.Module]] = collections.defaultdict(dict)
    for name, module in model.named_modules():
        for role, parameter in module.named_parameters(recurse=False):
            users[id(parameter)][name] = module
            # A subclass may use its weight in its own way, as MultiheadAttention's does.
            if role != "weight" or not (type(module) is nn.Linear or _is_conv1d(module)):
                dense.add(id(parameter))
    return {
        next(iter(group)): list(group.values())
        for key, group in users.items()
        if key not in dense and len({type(layer) for layer in group.values()}) == 1
    }


def _check(name: str, weight: object) -> None:
    assert isinstance(weight, torch.Tensor)
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        fault = f"is {weight.dtype}; it must be float32, float16 or bfloat16"
    elif (
        weight.is_meta
        or not weight.numel()
        or torch.stack(weight.detach().aminmax()).isfinite().all()
    ):
        return
    else:
        fault = "holds inf or NaN"
    raise ValueError(f'castwise.quantize: the weight of "{name}" {fault}')


def _leave_fused_paths(model: nn.Module) -> None:
    """PyTorch's fused encoder reads the weights of its layers instead of calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(part, Linear4bit) for part in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0
