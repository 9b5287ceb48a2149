"""From an annotated graph to the planner's chain of numbers, for the passes that cut and recompute."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from fxcost.costs.counts.backward import seeds_of
from fxcost.costs.counts.work import Work
from fxcost.costs.memory.optimizers import Optimizer, OptimizerCost, optimizer_cost
from fxcost.costs.time.op_time import op_time, optimizer_time
from fxcost.errors import UsageError
from fxcost.hardware.device import Device
from fxcost.hardware.links import all_reduce_time, link_between
from fxcost.ir import annotations
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.ir.tape import Step, Storage, Value
from fxcost.passes.estimate_time import TimeEstimate
from fxcost.planner import chain as column
from fxcost.planner.chain import Activation, Chain, Regions, Shared
from fxcost.planner.fitting import Layout
from fxcost.planner.occupancy import StageMemory
from fxcost.planner.pricing import Cluster
from fxcost.stages.dataflow import Dataflow, StageContents
from fxcost.stages.deferral import deferrable
from fxcost.stages.liveness import StageLiveness, relayed_bytes
from fxcost.stages.modules import regions_of, replayable
from fxcost.stages.outline import Outline
from fxcost.stages.placement import PlannedStage


def cluster_of(devices: Sequence[Device], replicas: int, resident: int, memory_limit: int | None) -> Cluster:
    """`devices` has one entry for each rank of a pipeline. Kinds are numbered as they first appear."""
    kinds = list(dict.fromkeys(devices))

    @functools.cache
    def link(source: int, destination: int) -> tuple[float, float]:
        found = link_between(devices[source], devices[destination], source * replicas, destination * replicas)
        return found.latency, 1 / found.bandwidth

    def reduction(rank: int) -> tuple[float, float]:
        ring = [devices[rank]] * replicas, range(rank * replicas, (rank + 1) * replicas)
        return all_reduce_time(1, *ring), (all_reduce_time(2**30, *ring) - all_reduce_time(1, *ring)) / 2**30

    limits = tuple(memory_limit or device.usable_memory for device in devices)
    reductions = tuple(map(reduction, range(len(devices))))
    return Cluster(tuple(map(kinds.index, devices)), limits, replicas, link, reductions, resident)


class CostedFlow:
    """A flow with its `chain`. `times` has an estimate for each kind of device.

    With `whole`, the one stage is the entire graph, which returns all its outputs and not only the loss.
    """

    def __init__(self, times: Sequence[TimeEstimate], optimizer: Optimizer | None, whole: bool = False) -> None:
        self.tape = tape = times[0].tape
        self.optimizer, self._whole = optimizer, whole
        roots = seeds_of(tape)
        self.flow = flow = Dataflow(tape, tape.outputs if whole or not roots else roots, roots)
        if not flow.ops:
            raise UsageError(f"The outputs of {tape.name} need no op, so there is nothing to plan. Check its forward.")
        self._devices = [estimate.device for estimate in times]
        self._deferred = {s: pair for s in flow.ops if (pair := deferrable(s)) and s.outputs[0] in flow.last_grad}
        seconds = np.array([_seconds(estimate, times[0]) for estimate in times])  # [kind, step, direction]
        self.outline = Outline(flow, seconds[0, [step.index for step in flow.ops]].sum(axis=1))
        self._measured: dict[Any, StageMemory] = {}
        self.chain = self._chain(seconds)

    @classmethod
    def of(cls, graph_module: fx.GraphModule, whole: bool = False) -> "CostedFlow":
        time, memory = (annotations.peek(graph_module, name) for name in ("EstimateTime", "EstimateMemory"))
        return cls([time], memory.optimizer, whole)

    @property
    def input_bytes(self) -> int:
        return sum(storage.nbytes for storage in {value.storage for value in self.tape.inputs})

    @functools.cached_property
    def homes(self) -> dict[Value, tuple[int, ...]]:
        """The ops that read each parameter and buffer. One that none reads stays with the one listed before it."""
        homes: dict[Value, tuple[int, ...]] = {}
        before: tuple[int, ...] = (0,)
        for value in dict.fromkeys(self.tape.state.values()):
            users = self.flow.state_users.get(id(value.tensor))
            homes[value] = before = tuple(sorted(users)) if users else before[:1]
        return homes

    def state(self, ranges: Sequence[tuple[int, int]]) -> list[Value]:
        """The parameters and buffers of a rank that has these ranges of ops, in the model's order."""
        values, owners, users = self._uses
        inside = np.any([(users >= start) & (users < stop) for start, stop in ranges], axis=0)
        return [values[index] for index in np.unique(owners[inside])]

    def sketches(self, layout: Layout) -> list[PlannedStage]:
        """The stages in terms of the tape's steps and the model's names."""
        ops, sketches = self.flow.ops, []
        for at, (start, stop) in enumerate(itertools.pairwise(layout.cuts)):
            own = set(self.state([(start, stop)]))
            names = tuple(name for name, value in self.tape.state.items() if value in own)
            regions = tuple((ops[first].index, ops[last - 1].index + 1) for first, last in layout.options[at].regions)
            rank = int(layout.pricing.events.placement[at])
            sketches.append(
                PlannedStage(rank, ops[start].index if at else 0, self.outline.cut_name(start), names, regions)
            )
        return sketches

    def trained(self, values: Sequence[Value]) -> list[TensorSpec]:
        return [value.spec for value in values if value.storage.kind == "param" and value in self.flow.last_grad]

    @functools.cached_property
    def _uses(self) -> tuple[list[Value], np.ndarray, np.ndarray]:
        pairs = [(index, user) for index, users in enumerate(self.homes.values()) for user in users]
        owners, users = np.array(pairs, np.int64).reshape(-1, 2).T
        return list(self.homes), owners, users

    def _chain(self, seconds: np.ndarray) -> Chain:
        flow, count = self.flow, len(self.flow.ops)
        own = np.zeros((len(self._devices), len(self.tape.steps), column.COLUMNS))
        own[..., column.FORWARD], own[..., column.REPLAY] = seconds[..., 0], seconds[..., 2]
        own[..., column.BACKWARD] = seconds[..., 1] + seconds[..., 2]
        counted: set[Storage] = set()
        for step, (source, _) in self._deferred.items():
            own[:, step.index, column.WEIGHT] = seconds[:, step.index, 1] * (0.5 if source.requires_grad else 1.0)
            output = step.outputs[0].spec
            shared = source.storage in counted or source.storage.kind != "activation"
            own[:, step.index, column.DEFERRED] = output.nbytes + source.spec.numel * output.dtype.itemsize * (
                not shared
            )
            counted.add(source.storage)
        activations, saved = self._activations()
        costs = own[:, [step.index for step in flow.ops]]
        groups: dict[tuple[int, ...], np.ndarray] = defaultdict(lambda: np.zeros(costs[:, 0].shape))
        for step in sorted(flow.remade, key=lambda step: step.index):
            fresh = {value.storage for value in step.outputs} - {value.storage for value in step.inputs}
            own[:, step.index, column.COPIES] = sum(storage.nbytes for storage in fresh & saved)
            groups[tuple(sorted(flow.remade_for[step]))] += own[:, step.index]
        late = {weight for _, weight in self._deferred.values()}
        state_costs = functools.cache(self._state_costs)
        for value, users in self.homes.items():
            trained = bool(self.trained([value]))
            groups[users] += state_costs(value.spec, value.storage.nbytes, value.storage.kind, trained, value in late)
        for users in [users for users in groups if len(users) == 1]:
            costs[:, users[0]] += groups.pop(users)

        crossing, returning = np.zeros((2, count + 2))
        for value, born, last in flow.live:
            crossing[[born + 1, last + 1]] += value.spec.nbytes, -value.spec.nbytes
            if flow.last_grad.get(value, -1) > born:
                returning[[born + 1, flow.last_grad[value] + 1]] += value.spec.nbytes, -value.spec.nbytes
        can_replay, opens = replayable(flow)
        chain = Chain(
            costs=costs,
            shared=[Shared(users, total) for users, total in groups.items() if users and total.any()],
            activations=activations,
            working=np.zeros(count),
            crossing=crossing.cumsum()[:-1],
            returning=returning.cumsum()[:-1],
            roughness=self.outline.roughness(),
            saves=np.array([step.effect.last_save[0] >= 0 for step in flow.ops]),
            last_replay=np.array([_last_replay(step) for step in flow.ops]),
            replayable=np.array(can_replay),
            opens=np.array(opens),
            blocks=self.outline.block_starts,
            layers=self.outline.layers,
            measure=functools.cache(self._measure_once),
            optimizer_peak=lambda ranges: self._update(self.trained(self.state(ranges))).temporary,
        )
        working = self._simulate(self._contents(0, count), (), {}).working
        chain.working = np.maximum(np.array([working[step] for step in flow.ops]) - chain.kept[1:], 0)
        return chain

    def _activations(self) -> tuple[list[Activation], set[Storage]]:
        """Those of the placed ops, and every storage that autograd holds."""
        flow = self.flow
        born: dict[Storage, int] = {}
        reads: dict[Storage, dict[int, None]] = defaultdict(dict)
        saved: set[Storage] = set()
        found = []
        for at, step in enumerate(flow.ops):
            blocks = dict(enumerate(value.storage for value in step.inputs))
            for storage in blocks.values():
                reads[storage][at] = None
            for result, value in zip(step.effect.results, step.outputs, strict=True):
                if result.block not in blocks:
                    blocks[result.block], born[value.storage] = value.storage, at
            if any(value in flow.last_grad for value in step.outputs):
                saved.update(blocks[block] for block in step.effect.saved if block in blocks)
                inner = sum(step.effect.sizes[block] for block in step.effect.saved if block not in blocks)
                found += [Activation(inner, at, (), True)] * bool(inner and not step.regions)
        for storage, at in born.items():
            readers, kept = tuple(reads[storage]), storage in saved
            home = flow.ops[at].regions[:1]
            if home or any(flow.ops[reader].regions for reader in readers):  # the model's own checkpoint
                kept = any(
                    flow.ops[r].regions[:1] not in ((), home) or (kept and not flow.ops[r].regions) for r in readers
                )
            found.append(Activation(storage.nbytes, at, readers, kept))
        return found, saved

    def _update(self, specs: Sequence[TensorSpec]) -> OptimizerCost:
        return optimizer_cost(self.optimizer, specs, self.tape.backend.kind)

    def _state_costs(self, spec: TensorSpec, nbytes: int, kind: str, trained: bool, late: bool) -> np.ndarray:
        costs = np.zeros((len(self._devices), column.COLUMNS))
        costs[:, column.PARAMS], costs[:, column.STATE] = spec.numel * (kind == "param"), nbytes
        if trained:
            many = 72  # so that one tensor bears its share of a launch that takes several
            one, batch = self._update([spec]), self._update([spec] * many)
            add = OpCall(torch.ops.aten.add_.Tensor, (spec, spec), (), (spec,))
            costs[:, column.STATE] += sum(one.state)
            costs[:, column.GRADS], costs[:, column.SCRATCH] = spec.nbytes, batch.temporary / many
            for row, device in zip(costs, self._devices, strict=True):
                row[column.OPTIMIZER] = (
                    optimizer_time(batch.traffic, batch.kernels, device) / many if one.kernels else 0
                )
                row[column.ACCUMULATE] = op_time(add, Work(0, spec.numel), device).seconds
                row[column.LATE_ACCUMULATE] = row[column.ACCUMULATE] * late
        return costs

    def _contents(self, start: int, stop: int) -> StageContents:
        contents = self.flow.contents(start, stop, start == 0, stop == len(self.flow.ops))
        return contents._replace(steps=self.tape.steps, inputs=self.tape.inputs) if self._whole else contents

    def _simulate(
        self, contents: StageContents, regions: Regions, deferred: dict[Step, tuple[Value, Value]]
    ) -> StageLiveness:
        steps = set(contents.steps)
        return StageLiveness(
            self.tape,
            contents.steps,
            [value for value, _ in contents.received],
            contents.inputs,
            [value for value, _ in contents.sent],
            [value for value, grad in contents.sent if grad],
            regions=regions_of(self.flow, contents.steps, regions),
            deferred=deferred,
            packed=[
                v for v, _ in contents.sent if v.producer in steps and not v.spec.dense and v not in self.flow.results
            ],
        )

    def _measure_once(self, start: int, stop: int, regions: Regions, split: bool, local: bool) -> StageMemory:
        """Stages at the same place in equal blocks have the same memory."""
        relative = tuple((first - start, last - start) for first, last in regions)
        key = self.flow.form(start, stop), relative, split, local
        if key not in self._measured:
            self._measured[key] = self._measure(start, stop, regions, split, local)
        return self._measured[key]

    def _measure(self, start: int, stop: int, regions: Regions, split: bool, local: bool) -> StageMemory:
        contents = self._contents(start, stop)
        deferred = {step: self._deferred[step] for step in contents.steps if split and step in self._deferred}
        whole = self._simulate(contents, regions, {})
        half = self._simulate(contents, regions, deferred) if deferred else whole
        waiting, weight_peaks = half.weight_half()
        received, seeds = [value for value, _ in contents.received], [value for value, grad in contents.sent if grad]
        written = {value.storage for step in contents.steps for value in step.writes}
        copies = [value for value in (*received, *contents.inputs) if value.storage in written and not self._whole]
        arriving = sum(value.spec.nbytes for value in received)
        extra = sum(value.spec.nbytes for value in copies) - arriving * local
        backward = extra + relayed_bytes(received, seeds)
        return StageMemory(
            whole.held + extra,
            waiting,
            arriving * (not local),
            sum(value.spec.nbytes for value in seeds),
            sum(value.spec.nbytes for value, grad in contents.received if grad),
            half.grads - half.late_grads,
            half.late_grads,
            whole.forward_peak + extra,
            whole.backward_peaks.first + backward,
            whole.backward_peaks.later + backward,
            half.backward_peaks.first + backward,
            half.backward_peaks.later + backward,
            *weight_peaks,
        )


def _seconds(estimate: TimeEstimate, first: TimeEstimate) -> np.ndarray:
    """[step of `first`, direction]. A device that would run other steps is given its total, spread alike."""
    own, theirs = (np.array([(t.forward, t.backward, t.recompute) for t in each.timings]) for each in (estimate, first))
    return own if own.shape == theirs.shape else theirs * own.sum() / theirs.sum()


def _last_replay(step: Step) -> float:
    """A matmul saves its inputs before it runs, so a recomputation that ends with one leaves it out."""
    return float(step.effect.last_save[0] >= max(len(step.effect.calls), 1))
