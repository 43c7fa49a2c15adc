"""16-bit convolution, attention and GELU on the CPU, against fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, amp, run_measuring_memory, stock

FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


def assert_matches_fp64(function, inputs, roundings=1):
    """Checks the result and the gradients, in the 2-norm."""
    exact = [t.detach().double().requires_grad_() for t in inputs]
    got, want = function(*(t.requires_grad_() for t in inputs)), function(*exact)
    seed = torch.randn_like(got)
    found = [got, *torch.autograd.grad(got, inputs, seed)]
    wanted = [want, *torch.autograd.grad(want, exact, seed.double())]
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (inputs[0].dtype, theirs.shape)
        assert (ours - theirs).norm() <= roundings * torch.finfo(ours.dtype).eps * theirs.norm()
    return got


@settings(max_examples=150)
@given(data=st.data(), dims=st.integers(1, 3), dtype=st.sampled_from([BF16, FP16]))
def test_convolutions(data, dims, dtype):
    def each_dim(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    groups, transposed = data.draw(st.sampled_from([(1, False)] * 4 + [(2, False), (1, True)]))
    channels, filters = data.draw(st.sampled_from([(2, 4), (4, 32), (34, 50)]))
    shape = (channels, filters) if transposed else (filters, channels // groups)
    x = torch.randn(data.draw(st.integers(1, 3)), channels, *each_dim(7, 9 if dims == 3 else 40))
    weight, bias = torch.randn(*shape, *each_dim(1, 3)), torch.randn(filters)
    x, weight = (
        t.contiguous(memory_format=FORMATS[dims]) if data.draw(st.booleans()) else t
        for t in (x, weight)
    )
    op = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    options = {"stride": each_dim(1, 2), "dilation": each_dim(1, 2), "groups": groups}
    options["padding"] = each_dim(0, 0 if transposed else 2)

    got = assert_matches_fp64(
        lambda *t: op(*t, **options), [t.to(dtype) for t in (x, weight, bias)]
    )
    with amp(dtype):
        assert torch.equal(op(x, weight, bias, **options), got)


@settings(max_examples=150)
@given(data=st.data(), dims=st.integers(1, 2), dtype=st.sampled_from([BF16, FP16]))
def test_depthwise_convolutions(data, dims, dtype):
    def each_dim(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    taps, dilation = each_dim(1, 7), each_dim(1, 2)
    sizes = [
        (n - 1) * d + extra for n, d, extra in zip(taps, dilation, each_dim(1, 40), strict=True)
    ]
    inputs = torch.randn(3, 5, *sizes), torch.randn(5, 1, *taps), torch.randn(5)
    options = {"stride": each_dim(1, 2), "dilation": dilation, "groups": 5}
    options["padding"] = [min(p, n - 1) for p, n in zip(each_dim(0, 3), taps, strict=True)]
    op = getattr(F, f"conv{dims}d")
    # So that the kernel is ours on a CPU with bf16 instructions too.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_matches_fp64(lambda *t: op(*t, **options), [t.to(dtype) for t in inputs])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 64, 101, 67), (45, 64, 10, 10), (2, 64, 2, 2100)])
def test_convolutions_that_take_several_chunks(shape, memory_format):
    x = torch.randn(shape).to(BF16, memory_format=memory_format)
    weight = torch.randn(32, 64, 3, 3).bfloat16()
    assert_matches_fp64(lambda *t: F.conv2d(*t, padding=1), [x, weight])


def test_a_weight_gradient_in_chunks_is_rounded_once():
    x = torch.randint(0, 4, (3, 4, 20, 30, 30)).to(BF16)
    weight = torch.zeros(32, 4, 3, 3, 3, dtype=BF16, requires_grad=True)
    exact = weight.detach().double().requires_grad_()
    seed = torch.randint(0, 4, (3, 32, 18, 28, 28))
    F.conv3d(x, weight).backward(seed.to(BF16))
    F.conv3d(x.double(), exact).backward(seed.double())
    assert torch.equal(weight.grad, exact.grad.to(BF16))


@pytest.mark.parametrize("shape", [(2, 16, 40, 40, 40), (1, 16, 1, 400, 400)])
def test_a_convolution_trains_in_about_the_memory_of_fp32(shape):
    def peak(enabled):
        source = f"""
            conv, x = nn.Conv3d(16, 32, 3, padding=1), torch.randn({shape})
            before = mb("VmRSS")
            with torch.autocast("cpu", enabled={enabled}):
                y = conv(x)
            y.sum().backward()
            print(mb("VmHWM") - before)
        """
        return int(run_measuring_memory(source))

    assert peak(True) < 1.25 * peak(False)


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention(mask, low):
    allowed = torch.rand(40, 40) < 0.8

    def attend(q, k, v):
        masks = {"boolean": allowed, "additive": allowed.to(q.dtype)}
        return F.scaled_dot_product_attention(
            q, k, v, masks.get(mask), is_causal=mask == "causal", enable_gqa=True
        )

    inputs = [torch.randn(2, heads, 40, 16).to(low) for heads in (4, 2, 2)]
    assert_matches_fp64(attend, inputs, roundings=2)


@settings(max_examples=200)
@given(
    queries=st.sampled_from([1, 4, 5, 17, 64, 131, 515]),
    keys=st.sampled_from([1, 3, 18, 128, 129, 301]),
    width=st.sampled_from([2, 9, 64, 80, 130]),
    heads=st.sampled_from([(1, 1), (2, 2), (6, 2)]),
    mask_shape=st.sampled_from([None, "qk", "q1", "b11k", "bhqk"]),
    mask_is_wide=st.booleans(),
    causal=st.booleans(),
    dtype=st.sampled_from([BF16, FP16]),
)
def test_flash_attention_agrees_with_fp64(
    queries, keys, width, heads, mask_shape, mask_is_wide, causal, dtype
):
    q = (2 * torch.randn(2, queries, heads[0], width)).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, 2, heads[1], keys, width).to(dtype)
    mask = None
    if mask_shape:
        sizes = {"b": 2, "h": heads[0], "q": queries, "k": keys, "1": 1}
        mask = 3 * torch.randn([sizes[letter] for letter in mask_shape])
        mask = mask.masked_fill(mask < -1, -torch.inf).to(torch.float32 if mask_is_wide else dtype)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    inputs = [t.detach().requires_grad_() for t in (q, k, v)]
    out, logsumexp = flash(*inputs, is_causal=causal, attn_mask=mask)

    exact = [t.double().requires_grad_() for t in (q, k, v)]
    k, v = (t.repeat_interleave(heads[0] // heads[1], 1) for t in exact[1:])
    scores = exact[0] @ k.mT / width**0.5 + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(~torch.ones(queries, keys).bool().tril(), -torch.inf)
    weights = torch._safe_softmax(scores, -1)  # A query that sees no key gives zeros.
    assert out.stride() == torch.empty_like(q).stride()
    bound = torch.finfo(dtype).eps * (weights @ v.abs()) + 1e-7
    assert ((out - weights @ v).abs() <= bound).all()
    assert torch.allclose(logsumexp.double(), scores.logsumexp(-1).nan_to_num(neginf=0), atol=1e-4)

    seed = torch.randn(out.shape).to(dtype)
    found = torch.autograd.grad(out, inputs, seed)
    wanted = torch.autograd.grad(weights @ v, exact, seed.double())
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.transpose(1, 2).is_contiguous()  # As compiled code expects.
        # Where one key has all the weight, the gradient is what two terms of size 1 cancel to.
        assert (ours - theirs).norm() <= torch.finfo(dtype).eps * (theirs.norm() + seed.norm())


@pytest.mark.parametrize("queries", [1, 70])
def test_attention_passes_nan_on_and_keeps_a_huge_mask_finite(queries, low):
    q, k, v = (torch.randn(1, 2, count, 16).to(low) for count in (queries, 200, 200))
    k[0, 1, 150, 3] = torch.nan
    mask = torch.full((queries, 200), torch.finfo(torch.float32).min)
    out = F.scaled_dot_product_attention(q.requires_grad_(), k, v, mask)
    out.sum().backward()
    assert q.grad[0, 1].isnan().all()
    assert q.grad[0, 0].isfinite().all()
    assert out[0, 1].isnan().all()
    assert torch.allclose(out[0, 0].float(), v[0, 0].float().mean(0), atol=2e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_lstm_layer():
    def layer(x, w_ih, w_hh, bias, state):
        sizes = {"mode": 2, "hidden_size": 8, "num_layers": 1, "batch_sizes": []}
        flags = dict.fromkeys(("reverse", "bidirectional", "batch_first"), False)
        return torch.mkldnn_rnn_layer(
            x, w_ih, w_hh, bias, bias, state, state, has_biases=True, train=True, **sizes, **flags
        )[0]

    shapes = [(5, 3, 8), (32, 8), (32, 8), (32,), (3, 8)]
    narrow = [(torch.randn(shape) / 2).bfloat16().requires_grad_() for shape in shapes]
    wide = [t.detach().float().requires_grad_() for t in narrow]
    got, want = layer(*narrow), layer(*wide)
    found = [got, *torch.autograd.grad(got, narrow, torch.ones_like(got))]
    wanted = [want, *torch.autograd.grad(want, wide, torch.ones_like(want))]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == BF16
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


@pytest.mark.parametrize(
    "op",
    [
        lambda x, w: x.softmax(-1),
        lambda x, w: x.log_softmax(2, dtype=torch.float32),
        lambda x, w: x.softmax(1),
        lambda x, w: F.layer_norm(x, w.shape, w, w, 1e-3),
        lambda x, w: F.rms_norm(x, w.shape, w),
    ],
)
def test_norms_and_softmax_of_large_inputs_give_the_bits_of_casting_by_hand(op, low):
    x, weight = torch.randn(3, 401, 1001).to(low).requires_grad_(), torch.randn(1001)
    want = op(x.float(), weight)
    with amp(low):
        got = op(x, weight)
        with torch.no_grad():
            assert torch.equal(op(x, weight), want)
    assert torch.equal(got, want)

    seed = torch.randn_like(want)

    def derivatives(out):
        (first,) = torch.autograd.grad(out, x, seed, retain_graph=True)
        (again,) = torch.autograd.grad(out, x, seed, create_graph=True)
        return first, *torch.autograd.grad(again.float().square().sum(), x)

    assert all(map(torch.equal, derivatives(got), derivatives(want)))


@pytest.mark.parametrize("trained", ["w", "b", "xwb"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_layer_norm_of_a_large_input_trains_without_an_fp32_copy(trained, create_graph, low):
    x, w, b = torch.randn(3, 401, 1001).to(low), torch.randn(1001), torch.randn(1001)
    sources = [{"x": x, "w": w, "b": b}[name].requires_grad_() for name in trained]
    with amp(low):
        got = F.layer_norm(x, w.shape, w, b)
    assert "WideningLayerNorm" in got.grad_fn.name()
    want, seed = F.layer_norm(x.float(), w.shape, w, b), torch.randn(x.shape)
    found, wanted = (
        torch.autograd.grad(out, sources, seed, create_graph=create_graph) for out in (got, want)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_gives_pytorchs_bits_for_every_input(approximate, low):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(low).view(256, 256)
    with stock():
        want = F.gelu(every, approximate=approximate)
    got = F.gelu(every.T, approximate=approximate).T
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
