"""Keeps `torch.compile` from reusing a graph that was traced under other rules."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from castwise._native import native

_TAG = "cache_key_tag"
_OUR_PART = re.compile(r"\+castwise-[0-9a-f]+")


def _tag_with_rules(config: Any) -> str:
    # `config.patch` writes back what it read.
    users_tag = _OUR_PART.sub("", config.__getattr__(_TAG))
    rules = native.fingerprint()
    return f"{users_tag}+castwise-{rules}" if rules else users_tag


@contextlib.contextmanager
def invalidating_compiled_code() -> Iterator[None]:
    before = native.fingerprint()
    yield
    if native.fingerprint() == before:
        return

    import torch.compiler.config as config

    # An assigned tag would reach only this thread, and the user's next one would replace it.
    setattr(type(config), _TAG, property(_tag_with_rules))
    # Nothing is compiled until Dynamo is imported, and importing it takes seconds.
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
