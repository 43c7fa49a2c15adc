"""The trainers that people use reach the same loss with castwise as without."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import FP16, FP32, amp, stock
from torch.utils.data import DataLoader

DATA = [{"input_ids": (ids := torch.arange(16) * step % 97), "labels": ids} for step in range(8)]


def gpt2(seen):
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        n_embd=192, n_layer=1, n_head=2, vocab_size=99, use_cache=False, **dropouts
    )
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    return model


def allow_fp16(accelerator):
    """The recipe in docs/usage.md."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")


def with_trainer(model, folder, fp16):
    options = {"max_steps": 8, "learning_rate": 1e-3, "save_strategy": "no", "report_to": []}
    precision = {"bf16": not fp16, "fp16": fp16}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **precision, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA)
    if fp16:
        allow_fp16(trainer.accelerator)
    trainer.train()


def with_accelerate(model, _, fp16):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)  # It keeps the first precision.
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="fp16" if fp16 else "bf16")
    if fp16:
        allow_fp16(accelerator)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA * 8, 8))
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(model, folder, fp16):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    module = Module()
    module.model = model
    if fp16:
        scaler = torch.amp.GradScaler("cpu", 1024)
        precision = {"plugins": lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)}
    else:
        precision = {"precision": "bf16-mixed"}
    quiet = {"barebones": True, "default_root_dir": folder}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=8, **precision, **quiet)
    trainer.fit(module, DataLoader(DATA, 8))


def with_peft_and_checkpointing(model, folder, fp16):
    peft = pytest.importorskip("peft")
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        target_modules="all-linear", fan_in_fan_out=True, lora_alpha=64, task_type="CAUSAL_LM"
    )
    with_trainer(peft.get_peft_model(model, config), folder, fp16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "train", [with_trainer, with_accelerate, with_lightning, with_peft_and_checkpointing]
)
def test_it_trains_to_the_same_loss(train, low, tmp_path):
    batch = next(iter(DataLoader(DATA, 8)))

    def losses():
        model = gpt2(seen := set())
        before = model(**batch).loss.item()
        train(model, tmp_path, fp16=low == FP16)
        assert seen == {FP32, low}
        return before, model(**batch).loss.item()

    before, ours = losses()
    with stock():
        _, theirs = losses()
    assert ours < before - 0.2
    assert ours == pytest.approx(theirs, rel=0.005)


def test_ddp_and_fsdp2_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(__file__).with_name("distributed_training.py")
    result = subprocess.run(
        [*torchrun, *loopback, "-m", "castwise", "run", script],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    for rank in json.loads(result.stdout.splitlines()[-1]):
        assert rank["softmax"] == "torch.float32"
        for runs in (rank["ddp"], rank["fsdp"]):
            want = runs["fp32"]["losses"]
            assert want[-1] < 0.7 * want[0]
            assert runs["bf16"]["losses"] == pytest.approx(want, rel=0.02)
            # Both ranks skip the step that overflows on one.
            assert runs["overflow"]["losses"] == pytest.approx(want[:5] + want[4:-1], rel=0.01)
            assert runs["overflow"]["scale"] == 512


def softmax_is_widened(_=None):
    with amp():
        return torch.ones(1).bfloat16().softmax(0).dtype == FP32


class Flags(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return softmax_is_widened()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_inherits_the_engine():
    assert [*DataLoader(Flags(), num_workers=1, multiprocessing_context="fork")] == [True]
