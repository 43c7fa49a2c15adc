"""A C++ extension whose ops follow autocast on every device. Importing it compiles ops.cpp.

The two `register` lines are all that a library needs. They leave the rest of the process alone.
"""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils import cpp_extension

import castwise

cpp_extension.load(
    "sphere_ops",
    [str(Path(__file__).with_name("ops.cpp"))],
    extra_cflags=["-O2", "-fopenmp"],
    is_python_module=False,
)
neighbourhood_attention = torch.ops.sphere_ops.neighbourhood_attention
disco_contract = torch.ops.sphere_ops.disco_contract

# The quadrature weights and the filter are not listed, so they stay fp32.
castwise.register("sphere_ops::neighbourhood_attention", "lower", args=["k", "v", "q"])
castwise.register("sphere_ops::disco_contract", "lower", args=["signal"])


@torch.library.register_fake("sphere_ops::neighbourhood_attention")
def _(k: Tensor, v: Tensor, q: Tensor, weights: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


@torch.library.register_fake("sphere_ops::disco_contract")
def _(signal: Tensor, filter: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    return signal.new_empty(signal.shape[0], offsets.shape[0] - 1, signal.shape[2])
