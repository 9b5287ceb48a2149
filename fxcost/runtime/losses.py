"""Weights that make the micro-batches' losses add up to the loss of the whole batch.

The loss is read as a sum of terms, each a reduction times scalars. A sum over samples has weight 1, a
mean 1/M, and a mean that ignores some labels its share of those that count. Scalars are taken from a
trace of the whole batch, since one such as `1 / len(x)` or `1 / mask.sum()` differs in a micro-batch.
"""

import dataclasses
import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from fxcost.errors import UsageError
from fxcost.ir import trees
from fxcost.ir.tape import Step, Tape, Value
from fxcost.stages.dataflow import ancestors

_UNCHANGED = {"to", "float", "double", "type_as", "clone", "contiguous", "squeeze", "view", "reshape", "sum", "mean"}
_SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}
_COUPLED = (
    "The loss has a part, {}, that is no sum or mean over samples that fxcost knows. Each micro-batch computes it "
    "alone, and the results are averaged. For another weighting, return (sum, count) from loss_fn."
)
_MIXED = "{} combines the samples of a batch, and sees one micro-batch at a time. That trains differently."
_REDUCTIONS = {"sum", "mean", "var", "std", "var_mean", "std_mean", "max", "min", "amax", "amin", "norm", "logsumexp"}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "cumsum", "normalize"}


class Counted(NamedTuple):
    """What a classification loss divides by: the labels that are not ignored, each with its class's weight."""

    labels: Value
    weight: Value | None
    ignored: int


@dataclasses.dataclass(frozen=True)
class Term:
    value: Value | None  # None for a constant
    kind: str  # "sum", "mean", "counted", or "unknown", which is taken as a mean
    scale: float = 1.0
    factors: tuple[tuple[Value, int], ...] = ()  # scalars of the whole batch's trace, each with its power
    counted: Counted | None = None


class Loss(NamedTuple):
    terms: list[Term]
    late_count: Value | None = None  # of (sum, count), where only the model can tell it
    mixing: tuple[Step, ...] = ()  # the steps below the terms that combine samples

    @property
    def results(self) -> list[Value]:
        values = [term.value for term in self.terms] + [self.late_count]
        return list(dict.fromkeys(value for value in values if value is not None))

    def warnings(self) -> list[str]:
        unknown = [term.value.producer for term in self.terms if term.kind == "unknown" and term.value]
        found = [_COUPLED.format(f"{step.op} at {step.source}") for step in unknown if step]
        return found + [_MIXED.format(f"{step.op} at {step.source}") for step in self.mixing[:1]]


def coupling_warnings(tape: Tape, size: int, count: int) -> list[str]:
    for step in tape.steps if count > 1 else ():
        for call in step.effect.calls if "batch_norm" in step.op else ():
            if "batch_norm" in str(call.op) and call.arg("training", "no_" not in str(call.op)):
                return [
                    f"{step.module or 'The model'} normalises over the batch, and sees micro-batches of {size}. "
                    "That trains differently from the whole batch; pin `microbatches` to choose their size."
                ]
    return []


def loss_of(tape: Tape) -> Value | None:
    """A model whose only output is a scalar returns its loss."""
    lone = type(tape.template) is trees.Slot and not tape.outputs[0].spec.shape
    return tape.loss or (tape.outputs[0] if lone else None)


def read_loss(tape: Tape, whole: Tape | None, count: int) -> Loss:
    """`tape` is that of one of `count` micro-batches. `whole` is None where the model refuses the whole batch."""
    loss, twin = loss_of(tape), whole and loss_of(whole)
    assert loss is not None
    if loss.spec.numel != 1:
        raise UsageError(f"The loss is {loss.spec}, not a scalar. Reduce it with a mean or a sum.")
    reader = _Reader(tape, count, blind=twin is None)
    if (total := _stated_count(tape)) is None:
        terms = reader.terms(loss, twin or loss) if count > 1 else [Term(loss, "sum")]
        return Loss(terms, mixing=_mixing(terms, tape, whole))
    if not isinstance(total, Value):
        return Loss([Term(loss, "sum", 1 / (total * count))])
    if whole is None or not follows_from_inputs(total):
        return Loss([Term(loss, "sum")], total)
    return Loss([Term(loss, "sum", factors=((_stated_count(whole), -1),))])


