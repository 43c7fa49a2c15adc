"""Fine-tunes DistilGPT-2 on this project's licence, in fp32, bf16 and fp16, and prints the losses.

Apart from `castwise.install()`, this is PyTorch's ordinary mixed-precision recipe.
"""

import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import castwise

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"
BATCH, LENGTH = 2, 64


def finetune(dtype: torch.dtype | None, steps: int = 20) -> list[float]:
    """Trains in a region of `dtype`, or in fp32 for None. Returns the loss of each step."""
    words = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt", verbose=False)
    batches = tokens.input_ids[0, : 4 * BATCH * LENGTH].view(-1, BATCH, LENGTH)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype == torch.float16)

    losses = []
    for step in range(steps):
        batch = batches[step % len(batches)]
        with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
            loss = model(batch, labels=batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    castwise.install()
    for name, dtype in {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}.items():
        start = time.perf_counter()
        curve = " ".join(f"{loss:.3f}" for loss in finetune(dtype)[::3])
        print(f"{name}: {curve}  ({time.perf_counter() - start:.0f} s)")
