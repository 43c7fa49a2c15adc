"""Generates text with SmolLM2 in fp32, in castwise's 4 bits and in bitsandbytes', and compares."""

import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

import castwise

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
TOKENS = 40


def load(**options: object) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(MODEL, **options)


def load_bitsandbytes() -> PreTrainedModel:
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return load(dtype=torch.bfloat16, quantization_config=config, device_map="cpu")


@torch.inference_mode()
def report(name: str, model: PreTrainedModel) -> None:
    size = sum(t.nbytes for t in {t.data_ptr(): t for t in model.state_dict().values()}.values())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer(" ".join(TEXT.read_text().split()), return_tensors="pt").input_ids[:, :512]
    perplexity = model(text, labels=text).loss.exp()

    prompt = tokenizer("Mixed precision is", return_tensors="pt")
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        ids = model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        seconds.append(time.perf_counter() - start)
    speed = TOKENS / sorted(seconds)[1]
    print(f"{name}: {speed:.1f} tokens/s, {size / 1e6:.0f} MB, perplexity {perplexity:.3f}")
    print(f"  {tokenizer.decode(ids[0])!r}")


if __name__ == "__main__":
    report("fp32", load(dtype=torch.float32))
    report("bitsandbytes", load_bitsandbytes())
    castwise.install()
    report("bitsandbytes on castwise", load_bitsandbytes())
    report("castwise.quantize", castwise.quantize(load(dtype=torch.bfloat16)))
