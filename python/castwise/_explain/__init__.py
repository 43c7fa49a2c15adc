"""Finding where precision is lost, and fixing it."""

from castwise._explain.explain import explain
from castwise._explain.report import Report
from castwise._explain.tune import tune

__all__ = ["Report", "explain", "tune"]
