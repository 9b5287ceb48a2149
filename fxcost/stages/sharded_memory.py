"""What sharding adds to a stage's memory: gathered weights, and the buffers of its collectives."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fxcost.costs.memory.optimizers import Optimizer, as_stepped
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Value
from fxcost.planner.chain import Running, Unit
from fxcost.planner.occupancy import StageMemory
from fxcost.stages.homes import StateHomes
from fxcost.stages.liveness import StageLiveness


def shard_of(spec: TensorSpec, shards: int) -> TensorSpec:
    """One share of its first axis, which is padded to a multiple of `shards`."""
    rows, *rest = spec.shape or (1,)
    return TensorSpec.contiguous((-(-rows // shards), *rest), spec.dtype)


class UnitsOfWeights:
    """Which parameters are gathered together: those of one repeated block, and all the others."""

    def __init__(self, homes: StateHomes, blocks: Sequence[str], optimizer: Optimizer | None) -> None:
        self._homes, self._blocks, self.optimizer = homes, set(blocks), optimizer

    def block_of(self, weight: Value) -> str | None:
        paths = itertools.accumulate(weight.name.split("."), "{}.{}".format)
        return next((path for path in paths if path in self._blocks), None)

    def grouped(self, state: Iterable[Value]) -> dict[str | None, list[Value]]:
        groups: dict[str | None, list[Value]] = defaultdict(list, {None: []})
        for value in state:
            if value.storage.kind == "param":
                groups[self.block_of(value)].append(value)
        return groups

    def sizes(self) -> list[Unit]:
        """As `Chain.units`."""
        return [self.size(weights, 1) for weights in self.grouped(self._homes.users).values()]

    def size(self, weights: Sequence[Value], shards: int) -> Unit:
        """With the padding that so many shards need."""
        own = [(shard_of(value.spec, shards), self._homes.is_trained(value)) for value in weights]
        grads = sum(as_stepped(self.optimizer, spec).nbytes for spec, trained in own if trained)
        return Unit(shards * sum(spec.nbytes for spec, _ in own), shards * grads)


def when_sharded(plain: StageMemory, run: StageLiveness, units: UnitsOfWeights, running: Running) -> StageMemory:
    groups = units.grouped(run.state)
    outer = units.size(groups.pop(None), running.shards)
    block = max((units.size(weights, running.shards) for weights in groups.values()), default=Unit(0, 0))
    extra = (3 if running.regathers else 1) * block.weights + block.grads + outer.grads
    share = running.shards if running.regathers or not running.accumulates else 1
    grads = (plain.early_grads + plain.late_grads) / share
    return plain._replace(
        early_grads=plain.early_grads / share,
        late_grads=plain.late_grads / share,
        forward=plain.forward + 2 * block.weights,
        first_backward=max(plain.backward, grads) + extra,
        backward=plain.backward + extra,
        first_input=max(plain.input, grads) + extra,
        input=plain.input + extra,
        first_weight=max(plain.weight, grads) + extra,
        weight=plain.weight + extra,
    )
