"""Whether micro-batches add up to the whole batch: each one's share of the loss, or why that cannot be shown."""

import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxcost.errors import UsageError
from fxcost.ir import trees
from fxcost.ir.tape import Step, Tape, Value, ancestors
from fxcost.sharding.batch_axis import BatchAxis, Finding
from fxcost.sharding.metrics import Metric, metrics_of
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import SAME, Averaged, Cut, Placement, Reason, Same, Split
from fxcost.sharding.weights import Count, Patch, Weight


class LossShare(NamedTuple):
    """The whole batch's loss is the mean over the micro-batches of `weight` times `value`, over a divisor.

    The divisor is the whole batch's own `divisor`, or else the mean of each micro-batch's `late` count.
    """

    value: Value
    weight: Weight = Weight()
    divisor: Value | float = 1.0
    late: Count | None = None


class Separation(NamedTuple):
    share: LossShare | None  # None for a model that returns no loss
    patches: dict[Step, Patch]  # for the micro-batch's steps
    findings: list[Finding]  # among the whole batch's steps
    outputs: list[Placement]  # of the tape's
    axis: BatchAxis | None = None
    metrics: Sequence[Metric] = ()


class Loss(NamedTuple):
    value: Value
    divisor: Value | float | None  # of a pair (sum, count)


def loss_of(tape: Tape) -> Value | None:
    """A model whose only output is a scalar returns its loss."""
    lone = type(tape.template) is trees.Slot and not tape.outputs[0].spec.shape
    return tape.loss or (tape.outputs[0] if lone else None)


def separate(whole: Tape, part: Tape, cut: Cut, axes: Mapping[Value, int] | None = None) -> Separation:
    """`whole` is `part` itself where there is one micro-batch, or, with `axes`, where the model takes no other size."""
    loss, own = _loss(whole), _loss(part)
    if cut.parts == 1:
        return Separation(
            share=own and _share_of_all(own),
            patches={},
            findings=[],
            outputs=[SAME] * len(part.outputs),
            metrics=metrics_of(part, None),
        )
    axis = BatchAxis(whole, part, cut, axes)
    if loss and own:
        pairs = [(ours, theirs) for ours, theirs in zip(loss, own, strict=True) if isinstance(ours, Value)]
    else:
        pairs = list(zip(whole.outputs, part.outputs, strict=False))
    roots = [value for value, _ in pairs]
    wanted = [*roots, *(each for each in whole.metrics.values() if isinstance(each, Value))]
    steps = ancestors(value.producer for value in wanted)
    axis.follow(steps, {*wanted, *(value for step in steps for value in step.inputs)})
    for value, twin in pairs:
        matches = isinstance(twin, Value) and axis.resolve(value, twin)
        if value.producer and not (matches and _is_complete(axis.placed.get(value, SAME), bool(loss))):
            axis.findings.setdefault(value.producer, Finding(value.producer, Reason.DIFFERS))
    share = None
    if loss and own:
        loss, own = _as_pair(axis, loss, own)
        share, roots = _share(axis, loss, own), [each for each in loss if isinstance(each, Value)]
    patches, findings = _behind(axis, roots)
    metrics = metrics_of(part, axis)
    for metric in (each for each in metrics if not each.doubt):
        needed, doubts = _behind(axis, [total.value for total in metric.totals])
        patches |= needed
        metric.doubt = next((each for each in doubts if each not in findings), None)
    outputs = [axis.placed.get(value, SAME) for value in whole.outputs]
    return Separation(share, patches, findings, outputs, axis, metrics)


def _is_complete(placement: Placement, is_loss: bool) -> bool:
    return isinstance(placement, Same | Averaged) or not is_loss


def _loss(tape: Tape) -> Loss | None:
    value = loss_of(tape)
    if value is None:
        return None
    pair = tape.template.get("loss") if isinstance(tape.template, Mapping) else None
    if not isinstance(pair, tuple | list):
        return Loss(value, None)
    count = trees.fill(pair, tape.outputs)[1] if len(pair) == 2 else None
    if isinstance(count, Value) and count.spec.numel == 1:
        return Loss(value, count)
    if isinstance(count, numbers.Real) and float(count) >= 0:
        return Loss(value, float(count))
    raise UsageError("loss_fn must return a scalar, or a pair (sum, count) whose count is one number above 0.")


