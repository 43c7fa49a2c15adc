"""Automatic mixed precision for PyTorch: `install()` replaces the engine behind torch.autocast."""

from castwise._engine import install, is_installed, register, rule, uninstall
from castwise._handle import Handle
from castwise._keep_fp32 import keep_fp32

__all__ = ["Handle", "install", "is_installed", "keep_fp32", "register", "rule", "uninstall"]
