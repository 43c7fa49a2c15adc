"""The kernels that replace PyTorch's give its strides, which `view` and compiled code rely on."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, amp, assert_near, assert_same_layout, stock
from torch._subclasses import FakeTensorMode

ORDERS = st.sampled_from(["contiguous", "channels last", "reversed", "sliced"])


def operand(shape, order):
    if order == "sliced":
        return torch.randn(*shape, 2)[..., 0]
    dims = list(range(len(shape)))
    dims = {"channels last": [0, *dims[2:], *dims[1:2]], "reversed": dims[::-1]}.get(order, dims)
    return torch.empty_permuted(shape, dims).normal_()


def narrowed(tensor, dtype):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype).copy_(tensor)


def assert_like_stock(function, inputs, seed_order):
    """Compares the result and the gradients."""

    def results():
        torch.manual_seed(0)
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = function(*leaves)
        seed = narrowed(operand(out.shape, seed_order), out.dtype)
        return out, *torch.autograd.grad(out, leaves, seed)

    found = results()
    with stock():
        wanted = results()
    for ours, theirs in zip(found, wanted, strict=True):
        assert_same_layout(ours, theirs)
        assert_near(ours, theirs, 0.1)


@settings(max_examples=200)
@given(
    dims=st.integers(1, 3),
    kind=st.sampled_from(["dense", "dense", "narrow", "grouped", "depthwise", "transposed"]),
    images=st.integers(1, 2),
    taps=st.sampled_from([1, 3]),
    stride_and_dilation=st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2)]),
    orders=st.tuples(ORDERS, ORDERS, ORDERS),
    dtype=st.sampled_from([BF16, FP16]),
)
def test_convolutions(dims, kind, images, taps, stride_and_dilation, orders, dtype):
    groups = {"grouped": 2, "depthwise": 32}.get(kind, 1)
    x = operand((images, 32, *[6] * dims), orders[0])
    weight = operand((4 if kind == "narrow" else 32, 32 // groups, *[taps] * dims), orders[1])
    op = getattr(F, f"conv{'_transpose' * (kind == 'transposed')}{dims}d")
    options = dict(zip(("stride", "dilation"), stride_and_dilation, strict=True), groups=groups)

    inputs = [narrowed(t, dtype) for t in (x, weight)]
    assert_like_stock(lambda *t: op(*t, **options), inputs, orders[2])
    with amp(dtype):
        read_directly = op(x, weight, **options)
        with FakeTensorMode() as mode:
            promised = op(mode.from_tensor(x), mode.from_tensor(weight), **options)
    assert_same_layout(read_directly, promised)


@settings(max_examples=40)
@given(
    name=st.sampled_from(["linear", "matmul", "batches", "gelu", "attention"]),
    orders=st.tuples(ORDERS, ORDERS, ORDERS),
)
def test_other_kernels(name, orders):
    function, shapes = {
        "linear": (F.linear, [(2, 40, 50), (30, 50)]),
        "matmul": (torch.matmul, [(40, 50), (50, 30)]),
        "batches": (torch.matmul, [(2, 40, 50), (2, 50, 30)]),
        "gelu": (F.gelu, [(2, 8, 40, 30)]),
        "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k), [(2, 3, 20, 16)] * 2),
    }[name]
    inputs = [narrowed(operand(*each), BF16) for each in zip(shapes, orders, strict=False)]
    assert_like_stock(function, inputs, orders[2])


@pytest.mark.parametrize("heads", [(4, 4), (4, 2)])
def test_attention_on_heads_that_lie_side_by_side(heads):
    inputs = [
        torch.randn(2, 20, count, 16).to(BF16).transpose(1, 2) for count in (*heads, heads[1])
    ]
    assert_like_stock(
        lambda *t: F.scaled_dot_product_attention(*t, enable_gqa=True), inputs, "contiguous"
    )
