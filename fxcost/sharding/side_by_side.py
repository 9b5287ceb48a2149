"""Carrying a cut axis through a call, given which of its axes run side by side."""

import itertools
from collections.abc import Sequence

from fxcost.ir.specs import TensorSpec
from fxcost.sharding.axes import Axes, Labels
from fxcost.sharding.placements import ANY, Averaged, Cut, Mixed, Placement, Reason, Same, Split


def side_by_side(
    axes: Axes, specs: Sequence[TensorSpec], operands: Sequence[Placement], results: Sequence[TensorSpec], cut: Cut
) -> list[Placement]:
    """At least one operand is split, and the others are split, the same in every part, or filled."""
    labelled = list(zip(specs, operands, itertools.chain(axes.inputs, itertools.repeat(())), strict=False))
    splits = [(spec, each, _label(labels, each.dim)) for spec, each, labels in labelled if isinstance(each, Split)]
    found = {label for _, _, label in splits}
    if len(found) > 1:
        return [Mixed(Reason.CONFLICT)] * len(results)
    label = found.pop()
    if label is None:
        return [Mixed(Reason.ALONG)] * len(results)
    # One that is constant along the axis goes with any order of the rows.
    orders = {(each.outer, each.rows, each.sections) for _, each, _ in splits if each.outer != ANY} or {(ANY, None, ())}
    sizes = {spec.shape[each.dim] for spec, each, _ in splits}
    in_groups = label in axes.grouped and orders == {(1, None, ())}
    if len(orders) > 1 or (len(sizes) > 1 and not in_groups):
        return [Mixed(Reason.CONFLICT)] * len(results)
    outer, rows, sections = orders.pop()
    for spec, each, labels in labelled:
        for dim in (dim for dim, own in enumerate(labels[: len(spec.shape)]) if own == label and spec.shape[dim] > 1):
            if isinstance(each, Same):
                if not each.splits & {Split(dim, ANY), Split(dim, outer or 1)}:
                    return [Mixed(Reason.POSITION)] * len(results)
                outer = outer if Split(dim, ANY) in each.splits else outer or 1

    def result(labels: Labels) -> Placement:
        if label in labels:
            return Split(labels.index(label), outer, rows, sections=sections)
        if label in axes.summed:
            return Averaged(cut.parts)
        if label in axes.averaged:
            return Averaged(rows=rows if rows and not rows.is_sorted else None)
        return Mixed(Reason.ALONG)

    outputs = itertools.chain(axes.outputs, itertools.repeat(()))
    return [result(labels) for labels, _ in zip(outputs, results, strict=False)]


def _label(labels: Labels, dim: int) -> int | None:
    return labels[dim] if dim < len(labels) else None
