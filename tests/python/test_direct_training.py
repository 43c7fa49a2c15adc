"""Training does what stock autocast does, on both sides of the sizes at which shortcuts begin."""

import pytest
import torch
import torch.nn.functional as F
from support import amp, assert_near, peak_bytes, stock
from torch import nn

WRITES = {
    "in place": torch.no_grad()(lambda t: t.clamp_(-0.01, 0.01)),
    ".data": lambda t: t.data.normal_(),
    "DLPack": lambda t: torch.from_dlpack(t.detach()).zero_(),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@each_write
@pytest.mark.parametrize("width", [16, 512])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("layer", [F.linear, lambda x, w: torch.addmm(x[0], x, w), torch.matmul])
def test_a_weight_may_change_before_the_backward_pass(layer, is_trained, width, write):
    def gradients(change):
        torch.manual_seed(0)
        x = torch.randn(8, width, requires_grad=True)
        weight = torch.randn(width, width, requires_grad=is_trained)
        with amp():
            loss = layer(x, weight).float().square().sum()
        change(weight)
        return torch.autograd.grad(loss, [x, weight][: 1 + is_trained])

    assert all(map(torch.equal, gradients(write), gradients(id)))


def test_an_embedding_with_max_norm_may_be_tied_to_a_layer():
    def gradient():
        torch.manual_seed(0)
        table, tokens = nn.Embedding(1024, 256, max_norm=1), torch.arange(16)
        with amp():
            loss = sum(F.linear(table(tokens + step), table.weight).mean() for step in (0, 0))
        return torch.autograd.grad(loss, table.weight)[0]

    with stock():
        want = gradient()
    assert_near(gradient(), want)


@each_write
@pytest.mark.parametrize("rows", [8, 2048])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_layer_norms_input_may_change_before_the_backward_pass(rows, is_leaf, write):
    def gradients(change):
        torch.manual_seed(0)
        norm, source = nn.LayerNorm(512), torch.randn(rows, 512).bfloat16().requires_grad_()
        x = source if is_leaf else source * 2
        with amp():
            loss = (norm(x) * torch.randn(rows, 512)).sum()
        change(x)
        return torch.autograd.grad(loss, [source, norm.weight])

    assert all(map(torch.equal, gradients(write), gradients(id)))


def test_an_alias_of_a_layer_norms_input_stays_one():
    x = torch.randn(2048, 512, requires_grad=True).bfloat16()
    alias = x.detach().view(torch.int16).numpy()
    with amp():
        _graph = F.layer_norm(x, [512])
    x.data.zero_()
    assert not alias.any()


def test_a_large_layer_can_be_differentiated_twice():
    weight, x = torch.randn(400, 400, requires_grad=True), torch.randn(8, 400, requires_grad=True)

    def curvature(out):
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    with amp():
        out = F.linear(x, weight)
    assert_near(curvature(out), curvature(F.linear(x, weight)))


# A trained weight's several uses add their gradients up in fp32, where stock keeps 16 bits.
@pytest.mark.parametrize(("uses", "is_trained"), [(1, False), (4, False), (1, True)])
def test_large_layers_train_in_no_more_memory_than_stock(uses, is_trained):
    layers = [nn.Linear(512, 512).requires_grad_(is_trained) for _ in range(4)]
    model, x = nn.Sequential(*layers * uses), torch.randn(4, 512, requires_grad=True)

    def peak():
        model.zero_grad()
        x.grad = None
        return peak_bytes(lambda: amp()(model)(x).sum().backward())

    with stock():
        theirs = peak()
    assert peak() <= theirs


def test_a_layer_norm_keeps_no_second_copy_of_a_large_input():
    x = torch.randn(2048, 512).bfloat16().requires_grad_()

    def peak(depth):
        @amp()
        def forward():
            hidden = x
            for _ in range(depth):
                hidden = F.layer_norm(hidden.relu(), [512]).bfloat16()

        return peak_bytes(forward)

    # Each ReLU saves its output, as under stock autocast, and each norm two numbers a row.
    assert peak(6) - peak(2) <= 4 * (x.nbytes + 8 * len(x))
