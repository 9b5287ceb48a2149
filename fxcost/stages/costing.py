"""From a tape and the times of its steps to the planner's chain of numbers."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fxcost.costs.counts.backward import seeds_of
from fxcost.costs.counts.work import Work
from fxcost.costs.memory.optimizers import Optimizer, OptimizerCost, as_stepped, as_summed, has_masters, optimizer_cost
from fxcost.costs.time.op_time import accumulation_time, op_time, optimizer_time
from fxcost.errors import UsageError
from fxcost.hardware.device import Device
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.ir.tape import Step, Storage, Tape, Value
from fxcost.planner.chain import Chain, RankState
from fxcost.planner.costs import Costs
from fxcost.planner.ranges import Shared
from fxcost.records.report import Memory, Timing
from fxcost.stages.dataflow import Dataflow
from fxcost.stages.deferral import deferrable
from fxcost.stages.homes import StateHomes
from fxcost.stages.memory import StageSimulator, activations_of
from fxcost.stages.modules import replayable
from fxcost.stages.outline import Outline
from fxcost.stages.units import Experts, UnitsOfWeights, is_sharded

# An optimizer updates many tensors in one launch. So its time for one tensor is that for so many, divided by this.
_TENSORS_A_SAMPLE = 72


class DeviceTimes(NamedTuple):
    device: Device
    timings: Sequence[Timing]  # one for each step
    host_exposure: float = 1.0  # how much of a short kernel's launch the device waits for, in backward
    launching: float = 0.0  # the share of all its time in which it waits for the host


class CostedOps:
    """A tape's ops with their `chain` of costs. `times` has an entry for each kind of device.

    With `whole`, the one stage is the entire graph, which returns all its outputs and not only the loss.
    """

    def __init__(
        self,
        tape: Tape,
        times: Sequence[DeviceTimes],
        optimizer: Optimizer | None,
        experts: Experts,
        whole: bool = False,
    ) -> None:
        self.tape, self.optimizer, self.devices = tape, optimizer, [each.device for each in times]
        self._host_exposures = [each.host_exposure for each in times]
        self._launching = max(each.launching for each in times)
        self.name, roots = tape.name, seeds_of(tape)
        results = dict.fromkeys([*roots, *(each for each in tape.metrics.values() if isinstance(each, Value))])
        self.flow = flow = Dataflow(tape, tape.outputs if whole or not roots else list(results), roots)
        if not flow.ops:
            raise UsageError(f"The outputs of {tape.name} need no op, so there is nothing to plan. Check its forward.")
        self.assigned: list[int] | None = None
        self.homes = StateHomes(flow)
        self._deferred = {s: pair for s in flow.ops if (pair := deferrable(s)) and s.outputs[0] in flow.last_grad}
        by_step = self._step_costs(times)
        self.outline = Outline(flow)
        self._whole = whole
        self._experts = experts
        self.chain = self._chain(by_step, wide_sums=has_masters(optimizer))

    @property
    def input_bytes(self) -> int:
        return sum(storage.nbytes for storage in {value.storage for value in self.tape.inputs})

    def positions(self, names: Sequence[str]) -> list[int]:
        """The cuts before these modules or ops, unless the graph's own nodes say where they are."""
        return self.outline.positions(names) if self.assigned is None else self.assigned

    def update(self, specs: Sequence[TensorSpec]) -> OptimizerCost:
        """The optimizer's step over these parameters."""
        return optimizer_cost(self.optimizer, specs, self.tape.backend.kind)

    def memory(self, ranges: Sequence[tuple[int, int]], shards: int, wide_sums: bool) -> Memory:
        """What a rank with these ranges of ops holds from step to step, and its summed gradients."""
        return self._held(ranges, shards, wide_sums)[0]

    def offloaded_memory(
        self, ranges: Sequence[tuple[int, int]], shards: int, wide_sums: bool
    ) -> tuple[Memory, Memory]:
        """The same on the device and on the host, where the shards are there."""
        whole, host = (self._held(ranges, shards, wide_sums, on_host)[0] for on_host in (False, True))
        staying = (
            value for value in self.homes.held(ranges) if value.storage.kind == "param" and not is_sharded(value)
        )
        return Memory(sum(value.storage.nbytes for value in staying), whole.buffers), host

    def _held(
        self, ranges: Sequence[tuple[int, int]], shards: int, wide_sums: bool, on_host: bool = False
    ) -> tuple[Memory, OptimizerCost]:
        held = [value for value in self.homes.held(ranges) if is_sharded(value) or not on_host]
        weights = [value for value in held if value.storage.kind == "param"]
        units = UnitsOfWeights(self.homes, (), wide_sums, self._experts)
        trained, params = [], 0
        for value in weights:
            is_trained, spec, nbytes = self.homes.is_trained(value), value.spec, value.storage.nbytes
            if on_host or units.shards_of(value, shards) > 1:  # the shards are the master weights, if there are any
                spec = units.shard(value, shards)
                spec = as_stepped(self.optimizer, spec) if is_trained else spec
                nbytes = spec.nbytes
            params += nbytes
            trained += [spec] * is_trained
        update = optimizer_cost(self.optimizer, trained, "cpu") if on_host else self.update(trained)
        buffers = sum(value.storage.nbytes for value in held if value.storage.kind != "param")
        grads = sum(as_summed(spec, wide_sums or has_masters(self.optimizer)).nbytes for spec in trained)
        return Memory(params, buffers, grads, sum(update.state)), update

    def _rank_state(self, ranges: Sequence[tuple[int, int]], shards: int) -> RankState:
        memory, update = self._held(ranges, shards, wide_sums=False)  # the sums are rounded before the optimizer steps
        return RankState(memory.params + memory.buffers + memory.optimizer, memory.grads, update.temporary)

    def _host_state(self, wide_sums: bool, ranges: Sequence[tuple[int, int]], shards: int) -> RankState:
        """Its gradients are those that are added up, and its scratch what the optimizer needs beyond their bytes."""
        summed = self._held(ranges, shards, wide_sums, on_host=True)[0]
        memory, update = self._held(ranges, shards, wide_sums=False, on_host=True)
        scratch = max(memory.grads + update.temporary - summed.grads, 0)
        return RankState(memory.params + memory.optimizer, summed.grads, scratch)

    def _step_costs(self, times: Sequence[DeviceTimes]) -> Costs:
        """[kind of device, step]."""
        forward, backward, replay = np.array([_seconds(each, times[0]) for each in times]).transpose(2, 0, 1)
        costs = Costs.zeros(*forward.shape, forward=forward, backward=backward + replay, replay=replay)
        costs.communication = np.minimum([each.waiting for each in times[0].timings], costs.time)
        counted: set[Storage] = set()
        for step, (source, _) in self._deferred.items():
            costs.weight[:, step.index] = backward[:, step.index] * (0.5 if source.requires_grad else 1.0)
            output = step.outputs[0].spec
            costs.deferred[:, step.index] = output.nbytes
            if source.storage.kind == "activation" and source.storage not in counted:
                costs.deferred[:, step.index] += source.spec.numel * output.dtype.itemsize
            counted.add(source.storage)
        return costs

    def _chain(self, by_step: Costs, wide_sums: bool) -> Chain:
        """With `wide_sums`, the gradients of 16-bit weights are added up in fp32."""
        flow = self.flow
        units = UnitsOfWeights(self.homes, self.outline.blocks, wide_sums, self._experts, has_masters(self.optimizer))
        simulator = StageSimulator(flow, self._deferred, self._whole, units)
        trained = self.homes.trained([(0, len(flow.ops))])
        activations, saved = activations_of(flow)
        costs = by_step[:, [step.index for step in flow.ops]]
        groups = self._shared_costs(by_step, saved, units)
        for users in [users for users in groups if len(users) == 1]:
            costs[:, users[0]] += groups.pop(users)
        crossing, returning = _crossing_bytes(flow)
        can_replay, opens = replayable(flow)
        chain = Chain(
            costs=costs,
            shared=[Shared(users, total) for users, total in groups.items() if users and total.table.any()],
            gradients=[as_summed(spec, wide_sums).nbytes for spec in trained],
            units=units.sizes(),
            activations=activations,
            alive=simulator.working,
            crossing=crossing,
            returning=returning,
            roughness=self.outline.roughness(),
            saves=np.array([step.effect.saves for step in flow.ops]),
            last_replay=np.array([_last_replay(step) for step in flow.ops]),
            replayable=np.array(can_replay),
            opens=np.array(opens),
            blocks=self.outline.block_starts,
            layers=self.outline.layers,
            measure=functools.cache(simulator.measure),
            rank_state=self._rank_state,
            launching=self._launching,
            host_state=functools.partial(self._host_state, wide_sums),
        )
        if not wide_sums and any(as_summed(spec, wide_sums=True) != spec for spec in trained):
            chain.widen = functools.partial(self._chain, by_step, wide_sums=True)
        return chain

    def _shared_costs(self, by_step: Costs, saved: set[Storage], units: UnitsOfWeights) -> dict[tuple[int, ...], Costs]:
        """Those of the state, and of the steps that each stage makes again, by the ops that need them."""
        flow = self.flow
        groups: dict[tuple[int, ...], Costs] = defaultdict(lambda: Costs.zeros(len(self.devices)))
        for step in sorted(flow.remade, key=lambda step: step.index):
            fresh = {value.storage for value in step.outputs} - {value.storage for value in step.inputs}
            by_step.copies[:, step.index] = sum(storage.nbytes for storage in fresh & saved)
            groups[tuple(sorted(flow.remade_for[step]))] += by_step[:, step.index]
        late = {weight for _, weight in self._deferred.values()}
        weight_costs = functools.cache(self._weight_costs)
        for value, users in self.homes.users.items():
            storage, trained = value.storage, self.homes.is_trained(value)
            outer = units.block_of(value) is None
            if is_sharded(value):
                own = weight_costs(value.spec, storage.nbytes, trained, value in late, outer, units.wide_sums)
                groups[users] += own
                if storage.quantised:
                    groups[users].params += value.elements - value.spec.numel
                if units.is_expert(value):
                    parts = {"expert_state": own.state, "expert_weights": own.weights, "expert_grads": own.grads}
                    groups[users] += Costs.zeros(len(self.devices), **parts)
            else:
                count, nbytes = value.elements if storage.kind == "param" else 0, storage.nbytes
                groups[users] += Costs.zeros(len(self.devices), params=count, state=nbytes, buffers=nbytes)
        return groups

    def _weight_costs(
        self, spec: TensorSpec, nbytes: int, trained: bool, late: bool, outer: bool, wide_sums: bool
    ) -> Costs:
        """[kind of device], for one dense parameter."""
        costs = Costs.zeros(len(self.devices), params=spec.numel, state=nbytes, weights=nbytes)
        costs.outer_weights = nbytes if outer else 0
        if not trained:
            return costs
        one, sample = self.update([spec]), self.update([spec] * _TENSORS_A_SAMPLE)
        stepped = as_stepped(self.optimizer, spec)
        summed = as_summed(spec, wide_sums)
        costs.state += sum(one.state)
        costs.grads, costs.scratch = summed.nbytes, sample.temporary / _TENSORS_A_SAMPLE
        costs.outer_grads, costs.rounded = summed.nbytes if outer else 0, nbytes if stepped != spec else 0
        costs.stepped = sample.traffic / _TENSORS_A_SAMPLE
        costs.widening = summed.nbytes - stepped.nbytes
        for at, device in enumerate(self.devices):
            if one.kernels:
                costs.optimizer[at] = optimizer_time(sample.traffic, sample.kernels, device) / _TENSORS_A_SAMPLE
            if summed != stepped:  # the first gradient is widened, and the sum is rounded
                cast = OpCall(torch.ops.aten._to_copy.default, (summed,), (), (spec,))
                costs.optimizer[at] += 2 * op_time(cast, Work(0, spec.numel), device).kernel
            adding = accumulation_time(summed, spec, device, of_product=late or (len(spec.shape) > 1 and not outer))
            costs.accumulate[at] = adding.kernel + self._host_exposures[at] * adding.excess
        if late:
            costs.late_accumulate = costs.accumulate
        return costs


def _crossing_bytes(flow: Dataflow) -> tuple[np.ndarray, np.ndarray]:
    """[position]: the bytes sent forward, and those of the gradients sent back."""
    crossing, returning = np.zeros((2, len(flow.ops) + 2))
    for value, born, last in flow.live:
        crossing[[born + 1, last + 1]] += value.spec.nbytes, -value.spec.nbytes
        if flow.last_grad.get(value, -1) > born:
            returning[[born + 1, flow.last_grad[value] + 1]] += value.spec.nbytes, -value.spec.nbytes
    return crossing.cumsum()[:-1], returning.cumsum()[:-1]


def _seconds(times: DeviceTimes, first: DeviceTimes) -> np.ndarray:
    """[step of `first`, direction]: the seconds on this device.

    If it runs other steps than the first device does, its total is spread over that one's steps, in their proportions.
    """
    own, theirs = (np.array([(t.forward, t.backward, t.recompute) for t in each.timings]) for each in (times, first))
    return own if own.shape == theirs.shape else theirs * own.sum() / theirs.sum()


def _last_replay(step: Step) -> float:
    """A matmul saves its inputs before it runs, so a recomputation that ends with one leaves it out."""
    return float(step.effect.last_save.calls >= max(len(step.effect.calls), 1))
