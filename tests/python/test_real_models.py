"""Pretrained models from the hub."""

import runpy
from pathlib import Path

import torch
import transformers
from support import amp, pretrained, stock

from castwise._tensors import relative_error

ROOT = Path(__file__).parents[2]


def test_bert_is_as_accurate_as_under_stock_autocast(low):
    name = "google-bert/bert-base-uncased"
    model = pretrained(transformers.AutoModel, name)
    text = (ROOT / "LICENSE").read_text()
    tokens = pretrained(transformers.AutoTokenizer, name)(text, return_tensors="pt", verbose=False)
    batch = tokens.input_ids[:, :512].view(8, 64)

    def median_error():
        """Over tokens. BERT amplifies a few tokens' errors at random, under any engine."""
        with amp(low):
            errors = (model(batch)[0] - want).norm(dim=-1) / want.norm(dim=-1)
        return errors.median()

    with torch.inference_mode():
        want = model(batch)[0]
        with stock():
            theirs = median_error()
        assert median_error() <= 1.1 * theirs


def test_generation_picks_the_tokens_of_fp32():
    model = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    want = model.generate(prompt, **options)
    with amp(torch.float16):
        assert torch.equal(model.generate(prompt, **options), want)


def test_fine_tuning_follows_the_fp32_loss_curve(low):
    example = runpy.run_path(str(ROOT / "examples" / "finetune.py"))
    pretrained(transformers.AutoConfig, example["MODEL"])
    want, got = (torch.tensor(example["finetune"](dtype, steps=5)) for dtype in (None, low))
    assert want[-1] < want[0]
    assert relative_error([got], [want]) < 0.01
