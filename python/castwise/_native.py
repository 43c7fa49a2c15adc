"""Loads the extension module, after the PyTorch that it links to."""

import re
from pathlib import Path

import torch

from castwise._build import TORCH_VERSION

# PyTorch's C++ interface changes with every release; a mismatch is a missing symbol, or worse.
if re.findall(r"\d+", torch.__version__)[:3] != TORCH_VERSION.split("."):
    raise ImportError(
        f"castwise was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is installed. "
        "Build it again from its source with `pip install --no-build-isolation .`"
    )

from castwise import _C as native

ops = torch.ops.castwise

#: Where CMake's `find_package(castwise)` finds the C++ library.
cmake_prefix_path = str(Path(native.__file__).parent)

__all__ = ["cmake_prefix_path", "native", "ops"]
