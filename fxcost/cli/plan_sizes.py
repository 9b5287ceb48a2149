"""`fxcost plan` at several sizes, and at the largest that fits."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fxcost.cli import options
from fxcost.errors import DoesNotFit, NotExact, PlanError

if TYPE_CHECKING:
    from fxcost.api.plan import Plan

_RESOLUTION = 32  # each try is a whole search, so a size is found to one part in this many


def largest_plan(plan_at: Callable[[int], "Plan"], start: int, unit: int, most: int) -> tuple[int, "Plan"]:
    """The largest multiple of `unit` up to `most` that has a plan. If none has, the error is that of the smallest."""
    best: Plan | None = None
    fits, beyond = 0, most // unit + 1
    first = min(max(start // unit, 1), beyond - 1)
    too_large, count = beyond, first
    while True:
        try:
            best, fits = plan_at(count * unit), count
        except PlanError as error:
            if count == 1 or isinstance(error, NotExact):
                raise
            too_large = count
        if best and too_large - fits <= max(fits // _RESOLUTION, 1):
            return fits * unit, best
        if not best and too_large < first:  # two have failed, and often the weights alone are too large
            count = 1
        else:
            count = min(2 * fits, beyond - 1) if too_large == beyond else (fits + too_large) // 2


def run_several(runs: Sequence[argparse.Namespace], plan_of: Callable[[argparse.Namespace], "Plan"]) -> None:
    from fxcost.render.formats import save_sheet
    from fxcost.render.plan_growth import PlanPoint, plans_sheet
    from fxcost.render.terminal import print_sheet

    options.check_several_sizes(runs[0])
    points = []
    for each in runs:
        try:
            outcome = plan_of(each)._record
        except PlanError as error:
            refusal = next(error.lines()) if isinstance(error, DoesNotFit) else str(error)  # without the remedies
            points.append(PlanPoint(each.cluster, each.batch, each.seq, None, refusal))
        else:
            points.append(PlanPoint(each.cluster, each.batch, each.seq, outcome))
    if not any(point.plan for point in points):
        raise PlanError(points[0].refusal)
    sheet = plans_sheet(points)
    for path in runs[0].output:
        save_sheet(sheet, path)
    print_sheet(sheet)
