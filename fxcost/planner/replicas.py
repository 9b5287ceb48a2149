"""How long a rank waits for what its replicas exchange, and about what it then holds, for many partitions at once.

The time comes from the script. While one block computes, the next is gathered and the gradients of the one before are
summed. So a rank always waits for what travels beside no block, and for the rest where it outlasts the arithmetic.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fxcost.planner.chain import Unit
from fxcost.planner.costs import Costs
from fxcost.planner.script import ROOT, Verb, script_of
from fxcost.records.layout import Sharding

_BLOCKS = 3  # a first, a last and one between: all that a script tells apart
_Bytes = Any  # a pair: of weights, and of gradients


class Rates(NamedTuple):
    """Seconds for a byte, with an entry for each rank or stage."""

    gather: np.ndarray  # of weights, inside a group of shards
    scatter: np.ndarray  # of gradients, inside that group
    summing: np.ndarray  # of gradients, between the groups
    copying: np.ndarray  # read or written on the device
    contention: np.ndarray  # no rate: the share of a hidden collective's time that the arithmetic still loses
    host_link: np.ndarray  # between the device and its host, one way
    host: np.ndarray  # read or written on the host, while its other processes do the same


class Traffic(NamedTuple):
    """How much of a stage one kind of collective moves in an action."""

    rate: str  # the field of `Rates`
    root: int  # times. No block ever computes beside it
    blocks: float  # times all of them
    exposed_blocks: int  # how many of those travel beside no other block


@functools.cache
def traffic_of(kind: str, sharding: Sharding, at_the_edge: bool) -> tuple[Traffic, ...]:
    """At the edge of a step, only what an action there moves beyond the usual."""
    moved = _moved(kind, sharding, at_the_edge) - (_moved(kind, sharding, False) if at_the_edge else Counter())
    return tuple(
        Traffic(rate, moved[rate, "root"], moved[rate, "block"] / _BLOCKS, moved[rate, "exposed"])
        for rate in dict.fromkeys(rate for rate, _ in moved)
    )


def _moved(kind: str, sharding: Sharding, at_the_edge: bool) -> Counter[tuple[str, str]]:
    script = script_of(kind, sharding, range(_BLOCKS), at_the_edge)
    computing = [at for at, (verb, unit) in enumerate(script) if verb is Verb.COMPUTE and unit in range(_BLOCKS)]
    scatter = ["scatter"] if sharding.divides else []
    rates = {Verb.GATHER: ["gather"], Verb.SCATTER: scatter, Verb.FINISH: [*scatter, "summing"]}
    moved: Counter[tuple[str, str]] = Counter()
    for at, (verb, unit) in enumerate(script):
        for rate in rates.get(verb, ()):
            moved[rate, "root" if unit == ROOT else "block"] += 1
            moved[rate, "exposed"] += unit != ROOT and not computing[0] < at < computing[-1]
    return moved


class Replicas(NamedTuple):
    """Routed experts that are split have other groups than the dense weights. Each has fewer shards, or just one."""

    rates: Rates
    block: Unit  # the largest
    shards: int
    sharding: Sharding
    expert_rates: Rates | None = None
    expert_shards: int = 1

    def at(self, ranks: np.ndarray | int) -> "Replicas":
        """With the rates of these ranks, laid out as `ranks` is."""
        return self._with_rates(lambda rate: rate[ranks])

    def quickest(self) -> "Replicas":
        return self._with_rates(np.minimum.reduce)

    def _with_rates(self, pick: Callable[[np.ndarray], np.ndarray]) -> "Replicas":
        experts = self.expert_rates and Rates(*map(pick, self.expert_rates))
        return self._replace(rates=Rates(*map(pick, self.rates)), expert_rates=experts)

    def spread(self, costs: Costs) -> np.ndarray | float:
        """The share of what is trained that a device steps."""
        if self.expert_rates is None:
            return 1 / self.shards
        return (1 - costs.experts_share) / self.shards + costs.experts_share / self.expert_shards

    def on_device(self, costs: Costs) -> np.ndarray | float:
        """The share of the summed gradients, and of the optimizer's work, that is on a device."""
        return 0.0 if self.sharding.on_host else self.spread(costs)

    def stepping(self, costs: Costs) -> np.ndarray:
        """The seconds of the optimizer's step."""
        return (costs.stepped * self.rates.host if self.sharding.on_host else costs.optimizer) * self.spread(costs)

    @property
    def _keeps_experts_whole(self) -> bool:
        return self.expert_rates is not None and self.expert_shards == 1 and not self.sharding.on_host

    def forward(self, costs: Costs, compute: np.ndarray) -> np.ndarray:
        """The seconds of a stage's forward, of which `compute` is its own work."""
        return compute + self._waiting("F", False, costs, compute)

    def backward(self, costs: Costs, compute: np.ndarray) -> np.ndarray:
        return compute + self._waiting("B", False, costs, compute)

    def before_a_pass(self, costs: Costs) -> np.ndarray | float:
        """The further seconds of a rank's first forward."""
        return self._waiting("F", True, costs, costs.forward)

    def once_a_step(self, costs: Costs) -> np.ndarray:
        """The further seconds of its first forward and its last backward."""
        return np.zeros(costs.shape) + self.before_a_pass(costs) + self._waiting("B", True, costs, costs.backward)

    def least_waiting(self, microbatches: int) -> tuple[np.ndarray, np.ndarray]:
        """A micro-batch's seconds for a byte of weights and for one of gradients, if all hides as well as it can."""
        times = dict.fromkeys(("gather", "scatter", "summing"), 0.0)
        for kind in "FB":
            for at_the_edge in (False, True):
                for traffic in traffic_of(kind, self.sharding, at_the_edge):
                    times[traffic.rate] += traffic.blocks / (microbatches if at_the_edge else 1)
        rates = self.rates
        weights = times["gather"] * (rates.contention * rates.gather + 2 * rates.copying)
        return weights, rates.contention * (times["scatter"] * rates.scatter + times["summing"] * rates.summing)

    def accumulation(self, costs: Costs, seconds: np.ndarray) -> np.ndarray:
        """Adding one micro-batch's gradients to the others', which takes `seconds` where they are whole.

        On the host, FSDP waits for each gradient's copy and adds it there, while the device stands idle.
        """
        if self.sharding.on_host and self.sharding.regathers:
            grads = costs.grads * seconds / np.maximum(costs.accumulate, 1e-30)
            seconds = grads * (self.rates.host_link + 3 * self.rates.host)
        return seconds * self.spread(costs) if self.sharding.regathers else seconds

    def state(self, costs: Costs) -> np.ndarray:
        """The bytes that stay on a device from step to step."""
        return costs.buffers if self.sharding.on_host else self._state(costs)

    def host_state(self, costs: Costs) -> np.ndarray:
        """The bytes that a process has on its host when backward is done."""
        return self.lasting_on_host(costs) + self.sharding.on_host * costs.grads * self.spread(costs)

    def lasting_on_host(self, costs: Costs) -> np.ndarray:
        """Those of them that stay from step to step."""
        return self.sharding.on_host * (self._state(costs) - costs.buffers)

    def _state(self, costs: Costs) -> np.ndarray:
        """Sharded master weights keep no 16-bit copy."""
        if not self.sharding.divides:
            return costs.state
        sharded = (costs.state - costs.buffers - costs.rounded) / self.shards + costs.buffers
        if self.expert_rates is None:
            return sharded
        experts = costs.expert_state - costs.rounded * costs.experts_share
        own = costs.expert_state if self._keeps_experts_whole else experts / self.expert_shards
        return sharded - experts / self.shards + own

    def gathered(self, costs: Costs) -> np.ndarray:
        """The bytes of whole weights that stay from the first forward to the last backward."""
        if self.sharding.regathers:
            return costs.outer_weights
        return self.sharding.divides * (costs.weights - self._keeps_experts_whole * costs.expert_weights)

    def grads(self, costs: Costs, microbatches: int) -> np.ndarray:
        """The bytes of the gradients between micro-batches."""
        return costs.grads * self.on_device(costs) if self.sharding.regathers or microbatches == 1 else costs.grads

    def buffers(self, costs: Costs) -> np.ndarray:
        """About the bytes that backward holds for its collectives: a block in use, the next, and two gradients."""
        if not self.sharding.divides:
            return np.zeros_like(costs.weights)
        block = np.minimum(costs.weights - costs.outer_weights, self.gathered_block.weights)
        last_grads = np.minimum(costs.outer_grads + self.gathered_block.grads, costs.grads)
        if self.sharding.on_host:  # what the reduce-scatter gives is no part of the state there
            last_grads = last_grads * (1 + 1 / self.shards)
        return (3 if self.sharding.regathers else 1) * block + last_grads

    def buffers_outside_blocks(self, costs: Costs, microbatches: int) -> np.ndarray:
        """The same, before backward reaches a block: that block, and the input of the latest reduce-scatter."""
        block = np.minimum(costs.weights - costs.outer_weights, self.gathered_block.weights)
        latest = np.where(costs.outer_grads > 0, costs.outer_grads, np.minimum(costs.grads, self.gathered_block.grads))
        return self.sharding.regathers * (block + (microbatches > 1) * latest)

    @property
    def gathered_block(self) -> Unit:
        weights, grads, expert_weights, expert_grads = self.block
        return Unit(weights - expert_weights, grads - expert_grads) if self._keeps_experts_whole else self.block

    def _waiting(self, kind: str, at_the_edge: bool, costs: Costs, compute: np.ndarray) -> np.ndarray | float:
        traffics = traffic_of(kind, self.sharding, at_the_edge)
        if not traffics:
            return 0.0
        root = costs.outer_weights, costs.outer_grads
        blocks = costs.weights - costs.outer_weights, costs.grads - costs.outer_grads
        if self.expert_rates is None:
            exposed, beside = _seconds(traffics, self.rates, self.shards, root, blocks, self.block[:2])
        else:
            experts = costs.expert_weights, costs.expert_grads
            dense = np.maximum(np.subtract(blocks, experts), 0)
            root = np.add(root, blocks) - dense - experts
            exposed, beside = _seconds(
                traffics, self.rates, self.shards, root, dense, np.subtract(self.block[:2], self.block[2:])
            )
            if self._keeps_experts_whole and self.sharding.divides:  # theirs are summed when the schedule is done
                exposed = exposed + (kind == "B" and at_the_edge) * costs.expert_grads * self.expert_rates.summing
            else:
                more = _seconds(traffics, self.expert_rates, self.expert_shards, (0, 0), experts, self.block[2:])
                exposed, beside = exposed + more[0], beside + more[1]
        if self.sharding.on_host:
            more = self._on_the_host_link(traffics, costs)
            exposed, beside = exposed + more[0], beside + more[1]
        return exposed + beside - (1 - self.rates.contention) * np.minimum(beside, compute)

    def _on_the_host_link(self, traffics: Sequence[Traffic], costs: Costs) -> tuple[np.ndarray, np.ndarray]:
        """As `_seconds`. The link carries both directions at once, and master weights are rounded once they arrive."""
        root = costs.outer_weights, costs.outer_grads
        blocks = costs.weights - costs.outer_weights, costs.grads - costs.outer_grads
        rate, free = self.rates.host_link * self.spread(costs), np.zeros(())
        widening = 1 + costs.rounded / np.maximum(costs.weights, 1)
        rates = self.rates._replace(gather=rate * widening, scatter=rate, summing=free, copying=free)
        exposed = beside = free
        for traffic in traffics:
            own = _seconds([traffic], rates, self.shards, root, blocks, self.block[:2])
            exposed, beside = exposed + own[0], np.maximum(beside, own[1])
        return exposed, beside


def _seconds(
    traffics: Sequence[Traffic], rates: Rates, shards: int, root: _Bytes, blocks: _Bytes, block: _Bytes
) -> tuple[np.ndarray, np.ndarray]:
    """Those that a rank must wait for, and those that can pass beside its arithmetic."""
    exposed = beside = np.zeros(())
    for traffic in traffics:
        of = 0 if traffic.rate == "gather" else 1
        moved = traffic.root * root[of] + traffic.blocks * blocks[of]
        alone = traffic.root * root[of] + traffic.exposed_blocks * np.minimum(blocks[of], block[of])
        # FSDP copies weights into a collective's buffer and out of it, and gradients into one.
        copied = {"gather": 2 * moved * (1 + 1 / shards), "scatter": root[0] + blocks[0] + moved}.get(traffic.rate, 0)
        rate = getattr(rates, traffic.rate)
        exposed = exposed + alone * rate + copied * rates.copying
        beside = beside + (moved - alone) * rate
    return exposed, beside
