"""The cast passes, on random graphs and on each pattern that they promise to clean up."""

import contextlib
import copy
import random
from operator import getitem

import pytest
import torch
from support import BF16, FP16, FP32
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from castwise._graph import passes

aten = torch.ops.aten


class Builder:
    """Runs each op as it adds it, so that it adds only what is valid."""

    def __init__(self, inputs, weights=()):
        self.graph, self.given = fx.Graph(), [*inputs, *weights]
        self.ends = [self.graph.placeholder(f"x{i}") for i in range(len(self.given))]
        self.weights = self.ends[len(inputs) :]
        self.values = dict(zip(self.ends, copy.deepcopy(self.given), strict=True))

    def __call__(self, op, *args, **kwargs):
        value = op(*fx.map_arg(args, self.values.get), **kwargs)
        node = self.graph.call_function(op, args, kwargs)
        self.values[node] = value
        return node

    def cast(self, node, dtype):
        return self(aten.to.dtype, node, dtype)

    def optimize(self, *results):
        """Checks that nothing changes, and returns the number of casts before and after."""
        self.graph.output(results)
        module = fx.GraphModule({}, self.graph)
        want = self.observe(module)
        with FakeTensorMode() as mode:
            fakes = [mode.from_tensor(t) for t in self.given]
            FakeTensorProp(module, mode).propagate_dont_convert_inputs(*fakes)
            before = passes.count_casts(module)
            passes.optimize(module, self.weights, {})
        self.given = [t.to(n.meta["val"].dtype) for t, n in zip(self.given, self.ends, strict=True)]
        torch.testing.assert_close(self.observe(module), want, rtol=0, atol=0, equal_nan=True)
        return before, passes.count_casts(module)

    def observe(self, module):
        """The results of two calls, after the caller has written to each of them in turn."""
        given, seen = copy.deepcopy(self.given), []
        for _ in range(2):
            results = module(*given)
            for step, result in enumerate(results):
                if 0 not in result.stride():
                    result.add_(step + 1)
            seen += copy.deepcopy([*results, *given[: len(given) - len(self.weights)]])
        return seen


def random_step(build, draw, nodes):
    def pick():
        return nodes[-1 - min(int(draw.expovariate(0.5)), len(nodes) - 1)]

    x, dtype = pick(), draw.choice([BF16, FP16, FP16, FP32, FP32, torch.float64])
    return draw.choice(
        [
            *[lambda: build.cast(x, dtype)] * 6,
            *[lambda: build.cast(x, FP16)] * 3,
            lambda: build(aten._to_copy.default, x, dtype=dtype),
            lambda: build(aten.t.default, x),
            lambda: build(aten.view.default, x, [-1, 4]),
            lambda: build(aten.reshape.default, x, [4, -1]),
            lambda: build(aten.slice.Tensor, x, draw.randrange(2), 0, 2),
            lambda: build(aten.expand.default, build(aten.select.int, x, 0, 0), [4, -1]),
            lambda: build(aten.clone.default, x),
            lambda: build(aten.contiguous.default, x),
            lambda: build(aten.type_as.default, x, pick()),
            lambda: build(getitem, build(aten.chunk.default, x, 2), 1),
            *[lambda: build(aten.cat.default, [x, pick()], draw.randrange(2))] * 3,
            lambda: build(aten.mul.Tensor, x, 1.001),
            lambda: build(aten.add.Tensor, x, pick()),
            lambda: build(aten.mul_.Tensor, x, 1.37),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_keep_their_results_and_gain_no_cast(seed):
    draw, removed = random.Random(seed), 0
    for _ in range(200):
        build = Builder([torch.randn(4, 4), torch.randn(4, 4).half()], [torch.randn(4, 4)])
        nodes = draw.sample(build.ends, 3)
        for _ in range(draw.randrange(2, 20)):
            with contextlib.suppress(RuntimeError, IndexError):  # The shapes do not fit.
                nodes.append(random_step(build, draw, nodes))
        results = [nodes[-1], *draw.choices(nodes, k=draw.randrange(3))]
        results = [r if draw.random() < 0.4 else build(aten.neg.default, r) for r in results]
        before, after = build.optimize(*results)
        assert after <= before
        removed += before - after
    assert removed > 200


def used(build, *nodes):
    return [build(aten.neg.default, node) for node in nodes]


def test_round_trips():
    for first, second, left in [(FP16, FP32, 0), (FP32, FP16, 2), (FP16, BF16, 2)]:
        build = Builder([torch.randn(4).to(first)])
        result = build.cast(build.cast(build.ends[0], second), first)
        assert build.optimize(*used(build, result)) == (2, left)


def test_repeated_casts_share_one_until_a_write():
    build = Builder([torch.randn(4)])
    casts = [build.cast(build.ends[0], FP16) for _ in range(2)]
    build(aten.mul_.Tensor, build.ends[0], 2)
    casts += [build.cast(build.ends[0], FP16) for _ in range(2)]
    assert build.optimize(*used(build, *casts)) == (4, 2)


def test_a_rotated_part_joins_the_rest_with_one_cast():
    build = Builder([torch.randn(4, 8).half(), torch.randn(4, 2)])
    rest = build.cast(build(aten.slice.Tensor, build.ends[0], 1, 2, 8), FP32)
    joined = build(aten.cat.default, [build.ends[1], rest], 1)
    result = build.cast(build(aten.t.default, joined), FP16)
    assert build.optimize(*used(build, result)) == (2, 1)
    assert joined.meta["val"].dtype == FP16


@pytest.mark.parametrize("also_wide", [False, True])
def test_a_weight_is_stored_low_only_if_every_use_lowers_it(also_wide):
    build = Builder([], [torch.randn(6, 4)])
    pieces = build(aten.chunk.default, build.ends[0], 3)
    casts = [build.cast(build(aten.t.default, build(getitem, pieces, i)), BF16) for i in range(3)]
    counts = build.optimize(*used(build, *casts, *build.ends[:also_wide]))
    assert (counts, build.given[0].dtype) == (((3, 3), FP32) if also_wide else ((3, 0), BF16))
