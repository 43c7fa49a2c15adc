"""C++ programs, built as outside projects, with no Python in their process."""

import math
import random
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import castwise

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/dev"


def run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built(path):
    if not (BUILD / path).exists():
        pytest.skip("needs the C++ build of `make test`")
    return BUILD / path


@pytest.mark.parametrize("source", ["the Python package", "cmake --install"])
def test_the_example_trains_in_fp16_to_fp32s_accuracy(source, tmp_path):
    prefix = castwise.cmake_prefix_path
    if source == "cmake --install":
        prefix = tmp_path / "prefix"
        run("cmake", "--install", built("."), "--prefix", prefix)
    run("cmake", "-S", ROOT / "examples/libtorch", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    fp32, fp16 = map(float, re.findall(r"accuracy (\S+)", run(tmp_path / "train")))
    assert fp32 > 0.9
    assert fp16 == pytest.approx(fp32, abs=0.005)
    libraries = re.findall(r"^\s*(\S+) =>", run("ldd", tmp_path / "train"), re.MULTILINE)
    assert sum("omp" in name for name in libraries) == 1
    assert not any("python" in name for name in libraries)


def test_the_scaler_follows_pytorchs():
    draw = random.Random(0)
    choices = [math.inf, math.nan, 300.0, 0.0, *(draw.gauss(0, 1) for _ in range(50))]
    gradients = [(draw.choice(choices), draw.choice(choices)) for _ in range(300)]
    lines = run(built("tests/cpp/scaler_trace"), *(g for pair in gradients for g in pair))

    dense, table = torch.zeros(1, requires_grad=True), torch.zeros(2, 1, requires_grad=True)
    optimizers = torch.optim.SGD([dense], 0.5), torch.optim.SGD([table], 0.25)
    taken, scales = [], set()
    for optimizer in optimizers:
        optimizer.register_step_post_hook(lambda stepped, *_: taken.append(stepped))
    scaler = torch.amp.GradScaler("cpu", 1e36, 3, growth_interval=3)
    for (first, second), line in zip(gradients, lines.splitlines(), strict=True):
        taken.clear()
        dense.grad = table.grad = None
        rows = functional.embedding(torch.ones(2).long(), table, sparse=True)
        scaler.scale(dense.sum() * first + rows.sum() * second).backward()
        scaler.unscale_(optimizers[0])
        dense.grad.clamp_(-1, 1)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        want = [
            *(o in taken for o in optimizers),
            scaler.get_scale(),
            dense.item(),
            table.sum().item(),
        ]
        assert [float.fromhex(word) for word in line.split()] == want
        scales.add(scaler.get_scale())
    assert len(scales) > 20
