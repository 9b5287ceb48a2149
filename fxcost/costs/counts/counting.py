"""The MACs and FLOPs of steps: our rules for their ATen ops, unless a user's rule covers the op or the step."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from fxcost.costs.counts import masks
from fxcost.costs.counts.backward import BackwardStep
from fxcost.costs.counts.registry import Stated, apply_formula, key_of, user_rules
from fxcost.costs.counts.rules import count
from fxcost.costs.counts.work import Work
from fxcost.errors import FxcostWarning
from fxcost.ir import graph_ops
from fxcost.ir.call_types import Func
from fxcost.ir.signatures import ArgumentBuilder
from fxcost.ir.specs import OpCall
from fxcost.ir.tape import Step, Tape
from fxcost.probing import stand_ins
from fxcost.probing.inference import with_tensors
from fxcost.records.report import Cost
from fxcost.torch_compat import internals

_OPAQUE, _OPAQUE_BACKWARD = stand_ins.own.opaque.default, stand_ins.own.opaque_backward.default


class Counted(NamedTuple):
    call: OpCall
    work: Work | None  # None for an unknown op


Calls = tuple[Counted, ...]


class Counter:
    """Steps with one signature get the very same `Calls`, so a later pass can cache by identity."""

    def __init__(self, rules: Mapping[object, Func] | None = None, discount_masked: bool = False) -> None:
        self._rules = user_rules(rules)
        self._discount = discount_masked
        self._lists: dict[int, tuple[Any, Calls]] = {}
        self._with_sums: dict[tuple[int, tuple[OpCall | None, ...]], tuple[Calls, Calls]] = {}
        self._costs: dict[int, tuple[Calls, Cost]] = {}
        self._stated: dict[Any, Stated | None] = {}
        self._shares: dict[Any, Fraction] = {}

    def forward(self, step: Step) -> Calls:
        if stated := self._step_rule(step):
            return (Counted(_opaque_call(_OPAQUE, step), stated.forward),)
        return self._count_all(step.effect.calls)

    def backward(self, action: BackwardStep) -> Calls:
        calls, stated = self._count_all(action.effect.calls), self._step_rule(action.step)
        if stated:
            hidden = any(each.work is None for each in calls) or isinstance(action.step.func, graph_ops.Opaque)
            twice = Work(2 * stated.forward.macs, 2 * stated.forward.flops)
            if stated.backward is not None or hidden:
                work = twice if stated.backward is None else stated.backward
                calls = (Counted(_opaque_call(_OPAQUE_BACKWARD, action.step), work),)
        if not any(action.sums):
            return calls
        if (key := (id(calls), action.sums)) not in self._with_sums:
            self._with_sums[key] = calls, calls + tuple(self._count(call) for call in action.sums if call)
        return self._with_sums[key][1]

    def recompute(self, step: Step, calls: int) -> Calls:
        forward = self.forward(step)
        return forward if calls == len(step.effect.calls) else forward[:calls]

    def cost(self, tape: Tape, step: Step, calls: Calls) -> Cost:
        if id(calls) not in self._costs:
            works = [work for _, work in calls if work]
            self._costs[id(calls)] = calls, Cost(sum(work.macs for work in works), sum(work.flops for work in works))
        cost = self._costs[id(calls)][1]
        if not (self._discount and cost.macs):
            return cost
        if (key := (step.effect, *step.inputs[3:])) not in self._shares:
            self._shares[key] = masks.kept_share(tape, step)
        return Cost(int(cost.macs * self._shares[key]), int(cost.flops * self._shares[key]))

    def _count_all(self, calls: tuple[OpCall, ...]) -> Calls:
        if id(calls) not in self._lists:
            self._lists[id(calls)] = calls, tuple(map(self._count, calls))
        return self._lists[id(calls)][1]

    def _count(self, call: OpCall) -> Counted:
        name = internals.op_name(call.op)
        if name not in self._rules:
            return Counted(call, count(call))
        with internals.clean_slate():
            args, kwargs = with_tensors(call, lambda spec: spec.empty("meta"), torch.device("meta"))
            return Counted(call, apply_formula(name, self._rules[name], args, kwargs).forward)

    def _step_rule(self, step: Step) -> Stated | None:
        if not self._rules:
            return None
        if step.effect not in self._stated:
            owner = getattr(step.func, "owner", None)
            keys = owner.__mro__ if owner else [key_of(step.func)]
            formula = next((self._rules[key] for key in keys if key in self._rules), None)
            self._stated[step.effect] = None
            if formula:
                with internals.clean_slate():
                    tensors = [value.spec.empty("meta") for value in step.inputs]
                    args, kwargs = ArgumentBuilder(tensors)(step.effect.signature.arguments)
                    args = args[1:] if isinstance(step.func, graph_ops.Opaque) else args
                    self._stated[step.effect] = apply_formula(step.op, formula, args, kwargs)
        return self._stated[step.effect]


def restated(
    tape: Tape, calls: tuple[Calls, ...], counted: Sequence[Cost], stated: Sequence[Cost]
) -> tuple[Calls, ...]:
    """`calls`, but a step whose stated cost is not the counted one is one call with that work, as under a rule."""
    if stated is counted:
        return calls
    return tuple(
        own if cost == old else (Counted(_opaque_call(_OPAQUE, step), Work(cost.macs, cost.flops)),)
        for step, own, old, cost in zip(tape.steps, calls, counted, stated, strict=True)
    )


def distinct(*lists: Sequence[Calls]) -> list[tuple[Calls, int]]:
    """Each step's calls, with how many steps share them."""
    every = [calls for each in lists for calls in each]
    counts = collections.Counter(map(id, every))
    return [(calls, counts[key]) for key, calls in dict(zip(map(id, every), every, strict=True)).items()]


def unknown_ops(*lists: Sequence[Calls]) -> dict[str, int]:
    """How often each op runs that is neither counted nor known to be free."""
    names: collections.Counter[str] = collections.Counter()
    for calls, steps in distinct(*lists):
        for call, work in calls:
            if work is None:
                hidden = {_OPAQUE: "{}", _OPAQUE_BACKWARD: "{} (backward)"}.get(call.op)
                names[hidden.format(call.args[0]) if hidden else internals.op_name(call.op)] += steps
    return dict(names)


def warn_of_unknown(unknown: Mapping[str, int]) -> None:
    if unknown:
        warnings.warn(
            f"No rule counts {', '.join(unknown)}, so the totals leave that work out. "
            "Give its cost with fxcost.register_rule or `rules=`.",
            FxcostWarning,
            stacklevel=2,
        )


def _opaque_call(op: Any, step: Step) -> OpCall:
    inputs = tuple(value.spec for value in step.inputs)
    return OpCall(op, (step.op, inputs), (), tuple(value.spec for value in step.outputs))
