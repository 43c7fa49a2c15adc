"""The 4-bit linear layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from castwise._native import ops
from castwise.nn import _packed, _peft
from castwise.nn._packed import Packed

_linear = ops.linear_4bit.default
_COMPUTE_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Linear4bit(nn.Linear):
    """A linear layer whose frozen weight takes 4 bits an element, in bitsandbytes' format.

    It computes in `compute_dtype`; without one, in the region's dtype, or outside a region in the
    input's. The output has the input's dtype outside a region and the compute dtype inside.

    The weight is dense until the layer is first moved, loaded, saved or called.
    """

    absmax: Tensor
    nested_absmax: Tensor | None
    nested_quant_map: Tensor | None
    nested_offset: Tensor | None

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: torch.device | str | int | None = None,
        *,
        blocksize: int = 64,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.weight.requires_grad_(False)
        self._configure(compute_dtype, compress_statistics, quant_type, quant_storage, blocksize)

    def _configure(
        self,
        compute_dtype: torch.dtype | None,
        compress_statistics: bool,
        quant_type: str,
        quant_storage: torch.dtype,
        blocksize: int,
    ) -> None:
        try:
            if compute_dtype not in _COMPUTE_DTYPES:
                raise ValueError(f"compute_dtype must be a float dtype; got {compute_dtype!r}")
            nothing = torch.empty(0, 0, dtype=torch.float32, device="meta")
            _packed.pack(nothing, blocksize, quant_type, compress_statistics, quant_storage)
        except ValueError as error:
            raise ValueError(f"castwise.nn.Linear4bit: {error}") from None
        self.compute_dtype = compute_dtype
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_storage = quant_storage
        self.blocksize = blocksize
        self._header: dict[str, Any] = {}
        for name in _packed.TENSORS[1:]:
            self.register_buffer(name, None, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = _linear(*self._quantised(), input, self.bias, self.compute_dtype)
        return result

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weight, of shape [out_features, in_features]."""
        dense: Tensor = ops.dequantize_4bit(*self._quantised(), dtype)
        return dense

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, quant_type={self.quant_type}, "
            f"compute_dtype={self.compute_dtype}"
        )

    def _is_dense(self, weight: Tensor) -> bool:
        """A user may also have assigned a dense weight since the last call."""
        return self._buffers["absmax"] is None or (
            weight.shape == (self.out_features, self.in_features)
            and (weight.numel() > 1 or weight.dtype != self.quant_storage)
        )

    def _quantised(self) -> Packed:
        weight = self.weight
        if self._is_dense(weight):
            if torch.compiler.is_compiling():  # A tracer must not change the module.
                return self._pack(weight, "castwise.nn.Linear4bit")
            with torch.inference_mode(False):  # It may train later.
                packed = self._pack(weight, "castwise.nn.Linear4bit")
                self._adopt(packed, _packed.header_of(packed, weight.dtype))
            weight = self.weight
        # Module.__getattr__ would take as long as a small product.
        buffers: dict[str, Any] = self._buffers
        return Packed(
            weight,
            buffers["absmax"],
            buffers["nested_absmax"],
            buffers["nested_quant_map"],
            buffers["nested_offset"],
            (self.out_features, self.in_features),
            self.blocksize,
            self.quant_type,
        )

    def _pack(self, dense: Tensor, context: str) -> Packed:
        try:
            self._check_shape(tuple(dense.shape))
            dense = dense.float() if dense.dtype == torch.float64 else dense
            return _packed.pack(
                dense, self.blocksize, self.quant_type, self.compress_statistics, self.quant_storage
            )
        except ValueError as error:
            raise ValueError(f"{context}: {error}") from None

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (own := (self.out_features, self.in_features)):
            raise ValueError(f"the weight has shape {list(shape)}; the layer's is {list(own)}")

    def _adopt(self, packed: Packed, header: dict[str, Any]) -> None:
        weight = packed.weight
        for name in _packed.TENSORS[1:]:
            setattr(self, name, getattr(packed, name))
        self.compress_statistics = packed.nested_absmax is not None
        self.quant_type, self.blocksize = packed.quant_type, packed.blocksize
        self.quant_storage = weight.dtype
        self._header = header
        # Last, so that another thread that finds it packed finds its scales too.
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)
        _peft.allow_merging(Linear4bit)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._is_dense(self.weight):
            had_values = not self.weight.is_meta
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            if had_values and not self.weight.is_meta:
                self._quantised()
            return self

        own = {id(part) for part in self._quantised()}

        def sparing_dtypes(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            moved = fn(tensor.flatten().view(torch.uint8))
            if moved.dtype != torch.uint8:  # Module.type converts integers too.
                return tensor.to(moved.device)
            return moved.view(tensor.dtype).view(tensor.shape)

        super()._apply(sparing_dtypes, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        packed = self._quantised()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._is_dense(self.weight):
            for name, tensor in _packed.write_state(packed, self._header).items():
                destination[f"{prefix}weight.{name}"] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = f"{prefix}weight"
        ours = [name for name in state_dict if name == key or name.startswith(f"{key}.")]
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            loaded = self._read(state_dict, key, ours) if ours else None
        except ValueError as error:
            error_msgs.append(f'castwise.nn.Linear4bit "{prefix.rstrip(".")}": {error}')
            return

        rest = {name: value for name, value in state_dict.items() if name not in ours}
        errors = len(error_msgs)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if loaded is None:
            return
        if key in missing_keys[-2:]:
            missing_keys.remove(key)
        if len(error_msgs) == errors:
            packed, header = loaded
            self._adopt(packed if assign else self._copied(packed), header)

    def _read(self, state: dict[str, Any], key: str, names: list[str]) -> tuple[Packed, Any]:
        for name in (key, *names):
            if not isinstance(state.get(name), Tensor):
                raise ValueError(f"{name} is {'not a tensor' if name in state else 'missing'}")
        weight = state[key]
        if len(names) == 1:
            packed = self._pack(weight, "it has no quant state, so it must be dense, but")
            return packed, _packed.header_of(packed, weight.dtype)
        entries = {name.removeprefix(f"{key}."): state[name] for name in names if name != key}
        packed, header = _packed.read_state(weight, entries)
        self._check_shape(packed.shape)
        return packed, header

    def _copied(self, packed: Packed) -> Packed:
        """In place where that fits, so that tied layers stay tied."""
        device = packed.weight.device if self.weight.is_meta else self.weight.device

        def copy(name: str) -> Tensor | None:
            new: Tensor | None = getattr(packed, name)
            old: Tensor | None = getattr(self, name)
            if new is None:
                return None
            if old is None or old.is_meta or (old.shape, old.dtype) != (new.shape, new.dtype):
                return new.to(device, copy=True)
            with torch.inference_mode(old.is_inference()), torch.no_grad():
                return old.copy_(new)

        return packed._replace(**{name: copy(name) for name in _packed.TENSORS})  # type: ignore[arg-type]
