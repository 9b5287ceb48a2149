"""A metric of the whole batch, as a formula over totals that the micro-batches add up.

An accuracy is one sum over another, and a perplexity the exponential of a mean. The sums and means are proved as the
loss is. The steps after them need no proof: they are the whole batch's own, and run once on the totals.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from fxcost.errors import UsageError
from fxcost.ir.tape import Step, Tape, Value
from fxcost.sharding.batch_axis import BatchAxis, Finding
from fxcost.sharding.placements import SAME, Averaged, Filled, Owned, Reason, Same, Split
from fxcost.sharding.weights import Weight


class Total(NamedTuple):
    """The whole batch's `value` is the mean over the micro-batches of `weight` times their `twin`."""

    value: Value
    twin: Value
    weight: Weight = Weight()


@dataclasses.dataclass
class Metric:
    name: str
    result: Value | float  # of the whole batch's tape
    totals: list[Total] = dataclasses.field(default_factory=list)
    from_whole: list[Value] = dataclasses.field(default_factory=list)  # what it reads that the inputs alone decide
    steps: list[Step] = dataclasses.field(default_factory=list)  # from those two to the result, in order
    doubt: Finding | None = None  # why it may differ from the whole batch's


def metrics_of(part: Tape, axis: BatchAxis | None) -> list[Metric]:
    """`axis` has been followed to them. There is none where one micro-batch is the whole batch."""
    found = []
    for name, twin in part.metrics.items():
        result = axis.whole.metrics.get(name) if axis else twin
        if result is None or isinstance(result, Value) != isinstance(twin, Value):
            raise UsageError(f"loss_fn returns the metric {name!r} for some sizes of batch only. Return it for all.")
        if not (isinstance(result, Value) and isinstance(twin, Value)):
            found.append(Metric(name, result))
        elif axis is None or axis.blind:
            weight = axis.weights.get(result, Weight()) if axis else Weight()
            found.append(Metric(name, result, [Total(result, twin, weight)]))
        else:
            found.append(_proved(name, result, twin, part, axis))
    return found


def _proved(name: str, result: Value, twin: Value, part: Tape, axis: BatchAxis) -> Metric:
    if result.spec.shape != twin.spec.shape:
        raise UsageError(f"The metric {name!r} has a value for each sample. Reduce it with a mean or a sum.")

    def averaged(step: Step | None, reason: Reason) -> Metric:
        doubt = axis.findings.get(step, Finding(step, reason)) if step else None
        return Metric(name, result, [Total(result, twin)], doubt=doubt)

    if not axis.resolve(result, twin) and (result in axis.sums or _is_total(result, axis)):
        return averaged(result.producer, Reason.DIFFERS)
    metric, seen = Metric(name, result), {result}
    pending: list[tuple[Value, Step | None]] = [(result, None)]  # each with a step that reads it
    while pending:
        value, reader = pending.pop()
        if value in axis.from_whole:
            metric.from_whole.append(value)
        elif _is_total(value, axis):
            own = axis.twin.get(value) or part.state.get(value.name)
            if own is None or (value in axis.sums and not axis.sums.matches(value, own)):
                return averaged(reader, Reason.DIFFERS)
            metric.totals.append(Total(value, own, axis.weights.get(value, Weight())))
        elif (step := value.producer) is None or _has_samples([value], axis):
            return averaged(reader, Reason.ALONG)
        else:
            metric.steps.append(step)
            pending += [(each, step) for each in step.inputs if each not in seen]
            seen.update(step.inputs)
    metric.steps = sorted(set(metric.steps), key=lambda step: step.index)
    return metric


def _is_total(value: Value, axis: BatchAxis) -> bool:
    """Whether it is a reduction over the samples, or the same in every micro-batch."""
    placement = axis.placed.get(value, SAME)
    if isinstance(placement, Averaged):
        return value in axis.sums or (value.producer is not None and _has_samples(value.producer.inputs, axis))
    return isinstance(placement, Same | Filled) and value not in axis.unproven


def _has_samples(values: Collection[Value], axis: BatchAxis) -> bool:
    return any(isinstance(axis.placed.get(value), Split | Owned) for value in values)
