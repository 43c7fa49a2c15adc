"""The tensors in a nested value, and how far two lists of them are apart."""

from torch import Tensor
from torch.utils import _pytree as pytree

from castwise._native import ops


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def floats_in(value: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def relative_error(outputs: list[Tensor], reference: list[Tensor]) -> float:
    """In the 2-norm of all their elements. Infinite if an output is not finite, or misshapen."""
    error: float = ops.relative_error(outputs, reference)
    return error


def worst_error(outputs: list[Tensor], reference: list[Tensor]) -> float:
    """The same for the worst output, so that a large one cannot hide a small one."""
    if not outputs or len(outputs) != len(reference):
        return relative_error(outputs, reference)
    return max(relative_error([a], [b]) for a, b in zip(outputs, reference, strict=True))
