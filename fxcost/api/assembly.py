"""What the passes left on a graph, gathered into a `ReportRecord`."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fxcost.api.tokens import tokens_of
from fxcost.costs.counts.counting import Calls, distinct, unknown_ops
from fxcost.costs.counts.rules.collectives import COLLECTIVE_OF
from fxcost.costs.memory.liveness import Liveness
from fxcost.costs.memory.optimizers import as_stepped, optimizer_cost
from fxcost.costs.time.error import time_error, traits_of
from fxcost.costs.time.op_time import optimizer_time
from fxcost.errors import PassOrderError
from fxcost.hardware.device import Device
from fxcost.ir import annotations
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Step, Storage, Tape, Value, lineage
from fxcost.kernels.fused import chain_of
from fxcost.passes.backward_cost import BackwardCounts, backward_counts
from fxcost.passes.count_flops import ForwardCounts, forward_counts
from fxcost.passes.estimate_memory import MemoryEstimate, memory_estimate
from fxcost.passes.estimate_time import time_estimate
from fxcost.recipe.float8 import float8_layers, float8_notes
from fxcost.recipe.rewrites import name_of
from fxcost.records.layout import Layout
from fxcost.records.mesh import Mesh
from fxcost.records.report import (
    Cost,
    DeviceSummary,
    Memory,
    ModuleRecord,
    OpRecord,
    PassChange,
    ReportRecord,
    Timing,
    total,
)
from fxcost.torch_compat.internals import op_name

_DIRECTIONS = ("forward", "backward", "recompute")
_StateFigures = tuple[int, int, int, int, int]  # a count of parameters, and the first four fields of `Memory`
_NO_STATE = 0, 0, 0, 0, 0


def report_record(graph_module: fx.GraphModule) -> ReportRecord:
    """For a graph on which the five costing passes have run, all for one device. The nodes have the last word."""
    memory, time = memory_estimate(graph_module), time_estimate(graph_module, "summarize")
    tape = time.tape
    if memory.tape is not tape:
        raise PassOrderError(
            f"The graph's memory is for {memory.device.name}, and its times for {time.device.name}. "
            "Run EstimateMemory and EstimateTime for one device."
        )
    forward, backward = forward_counts(graph_module, tape), backward_counts(graph_module, tape)
    ops = _ops(tape, time.timings, forward, backward, memory.liveness)
    modules = _modules(tape, ops, memory)
    root, update = modules[0], memory.liveness.optimizer
    update_time = optimizer_time(update.traffic, update.kernels, time.device) if update.kernels else 0.0
    step_time = root.step_time + update_time
    measured = sum(timing.measured for timing in time.timings) + update_time * time.optimizer_measured
    measured_share = measured / step_time if step_time else 0.0
    recipe = annotations.peek(graph_module, "recipe")
    traits = traits_of(Layout(Mesh()), any(op.fuses for op in ops), bool(float8_layers(ops)))
    autocast = next((step.mode.autocast for step in tape.steps if step.mode.autocast), None)
    return ReportRecord(
        model=tape.name,
        inputs=tuple(f"{value.name}: {value.spec}" for value in tape.inputs),
        device=device_summary(time.device, forward),
        training=tape.grad,
        autocast=None if autocast is None else str(autocast).removeprefix("torch."),
        optimizer=str(memory.optimizer) if memory.optimizer else None,
        params=root.params,
        forward=root.forward,
        backward=root.backward,
        recompute=root.recompute,
        optimizer_time=update_time,
        step_time=step_time,
        measured_share=measured_share,
        memory=memory.memory,
        profile=memory.liveness.ledger.profile(),
        ops=tuple(ops),
        modules=(dataclasses.replace(root, memory=memory.memory), *modules[1:]),
        unknown_ops=unknown_ops(forward.calls, backward.calls),
        warnings=(*tape.warnings, *float8_notes(recipe.passes if recipe else (), ops)),
        time_error=time_error(time.device, time.kind, measured_share, traits) if time.kind else None,
        pass_changes=_pass_changes(graph_module),
        tokens=tokens_of(tape),
    )


def _ops(
    tape: Tape, timings: Sequence[Timing], forward: ForwardCounts, backward: BackwardCounts, liveness: Liveness
) -> list[OpRecord]:
    """Equal steps share the very same calls and figures, so what follows from those is worked out once."""
    ops, known = [], dict[tuple[int, ...], dict[str, Any]]()
    columns = timings, forward.calls, backward.calls, forward.costs, backward.costs, backward.recompute_costs
    source = functools.cache(str)
    for step, figures in zip(tape.steps, zip(*columns, strict=True), strict=True):
        if (key := (id(step.effect), *map(id, figures))) not in known:
            known[key] = _fields_of(step, *figures)
        named = [value for value in step.inputs if value.name]
        ops.append(
            OpRecord(
                name=step.name,
                module=step.module,
                source=source(step.source),
                inputs=tuple({value.producer.index: None for value in step.inputs if value.producer}),
                memory=liveness.by_step[step].record(),
                params=_names(value for value in named if value.storage.kind == "param") if named else (),
                reads=_names(value for value in named if value.storage.kind != "param") if named else (),
                **known[key],
            )
        )
    return ops


def _fields_of(step: Step, timing: Timing, forward: Calls, backward: Calls, *costs: Cost) -> dict[str, Any]:
    """Those of its record that do not depend on its place in the model."""
    seconds = (timing.forward, timing.backward, timing.recompute)
    timed = (Cost(cost.macs, cost.flops, each) for cost, each in zip(costs, seconds, strict=True))
    return dict(zip(_DIRECTIONS, timed, strict=True)) | {
        "op": step.op,
        "shape": " ".join(str(value.spec) for value in step.outputs[: min(step.effect.returned, 3)]),
        "bound": timing.bound,
        "measured": timing.measured > sum(seconds) / 2,
        "traffic": timing.traffic,
        "fuses": _fused_ops(step),
        "collectives": _collectives(forward=forward, backward=backward),
    }


def _pass_changes(graph_module: fx.GraphModule) -> tuple[PassChange, ...]:
    """Of the passes that were asked for. What makes a micro-batch exact also runs as a pass, and is none of them."""
    recipe = annotations.peek(graph_module, "recipe")
    asked = set(map(name_of, recipe.passes if recipe else ()))
    return tuple(each for each in annotations.peek(graph_module, "changes") or () if each.name in asked)


def _names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(value.name for value in values))


def _fused_ops(step: Step) -> tuple[str, ...]:
    keys = (call.args[0] for call in step.effect.calls if op_name(call.op) == "fxcost::fused")
    return tuple(op for key in keys for op in chain_of(key).ops)


def _collectives(**directions: Calls) -> tuple[str, ...]:
    names = ((op_name(call.op), direction) for direction, calls in directions.items() for call, _ in calls)
    return tuple(f"{COLLECTIVE_OF[name]} in {direction}" for name, direction in names if name in COLLECTIVE_OF)


def device_summary(device: Device, forward: ForwardCounts) -> DeviceSummary:
    macs: collections.Counter[torch.dtype] = collections.Counter()
    for calls, count in distinct(forward.calls):
        for call, work in calls:
            if work and work.macs and call.inputs:
                macs[call.inputs[0].dtype] += count * work.macs
    dtype = macs.most_common(1)[0][0] if macs else torch.float32
    return DeviceSummary(
        name=device.name,
        memory=device.memory_budget,
        peak_flops=device.peak_flops(dtype),
        bandwidth=device.bandwidth,
        headroom=device.usable_memory - device.memory_budget,
    )


def _modules(tape: Tape, ops: Sequence[OpRecord], estimate: MemoryEstimate) -> list[ModuleRecord]:
    """Each is made from its own steps and its children's records. A tensor that several of them hold counts once."""
    liveness, paths = estimate.liveness, _parents_first(tape.modules)
    figures = _state_figures(tape, estimate)
    parts: dict[str, list[OpRecord | ModuleRecord]] = {path: [] for path in paths}
    peaks = dict.fromkeys(paths, 0)
    for op, own in zip(ops, map(liveness.by_step.__getitem__, tape.steps), strict=True):
        if op.module in parts:
            parts[op.module].append(op)
            peaks[op.module] = max(peaks[op.module], own.forward_peak, own.backward_peak)
    held: dict[str, dict[Storage, _StateFigures]] = {path: {} for path in paths}
    records = {}
    for path in reversed(paths):
        info, own_parts = tape.modules[path], parts[path]
        held[path].update((value.storage, figures(value)) for value in (*info.params, *info.buffers))
        count, params, buffers, grads, optimizer = map(sum, zip(*held[path].values(), _NO_STATE, strict=True))
        memory = Memory(params, buffers, grads, optimizer, sum([each.memory.saved for each in own_parts]), peaks[path])
        forward, backward, recompute = (total(map(operator.attrgetter(name), own_parts)) for name in _DIRECTIONS)
        records[path] = ModuleRecord(path, info.type, count, forward, backward, recompute, memory)
        if path:
            parent = path.rpartition(".")[0]
            parts[parent].append(records[path])
            peaks[parent] = max(peaks[parent], peaks[path])
            held[parent] |= held[path]
    return [records[path] for path in paths]


def _state_figures(tape: Tape, estimate: MemoryEstimate) -> Callable[[Value], _StateFigures]:
    trained = {value.storage for value in estimate.liveness.trained}

    @functools.cache
    def to_train(spec: TensorSpec) -> tuple[int, int]:
        state = optimizer_cost(estimate.optimizer, [spec], tape.backend.kind).state
        return as_stepped(estimate.optimizer, spec).nbytes, sum(state)

    def figures(value: Value) -> _StateFigures:
        storage = value.storage
        if storage.kind != "param":
            return 0, 0, storage.nbytes, 0, 0
        return value.elements, storage.nbytes, 0, *(to_train(value.spec) if storage in trained else (0, 0))

    return figures


def _parents_first(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(each for path in paths for each in ("", *lineage(path))))