def _share_of_all(loss: Loss) -> LossShare:
    if isinstance(loss.divisor, Value):
        return LossShare(loss.value, late=_own_count(loss.divisor, 1.0))
    return LossShare(loss.value, divisor=_divisor(loss.divisor))


def _divisor(count: float | None) -> float:
    if count == 0:
        raise UsageError("loss_fn returned a pair (sum, count) whose count is 0. Give it a batch with something in it.")
    return 1.0 if count is None else count


def _own_count(count: Value, scale: float) -> Count:
    return Count("count", (count,), lambda tensor: tensor.double() * scale, early=False)


def _as_pair(axis: BatchAxis, loss: Loss, own: Loss) -> tuple[Loss, Loss]:
    """A loss that ends by dividing one sum by another, which needs no gradient, is a pair (sum, count)."""
    step, twin = loss.value.producer, own.value.producer
    if loss.divisor is not None or step not in axis.findings or not twin or len(step.inputs) != 2:
        return loss, own
    divides = [name_of(call) for call in step.effect.calls] == ["div"] and not step.effect.calls[0].arg("rounding_mode")
    averaged = all(axis.placed.get(value) == Averaged() and value.spec.numel == 1 for value in step.inputs)
    plain = not any(axis.weights.get(value, Weight()).by for value in step.inputs)
    nonlinear = axis.findings[step].reason is Reason.NONLINEAR
    if divides and averaged and plain and nonlinear and not step.inputs[1].requires_grad:
        return Loss(*step.inputs), Loss(*twin.inputs)
    return loss, own


def _share(axis: BatchAxis, loss: Loss, own: Loss) -> LossShare:
    weight = axis.weights.get(loss.value, Weight())
    if weight.by and not weight.by.early:
        if loss.divisor is None:  # a mean that divides by what only the step can count
            return LossShare(own.value, weight, late=weight.by)
        axis.findings[loss.value.producer] = Finding(loss.value.producer, Reason.LATE)  # type: ignore[index,arg-type]
        weight = Weight(weight.scale)
    if loss.divisor is None:
        return LossShare(own.value, weight)
    proven = axis.placed.get(loss.value) == Averaged() or not _behind(axis, [loss.value])[1]
    if not proven or axis.blind:  # the user's word stands: sums and counts add up over the micro-batches
        return _share_of_all(own)
    if not isinstance(loss.divisor, Value):
        return LossShare(own.value, weight, _divisor(loss.divisor))
    if axis.facts.follows_from_inputs(loss.divisor):
        axis.from_whole.add(loss.divisor)
        return LossShare(own.value, weight, loss.divisor)
    scale, count = axis.weights.get(loss.divisor, Weight())
    if count or not isinstance(own.divisor, Value):
        axis.findings[loss.divisor.producer] = Finding(loss.divisor.producer, Reason.LATE)  # type: ignore[index,arg-type]
    return LossShare(own.value, weight, late=_own_count(own.divisor, scale))  # type: ignore[arg-type]


def _behind(axis: BatchAxis, roots: Sequence[Value]) -> tuple[dict[Step, Patch], list[Finding]]:
    """The patches and the findings that bear on `roots`. What each micro-batch computes alone is left as it is."""
    patches: dict[Step, Patch] = {}
    findings: dict[Step, Finding] = {}
    pending = [(value, True) for value in roots]
    seen = set(pending)
    while pending:
        value, exact = pending.pop()
        step = value.producer
        if step is None or value in axis.from_whole:
            continue
        if step in axis.findings:
            findings[step] = axis.findings[step]
            exact = exact and (findings[step].reason is Reason.LATE or isinstance(axis.placed.get(value), Split))
        if exact and step in axis.patches:
            twin, patch = axis.patches[step]
            patches[twin] = patch
        fresh = {(each, exact) for each in step.inputs} - seen
        seen |= fresh
        pending += fresh
    in_order = sorted(findings.values(), key=lambda finding: finding.step.index)
    return patches, [each for each in in_order if each.reason is not Reason.FOLLOWS] or in_order[:1]
