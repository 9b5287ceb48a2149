"""What a chosen plan's ranks exchange along each axis, and what each holds at its fullest moment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import fx

from fxcost.costs.counts.rules.collectives import COLLECTIVE_OF
from fxcost.costs.time.communication import collective_bytes
from fxcost.passes.estimate_time import clock_of, step_calls, time_estimate
from fxcost.planner.costs import Costs
from fxcost.planner.fitting import Candidate
from fxcost.planner.occupancy import EARLY, FORWARD, LATE, SIZES
from fxcost.planner.replicas import Replicas, traffic_of
from fxcost.records.layout import EXPERTS_REPLICAS, EXPERTS_SHARDS
from fxcost.records.mesh import PIPELINE, REPLICATE, SHARD
from fxcost.records.plan import Exchange, MemoryPart
from fxcost.records.report import Memory
from fxcost.search.limits import communication_of, transfers_cost
from fxcost.stages.costing import CostedOps
from fxcost.torch_compat.internals import op_name

_OF_WEIGHTS = {"gather": "all-gather", "scatter": "reduce-scatter", "summing": "all-reduce"}  # by a field of `Rates`
_COPIES = {"gather": "copy of weights", "scatter": "copy of gradients"}
HOST = "host"  # as an axis


class _Sent(NamedTuple):
    axis: str
    collective: str
    bytes: float
    seconds: float


class Traffic:
    """`by_stage` has what one micro-batch's forward, and its backward, sends: for its ops, and for its weights."""

    def __init__(self, graph_module: fx.GraphModule, candidate: Candidate, costed: CostedOps) -> None:
        self._candidate = candidate
        device = time_estimate(graph_module, "plan").device
        calls, clock = step_calls(graph_module, device), clock_of(graph_module, device, {})

        def of_ops(stage: int, kind: str) -> Iterator[_Sent]:
            directions = [calls.forward] if kind == "F" else [calls.backward, calls.recompute]
            steps = costed.flow.ops[candidate.cuts[stage] : candidate.cuts[stage + 1]] if splits_ops else ()
            for counted in (each for own in directions for step in steps for each in own[step.index]):
                if collective := COLLECTIVE_OF.get(op_name(counted.call.op)):
                    axis, seconds = counted.call.arg("axis") or "yours", clock.time(counted, 0.0).communication
                    yield _Sent(axis, collective, collective_bytes(counted.call), seconds)

        def of_weights(stage: int, kind: str) -> Iterator[_Sent]:
            replicas = candidate.pricing.replicas.at(int(candidate.pricing.events.placement[stage]))
            return _of_weights(replicas, candidate.prices.costs[stage, 0], kind, at_the_edge=False)

        splits_ops = bool(candidate.prices.costs.communication.any())
        self.by_stage = [
            [(list(of_ops(stage, kind)), list(of_weights(stage, kind))) for kind in "FB"]
            for stage in range(len(candidate.cuts) - 1)
        ]

    def on_links(self, stage: int) -> tuple[float, ...]:
        """The seconds of its forward's collectives, and of its backward's, hidden or not."""
        return tuple(sum(each.seconds for part in own for each in part) for own in self.by_stage[stage])

    def exchanges(self) -> tuple[Exchange, ...]:
        """In one step, on the rank that waits longest. Its waiting is shared out by each collective's time."""
        candidate = self._candidate
        pricing, prices, waiting = candidate.pricing, candidate.prices, communication_of(candidate)
        rank, count = int(waiting.argmax()), pricing.events.microbatches
        stages = pricing.events.stages_of[rank].tolist()
        of_ops, of_weights = (
            [_times(each, count) for stage in stages for own in self.by_stage[stage] for each in own[part]]
            for part in (0, 1)
        )
        for kind in "FB":
            of_weights += _of_weights(pricing.replicas.at(rank), prices.rank_costs[rank, 0], kind, at_the_edge=True)
        for_ops, tied = count * float(prices.costs.communication[stages, 0].sum()), float(prices.tie_sum[0])
        cuts = sorted({cut for stage in stages for cut in (stage - 1, stage)} & set(range(len(prices.transfers))))
        sizes = [pricing.chain.crossing[candidate.cuts[cut + 1]] for cut in cuts]
        sent = _times(_Sent(PIPELINE, "send", sum(sizes), prices.transfers[cuts, 0].sum()), 2 * count)
        copied = 2 * count * sum(candidate.sizes[stage].on_host for stage in stages)
        wait = count * sum(candidate.options[stage].waiting for stage in stages)
        return (
            *_summed(of_ops, for_ops),
            *_summed(of_weights, float(waiting[rank]) - for_ops - tied),
            *_summed([_Sent(PIPELINE, "all-reduce of tied weights", 0, tied)], tied),
            *_summed([sent], transfers_cost(candidate)),
            *_summed(
                [_Sent(HOST, "copy of activations", copied, copied * pricing.replicas.rates.host_link[rank])], wait
            ),
        )


