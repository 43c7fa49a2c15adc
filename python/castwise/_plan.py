"""A list of modules to keep in fp32, and its file."""

import dataclasses
import difflib
import glob
import json
import os
from collections.abc import Collection
from typing import Self

from torch import nn

from castwise import _files, _select
from castwise._handle import Handle
from castwise._keep_fp32 import keep_fp32

_FORMAT, _VERSION = "castwise-plan", 1
_LARGEST_FILE = 16 << 20
_NOTES = {"dtype": (str,), "tolerance": (int, float), "error": (int, float)}


@dataclasses.dataclass
class Plan:
    """The modules to keep in fp32, by their exact names. The rest records what `tune` saw."""

    fp32_modules: list[str]
    dtype: str | None = None
    tolerance: float | None = None
    error: float | None = None

    def apply(self, model: nn.Module) -> Handle:
        """`keep_fp32` on the plan's modules."""
        _select.check_model("castwise.Plan.apply", model)
        self.check_names({name for name, _ in model.named_modules(remove_duplicate=False)})
        return keep_fp32(model, [glob.escape(name) for name in self.fp32_modules])

    def check_names(self, names: Collection[str]) -> None:
        for name in self.fp32_modules:
            if name not in names:
                near = difflib.get_close_matches(name[:200], names, 1)
                hint = f'; did you mean "{near[0]}"?' if near else ""
                raise ValueError(f'castwise.Plan: the model has no module "{name}"{hint}')

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        text = json.dumps({"format": _FORMAT, "version": _VERSION, **fields}, indent=2)
        _files.write_text(path, text + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError, with the cause, for a file that is not a whole plan."""
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        try:
            return cls(**_fields_of(data))  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"castwise.Plan: {os.fspath(path)} {error}") from None


def _fields_of(data: bytes) -> dict[str, object]:
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"is over {_LARGEST_FILE >> 20} MB, the limit for a plan")
    try:
        fields = json.loads(data)
    except RecursionError:
        raise ValueError("is nested too deeply to be a plan") from None
    except ValueError as error:
        raise ValueError(f"is not whole JSON: {error}") from None
    if not isinstance(fields, dict) or fields.pop("format", None) != _FORMAT:
        raise ValueError(f'is not a plan: it lacks "format": "{_FORMAT}"')
    if (version := fields.pop("version", None)) != _VERSION:
        raise ValueError(f"has version {version!r}; this castwise reads version {_VERSION}")
    if unknown := sorted(fields.keys() - {"fp32_modules", *_NOTES}):
        raise ValueError(f"has an unknown field {unknown[0]!r}")
    names = fields.get("fp32_modules")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError('needs "fp32_modules", a list of module names')
    for name, kinds in _NOTES.items():
        if type(fields.get(name)) not in (*kinds, type(None)):
            raise ValueError(f"has a {name} of {fields[name]!r}")
    return fields
