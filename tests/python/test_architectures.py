"""Tiny builds of transformers architectures, forward and backward."""

import contextlib

import pytest
import torch
import transformers
from support import FP32, amp
from tiny_models import inputs_for, output_and_gradients, tiny_config

ARCHITECTURES = [
    *("bert", "deberta", "fnet", "xlnet", "yoso", "t5", "bart", "wav2vec2"),
    *("gpt2", "llama", "gemma2", "bloom", "falcon", "gpt_neox", "opt"),
    *("mixtral", "qwen3_next", "mamba", "vit", "beit", "swinv2", "convnext", "resnet"),
]
OVERRIDES = {
    "swinv2": {
        "embed_dim": 32,
        "hidden_size": 64,
        "window_size": 4,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "num_layers": 2,
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_runs_with_fp32_and_16_bit_weights(kind, low):
    model = transformers.AutoModel.from_config(tiny_config(kind, **OVERRIDES.get(kind, {}))).eval()
    inputs = inputs_for(model)
    want, wanted = output_and_gradients(model, inputs, contextlib.nullcontext())
    for weights in (FP32, low):
        got, found = output_and_gradients(model.to(weights), inputs, amp(low))
        assert (got - want).norm() <= 0.05 * want.norm()
        assert len(found) == len(wanted)
        assert all(torch.isfinite(gradient).all() for gradient in found)
