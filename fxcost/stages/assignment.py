"""From a stage for each op, as someone has assigned them, to cuts; or an error that names the node at fault."""

import dataclasses
import itertools
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fxcost.errors import PlanError
from fxcost.ir import sources
from fxcost.ir.tape import Step, Storage, Tape, Value
from fxcost.stages.dataflow import Dataflow


def checked_stages(flow: Dataflow, labels: Sequence[object]) -> dict[Step, int]:
    """The stage of each op. `labels` has one for each step. A guard without one goes with what it checks."""
    stages: dict[Step, int] = {}
    for step in flow.ops:
        makers = [value.producer for value in step.inputs if value.producer in stages]
        latest = max(makers, key=lambda source: stages[source], default=None)  # type: ignore[index]
        label = labels[step.index]
        if step.is_guard and (label is None or latest):
            label = stages[latest] if latest else 0
        if isinstance(label, bool) or not isinstance(label, numbers.Integral) or int(label) < 0:
            found = "no stage" if label is None else f"the stage {label!r}"
            raise PlanError(f"{_named(step)} has {found}. Set node.meta['stage'] on every op, counting from 0.")
        stages[step] = int(label)
        if latest and stages[latest] > stages[step]:
            raise PlanError(
                f"{_named(step)} is in stage {label}, but reads {latest.node}, which stage {stages[latest]} makes. "
                "Data flows forward only: move one of the two."
            )
    used = sorted(set(stages.values()))
    for before, stage in itertools.pairwise([0, *used]):
        if stage > before + 1 and not set(range(before + 1, stage)) <= set(labels):
            step = next(step for step in flow.ops if stages[step] == stage)
            raise PlanError(f"{_named(step)} is in stage {stage}, and stage {stage - 1} has no op. Leave no gap.")
    return stages


def cuts_of(flow: Dataflow, stages: Mapping[Step, int]) -> list[int]:
    """Each stage's start, and then the end. Each stage's ops must stand together."""
    order = [stages[step] for step in flow.ops]
    for before, step in itertools.pairwise(flow.ops):
        if stages[step] < stages[before]:
            raise PlanError(
                f"{_named(step)} is in stage {stages[step]}, and comes after {before.node} of stage {stages[before]}. "
                "A plan's stages are runs of consecutive nodes: move it up in the graph."
            )
    cuts = [sum(stage < each for stage in order) for each in range(order[-1] + 1)]
    for cut in cuts[1:]:
        if not flow.valid[cut]:
            raise PlanError(
                f"{_named(flow.ops[cut])} cannot start a stage: a tensor that is written in place, or a reentrant "
                "checkpoint, lies on both sides of it. Cut before or after the ops that share it."
            )
    return [*cuts, len(order)]


def in_stage_order(tape: Tape, stages: Mapping[Step, int]) -> tuple[Tape, dict[Step, int]]:
    """A copy of the tape in which each stage's ops stand together, as parallel branches may not, with their stages."""
    _check_writes(stages)
    rank = dict(stages)
    for step in tape.steps:  # one that has no stage follows what it reads
        if step not in rank:
            rank[step] = max((rank[value.producer] for value in step.inputs if value.producer), default=0)
    values: dict[Value, Value] = {}
    steps: dict[Step, Step] = {}
    for index, step in enumerate(sorted(tape.steps, key=rank.__getitem__)):
        steps[step] = new = dataclasses.replace(step, index=index, inputs=tuple(values.get(v, v) for v in step.inputs))
        new.outputs = tuple(dataclasses.replace(value, producer=new) for value in step.outputs)
        values.update(zip(step.outputs, new.outputs, strict=True))
    results = {name: values.get(value, value) for name, value in tape.results.items()}
    outputs, loss = [values.get(v, v) for v in tape.outputs], tape.loss and values.get(tape.loss, tape.loss)
    ordered = dataclasses.replace(tape, steps=list(steps.values()), outputs=outputs, loss=loss, results=results)
    return ordered, {steps[step]: stage for step, stage in stages.items()}


def _check_writes(stages: Mapping[Step, int]) -> None:
    """No op may pass a write to memory that it uses."""
    users: dict[Storage, list[Step]] = defaultdict(list)
    for step in stages:
        for storage in {value.storage for value in step.inputs if value.storage.written}:
            for earlier in users[storage]:
                writes = any(value.storage is storage for value in (*earlier.writes, *step.writes))
                if writes and stages[earlier] > stages[step]:
                    raise PlanError(
                        f"{_named(step)} would run before {earlier.node}, and one of them writes in place to a tensor "
                        "that the other uses. Put them in one stage."
                    )
            users[storage].append(step)


def _named(step: Step) -> str:
    return f"Node {step.node}, of {sources.place(step.scope, step.source)},"
