"""The models, with example inputs, on which convert.py and explain.py measure."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

Example = tuple[nn.Module, dict[str, torch.Tensor]]
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())


def pretrained(name: str, kind: str = "AutoModel", **options: Any) -> Example:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    inputs = {"input_ids": ids[:, :128].clone(), "attention_mask": (torch.arange(128) < 120)[None]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :32].clone()
    return model, inputs


def litgpt_llama() -> Example:
    import litgpt

    config = litgpt.Config.from_name(
        "Llama-2-7b-hf", n_layer=6, n_embd=768, n_head=12, n_query_groups=12, intermediate_size=2048
    )
    return litgpt.GPT(config).eval(), {"idx": torch.randint(32000, (1, 128))}


MODELS: dict[str, Callable[[], Example]] = {
    "BERT-base": lambda: pretrained("google-bert/bert-base-uncased"),
    "GPT-2": lambda: pretrained("openai-community/gpt2", "AutoModelForCausalLM", use_cache=False),
    "T5-small": lambda: pretrained("google-t5/t5-small", "AutoModelForSeq2SeqLM", use_cache=False),
    "ResNet-50": lambda: pretrained("microsoft/resnet-50", "AutoModelForImageClassification"),
    "ViT-base": lambda: pretrained(
        "google/vit-base-patch16-224", "AutoModelForImageClassification"
    ),
    "LitGPT Llama-2, 6 x 768, random": litgpt_llama,
}


def examples(only: list[str] | None) -> Iterator[tuple[str, Example]]:
    for label, build in MODELS.items():
        if not only or any(word in label for word in only):
            torch.manual_seed(0)
            yield label, build()
