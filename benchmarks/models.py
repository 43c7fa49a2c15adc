"""Times pretrained models under fp32, stock autocast and castwise, and prints a Markdown table."""

from typing import Annotated

import typer

import castwise
from castwise.bench import measure, report, workloads
from castwise.bench.workloads import Task
from castwise.cli import Dtype

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The sizes are small because one training step under stock autocast can take minutes.
ROWS = {
    "BERT-base inference, 2 x 128 tokens": ("google-bert/bert-base-uncased", Task.INFER, 2, 128),
    "ViT-base inference, 1 image": ("google/vit-base-patch16-224", Task.INFER, 1, None),
    "Whisper-tiny encoder, 30 s": ("openai/whisper-tiny", Task.INFER, 1, None),
    "SmolLM2-135M generation, 32 tokens": (SMOL, Task.GENERATE, 1, 32),
    "ResNet-50 inference, 2 images": ("microsoft/resnet-50", Task.INFER, 2, None),
    "DistilGPT-2 training, 128 tokens": ("distilbert/distilgpt2", Task.TRAIN, 1, 128),
    "SmolLM2-135M training, 128 tokens": (SMOL, Task.TRAIN, 1, 128),
    "ResNet-18 training, 8 images": ("microsoft/resnet-18", Task.TRAIN, 8, None),
}
HEADINGS = "Work | fp32 | vs fp32 | vs stock | Error | Stock's error | Memory vs fp32 | In fp32"


def main(
    only: Annotated[list[str] | None, typer.Argument(help="Words in the rows to run.")] = None,
    dtype: Dtype = Dtype.BF16,
    seconds: float = 3,
) -> None:
    print(f"| {HEADINGS} |\n{'|---' * 8}|")
    for label, (name, task, batch, length) in ROWS.items():
        if only and not any(word in label for word in only):
            continue
        workload = workloads.build(name, task, "cpu", batch, length)
        before = castwise._C.int16_work()
        fp32, stock, ours = measure.compare(workload, dtype.torch_dtype, seconds)
        tried, in_fp32 = (b - a for a, b in zip(before, castwise._C.int16_work(), strict=True))
        cells = [
            label,
            f"{fp32.seconds:.2f} s",
            f"{ours.speedup:.2f}x",
            f"{stock.seconds / ours.seconds:.1f}x",
            *("not finite" if r.error is None else f"{r.error:.1e}" for r in (ours, stock)),
            f"{ours.peak_bytes / fp32.peak_bytes:.2f}",
            f"{in_fp32 / tried:.1%}" if tried else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{report.machine(workload.device)}")


if __name__ == "__main__":
    typer.run(main)
