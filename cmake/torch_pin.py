"""Gives a wheel its requirement on PyTorch: the release that it links to, and no other."""

import importlib.metadata
import re
from collections.abc import Mapping
from typing import Any


class Provider:
    is_sdist = False

    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], project: object) -> dict[str, Any]:
        if self.is_sdist:
            return {"dependencies": ["torch>=2.11", *settings["others"]]}
        version = importlib.metadata.version("torch")
        # Without its local part, such as +cpu: every build of a release has the same interface.
        return {"dependencies": [f"torch=={re.sub(r'[+].*', '', version)}", *settings["others"]]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
