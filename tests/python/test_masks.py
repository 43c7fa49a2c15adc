"""A finite mask stays finite."""

import pytest
import torch
import torch.nn.functional as F
from support import FP16, FP32, amp, run_like_fp32
from torch._subclasses import FakeTensorMode

from castwise._spy import region_on_any_device

# The last row is wholly masked, so an infinite mask would give NaN there.
MASKED = torch.ones(4, 4).tril().bool()
EVERY_COLUMN = torch.arange(4)

FILLS = {
    "masked_fill": lambda s, v: s.masked_fill(MASKED, v),
    "masked_fill_": lambda s, v: s.masked_fill_(MASKED, v),
    "masked_fill with a tensor": lambda s, v: s.masked_fill(MASKED, torch.tensor(v)),
    "where": lambda s, v: torch.where(~MASKED, s, v),
    "where, fill first": lambda s, v: torch.where(MASKED, v, s),
    "where with a tensor": lambda s, v: torch.where(MASKED, torch.tensor(v), s),
    "setitem with a tensor": lambda s, v: s.index_put_([MASKED], torch.tensor(v)),
    "full_like": lambda s, v: torch.where(MASKED, torch.full_like(s, v), s),
    "new_full": lambda s, v: torch.where(MASKED, s.new_full((), v), s),
    "fill_": lambda s, v: torch.where(MASKED, s.detach().clone().fill_(v), s),
    "index_fill": lambda s, v: s.index_fill(0, torch.tensor([3]), v),
    "scatter": lambda s, v: s.scatter(1, EVERY_COLUMN[None], v),
    "pad": lambda s, v: F.pad(s, (0, 0, 0, 1), value=v),
    "clamp": lambda s, v: s.masked_fill(MASKED, -torch.inf).clamp(min=v),
    "nan_to_num": lambda s, v: s.masked_fill(MASKED, -torch.inf).nan_to_num(neginf=v),
}


@pytest.mark.parametrize("value", [-1e9, torch.finfo(FP32).min])
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_fills_saturate(fill, value, low):
    q = (torch.randn(4, 8) / 3).requires_grad_()
    run_like_fp32(lambda: fill(q @ q.T, value).softmax(-1), low, [q])


def test_an_infinite_fill_stays_infinite_and_one_for_fp32_stays_exact():
    with amp(FP16):
        assert torch.zeros(4, 4).half().masked_fill(MASKED, -torch.inf)[0, 0] == -torch.inf
        assert torch.zeros(4, 4).masked_fill(MASKED, -1e9)[0, 0] == -1e9
        assert torch.full_like(torch.zeros(1).half(), -1e9, dtype=FP32) == -1e9


def test_an_added_mask_leaves_room_for_the_score(low):
    mask = torch.tensor([torch.finfo(FP32).min, -torch.inf, 0])
    with amp(low):
        scores = torch.baddbmm(mask, torch.full((1, 1, 1), -100.0), torch.full((1, 1, 3), 100.0))
    assert scores.dtype == low
    assert scores.isinf().flatten().tolist() == [False, True, False]
    assert scores[0, 0, 0] < -30000


def test_an_attention_mask_stays_finite(low):
    q, mask = torch.randn(1, 1, 4, 8), torch.zeros(4, 4).masked_fill(MASKED, torch.finfo(FP32).min)
    got = run_like_fp32(lambda: F.scaled_dot_product_attention(q, q, q + 3, attn_mask=mask), low)
    assert got.dtype == low


def test_an_attention_mask_takes_the_querys_dtype_on_cuda():
    with FakeTensorMode(), region_on_any_device("cuda", FP16):
        q, mask = torch.empty(1, 1, 8, 8, device="cuda"), torch.empty(8, 8, device="cuda")
        assert F.scaled_dot_product_attention(q, q, q, attn_mask=mask).dtype == FP16
