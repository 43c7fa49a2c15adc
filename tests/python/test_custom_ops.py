"""`castwise check`, `check_autocast`, and the example extension."""

import importlib
from pathlib import Path

import pytest
import torch
from support import BF16, FP32, amp, assert_near, castwise_process, stock
from torch import Tensor

import castwise
from castwise.testing import check_autocast

LIBRARY = """
import torch

library = torch.library.Library("gappy", "DEF")
for name in ("cuda_only", "differs", "even", "unruled", "ruled", "opaque"):
    library.define(f"{name}(Tensor k, Tensor[] v, int size, *, Tensor? weights) -> Tensor")
    library.impl(name, lambda k, *_, **__: k.clone(), "CompositeExplicitAutograd")
library.define("no_cpu_kernel(Tensor x) -> Tensor")
library.impl("no_cpu_kernel", torch.clone, "CUDA")
torch.library.register_autocast("gappy::no_cpu_kernel", "cuda", torch.float16)

def rule(name, key, dtype):
    def kernel(k, v, size, *, weights):
        with torch._C._DisableAutocast():
            op = getattr(torch.ops.gappy, name)
            return op(k.to(dtype), [t.to(dtype) for t in v], size, weights=weights)
    library.impl(name, kernel, key)

for name in ("cuda_only", "differs", "even", "ruled"):
    rule(name, "AutocastCUDA", torch.float16)
rule("differs", "AutocastCPU", torch.float32)
rule("even", "AutocastCPU", torch.bfloat16)
library.impl("opaque", lambda k, *_, **__: k[5], "AutocastCUDA")

import castwise
castwise.register("gappy::ruled", "lower")
"""


def test_check_names_the_gaps_and_its_fixes_close_them(tmp_path):
    (tmp_path / "gappy.py").write_text(LIBRARY)
    result = castwise_process("check", "gappy", "--all", cwd=tmp_path)
    lines = result.stdout.splitlines()
    assert result.returncode == 1
    assert [line for line in lines if line.startswith("gappy::")] == [
        "gappy::cuda_only",
        "gappy::differs",
        "gappy::opaque",
    ]
    assert "  cpu: widens k, v" in lines
    assert lines[-1] == "  gappy::unruled"
    fixes = [line.removeprefix("  fix: ") for line in lines if line.startswith("  fix: ")]
    assert fixes[0] == 'castwise.register("gappy::cuda_only", "lower", args=["k", "v"])'

    (tmp_path / "gappy.py").write_text("\n".join([LIBRARY, *fixes]))
    result = castwise_process("check", "gappy", cwd=tmp_path)
    assert result.returncode == 0
    assert "gappy::unruled" not in result.stdout


def test_check_describes_the_build_and_names_a_missing_module():
    result = castwise_process("check", "no_such_module")
    assert torch.__version__ in result.stdout
    assert castwise._C.cpu_path() in result.stdout
    assert result.returncode == 2
    assert result.stderr.startswith("castwise check: cannot import no_such_module")


def custom_op(name, **options):
    return torch.library.custom_op(f"checked::{name}", **{"mutates_args": (), **options})


@custom_op("strict")
def strict(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError("one dtype, please")
    return a * b


@custom_op("widening")
def widening(a: Tensor, b: Tensor) -> Tensor:
    return a.float() * b.float()


@custom_op("fixed")
def fixed(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@custom_op("cancelling")
def cancelling(a: Tensor, b: Tensor) -> Tensor:
    return (a + 1000) - 1000


@custom_op("accumulate", mutates_args=["total"])
def accumulate(total: Tensor, terms: list[Tensor]) -> None:
    total += torch.stack(terms).sum(0)


torch.library.register_autocast("checked::fixed", "cpu", BF16)
strict.register_autograd(lambda _, gradient: 1 / 0)
PAIR = (torch.linspace(1, 2, 50), torch.linspace(-1, 1, 50))


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (strict, None, "with a in that dtype, checked::strict raises .*one dtype"),
        (widening, None, "gives torch.float32 instead of torch.bfloat16"),
        (widening, "lower", "gives torch.float32 instead of torch.bfloat16"),
        (fixed, None, "gives torch.bfloat16 instead of torch.float16"),
        (cancelling, "lower", "away from its fp32 result"),
        (strict, "keep", "one dtype"),
        (strict, "lower", None),
        (strict, "widest", None),
        (widening, "fp32", None),
        (fixed, "lower", None),
    ],
)
def test_check_autocast(op, rule, message):
    with castwise.register(op, rule) if rule else stock():
        if message is None:
            check_autocast(op, PAIR[:1], {"b": PAIR[1]})
        else:
            with pytest.raises(AssertionError, match=message):
                check_autocast(op, PAIR)


def test_check_autocast_runs_the_backward_pass():
    with castwise.register(strict, "lower"), pytest.raises(AssertionError, match="ZeroDivision"):
        check_autocast(strict, (PAIR[0].clone().requires_grad_(), PAIR[1]))


def test_check_autocast_leaves_written_arguments_alone():
    total = torch.ones(50)
    with castwise.register(accumulate, "lower"):
        check_autocast(accumulate, (total, list(PAIR)))
    assert torch.equal(total, torch.ones(50))


@pytest.fixture
def sphere(tmp_path, monkeypatch, temporary_rules):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    return importlib.import_module("sphere_ops")


def test_the_example_extension(sphere):
    """One test, so that one worker compiles it."""
    pattern = (torch.rand(12, 20) < 0.4) | torch.eye(12, 20, dtype=torch.bool)
    csr = pattern.float().to_sparse_csr()
    indices = (csr.crow_indices(), csr.col_indices())
    k, v, q, weights = (
        torch.randn(2, 20, 8),
        torch.randn(2, 20, 5),
        torch.randn(2, 12, 8),
        torch.rand(20),
    )
    taps = torch.randn(len(indices[1]))
    mask = torch.where(pattern, weights.log(), -torch.inf)
    attended = (q @ k.mT + mask).softmax(-1) @ v
    contracted = torch.zeros(12, 20).masked_scatter(pattern, taps) @ v

    def attend():
        return sphere.neighbourhood_attention(k, v.bfloat16(), q, weights, *indices)

    def contract():
        return sphere.disco_contract(v, taps, *indices)

    with stock(), amp():
        unruled = castwise.register(sphere.neighbourhood_attention, "keep")
        with unruled, pytest.raises(RuntimeError, match="must have one dtype"):
            attend()
        with castwise.register(sphere.disco_contract, "keep"):
            assert contract().dtype == FP32
        for run, want in ((attend, attended), (contract, contracted)):
            assert run().dtype == BF16
            assert_near(run(), want)
            assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(), run())
    check_autocast(sphere.neighbourhood_attention, (k, v, q, weights, *indices))
    check_autocast("sphere_ops::disco_contract", (v, taps, *indices))