def _times(sent: _Sent, count: int) -> _Sent:
    return sent._replace(bytes=count * sent.bytes, seconds=count * sent.seconds)


def _of_weights(replicas: Replicas, costs: Costs, kind: str, at_the_edge: bool) -> Iterator[_Sent]:
    for traffic in traffic_of(kind, replicas.sharding, at_the_edge):
        whole, root, experts = (
            (costs.weights, costs.outer_weights, costs.expert_weights)
            if traffic.rate == "gather"
            else (costs.grads, costs.outer_grads, costs.expert_grads)
        )
        experts = np.minimum(experts, whole - root) * bool(replicas.expert_rates)
        dense = traffic.root * root + traffic.blocks * (whole - root - experts)
        kinds = [((SHARD, REPLICATE), replicas.rates, replicas.shards, dense)]
        if rates := replicas.expert_rates:
            kinds.append(((EXPERTS_SHARDS, EXPERTS_REPLICAS), rates, replicas.expert_shards, traffic.blocks * experts))
        for axes, rates, shards, size in kinds:
            sums, seconds = traffic.rate == "summing", size * getattr(rates, traffic.rate)
            yield _Sent(axes[sums], _OF_WEIGHTS[traffic.rate], float(size / shards if sums else size), float(seconds))
            if replicas.sharding.on_host and not sums:  # master weights are rounded once they have arrived
                copied = size / shards * (1 + (traffic.rate == "gather") * costs.rounded / max(costs.weights, 1))
                yield _Sent(HOST, _COPIES[traffic.rate], float(copied), float(copied * rates.host_link))


def _summed(sent: Sequence[_Sent], exposed: float) -> Iterator[Exchange]:
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for each in (each for each in sent if each.seconds > 0):
        totals[each.axis, each.collective] += each.bytes, each.seconds
    whole = sum(seconds for _, seconds in totals.values())
    for (axis, collective), (size, seconds) in totals.items():
        yield Exchange(axis, collective, round(size), float(seconds), float(max(exposed, 0.0) * seconds / whole))


def host_copies(candidate: Candidate, stage: int) -> tuple[float, ...]:
    """The seconds of a stage's copies in forward and in backward, hidden or not. Empty where nothing is offloaded."""
    replicas = candidate.pricing.replicas.at(int(candidate.pricing.events.placement[stage]))
    saved = float(candidate.sizes[stage].on_host * replicas.rates.host_link)

    def of_weights(kind: str) -> float:
        """The link carries both directions at once."""
        sent = list(_of_weights(replicas, candidate.prices.costs[stage, 0], kind, at_the_edge=False))
        return max(sum(each.seconds for each in sent if each.collective == way) for way in _COPIES.values())

    return tuple(saved + of_weights(kind) for kind in "FB" if candidate.layout.offload)


def parts_at_the_peak(candidate: Candidate, rank: int, memory: Memory) -> tuple[MemoryPart, ...]:
    """They add up to the peak. What the running action has made is one part, since it frees some as it makes others."""
    pricing, prices = candidate.pricing, candidate.prices
    stages = pricing.events.stages_of[rank].tolist()
    sizes = np.array([candidate.sizes[stage] for stage in stages], float)
    moments = pricing.moments[rank].reshape(-1, len(stages), SIZES) * sizes
    fullest = moments[moments.sum(axis=(1, 2)).argmax()]
    parts = {"weights": memory.params + memory.buffers, "optimizer state": memory.optimizer}
    parts["the batch"] = pricing.cluster.resident
    left = memory.peak - sum(parts.values())
    if left > fullest.sum() + pricing.beside_stages(prices)[rank, 0] + 1:
        parts["gradients"] = min(memory.grads, left)
        rest = "the optimizer's step" if not pricing.chain.meeting.peak else "the optimizer's step, or the loss"
    else:
        running = {
            "gathered weights": pricing.replicas.gathered(prices.rank_costs)[rank, 0],
            "gradients": fullest[:, [EARLY, LATE]].sum(),
            "other micro-batches": fullest[:, :EARLY].sum(),
        }
        for name, size in running.items():  # a sharded backward may have freed some of these by its peak
            parts[name] = min(round(size), memory.peak - sum(parts.values()))
        rest = "a forward" if fullest[:, FORWARD].any() else "a backward"
    parts[rest] = memory.peak - sum(parts.values())
    return tuple(MemoryPart(name, int(size)) for name, size in parts.items() if size > 0)
