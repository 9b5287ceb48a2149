"""The parameters of a plan that shards or splits them: each process holds a piece, as a `DTensor`.

The DTensors take the place of the model's parameters, as under `fully_shard`, and with master weights they are fp32.
While the model is traced, it has a stand-in on the meta device for each. Those of other ranks stay stand-ins.
Where the shards are offloaded, the DTensors are on the CPU. That of a quantised weight is a row of bytes.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fxcost.capture.quantised import awaits_quantising
from fxcost.errors import UsageError
from fxcost.ir.blocks import block_of
from fxcost.ir.tape import Value
from fxcost.records.mesh import BATCH_AXES, PIPELINE, SHARD
from fxcost.records.plan import PlanRecord
from fxcost.runtime.files.weight_files import Stored
from fxcost.runtime.processes.agreement import together
from fxcost.runtime.processes.groups import group_along
from fxcost.runtime.training.early_sums import EarlyGradient
from fxcost.runtime.weights import packing, partial_values, pieces, reads, two_meshes
from fxcost.runtime.weights.filling import WeightSource, materialise, refuse_blanks
from fxcost.runtime.weights.packing import is_packable
from fxcost.runtime.weights.shard_kinds import GatheredWeight, ResidentWeight
from fxcost.runtime.weights.state import (
    HeldTensor,
    copy_from_leader,
    is_dense_weight,
    is_in_pieces,
    is_narrow,
    placement_of,
)
from fxcost.runtime.weights.units import LocalWeight, StageUnits, Units
from fxcost.torch_compat import fsdp, leaves

_replaced = WeakIdKeyDictionary()  # the name of each parameter whose place a DTensor has taken


class Shards:
    """Of one process. `held` and `state` are those that it was given, with DTensors and stand-ins as parameters."""

    def __init__(
        self,
        plan: PlanRecord,
        model: Any,
        state: Mapping[str, torch.Tensor],
        held: Sequence[HeldTensor],
        device: torch.device,
    ) -> None:
        """Every process makes one, and then calls `fill`."""
        self._plan, self._device, mesh = plan, device, plan.mesh
        self._home = pieces.home_of(plan.layout, device)
        self._module = model if isinstance(model, torch.nn.Module) else None
        self._replicas_hosts = group_along(plan.layout.dense_mesh, *BATCH_AXES, on_host=True)
        kinds = pieces.sharers_by_kind(plan.layout, device)
        rank = mesh.position(dist.get_rank(), PIPELINE)
        self._stages = {at: set(stage.state) for at, stage in enumerate(plan.stages) if stage.rank == rank}
        self._blocks = {block: at for at, block in enumerate(plan.blocks)}
        weights = [each for each in held if is_in_pieces(plan.layout, each.tensor)]
        self._placements = {each.number: placement_of(plan, each.names[0], each.tensor) for each in weights}
        self.sharers = {number: kinds[own.mesh, own.owner is not None] for number, own in self._placements.items()}
        self._count = len(state)
        self._quantised: dict[int, torch.Tensor] = {}  # each one's form, without values
        shares = {each.number: self._share_of(each) for each in weights}
        self._units = None
        if plan.layout.sharding.divides:
            sharded = [share for number, share in shares.items() if SHARD in self._placements[number].splits]
            on = kinds[plan.layout.dense_mesh, False].for_fsdp
            assert on is not None
            self._units = Units(sharded, list(self._stages), plan.layout.sharding, on, device)
        shards = self._units.shards if self._units else {}
        self._weights = {
            number: GatheredWeight(shards[number]) if number in shards else ResidentWeight(share, device, self._home)
            for number, share in shares.items()
        }
        for (_, is_owned), sharers in kinds.items():
            partial_values.refuse_on(sharers.mesh)
            if len(kinds) > 1:
                two_meshes.join(sharers.mesh, is_owned)
        self._parameters = {each.number: self._parameter(each) for each in weights}
        self._numbers = {name: each.number for each in weights for name in each.names}
        self._sharded = {name: number for name, number in self._numbers.items() if number in shards}
        blanks = {id(tensor): _blank(tensor) if self._module else tensor for tensor in state.values()}
        self.blanks = {name: blanks[id(tensor)] for name, tensor in state.items()}
        self._stand_ins = {name: self.blanks[name] for name in self._numbers}
        self._stand_ins |= {
            name: _stand_in(each.tensor) for each in weights if is_packable(each.tensor) for name in each.names
        }
        self._own = {name: self._parameters[number] for name, number in self._numbers.items()}
        self.held = [each._replace(tensor=self._parameters.get(each.number, each.tensor)) for each in held]
        others = {name: self.blanks[name] for name, t in state.items() if is_dense_weight(t)}
        if plan.layout.sharding.divides and self._module:
            others |= {name: _stand_in(tensor) for name, tensor in state.items() if is_packable(tensor)}
        self.state = {**state, **others, **self._own}
        self._tables = {name: self._table_of(name) for name in state} if self._module else {}

    def fill(
        self,
        state: Mapping[str, torch.Tensor],
        held: Sequence[HeldTensor],
        weights: WeightSource,
        seed: int,
        waiting: dist.ProcessGroup | None,
    ) -> None:
        """From the model's own `state`, of which this process has `held`.

        Of files it reads only its pieces, and then waits for the others in the group `waiting`.
        Under a function, one block at a time is whole.
        """
        if not callable(weights):
            self._fill_pieces(held, weights, seed, waiting)
        else:
            quantised = [each for each in held if each.number in self._parameters and is_packable(each.tensor)]
            self._fill_pieces(quantised, None, seed, waiting)
            blocks: dict[int | None, list[HeldTensor]] = {}
            for each in (each for each in held if each.number not in self._quantised):
                blocks.setdefault(self._block_of(each.names), []).append(each)

            def fill_blocks() -> None:
                for block in blocks.values():
                    self._fill_block(block, weights, seed)

            self._install(self.blanks)
            try:
                together(fill_blocks)
            finally:
                self._install(state)
        self._install(self.state)
        for each in (each for each in held if each.number in self._parameters):
            _replaced[each.tensor] = each.names[0]
        _watch_optimizers()

    def resident(self) -> list[torch.Tensor]:
        """The weights that graphs read in place, 16-bit copies among them."""
        return [weight.read() for weight in self._weights.values() if isinstance(weight, ResidentWeight)]

    def identity(self, value: Value) -> int:
        """The id of the tensor that a parameter or buffer of a trace stands for."""
        return id(self._own.get(value.name, value.tensor))

    def gradient(self, held: HeldTensor, stage: int) -> EarlyGradient:
        """Of a parameter that is not sharded."""
        weight = self._weights[held.number]
        assert isinstance(weight, ResidentWeight)
        return weight.gradient(held, stage)

    def holds(self, value: Value) -> bool:
        return value.name in self._numbers

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Meanwhile the model can be traced."""
        for name, number in self._numbers.items():
            parameter = self._parameters[number]
            if fsdp.local(parameter).data_ptr() != self._weights[number].piece.data_ptr():
                raise UsageError(f"{name} was given new data after it was sharded. Copy values into it in place.")
            if self._module:
                self._stand_ins[name].requires_grad = parameter.requires_grad
        self._install(self._stand_ins)
        try:
            yield
        finally:
            self._install(self._own)

    def bind(self, stage: int, graph: fx.Graph, nodes: Mapping[Value, fx.Node]) -> list[int]:
        """Make a stage's graph read the real weights. Returns how its blocks overlap."""
        readers: dict[str, Callable[[], torch.Tensor]] = {}
        units = self._units.of_stage[stage] if self._units else None
        for name, number in self._numbers.items():
            if isinstance(weight := self._weights[number], ResidentWeight):
                readers[name] = weight.read
            elif units and name in self._stages[stage]:
                readers[name] = functools.partial(self._gathered, units, number)
        for value in (value for value in nodes if value.name in self._sharded):
            if value.producer:
                raise UsageError(f"Forward writes to {value.name}, which is sharded. Make it a buffer.")
            if value.name not in readers:
                raise UsageError(f"Another stage than planned reads {value.name}. Plan with inputs like these.")
        reads.read_by_call(graph, nodes, readers)
        return reads.mark_blocks(graph, nodes, self._sharded, units) if units else []

    @contextlib.contextmanager
    def running(
        self,
        microbatches: int,
        trained: Collection[int],
        overlaps: Mapping[int, Sequence[Sequence[int]]],
        is_wide: bool,
    ) -> Iterator[Mapping[int, Any]]:
        """For one pass over the batch. `trained` has ids, and `overlaps` what `bind` gave for each stage's graphs.

        With `is_wide`, 16-bit gradients are added up in fp32. It yields what is to surround each stage's actions.
        """
        trains = {number: each for number, each in self._parameters.items() if id(each) in trained}
        for number, parameter in self._parameters.items():
            grad = parameter.grad if number in trains else None
            self._weights[number].begin(parameter.requires_grad, None if grad is None else fsdp.local(grad), is_wide)
        try:
            if self._units:
                self._agree(self._units, overlaps)
                with self._units.step(microbatches, trains, is_wide):
                    yield {at: units.action for at, units in self._units.of_stage.items()}
                for number in self._idle_experts(self._units):  # also a device that trains nothing tells the others
                    if number in trains and trains[number].grad is None:
                        del trains[number]
            else:
                yield {}
        finally:
            for number, weight in self._weights.items():
                if (grad := weight.end()) is not None and number in trains:
                    trains[number].grad = fsdp.placed_like(grad, trains[number])

    def _gathered(self, units: StageUnits, number: int) -> torch.Tensor:
        whole = units.weight(number)
        return packing.unpacked(self._quantised[number], whole) if number in self._quantised else whole

    def _idle_experts(self, units: Units) -> list[int]:
        """Those in a loop that no replica has run. FSDP gives them a gradient of zeros, where they have none."""
        if not any(weight.owner is not None for weight in self._plan.expert_weights):
            return []
        reached = torch.zeros(self._count, dtype=torch.int32, device="cpu")
        reached[sorted(units.reached)] = 1
        dist.all_reduce(reached, group=self._replicas_hosts)
        return [number for number in units.shards if self._placements[number].owner is not None and not reached[number]]

    def _agree(self, units: Units, overlaps: Mapping[int, Sequence[Sequence[int]]]) -> None:
        """All replicas follow one script, which suits every graph that any of them runs."""
        own = [
            min((block, *(graph[block] for graph in overlaps.get(at, ()))))
            for at, stage in units.of_stage.items()
            for block in range(len(stage.overlaps))
        ]
        if own:
            lowest = torch.tensor(own, device="cpu")
            dist.all_reduce(lowest, dist.ReduceOp.MIN, self._replicas_hosts)
            agreed = iter(lowest.tolist())
            for stage in units.of_stage.values():
                stage.overlaps = [next(agreed) for _ in stage.overlaps]

    def _share_of(self, held: HeldTensor) -> LocalWeight:
        tensor = _as_stored(held.tensor)
        shape = list(tensor.shape)
        placement = self._placements[held.number]
        for axis, dim in placement.splits.items():
            shape[dim] //= 1 if axis == SHARD else placement.mesh.size(axis)
        has_master = self._plan.master_weights and is_narrow(tensor) and tensor.requires_grad
        stages = tuple(at for at, names in self._stages.items() if not names.isdisjoint(held.names))
        block = self._block_of(held.names) if len(stages) == 1 else None
        stored = torch.float32 if has_master else tensor.dtype
        return LocalWeight(
            number=held.number,
            shape=tuple(shape),
            dtype=tensor.dtype,
            stored=stored,
            stages=stages or (min(self._stages),),
            block=block,
            mesh=self.sharers[held.number].for_fsdp,
            axis=placement.splits.get(SHARD, 0),
        )

    def _block_of(self, names: Sequence[str]) -> int | None:
        return self._blocks.get(block_of(names, self._blocks) or "")

    def _parameter(self, held: HeldTensor) -> torch.nn.Parameter:
        weight, own = self._weights[held.number], _as_stored(held.tensor)
        mesh, placement = self.sharers[held.number].mesh, self._placements[held.number]
        data = pieces.distributed(weight.piece, own.shape, mesh, placement.splits)
        parameter = torch.nn.Parameter(data, own.requires_grad)
        vars(parameter).update(vars(own))
        for hook in leaves.gradient_hooks(own):
            parameter.register_hook(hook)
        for after in leaves.post_accumulate_hooks(own):
            parameter.register_post_accumulate_grad_hook(after)
        return parameter

    def _fill_pieces(
        self,
        held: Sequence[HeldTensor],
        sources: Mapping[str, Stored] | None,
        seed: int,
        waiting: dist.ProcessGroup | None,
    ) -> None:
        """A piece that has no source is cut from the values of the rank's first process."""
        parameters = [each for each in held if each.number in self._parameters]
        buffers = [each for each in held if each.number not in self._parameters]
        weights = [each for each in parameters if each.names[0] not in (sources or ())]

        def read() -> None:
            refuse_blanks([each for each in weights if each.tensor.is_meta], "is on the meta device")
            materialise(self._module, buffers, sources, self._device, seed)
            for each in parameters:
                if not (sources and (source := sources.get(each.names[0]))):
                    continue
                if is_packable(each.tensor):  # its scales depend on all of it, so one weight at a time is whole
                    self._keep_piece(
                        each.number,
                        self._packed(each, packing.quantised_like(each.tensor, source.whole(), self._device)),
                    )
                else:
                    box = pieces.TensorBox.of(self._parameters[each.number])
                    self._weights[each.number].piece.copy_(source.read(box))

        together(read, group=waiting)
        for each in weights:
            whole = self._packed(each, each.tensor) if is_packable(each.tensor) else each.tensor.detach()
            whole = whole.to(self._home, copy=True)
            copy_from_leader([each._replace(tensor=whole, holders=self.sharers[each.number].peers)])
            self._keep_piece(each.number, whole)

    def _packed(self, held: HeldTensor, weight: torch.Tensor) -> torch.Tensor:
        self._quantised[held.number] = packing.without_values(weight)
        return packing.packed(weight)

    def _fill_block(self, block: Sequence[HeldTensor], weights: WeightSource, seed: int) -> None:
        whole = [
            each._replace(tensor=torch.nn.Parameter(each.tensor.detach().clone(), requires_grad=False))
            if each.number in self._parameters
            else each
            for each in block
        ]
        self._install({name: each.tensor for each in whole for name in each.names})
        materialise(self._module, whole, weights, self._device, seed)
        self._install({name: self.blanks[name] for each in whole for name in each.names})
        for each in (each for each in whole if each.number in self._parameters):
            self._keep_piece(each.number, each.tensor.detach())

    def _keep_piece(self, number: int, whole: torch.Tensor) -> None:
        self._weights[number].piece.copy_(pieces.TensorBox.of(self._parameters[number]).within(whole))

    def _table_of(self, name: str) -> tuple[Any, str]:
        assert self._module is not None
        path, _, leaf = name.rpartition(".")
        owner = self._module.get_submodule(path)
        return owner._parameters if leaf in owner._parameters else owner._buffers, leaf

    def _install(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """A function that is no module keeps its own tensors."""
        for name in tensors.keys() & self._tables.keys():
            table, leaf = self._tables[name]
            table[leaf] = tensors[name]


@functools.cache
def _watch_optimizers() -> None:
    """Refuse the step of an optimizer that holds a parameter from before it was sharded: it would train nothing."""

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if parameter.grad is None and parameter in _replaced:
                raise UsageError(
                    f"This optimizer holds {_replaced[parameter]} from before it was sharded. "
                    "Build it from pipe.parameters()."
                )

    register_optimizer_step_pre_hook(check)


def _as_stored(weight: torch.Tensor) -> torch.Tensor:
    return packing.blank_row(weight) if is_packable(weight) else weight


def _stand_in(quantised: torch.Tensor) -> torch.Tensor:
    return quantised if awaits_quantising(quantised) else packing.without_values(quantised)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if not is_dense_weight(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if tensor.is_meta and tensor.is_contiguous():
        return tensor
    blank = torch.nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), tensor.requires_grad)
    vars(blank).update(vars(tensor))
    return blank
