"""A quantised weight, and its form in a state dict, which is that of bitsandbytes."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from castwise._native import ops

_STATE_KEY = "quant_state.bitsandbytes__"
_LONGEST_STATE = 4096
_NESTED = {"nested_blocksize": 256, "nested_dtype": "float32"}
_FIELDS = {"quant_type": str, "blocksize": int, "dtype": str, "shape": list}
_NESTED_FIELDS = {"nested_blocksize": int, "nested_dtype": str, "nested_offset": float}


class Packed(NamedTuple):
    """The arguments that every 4-bit op starts with."""

    weight: Tensor
    absmax: Tensor
    nested_absmax: Tensor | None
    nested_quant_map: Tensor | None
    nested_offset: Tensor | None
    shape: tuple[int, int]
    blocksize: int
    quant_type: str


TENSORS = Packed._fields[:5]


def pack(
    dense: Tensor, blocksize: int, quant_type: str, nested: bool, storage: torch.dtype
) -> Packed:
    weight, absmax, *rest = ops.quantize_4bit(dense, blocksize, quant_type, nested, storage)
    inner, quant_map, offset = rest or (None, None, None)
    rows, cols = dense.shape
    return Packed(weight, absmax, inner, quant_map, offset, (rows, cols), blocksize, quant_type)


def header_of(packed: Packed, dense_dtype: torch.dtype) -> dict[str, Any]:
    header = {
        "quant_type": packed.quant_type,
        "blocksize": packed.blocksize,
        "dtype": str(dense_dtype).removeprefix("torch."),
        "shape": list(packed.shape),
    }
    if packed.nested_offset is None:
        return header
    offset = 0.0 if packed.nested_offset.is_meta else packed.nested_offset.item()
    return {**header, **_NESTED, "nested_offset": offset}


def write_state(packed: Packed, header: dict[str, Any]) -> dict[str, Tensor]:
    """The entries that follow "weight." in a state dict."""
    entries = {
        "absmax": packed.absmax,
        "quant_map": ops.quant_map(packed.quant_type),
        "nested_absmax": packed.nested_absmax,
        "nested_quant_map": packed.nested_quant_map,
        _STATE_KEY + packed.quant_type: torch.tensor(
            list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu"
        ),
    }
    return {name: tensor for name, tensor in entries.items() if tensor is not None}


def read_state(weight: Tensor, entries: Mapping[str, Tensor]) -> tuple[Packed, dict[str, Any]]:
    """Raises ValueError unless the entries describe `weight` whole."""
    header = _read_header(entries)
    nested = "nested_offset" in header
    names = ["absmax", "quant_map", _STATE_KEY + header["quant_type"]]
    names += ["nested_absmax", "nested_quant_map"] * nested
    quant_map = ops.quant_map(header["quant_type"])
    if odd := sorted(set(names) ^ set(entries)):
        raise ValueError(f"weight.{odd[0]} is {'missing' if odd[0] in names else 'unknown'}")
    if not torch.equal(entries["quant_map"].cpu().flatten().float(), quant_map):
        raise ValueError(f"weight.quant_map is not the table of {header['quant_type']}")

    parts = {name: entries[name].detach().to(weight.device) for name in names}
    packed = Packed(
        weight.detach(),
        parts["absmax"],
        parts.get("nested_absmax"),
        parts.get("nested_quant_map"),
        weight.new_tensor(header["nested_offset"], dtype=torch.float32) if nested else None,
        (header["shape"][0], header["shape"][1]),
        header["blocksize"],
        header["quant_type"],
    )
    ops.check_4bit(*packed)
    return packed, header


def _read_header(entries: Mapping[str, Tensor]) -> dict[str, Any]:
    found = [tensor for name, tensor in entries.items() if name.startswith(_STATE_KEY)]
    if len(found) != 1:
        raise ValueError(f"there must be one weight.{_STATE_KEY}*; there are {len(found)}")
    if found[0].dtype != torch.uint8 or found[0].numel() > _LONGEST_STATE:
        raise ValueError(f"the quant state must be at most {_LONGEST_STATE} bytes of uint8")
    try:
        header = json.loads(bytes(found[0].flatten().tolist()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the quant state is not whole JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("the quant state is not a JSON object")

    nested = not _NESTED_FIELDS.keys().isdisjoint(header)
    fields = _FIELDS | _NESTED_FIELDS if nested else _FIELDS
    if odd := sorted(fields.keys() ^ header.keys()):
        fault = "lacks the" if odd[0] in fields else "has an unknown"
        raise ValueError(f"the quant state {fault} field {odd[0]!r}")
    valid = {name: type(header[name]) is kind for name, kind in fields.items()}
    valid["blocksize"] = _is_size(header["blocksize"])
    valid["shape"] = valid["shape"] and [*map(_is_size, header["shape"])] == [True, True]
    valid["quant_type"] = valid["quant_type"] and header["quant_type"].isalnum()
    valid |= {name: header[name] == value for name, value in _NESTED.items() if nested}
    for name in (name for name in fields if not valid[name]):
        raise ValueError(f"the quant state's {name} cannot be {header[name]!r}")
    return header


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31
