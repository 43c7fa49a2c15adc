"""Products on data with structure, element by element. The C++ tests cover each instruction set.

All are large enough for the int16 route.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import BF16, amp, pretrained
from torch.utils.checkpoint import checkpoint

import castwise


def as_convolution(a, b):
    return F.conv1d(a.T[None], b.T[..., None])[0].T


# Each computes a @ b.
FORMS = {
    "mm": torch.mm,
    "turned": lambda a, b: (b.T @ a.T).T,
    "bmm": lambda a, b: (a.expand(2, -1, -1) @ b.expand(2, -1, -1))[1],
    "linear": lambda a, b: F.linear(a, b.T),
    "addmm": lambda a, b: torch.addmm(b.new_zeros(b.shape[1]), a, b),
    "convolution": as_convolution,
}
each_form = pytest.mark.parametrize("multiply", FORMS.values(), ids=FORMS)


def summed_probabilities():
    logits = 4 * torch.randn(256, 1000) + 25 * F.one_hot(torch.randint(1000, (256,)), 1000)
    return logits.softmax(1), F.one_hot(torch.arange(1000) // 25).float()


def sinkhorn_step():
    grid = torch.linspace(0, 1, 128)
    scalings = (-((grid - torch.rand(256, 1)) ** 2) / 0.02).exp() + 1e-6
    return scalings, (-((grid[:, None] - grid) ** 2) / 0.01).exp()


def mel_spectrogram():
    time = torch.arange(48000) / 16000
    wave = torch.sin(2 * torch.pi * 220 * time) + 1e-4 * torch.randn(48000)
    power = (
        torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2
    )
    centres = torch.linspace(2, 198, 80)
    return power.T, (1 - (torch.arange(201)[:, None] - centres).abs() / 3).relu()


def hmm_step():
    return (8 * torch.randn(64, 300)).softmax(1), (8 * torch.randn(300, 300)).softmax(1)


def features_in_different_units():
    units = torch.logspace(-15, 15, 300)[torch.randperm(300)]
    return torch.randn(64, 300) * units, torch.randn(300, 128) / units[:, None]


def sparse_features_on_small_weights():
    is_small = torch.rand(300) < 0.05
    weight = torch.randn(300, 128) * torch.where(is_small, 1e-4, 1)[:, None]
    return torch.randn(64, 300) * is_small, weight


@each_form
@pytest.mark.parametrize(
    "operands",
    [
        summed_probabilities,
        sinkhorn_step,
        mel_spectrogram,
        hmm_step,
        features_in_different_units,
        sparse_features_on_small_weights,
    ],
)
def test_each_output_is_accurate_against_its_own_terms(operands, multiply):
    a, b = (t.to(BF16).float().requires_grad_() for t in operands())
    with amp():
        got = multiply(a, b)
    seed = (4 * torch.randn(got.shape)).exp().to(BF16)
    of_a, of_b = torch.autograd.grad(got, (a, b), seed)
    for found, left, right in [(got, a, b), (of_a, seed, b.T), (of_b, a.T, seed)]:
        left, right = left.double(), right.double()
        assert ((found - left @ right).abs() <= 2**-7 * (left.abs() @ right.abs()) + 2**-120).all()


@each_form
def test_a_row_does_not_depend_on_the_other_rows(multiply):
    x, weight = torch.randn(64, 256), torch.randn(256, 256)
    weight[7, :100] = 0
    other = x.clone()
    other[8:, 7] = 1000
    other[20:] = other[20:].relu()
    with amp():
        assert torch.equal(multiply(x, weight)[:8], multiply(other, weight)[:8])


@each_form
@pytest.mark.parametrize("order", [torch.arange, torch.randperm])
def test_a_masked_weight_hides_the_future(multiply, order):
    times = order(256)
    weight = torch.randn(256, 256) * (times[:, None] <= torch.arange(256))
    x = torch.randn(64, 256)
    other = torch.where(times < 100, x, 30 * torch.randn(64, 256))
    with amp():
        assert torch.equal(multiply(x, weight)[:, :100], multiply(other, weight)[:, :100])


def test_gpt2s_past_does_not_depend_on_its_future():
    model = pretrained(transformers.AutoModel, "distilbert/distilgpt2", attn_implementation="eager")
    tokens = torch.randint(50000, (1, 192))
    other = torch.cat([tokens[:, :64], torch.randint(50000, (1, 128))], 1)
    with amp(), torch.inference_mode():
        assert torch.equal(model(tokens)[0][:, :64], model(other)[0][:, :64])


@pytest.mark.parametrize("shift", [-1, 2.5, 99])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_gram_matrix_is_symmetric(shift, requires_grad):
    """All rows have zeros, or some, or none."""
    x = torch.randn(256, 256) ** 3
    x = (x * (torch.randn(256, 256) < shift)).requires_grad_(requires_grad)
    with amp():
        gram = x @ x.T
    assert torch.equal(gram, gram.T)


def test_a_checkpoint_recomputes_the_same_bits():
    mask, values = torch.randn(256, 256).tril(), torch.randn(256, 64, requires_grad=True)

    def mix(values):
        return (mask @ values).square()

    with amp():
        outputs = mix(values), checkpoint(mix, values, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(out.sum(), values)[0] for out in outputs))


@pytest.mark.parametrize("form", ["linear", "addmm", "convolution"])
@pytest.mark.parametrize("cast_by_hand", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_layer_after_a_relu_stays_in_int16(form, cast_by_hand, grad_mode):
    x, weight = torch.randn(128, 512).relu(), torch.randn(512, 256, requires_grad=True)
    before = castwise._C.int16_work()
    with amp(enabled=not cast_by_hand), grad_mode():
        FORMS[form](*(t.to(BF16) if cast_by_hand else t for t in (x, weight)))
    tried, in_fp32 = (b - a for a, b in zip(before, castwise._C.int16_work(), strict=True))
    if not tried:
        pytest.skip("this CPU has no use for the int16 route")
    assert in_fp32 == 0
