"""A report as one HTML page."""

import collections
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from castwise._explain import text

if TYPE_CHECKING:
    from castwise._explain.report import Report


def _log_scale(low: int, high: int) -> Callable[[float], float]:
    """From 10^low to 10^high onto 0 to 1."""
    return lambda value: min(max((math.log10(max(value, 1e-300)) - low) / (high - low), 0), 1)


def render(report: "Report") -> str:
    import jinja2

    children, ops = collections.defaultdict(list), collections.defaultdict(list)
    for module in report.modules:
        children[module.parent].append(module)
    for op in report.ops:
        ops[op.module].append(op)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=text.number, error=text.error, size=text.size, dtypes=text.dtypes, source=text.source
    )
    return environment.get_template("page.html").render(
        report=report,
        headline=text.headline(report),
        leaves=[module for module in report.modules if module.is_leaf],
        blamed={finding.module for finding in report.findings},
        children=children,
        ops=ops,
        error_scale=_log_scale(-5, 0),
        range_scale=_log_scale(-9, 9),
        inf=math.inf,
    )
