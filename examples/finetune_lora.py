"""Fine-tunes a 4-bit SmolLM2 with peft's LoRA on this project's licence, and prints the losses."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import castwise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"


def finetune(steps: int = 16) -> list[float]:
    words = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt")
    batches = tokens.input_ids[0, :256].view(-1, 1, 128)

    torch.manual_seed(0)
    model = castwise.quantize(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    losses = []
    for step in range(steps):
        batch = batches[step % len(batches)]
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    castwise.install()
    print(" ".join(f"{loss:.3f}" for loss in finetune()[::2]))
