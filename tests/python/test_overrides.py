"""castwise.register and castwise.rule."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, FP16, FP32, CastCounter, amp, stock
from torch import nn

import castwise


@torch.library.custom_op("castwise_test::attend", mutates_args=["total"])
def attend(
    q: torch.Tensor,
    keys: list[torch.Tensor],
    bias: torch.Tensor | None,
    weights: torch.Tensor,
    total: torch.Tensor,
    scale: float = 1.0,
) -> list[torch.Tensor]:
    """Returns an empty tensor of the dtype of each argument."""
    total += 1
    return [t.new_empty(0) for t in (q, *keys, bias, weights, total) if t is not None]


def dtypes_seen(*dtypes):
    q, key, bias, weights, total = (torch.zeros(2, dtype=dtype) for dtype in dtypes)
    with amp():
        seen = [t.dtype for t in attend(q, [key], bias, weights=weights, total=total)]
    assert total.tolist() == [1, 1]
    return seen


@pytest.mark.parametrize(
    ("rule", "want"),
    [
        ("lower", [BF16, BF16, BF16, torch.float64, FP16]),
        ("fp32", [FP32, FP32, FP32, torch.float64, FP16]),
        ("widest", [FP32, FP32, FP32, torch.float64, FP16]),
        ("follow", [FP16, FP16, FP16, torch.float64, FP16]),
        ("keep", [FP32, FP16, BF16, torch.float64, FP16]),
    ],
)
def test_each_rule_on_a_custom_op(rule, want):
    with castwise.register(attend, rule):
        assert castwise.rule("castwise_test::attend") == rule
        assert dtypes_seen(FP32, FP16, BF16, torch.float64, FP16) == want


def test_args_picks_what_is_cast_and_needs_no_install():
    with stock(), castwise.register("castwise_test::attend", "lower", args=["q", "keys"]):
        assert dtypes_seen(*[FP32] * 5) == [BF16, BF16, FP32, FP32, FP32]
        assert not castwise.is_installed()
    assert dtypes_seen(*[FP32] * 5) == [FP32] * 5


def test_a_custom_op_uses_the_weight_cache():
    weight = nn.Parameter(torch.randn(4))
    with castwise.register(attend, "lower"), amp(), torch.no_grad(), CastCounter(weight) as casts:
        for _ in range(3):
            attend(weight, [], None, torch.ones(1), torch.ones(1))
    assert casts.count == 1


@pytest.mark.parametrize(
    "op",
    [
        "aten::layer_norm",
        "aten::layer_norm.default",
        torch.ops.aten.layer_norm,
        torch.ops.aten.layer_norm.default,
    ],
)
def test_a_norm_can_keep_the_low_dtype(op):
    norm, x = nn.LayerNorm(8), torch.randn(2, 8).bfloat16()
    with amp():
        with castwise.register(op, "follow"):
            assert (castwise.rule(op), norm(x).dtype) == ("follow", BF16)
        assert (castwise.rule(op), norm(x).dtype) == ("fp32", FP32)


def test_the_latest_rule_wins_and_handles_come_off_in_any_order():
    first = castwise.register("aten::gelu", "fp32")
    second = castwise.register("aten::gelu", "lower")
    with amp():
        assert F.gelu(torch.ones(1).half()).dtype == BF16
        first.remove()
        assert F.gelu(torch.ones(1).half()).dtype == BF16
        second.remove()
        second.remove()
        assert F.gelu(torch.ones(1).half()).dtype == FP16


def test_a_rule_outlives_uninstall_and_then_gives_way_to_stock():
    x = torch.ones(2, 2)
    with castwise.register("aten::mm", "fp32") as handle, stock(), amp():
        assert x.mm(x).dtype == FP32
        handle.remove()
        assert x.mm(x).dtype == BF16


def test_a_bare_name_leaves_the_out_overload_alone():
    with castwise.register("aten::mm", "lower"), amp():
        out = torch.mm(torch.ones(2, 2), torch.ones(2, 2), out=torch.empty(2, 2))
    assert out.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("op", "want"),
    [
        ("aten::mm", "lower"),
        ("aten::mm.out", "follow"),
        ("aten::softmax", "fp32"),
        ("aten::dot", "widest"),
        ("aten::index_put_", "follow"),
        ("aten::mul_", "keep"),
        ("aten::exp_", "keep"),
        ("castwise_test::attend", "keep"),
    ],
)
def test_rule(op, want):
    assert castwise.rule(op) == want


@pytest.mark.parametrize(
    ("op", "rule", "args", "message"),
    [
        ("mm", "fp32", None, 'not of the form "namespace::op"'),
        ("aten::layernorm", "fp32", None, "no op aten::layernorm; aten has layer_norm"),
        ("nowhere::op", "fp32", None, "import or load the library"),
        ("aten::mm.inn", "fp32", None, 'no overload "inn"; it has default, .*out'),
        ("aten::mm", "half", None, "the rules are lower, fp32, widest, follow, keep"),
        (attend, "fp32", ["key"], 'no argument "key"; it has q, keys, bias, weights, total'),
        (attend, "fp32", ["scale"], 'no tensor argument "scale"'),
        (attend, "fp32", [], "args is empty"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(op, rule, args, message):
    before = castwise._C.fingerprint()
    with pytest.raises(ValueError, match=f"castwise.register: .*{message}"):
        castwise.register(op, rule, args=args)
    assert castwise._C.fingerprint() == before


def test_a_function_is_not_an_op():
    with pytest.raises(TypeError, match=r"torch\.ops\.aten\.mm"):
        castwise.register(torch.mm, "fp32")
