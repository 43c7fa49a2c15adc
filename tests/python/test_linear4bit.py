"""The 4-bit layer by itself."""

import copy
import io
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, amp, stock
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import castwise
from castwise.nn import Linear4bit

DTYPES = [BF16, FP16, FP32]


def assert_product(got, rows, weight, bias, dtype):
    """`got` is the exact product of operands rounded to `dtype`, rounded once."""
    rows, weight = (t.detach().to(dtype).double() for t in (rows, weight))
    bias = 0 if bias is None else bias.detach().to(dtype).double()
    want = rows @ weight.t() + bias
    terms = rows.abs() @ weight.abs().t() + abs(bias)
    # The int16 route's noise is relative to a row's outputs, not to each.
    size = want.abs() + want.square().mean(-1, keepdim=True).sqrt()
    assert got.shape == want.shape
    assert (
        (got.double() - want).abs() <= torch.finfo(dtype).eps * size + 2**-20 * terms + 1e-7
    ).all()
    assert torch.equal(got, got.to(dtype).to(got.dtype))


@settings(max_examples=150)
@given(
    m=st.integers(1, 17) | st.sampled_from([50, 300]),
    n=st.sampled_from([1, 2, 7, 16, 33, 96, 257]),
    k=st.sampled_from([1, 5, 32, 63, 64, 96, 160, 1056, 2048, 2501]),
    blocksize=st.sampled_from([32, 64, 128, 512, 4096]),
    quant_type=st.sampled_from(["nf4", "fp4"]),
    nested=st.booleans(),
    bias=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    input_dtype=st.sampled_from([FP32, None]),
    strided=st.booleans(),
)
def test_products_and_gradients_agree_with_fp64(
    m, n, k, blocksize, quant_type, nested, bias, dtype, input_dtype, strided
):
    torch.manual_seed(m + n + k)
    layer = Linear4bit(k, n, bias, dtype, nested, quant_type, blocksize=blocksize)
    x = (torch.randn(k, m).t() if strided else torch.randn(m, k)).to(input_dtype or dtype)
    y = layer(x.requires_grad_())
    assert_product(y, x, layer.dequantize(), layer.bias, dtype)
    seed = torch.randn_like(y)
    y.backward(seed)
    assert_product(x.grad, seed, layer.dequantize().t(), None, dtype)
    if bias:
        torch.testing.assert_close(layer.bias.grad, seed.float().sum(0))


def test_one_hot_rows_read_the_weight_back_exactly(low):
    """The int16 route takes these in fp32."""
    layer = Linear4bit(192, 500, False, low, quant_type="nf4")
    assert torch.equal(layer(torch.eye(192)), layer.dequantize(low).t().float())
    dense = torch.randn(500, 192)
    dense[:40] = torch.eye(192)[:40]
    layer = Linear4bit(192, 500, False, low, False, "nf4")
    layer.load_state_dict({"weight": dense})
    x = torch.randn(100, 192).to(low)
    assert torch.equal(layer(x)[:, :40], x[:, :40])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (700, 413)])
def test_the_path_in_aten_ops_agrees_with_the_kernel(nested, shape):
    layer = Linear4bit(*shape, compress_statistics=nested, blocksize=128)
    dense = layer.dequantize()
    assert torch.equal(layer.dequantize(torch.float64), dense.double())
    x = torch.randn(2, 3, shape[0], dtype=torch.float64, requires_grad=True)
    want = functional.linear(x, dense.double(), layer.bias.double())
    with amp():
        got = layer(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


def test_second_derivatives():
    layer = Linear4bit(5, 3).double()
    assert torch.autograd.gradgradcheck(layer, torch.randn(2, 5).double().requires_grad_())


@pytest.mark.parametrize(
    ("given_dtype", "region", "input_dtype"),
    list(itertools.product([None, *DTYPES], [None, BF16, FP16], DTYPES)),
)
def test_dtypes(given_dtype, region, input_dtype, device):
    layer = Linear4bit(64, 48, compute_dtype=given_dtype).to(device)
    layer(torch.ones(64, device=device))  # An earlier call decides nothing.
    x = torch.randn(5, 64, device=device).to(input_dtype)
    with torch.autocast(device, dtype=region, enabled=region is not None):
        y = layer(x)
    compute = given_dtype or region or input_dtype
    assert y.dtype == (compute if region else input_dtype)
    assert layer.bias.dtype == FP32
    wide = FP32 if compute == FP32 else y.dtype
    want = functional.linear(
        *(t.to(compute).double() for t in (x, layer.dequantize(), layer.bias))
    ).to(compute)
    eps = max(torch.finfo(dtype).eps for dtype in (compute, y.dtype))
    torch.testing.assert_close(y.to(wide), want.to(wide), rtol=2 * eps, atol=8 * eps)


def test_fp32_input_is_multiplied_in_the_given_bf16_with_no_cast():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, args[10]))
            return func(*args, **(kwargs or {}))

    layer, seen = Linear4bit(64, 1, False, BF16, False, "nf4"), []
    layer.load_state_dict({"weight": torch.ones(1, 64)})
    x = torch.tensor([1 + 2**-10, -1] * 32)  # In fp32 the sum is 2^-5.
    with torch.no_grad(), Recorder():
        y = layer(x)
    assert (y.item(), y.dtype) == (0, FP32)
    assert seen == [(torch.ops.castwise.linear_4bit.default, BF16)]


