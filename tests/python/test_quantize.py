"""castwise.quantize on whole models, and LoRA on the result."""

import copy
import math

import pytest
import torch
import transformers
from support import BF16, amp
from torch import nn

import castwise
from castwise.nn import Linear4bit

IDS = torch.arange(24).view(2, 12)


def gpt2():
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=99)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=99,
    )
    return transformers.LlamaForCausalLM(config).eval()


def quantised_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear4bit)]


@pytest.mark.parametrize(("build", "layers"), [(gpt2, 8), (llama, 14)])
def test_a_model_equals_its_dequantised_twin(build, layers):
    model = build()
    twin = copy.deepcopy(model)
    assert castwise.quantize(model) is model
    assert len(quantised_names(model)) == layers
    assert type(model.lm_head) is nn.Linear
    for name in quantised_names(model):
        dense = model.get_submodule(name).dequantize()
        twin.get_submodule(name).weight.data = dense.t() if build is gpt2 else dense
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits)


def test_ties_hooks_and_skips():
    names = ["a", "b", "head", "kept", "tied_to_kept"]
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in names})
    model["table"] = nn.Embedding(64, 64)
    model.b.weight, model.head.weight = model.a.weight, model.table.weight
    model.tied_to_kept.weight = model.kept.weight
    model.a.register_forward_hook(lambda *_: "hooked")
    castwise.quantize(model, skip="kept").to(BF16).load_state_dict(model.state_dict())
    assert quantised_names(model) == ["a", "b"]
    assert model.a.weight is model.b.weight
    assert model.head.weight is model.table.weight
    assert model.a(torch.ones(64)) == "hooked"


def test_pytorchs_encoder_in_eval_mode():
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True)
    model, x = castwise.quantize(nn.TransformerEncoder(layer, 2)), torch.randn(2, 5, 64)
    mask = torch.arange(5).expand(2, 5) > 3
    want = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=mask), want)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_bad_weight_is_named_and_nothing_changes(bad):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[2, 3] = bad
    with pytest.raises(ValueError, match='"1" holds inf or NaN'):
        castwise.quantize(model)
    with pytest.raises(ValueError, match='quant_type is "q4"'):
        castwise.quantize(model, "q4")
    with pytest.raises(ValueError, match='"2" matches no submodule'):
        castwise.quantize(model, skip=["2"])
    assert not quantised_names(model)
    with pytest.raises(RuntimeError, match=r'"1": .*holds inf or NaN'):
        nn.Sequential(Linear4bit(8, 8), Linear4bit(8, 8)).load_state_dict(model.state_dict())


def test_a_checkpoint_that_transformers_saved_loads_into_a_model_without_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    safetensors = pytest.importorskip("safetensors.torch")
    gpt2().save_pretrained(tmp_path / "dense")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "dense", quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "4bit")
    with torch.device("meta"):
        model = castwise.quantize(gpt2())
    state = safetensors.load_file(tmp_path / "4bit" / "model.safetensors")
    assert model.load_state_dict(state, strict=False, assign=True) == (["lm_head.weight"], [])
    model.tie_weights()
    assert torch.equal(model(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(("build", "safe_merge"), [(gpt2, False), (llama, True)])
def test_lora_trains_and_merges(build, safe_merge):
    peft = pytest.importorskip("peft")
    model = castwise.quantize(build())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(12):
        with amp():
            losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.4
    name, adapter = next((n, m) for n, m in model.named_modules() if hasattr(m, "base_layer"))
    dense = adapter.base_layer.dequantize() + adapter.get_delta_weight("default")
    want = Linear4bit(*dense.shape[::-1], False, quant_type="nf4")
    want.load_state_dict({"weight": dense})
    merged = model.merge_and_unload(safe_merge=safe_merge)
    layer = merged.get_submodule(name.removeprefix("base_model.model."))
    assert torch.equal(layer.dequantize(), want.dequantize())
    assert merged(IDS, labels=IDS).loss < losses[0] - 0.4
