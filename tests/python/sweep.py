"""Turns PyTorch's sample inputs into calls with 16-bit and mixed inputs."""

import itertools

import torch
from support import BF16, FP16, FP32
from torch.utils import _pytree as pytree

from castwise._tensors import tensors_in


def spread(samples, count):
    """A few samples from all over a list: neighbours differ in little but their shapes."""
    samples = list(itertools.islice(samples, 200))
    step = max(1, (len(samples) - 1) / max(1, count - 1))
    return [samples[round(i * step)] for i in range(min(count, len(samples)))]


def is_fp32(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.dtype == FP32


def representable(tensor):
    """The nearest values that both 16-bit dtypes hold, so that no cast of an input rounds."""
    if tensor.layout != torch.strided:
        return tensor.detach().to(BF16).to(FP16).float()
    limited = torch.where(tensor.isinf(), tensor, tensor.clamp(-(2**15), 2**15))
    return limited.detach().to(BF16).to(FP16).float()


class Inputs:
    """The arguments of one call, whose fp32 tensors can be given any dtypes."""

    def __init__(self, args, kwargs):
        self.leaves, self.spec = pytree.tree_flatten(
            (args, kwargs), is_leaf=lambda leaf: isinstance(leaf, torch.Size)
        )
        self.floats = [i for i, leaf in enumerate(self.leaves) if is_fp32(leaf)]
        self.trainable = [i for i in self.floats if self.leaves[i].requires_grad]
        for i in self.floats:
            self.leaves[i] = representable(self.leaves[i])

    def mixes(self, low):
        """All 16-bit, all fp32, and each input in turn differing from the others."""
        count, other = len(self.floats), FP16 if low == BF16 else BF16
        mixes = [(low,) * count, (FP32,) * count]
        for odd, rest in [(low, FP32), (FP32, low), (other, low)]:
            for i in range(min(count, 6)):
                mixes.append(tuple(odd if j == i else rest for j in range(count)))
        return list(dict.fromkeys(mixes))

    def build(self, mix=None, *, with_grad=False, convert=torch.clone):
        """Fresh (args, kwargs), and those of their tensors that need gradients."""
        leaves = list(self.leaves)
        for i, dtype in zip(self.floats, mix or (), strict=False):
            leaves[i] = leaves[i].to(dtype)
        leaves = [convert(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        trainable = [leaves[i].requires_grad_() for i in self.trainable] if with_grad else []
        return *pytree.tree_unflatten(leaves, self.spec), trainable


def gradients(result, trainable):
    outputs = [out for out in tensors_in(result) if out.requires_grad]
    if not outputs or not trainable:
        return []
    outputs = [out if out.layout == torch.strided else out.to_dense() for out in outputs]
    return torch.autograd.grad(
        outputs, trainable, [torch.ones_like(out) for out in outputs], allow_unused=True
    )


def disagreement(got, want, tolerance, floor=0.0):
    """Why two results differ, or None. Values beyond the range of `got`'s dtype may be infinite."""
    for ours, theirs in zip(tensors_in(got), tensors_in(want), strict=True):
        if ours.shape != theirs.shape:
            return f"shape {ours.shape}, not {theirs.shape}"
        limit = torch.finfo(ours.dtype).max if ours.is_floating_point() else float("inf")
        ours, theirs = (t.detach().to_dense().to(torch.complex128) for t in (ours, theirs))
        held = theirs.abs() < limit
        if held.any():
            error, scale = (ours - theirs)[held].abs().max(), theirs[held].abs().max()
            if not error <= tolerance * max(scale, floor):
                return f"error {error:.3g} at scale {scale:.3g}"
    return None
