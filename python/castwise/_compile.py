"""Keeps `torch.compile` from reusing a graph that was traced under other rules."""

import contextlib
import re
import sys
from collections.abc import Iterator

import torch

from castwise._native import native

_OUR_TAG = re.compile(r"\+castwise-[0-9a-f]+")


@contextlib.contextmanager
def invalidating_compiled_code() -> Iterator[None]:
    before = native.fingerprint()
    yield
    after = native.fingerprint()
    if after == before:
        return

    import torch.compiler.config as config

    users_tag = _OUR_TAG.sub("", config.cache_key_tag)
    config.cache_key_tag = f"{users_tag}+castwise-{after}" if after else users_tag
    # Nothing is compiled until Dynamo is imported, and importing it takes seconds.
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