def test_it_follows_a_region_without_install():
    with stock(), amp(FP16):
        assert Linear4bit(8, 8)(torch.ones(8)).dtype == FP16


def test_a_layer_that_was_first_called_in_inference_mode_trains():
    layer, x = Linear4bit(8, 8), torch.ones(8, requires_grad=True)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0))


def test_backward_keeps_no_dense_weight():
    layer, saved = Linear4bit(512, 512).to("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(torch.randn(4, 512, requires_grad=True))
    assert 512 * 512 / 2 < sum(t.nbytes for t in saved) < 512 * 512 * 0.55


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (8,), (2, 1, 3, 8), (1, 1, 8)])
def test_batch_shapes(shape):
    layer, x = Linear4bit(8, 3), torch.randn(shape, requires_grad=True)
    y = layer(x)
    torch.testing.assert_close(y, functional.linear(x, layer.dequantize(), layer.bias))
    y.sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0).expand(shape))


@pytest.mark.parametrize("storage", [torch.uint8, BF16, FP32])
@pytest.mark.parametrize("nested", [False, True])
def test_conversions_and_copies_leave_the_weight_alone(storage, nested):
    model = nn.Sequential(Linear4bit(33, 7, True, None, nested, quant_storage=storage))
    dense = model[0].dequantize()
    model.half().to(BF16).double().type(FP16).share_memory()
    assert model[0].bias.dtype == FP16
    castwise.keep_fp32(model, "0")
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(each[0].dequantize(), dense)
        assert (each[0].weight.dtype, each[0].weight.requires_grad) == (storage, False)


def test_every_way_to_give_it_a_weight():
    dense = torch.randn(6, 64)
    layers = [Linear4bit(64, 6, False, quant_type="nf4") for _ in range(4)]
    layers.append(Linear4bit(64, 6, False, quant_type="nf4", device="meta"))
    layers[0].load_state_dict({"weight": dense})
    layers[1].weight.copy_(dense)
    layers[2].to("cpu").weight = nn.Parameter(dense)
    layers[3].to("cpu").weight.data = dense
    layers[4].load_state_dict(layers[0].state_dict(), assign=True)
    want = layers[0].dequantize()
    assert (want - dense).norm() < 0.12 * dense.norm()
    assert all(torch.equal(layer.dequantize(), want) for layer in layers)


@pytest.mark.parametrize("quantised", [False, True])
def test_compile_and_export(quantised):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Linear4bit(64, 32)

        def forward(self, x):
            with amp():
                return self.layer(x)

    model = Model().to("cpu") if quantised else Model()
    x = torch.randn(3, 64, requires_grad=True)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    want = model(x)
    assert compiled.dtype == BF16
    assert torch.equal(compiled, want)
    assert torch.equal(program.module()(x[:2]), want[:2])
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (compiled, want)))


def test_the_op_passes_opcheck():
    x, layer = torch.randn(3, 64, requires_grad=True), Linear4bit(64, 32)
    arguments = (*layer._quantised(), x, layer.bias)
    results = torch.library.opcheck(torch.ops.castwise.linear_4bit.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_fake_cuda_tensors():
    with FakeTensorMode(), torch.no_grad():
        parts = torch.ops.castwise.quantize_4bit(
            torch.empty(8, 64, device="cuda"), 64, "nf4", True, torch.uint8
        )
        x = torch.empty(3, 64, device="cuda")
        y = torch.ops.castwise.linear_4bit(*parts, (8, 64), 64, "nf4", x)
    assert (y.shape, y.device.type) == ((3, 8), "cuda")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear4bit(8, 8, quant_type="int4"), 'quant_type is "int4"'),
        (lambda: Linear4bit(8, 8, blocksize=48), "blocksize is 48"),
        (lambda: Linear4bit(8, 8, compute_dtype="bf16"), "compute_dtype must be"),
        (lambda: Linear4bit(8, 8)(torch.ones(2, 7)), r"shape \[2, 7\].* must be 8"),
        (lambda: Linear4bit(8, 8)(torch.ones(8).long()), "input is Long"),
        (lambda: Linear4bit(8, 8)(torch.ones(8, device="meta")), "input is on meta"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=f"Linear4bit: .*{message}"):
        call()


def test_inf_and_nan_in_the_input_stay_in_their_rows():
    layer, x = Linear4bit(128, 300, compute_dtype=BF16), torch.randn(70, 128)
    x[1, 3], x[2, 5] = math.inf, math.nan
    for rows in (4, 70):
        finite = layer(x[:rows]).isfinite()
        assert not finite[1:3].any()
        assert finite[0].all()
        assert finite[3:].all()
