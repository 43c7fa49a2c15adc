"""Every tracer sees eager mode's dtypes in LitGPT's Llama 2."""

import pytest
import torch
from support import FP32, amp, assert_near, run_python
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import castwise
from castwise._graph.passes import count_casts

litgpt = pytest.importorskip("litgpt")
aten = torch.ops.aten
IDS = torch.arange(16).view(2, 8)


class InRegion(nn.Module):
    def __init__(self, dtype, rotary_percentage=1.0):
        super().__init__()
        sizes = {"n_embd": 32, "n_head": 4, "n_query_groups": 4, "intermediate_size": 48}
        config = litgpt.Config.from_name(
            "Llama-2-7b-hf",
            n_layer=1,
            block_size=8,
            vocab_size=64,
            rotary_percentage=rotary_percentage,
            **sizes,
        )
        self.model, self.dtype = litgpt.GPT(config), dtype

    def forward(self, ids):
        with amp(self.dtype):
            return self.model(ids)


def qkv_dtypes(module):
    graphs = [m.graph for m in module.modules() if isinstance(m, torch.fx.GraphModule)]
    values = [n.meta.get("val", n.meta.get("example_value")) for g in graphs for n in g.nodes]
    return {v.dtype for v in values if getattr(v, "shape", None) == (2, 8, 96)}


def test_compile_has_eagers_bits_in_both_directions_and_no_graph_break(low):
    model, graphs = InRegion(low), []

    def backend(module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    got, want = torch.compile(model, backend=backend, fullgraph=True)(IDS), model(IDS)
    assert [qkv_dtypes(graph) for graph in graphs] == [{low}]
    gradients = [torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (got, want)]
    torch.testing.assert_close((got, gradients[0]), (want, gradients[1]), rtol=0, atol=0)


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_a_trace_has_eagers_bits(tracer, low):
    model = InRegion(low)
    traced = (
        make_fx(model)(IDS) if tracer == "make_fx" else torch.export.export(model, (IDS,)).module()
    )
    assert qkv_dtypes(traced) == {low}
    assert torch.equal(traced(IDS), model(IDS))


@pytest.mark.parametrize("route", ["program", "module"])
def test_convert_leaves_no_widened_value_to_narrow_after_the_rotary_cat(route, low):
    eager = InRegion(low, rotary_percentage=0.5)
    if route == "program":
        converted = castwise.convert(torch.export.export(eager.model, (IDS,)), low)
    else:
        converted = castwise.convert(eager.model, low, args=(IDS,))
    assert_near(converted.module()(IDS), eager(IDS), 4 * torch.finfo(low).eps)
    joins = [
        n
        for n in converted.graph.find_nodes(op="call_function", target=aten.cat.default)
        if n.meta["val"].shape[-1] == 8
    ]
    assert [node.meta["val"].dtype for node in joins] == [low, low]
    assert count_casts(converted.graph_module) <= 8
    wide = [name for name, weight in converted.state_dict.items() if weight.dtype == FP32]
    assert all("norm" in name or "ln_f" in name or "wte" in name for name in wide)


def test_the_disk_cache_never_serves_a_graph_from_other_rules(tmp_path):
    program = """
        import os, sys
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.argv[1]
        import torch, castwise
        from torch._dynamo.utils import counters

        def run():
            torch._dynamo.reset()
            x = torch.ones(8, 8, dtype=torch.bfloat16)
            with torch.autocast("cpu"):
                return torch.compile(torch.mm)(x, x).dtype

        assert run() == run() == torch.bfloat16
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1
        with castwise.register("aten::mm", "fp32"):
            assert run() == torch.float32
        assert run() == torch.bfloat16
        assert counters["aot_autograd"]["autograd_cache_hit"] == 2
    """
    run_python(program, tmp_path)
