"""Trains on two ranks, with no word of castwise, and prints what happened as JSON."""

import json
import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard


def train(wrapper, dtype, overflow_step=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 512),
        nn.GELU(),
        nn.LayerNorm(512),
        nn.Linear(512, 512),
        nn.GELU(),
        nn.Linear(512, 4),
    )
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = distributed.init_device_mesh("cpu", (2,))
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=dtype == torch.float16)
    torch.manual_seed(distributed.get_rank())
    x, losses = torch.randn(32, 64), []
    # One region for the whole loop, so that a stale cached weight would show.
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        for step in range(10):
            loss = (model(x) - x[:, :4]).square().mean()
            spoil = step == overflow_step and distributed.get_rank() == 1
            scaler.scale(loss * (1e6 if spoil else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
    return {"losses": losses, "scale": scaler.get_scale()}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    runs = {"fp32": (None,), "bf16": (torch.bfloat16,), "overflow": (torch.float16, 4)}
    results = {w: {name: train(w, *run) for name, run in runs.items()} for w in ("ddp", "fsdp")}
    with torch.autocast("cpu"):
        results["softmax"] = str(torch.ones(1).bfloat16().softmax(0).dtype)
    gathered = [None, None]
    distributed.all_gather_object(gathered, results)
    if distributed.get_rank() == 0:
        print(json.dumps(gathered), flush=True)
    distributed.barrier()
    # With or without castwise, gloo's threads may abort an interpreter that is shutting down.
    os._exit(0)
