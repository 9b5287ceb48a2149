"""What to tell the user where micro-batches cannot be shown to train exactly, or an input is cut wrongly."""

import operator
from collections.abc import Sequence

from fxcost.errors import UsageError
from fxcost.ir import sources
from fxcost.ir.tape import STATE_KINDS, Step, Tape, Value, ancestors
from fxcost.sharding.axes import trains_a_batch_norm
from fxcost.sharding.batch_axis import BatchAxis, Finding
from fxcost.sharding.placements import SAME, Reason, Split
from fxcost.sharding.separation import Separation

_MOST_SHOWN = 3
_WHAT = {
    Reason.ALONG: "works along the batch axis",
    Reason.CONFLICT: "pairs each sample with the others",
    Reason.POSITION: "treats samples by their position in the batch",
    Reason.NONLINEAR: "uses a statistic of the batch, so the loss is no sum or mean over samples",
    Reason.UNKNOWN: "is an op that fxcost cannot follow the batch axis through",
    Reason.DIFFERS: "cannot be shown to do for a micro-batch what it does for the whole batch",
    Reason.FOLLOWS: "cannot be shown to do for a micro-batch what it does for the whole batch",
    Reason.LATE: "uses a mean whose count is known only once the step has run",
}
_ALONE = "Each micro-batch computes that alone, so the gradient may differ from the whole batch's. "
_REMEDY = "Write it sample by sample, or plan one micro-batch and one replica."
BLIND = (
    "The model takes only one size of batch, so fxcost cannot show that its micro-batches add up to the whole batch. "
    "Sums are added and means are averaged. Pass the model itself in place of a traced graph."
)


def warnings_of(separation: Separation, part: Tape, size: int) -> list[str]:
    """`size` is that of a micro-batch. One that is the whole batch has nothing to warn of."""
    if separation.axis is None:
        return []
    norms = [step for step in part.steps if _is_batch_norm(step)]
    messages = [
        f"{step.module or 'The model'} normalises over the batch, and sees micro-batches of {size}. "
        "That trains differently from the whole batch; pin `microbatches` to choose their size."
        for step in norms[:1]
    ]
    if separation.axis.blind:
        messages.append(BLIND)
    else:
        by_line = {(each.step.source, each.step.op): each for each in reversed(_mixing(separation))}
        in_order = sorted(by_line.values(), key=lambda each: each.step.index)
        messages += [_message(each) for each in in_order[:_MOST_SHOWN]]
        messages += [_metric_message(each.name, each.doubt) for each in separation.metrics if each.doubt]
    return messages + _state_warnings(part, {step.module for step in norms})


def counter_warning(name: str) -> str:
    name = "a number in a closure" if name == "cell_contents" else f"the number `{name}`"
    return f"The model or its loss changes {name}, which a pipeline leaves as it is. Change it between steps."


def _mixing(separation: Separation) -> list[Finding]:
    return [finding for finding in separation.findings if not _is_batch_norm(finding.step)]


def _is_batch_norm(step: Step) -> bool:
    return "batch_norm" in step.op and any(map(trains_a_batch_norm, step.effect.calls))


def _named(step: Step) -> str:
    return f"{step.op} in {sources.place(step.scope, step.source)}"


def _message(finding: Finding) -> str:
    cause = f", from {_named(finding.cause)}" if finding.cause else ""
    late = "Return (sum, count) from loss_fn." if finding.reason is Reason.LATE else _REMEDY
    return f"{_named(finding.step)} {_WHAT[finding.reason]}{cause}. {_ALONE}{late}"


def _metric_message(name: str, doubt: Finding) -> str:
    what = _WHAT[doubt.reason].partition(", so the loss")[0]
    return (
        f"The metric {name!r} may differ from the whole batch's: {_named(doubt.step)} {what}. Each micro-batch "
        "computes that alone, and they are averaged. Make the metric of sums and means over the samples."
    )


def _state_warnings(tape: Tape, known: set[str]) -> list[str]:
    """A write that depends on no earlier state and no data, such as filling a cache, can be made again and again."""
    for step in tape.steps:
        written = [value for value in step.writes if value.storage.kind in STATE_KINDS]
        if written and step.module not in known and step.op != "instance_norm":
            overwrites = step.op in ("copy_", "fill_", "zero_")
            read = [value for value in step.inputs if not overwrites or value not in written]
            behind = [*read, *(v for each in ancestors(v.producer for v in read) for v in each.inputs)]
            if any(value.storage.kind == "input" or value.storage.written for value in behind if not value.producer):
                return [
                    f"{_named(step)} updates {_name_of(written[0], tape)} once for each micro-batch, where the model "
                    "would once for the batch. Update it between steps, or plan one micro-batch."
                ]
    return []


def _name_of(value: Value, tape: Tape) -> str:
    return next(name for name, each in tape.state.items() if each.storage is value.storage)


def check_inputs(separation: Separation, sequences: Sequence[str]) -> None:
    """Refuse an input that the findings show to be cut wrongly. `sequences` are lists as long as the batch."""
    axis, findings = separation.axis, _mixing(separation)
    if axis is None or axis.blind:
        return
    for finding in findings:
        if finding.reason in (Reason.POSITION, Reason.DIFFERS):
            _check_uncut(axis, finding.step)
        if finding.reason in (Reason.POSITION, Reason.CONFLICT):
            _check_cut(axis, finding.step)
    unexplained = [each for each in findings if each.reason in (Reason.POSITION, Reason.DIFFERS)]
    if sequences and unexplained:
        raise UsageError(
            f"{sequences[0]} has an item for each sample, and only tensors are cut into micro-batches, so "
            f"{_named(unexplained[0].step)} would get other samples' items. Make that input a tensor."
        )


def _check_uncut(axis: BatchAxis, step: Step) -> None:
    for value in step.inputs:
        behind = axis.facts.inputs_behind(value)
        if behind and all(axis.placed[each] == SAME for each in behind) and any(each.spec.shape for each in behind):
            name = min(each.name for each in behind)
            raise UsageError(
                f"The input {name} is not cut into micro-batches, but {_named(step)} uses it sample by sample. "
                "Give it a batch axis, with the same number of rows for each sample, and name that axis in batch_dims."
            )


def _check_cut(axis: BatchAxis, step: Step) -> None:
    """Such an input has shrunk to one row, which is then broadcast against an axis that keeps its size."""
    first = axis.whole.inputs[0]
    shapes = [(value.spec.shape, axis.twin[value].spec.shape) for value in step.outputs[:1] if value in axis.twin]
    if any(sum(map(operator.ne, *pair)) > 1 for pair in shapes):  # each sample against each other one
        return
    for value in step.inputs:
        placed, twin = axis.placed.get(value), axis.twin.get(value)
        if not (isinstance(placed, Split) and twin and twin.spec.shape[placed.dim] == 1):
            continue
        behind = axis.facts.inputs_behind(value)
        others = {each for other in step.inputs if other is not value for each in axis.facts.inputs_behind(other)}
        if len(behind) == 1 and first not in behind and not behind & others and axis.facts.follows_from_inputs(value):
            raise UsageError(
                f"The input {behind.pop().name} is cut into micro-batches, but {_named(step)} does not use it "
                "sample by sample: its size only happens to be the batch's. Give None for it in batch_dims."
            )
