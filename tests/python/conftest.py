import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import castwise

settings.register_profile(
    "castwise",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def pytest_collectstart():
    """For each test file, because importing PyTorch's test helpers loads another profile."""
    settings.load_profile("castwise")


if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.
torch.backends.cudnn.allow_tf32 = False  # fp32 is the reference.


@pytest.fixture(autouse=True)
def _engine():
    torch.manual_seed(0)
    castwise.install()
    rules = castwise._C.fingerprint()
    yield
    castwise.install()
    assert castwise._C.fingerprint() == rules, "this test left a rule registered"


@pytest.fixture
def temporary_rules(monkeypatch):
    """Removes the rules of code that, like a user's, drops their handles."""
    register = castwise.register
    with contextlib.ExitStack() as rules:
        monkeypatch.setattr(
            castwise, "register", lambda *a, **k: rules.enter_context(register(*a, **k))
        )
        yield


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def low(request):
    """The dtype of a region."""
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param