def _mixing(terms: Sequence[Term], tape: Tape, whole: Tape | None) -> tuple[Step, ...]:
    """The batch axis is the one on which the two traces differ."""
    if whole is None or [step.op for step in tape.steps] != [step.op for step in whole.steps]:
        return ()

    def mixes(step: Step, twin: Step) -> bool:
        if step.op not in _REDUCTIONS | _ALONG_AN_AXIS or not (step.inputs and step.outputs):
            return False
        small, large = step.inputs[0].spec.shape, twin.inputs[0].spec.shape
        if step.op in _REDUCTIONS:
            return small != large and step.outputs[0].spec.shape == twin.outputs[0].spec.shape
        args, kwargs = step.arguments()
        axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
        return isinstance(axis, int) and small != large and small[axis] != large[axis]

    known = [term.value.producer for term in terms if term.kind != "unknown" and term.value and term.value.producer]
    below = ancestors(value.producer for step in known for value in step.inputs)
    return tuple(step for step in below if mixes(step, whole.steps[step.index]))


def follows_from_inputs(value: Value) -> bool:
    """Whether every rank can work it out before the step."""
    steps = ancestors([value.producer])
    storages = {each.storage for step in steps for each in step.inputs} | {value.storage}
    return not any(step.effect.random for step in steps) and not any(
        storage.kind == "param" or (storage.kind == "buffer" and storage.written) for storage in storages
    )


