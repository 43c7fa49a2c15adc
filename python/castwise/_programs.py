"""Exported programs as files, for the command line."""

import copy
import logging
import math
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from castwise import _files
from castwise._convert import convert_exported
from castwise._engine import engine_in_force
from castwise._errors import first_line
from castwise._plan import Plan
from castwise._tensors import floats_in, worst_error

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def load(path: Path) -> "ExportedProgram":
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not a whole .pt2 file")
        file.seek(0)
        # On failure PyTorch logs the cause with a traceback, and raises something vaguer.
        causes: list[BaseException] = []

        def keep_cause(record: logging.LogRecord) -> bool:
            if record.exc_info and record.exc_info[1]:
                causes.append(record.exc_info[1])
            return False

        log = logging.getLogger("torch.export")
        log.addFilter(keep_cause)
        try:
            return torch.export.load(file)
        except Exception as error:
            cause = first_line([*causes, error][0])
            raise ValueError(f"{path} is not a program that PyTorch can load: {cause}") from None
        finally:
            log.removeFilter(keep_cause)


def convert_file(source: Path, target: Path, dtype: torch.dtype, plan: Path | None) -> str:
    """Returns a summary."""

    def results(program: "ExportedProgram") -> list[torch.Tensor]:
        args, kwargs = copy.deepcopy(program.example_inputs)
        torch.manual_seed(0)
        with torch.no_grad(), engine_in_force():
            return floats_in(program.module()(*args, **kwargs))

    with _files.replacing(target) as draft:
        chosen = Plan.load(plan) if plan else Plan([])
        program, size = load(source), source.stat().st_size
        conversion = convert_exported(program, dtype, chosen)
        with draft.open("wb") as file:
            torch.export.save(conversion.program, file)
        # After saving, because a run may change the buffers.
        if program.example_inputs is None:
            verdict = "not measured: the program has no example inputs"
        elif not math.isfinite(error := worst_error(results(conversion.program), results(program))):
            verdict = "not finite; `castwise explain --tune` finds the modules to keep in fp32"
        else:
            verdict = f"{error:.1e} relative to fp32, on the example inputs"
    return (
        f"casts  {conversion.casts_before_passes} before the passes, {conversion.casts} after\n"
        f"size   {size / 1e6:.1f} MB before, {target.stat().st_size / 1e6:.1f} MB after\n"
        f"error  {verdict}"
    )
