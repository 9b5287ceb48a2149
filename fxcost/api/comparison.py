"""`compare`: what changed between two reports, or two plans. It needs no torch."""

import functools
import os

from fxcost.api.loading import load
from fxcost.api.plan import Plan
from fxcost.api.report import Report
from fxcost.errors import UsageError
from fxcost.records import changes
from fxcost.records.changes import Change
from fxcost.records.files import PathLike
from fxcost.records.units import format_seconds

PRINTED_ROWS = 10


def compare(before: Report | Plan | PathLike, after: Report | Plan | PathLike) -> "Comparison":
    """Two reports or two plans side by side. Each may be given as the file that it was saved in."""
    old, new = (load(each) if isinstance(each, str | os.PathLike) else each for each in (before, after))
    for each in (old, new):
        if not isinstance(each, Report | Plan):
            raise UsageError(
                f"compare takes reports or plans, not a {type(each).__name__}. "
                "Make them with fxcost.analyze or fxcost.plan, or from a graph with fxcost.summarize."
            )
    if isinstance(old, Plan) != isinstance(new, Plan):
        raise UsageError("One of the two is a report, and the other a plan. Give two reports, or two plans.")
    return Comparison(old, new)


class Comparison:
    """What `fxcost.compare` returns. Each change has a `name`, and the figures `before` and `after`: `time`, `flops`,
    `saved` and `calls`. In plans, `time` is the mean device's share of a step.
    """

    def __init__(self, before: Report | Plan, after: Report | Plan) -> None:
        self._records = before._record, after._record

    @functools.cached_property
    def modules(self) -> tuple[Change, ...]:
        """The largest change of time first. Each has a module's own ops, and blocks that changed alike share one."""
        return changes.by_module(*self._records)

    @functools.cached_property
    def op_types(self) -> tuple[Change, ...]:
        """The largest change of time first."""
        return changes.by_op_type(*self._records)

    def save(self, path: PathLike) -> None:
        """Write it as `.html` or `.md`, with every row that changed."""
        from fxcost.render.comparison import comparison_sheet
        from fxcost.render.formats import save_sheet

        save_sheet(comparison_sheet(*self._records), path)

    def __str__(self) -> str:
        from fxcost.render.comparison import comparison_sheet
        from fxcost.render.terminal import sheet_as_text

        return sheet_as_text(comparison_sheet(*self._records, top=PRINTED_ROWS))

    def __repr__(self) -> str:
        before, after = (format_seconds(record.step_time) for record in self._records)
        return f"<Comparison of steps of {before} and {after}>"

    def _repr_html_(self) -> str:
        from fxcost.render.comparison import comparison_sheet
        from fxcost.render.html import in_a_frame
        from fxcost.render.sheet_page import page

        return in_a_frame(page(comparison_sheet(*self._records)))
