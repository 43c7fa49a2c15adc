"""One step of inference, training or generation, on the built-in model or a transformers one."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from castwise import _pretrained
from castwise._errors import first_line
from castwise.bench import builtin

Region = AbstractContextManager[object]

PROMPT_LENGTH = 16
LOSS_SCALE = 1024  # Keeps fp16 gradients from underflowing, as a GradScaler would.


class Task(enum.StrEnum):
    INFER = "infer"
    TRAIN = "train"
    GENERATE = "generate"


@dataclass(frozen=True)
class Workload:
    name: str
    device: torch.device
    weight_bytes: int
    # Runs in the region, and returns the outputs or gradients that are compared with fp32's.
    step: Callable[[Region], list[torch.Tensor]]


@dataclass(frozen=True)
class _Subject:
    model: nn.Module
    inputs: str
    forward: Callable[[], torch.Tensor]
    generate: Callable[[], torch.Tensor]


def build(
    name: str | None, task: Task, device: str, batch: int | None = None, length: int | None = None
) -> Workload:
    """Raises ValueError if the model, task, sizes and device do not go together."""
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {device!r}: {first_line(error)}") from error
    batch = batch or (1 if task is Task.GENERATE else 2)
    length = length or (32 if task is Task.GENERATE else 128)
    torch.manual_seed(0)
    if name is None:
        subject = _built_in(task, target, batch, length)
    else:
        subject = _from_hub(name, task, target, batch, length)

    subject.model.train(task is Task.TRAIN)
    if task is Task.TRAIN:
        step = _training_step(subject)
    else:
        step = _inference_step(subject.forward if task is Task.INFER else subject.generate)
    weight_bytes = sum(weight.nbytes for weight in subject.model.parameters())
    return Workload(f"{name or 'built-in decoder'}, {subject.inputs}", target, weight_bytes, step)


def _inference_step(run: Callable[[], torch.Tensor]) -> Callable[[Region], list[torch.Tensor]]:
    def step(region: Region) -> list[torch.Tensor]:
        with torch.inference_mode(), region:
            return [run()]

    return step


def _training_step(subject: _Subject) -> Callable[[Region], list[torch.Tensor]]:
    weights = list(subject.model.parameters())
    # A rate of zero does all of the work, and leaves every engine the same weights.
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)

    def step(region: Region) -> list[torch.Tensor]:
        torch.manual_seed(0)  # The same dropout and labels for every engine.
        with region:
            logits = subject.forward().flatten(0, -2)
            labels = torch.randint(logits.shape[1], logits.shape[:1], device=logits.device)
            loss = functional.cross_entropy(logits, labels)
        del logits
        (loss * LOSS_SCALE).backward()
        optimizer.step()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        optimizer.zero_grad()
        return gradients

    return step


def _tokens(
    task: Task, batch: int, length: int, vocabulary: int, positions: int | None
) -> tuple[torch.Tensor, str]:
    prompt = PROMPT_LENGTH if task is Task.GENERATE else 0
    if positions is not None and 0 < positions < prompt + length:
        raise ValueError(f"the model takes {positions} tokens at most, not {prompt + length}")
    tokens = torch.randint(vocabulary, (batch, prompt or length))
    return tokens, f"{batch} x {length} {'new ' * bool(prompt)}tokens"


def _built_in(task: Task, device: torch.device, batch: int, length: int) -> _Subject:
    tokens, inputs = _tokens(task, batch, length, builtin.VOCABULARY, builtin.POSITIONS)
    model, tokens = builtin.Decoder().to(device), tokens.to(device)
    return _Subject(model, inputs, lambda: model(tokens), lambda: model.generate(tokens, length))


def _from_hub(name: str, task: Task, device: torch.device, batch: int, length: int) -> _Subject:
    model = _pretrained.load(name).to(device)
    if task is Task.GENERATE and not model.can_generate():
        raise ValueError(f"{name} cannot generate; try --task infer")
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        text = config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None)
        sample, inputs = _tokens(task, batch, length, text.vocab_size, positions)
    else:
        sample, inputs = _pretrained.made_up_signal(name, model, batch, length)
    sample = sample.to(device)

    runner = model
    if config.is_encoder_decoder and task is not Task.GENERATE:
        runner, inputs = model.get_encoder(), f"encoder, {inputs}"

    def generate() -> torch.Tensor:
        limits = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        first: torch.Tensor = model.generate(sample, **limits, **options).logits[0]
        return first

    return _Subject(model, inputs, lambda: runner(sample)[0], generate)
