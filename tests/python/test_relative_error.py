import math

import pytest
import torch

from castwise._tensors import relative_error, worst_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_it_is_the_ratio_of_two_norms(dtype):
    want = torch.randn(301, 257, dtype=torch.float64)
    got = (want.T + 0.01).to(dtype).contiguous().T.requires_grad_()
    exact = ((got - want).norm() / want.norm()).item()
    assert relative_error([got], [want]) == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, -65504, 7], [4, -math.inf, math.nan], 0.25),
        ([1, math.nan], [1, 1], math.inf),
        ([1, math.inf], [1, 1], math.inf),
        ([1, 1], [1], math.inf),
        ([3e-30], [4e-30], 0.25),
        ([3e30], [4e30], 0.25),
        ([0], [0], 0),
        ([1e-9], [0], 1),
        ([], [], 0),
    ],
)
def test_masks_overflows_and_extremes(got, want, error):
    got, want = (torch.tensor(values, dtype=torch.float32) for values in (got, want))
    assert relative_error([got], [want]) == pytest.approx(error)


def test_a_large_output_hides_a_small_one_only_when_they_are_pooled():
    large, small = torch.full([1], 1000.0), torch.ones(1)
    assert relative_error([large, 2 * small], [large, small]) == pytest.approx(1e-3)
    assert worst_error([large, 2 * small], [large, small]) == 1
    assert (worst_error([], []), worst_error([], [small])) == (0, math.inf)