def weights_of(
    loss: Loss, parts: Sequence[Mapping[Value, torch.Tensor]], whole: Mapping[Value, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """[micro-batch, term], given the data of each term's `counted` in each micro-batch, and of its `factors`."""
    columns = []
    for term in loss.terms:
        column = torch.full([len(parts)], term.scale, dtype=torch.float64, device=device)
        if term.counted:
            counts = torch.stack([_count(term.counted, part) for part in parts]).double()
            column *= counts / counts.sum()
        elif term.kind != "sum":
            column /= len(parts)
        for value, power in term.factors:
            column *= whole[value].double().reshape(()) ** power
        columns.append(column)
    return torch.stack(columns, dim=1)


def weighted(loss: Loss, results: Mapping[Value, torch.Tensor], weights: torch.Tensor) -> torch.Tensor:
    """One micro-batch's share. A mean over no labels is NaN, and has weight 0."""
    wide = torch.float64 if any(value.spec.dtype == torch.float64 for value in loss.results) else torch.float32
    weights = weights.to(wide)
    values = [results[term.value].reshape(()).to(wide) if term.value else weights.new_ones(()) for term in loss.terms]
    return (torch.stack(values).masked_fill(weights == 0, 0) * weights).sum()


def _count(counted: Counted, data: Mapping[Value, torch.Tensor]) -> torch.Tensor:
    labels = data[counted.labels]
    kept = labels != counted.ignored
    return kept.sum() if counted.weight is None else (data[counted.weight][labels * kept] * kept).sum()


def _stated_count(tape: Tape) -> Any:
    pair = tape.template.get("loss") if isinstance(tape.template, Mapping) else None
    if not isinstance(pair, tuple | list):
        return None
    count = trees.fill(pair, tape.outputs)[1] if len(pair) == 2 else None
    if not (
        count.spec.numel == 1 if isinstance(count, Value) else isinstance(count, numbers.Real) and float(count) > 0
    ):
        raise UsageError("loss_fn must return a scalar, or a pair (sum, count) whose count is one number above 0.")
    return count


class _Reader:
    """Walks a micro-batch's loss and the whole batch's side by side."""

    def __init__(self, tape: Tape, count: int, blind: bool) -> None:
        self._count, self._blind = count, blind
        self._last_guard = max((step.index for step in tape.steps if step.is_guard), default=-1)

    def terms(self, value: Any, twin: Any) -> list[Term]:
        if not isinstance(value, Value):
            return [Term(None, "mean", float(twin))] if twin else []
        step, other = value.producer, getattr(twin, "producer", None)
        if step is None or other is None or step.op != other.op or (step.writes and step.index < self._last_guard):
            return [self._unknown(value)]
        (args, kwargs), twins = step.arguments(), other.arguments()[0]
        op = step.op.rstrip("_").replace("true_divide", "div").replace("truediv", "div")
        found: list[Term] | None = None
        if op in _SIGNS and not kwargs and len(args) == len(_SIGNS[op]):
            parts = zip(_SIGNS[op], args, twins, strict=True)
            found = [_scaled(term, sign, 1) for sign, *pair in parts for term in self.terms(*pair)]
        elif op in ("mul", "rmul", "div") and not kwargs and len(args) == 2:
            flip = op != "div" and self._is_scalar(twins[0]) and not self._is_scalar(twins[1])
            if self._is_scalar(twins[1 - flip]):
                inner = self.terms(args[flip], twins[flip])
                if not all(term.kind == "unknown" or (self._blind and term.kind == "sum") for term in inner):
                    found = [_scaled(term, twins[1 - flip], -1 if op == "div" else 1) for term in inner]
        elif op in _UNCHANGED and args[0].spec.numel == 1 and twins[0].spec.numel == 1:
            found = self.terms(args[0], twins[0])
        elif reduction := self._reduction(step, other):
            found = [reduction]
        return found or [self._unknown(value)]

    def _is_scalar(self, item: Any) -> bool:
        if not isinstance(item, Value):
            return isinstance(item, numbers.Real)
        return not self._blind and not item.requires_grad and follows_from_inputs(item)

    @staticmethod
    def _unknown(value: Value) -> Term:
        """What no input reaches, such as a penalty on the weights, is the same in every micro-batch."""
        read = [value, *(each for step in ancestors([value.producer]) for each in step.inputs)]
        return Term(value, "unknown" if any(each.storage.kind == "input" for each in read) else "mean")

    def _reduction(self, step: Step, other: Step) -> Term | None:
        value, (args, kwargs) = step.outputs[0], step.arguments()
        if not self._blind and other.inputs[0].spec.numel != self._count * step.inputs[0].spec.numel:
            return None  # what it reduces does not have one part for each sample
        if step.op in ("sum", "mean"):
            return Term(value, step.op)
        if getattr(functional, step.op, None) is not step.func or not inspect.isfunction(step.func):
            return None
        bound = inspect.signature(step.func).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given.get("size_average") is not None or given.get("reduce") is not None:
            return None
        if given.get("reduction") == "sum":
            return Term(value, "sum")
        if given.get("reduction") not in ("mean", "batchmean"):
            return None
        if "ignore_index" in given and not given["target"].spec.dtype.is_floating_point:
            ignored = -100 if given["ignore_index"] is None else given["ignore_index"]
            counted = Counted(given["target"], given.get("weight"), ignored)
            known = all(follows_from_inputs(each) for each in counted[:2] if isinstance(each, Value))
            return Term(value, "counted", counted=counted) if known else None
        if step.op in ("mse_loss", "l1_loss") and given.get("weight") is not None:
            return None  # it divides by the sum of the weights
        return Term(value, "mean")


def _scaled(term: Term, scalar: Any, power: int) -> Term:
    if isinstance(scalar, Value):
        return dataclasses.replace(term, factors=(*term.factors, (scalar, power)))
    return dataclasses.replace(term, scale=term.scale * float(scalar) ** power)
