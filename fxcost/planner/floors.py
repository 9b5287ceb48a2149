"""Bounds from the model's totals alone, so that the search can pass over a schedule without building it."""

from typing import NamedTuple

import numpy as np

from fxcost.planner.costs import Costs
from fxcost.planner.pricing import Cluster
from fxcost.planner.recomputation import Recomputation
from fxcost.planner.schedules import SPLIT_BACKWARD, V_SHAPED


class Variant(NamedTuple):
    schedule: str
    stages_per_rank: int
    microbatches: int


def floor_of(
    totals: Costs, model: Recomputation, scale: float, cluster: Cluster, variant: Variant, recompute: str
) -> tuple[float, float]:
    """A step time that no partition is expected to beat, and the share of all memory that any would lack.

    The time is that of even loads, with most of the bubble of equal stages. Activations are `scale` times `model`'s.
    """
    own, (name, stages_per_rank, count) = totals[list(cluster.kinds)], variant
    ranks = len(cluster.kinds)
    replayed, overflow = _least_replay(model, scale, cluster, variant, recompute)
    replicas = cluster.replicas(model.chain).quickest()
    forward = replicas.forward(own, own.forward)
    whole = forward + replicas.backward(own, own.forward * replayed + own.backward)
    weight = own.weight if name in SPLIT_BACKWARD else 0.0
    busy = 1 / (1 / np.maximum(count * whole + (count - 1) * replicas.accumulation(own.accumulate), 1e-30)).sum()
    busy += count * stages_per_rank * (3 if name in SPLIT_BACKWARD else 2) * min(cluster.action_times)
    idle = np.maximum(whole - 2 * weight, forward).min() * (ranks - 1) / ranks / stages_per_rank
    # With about as few micro-batches as ranks, unequal stages can hide more of the bubble.
    step = max(busy + 0.8 * count / (count + ranks) * idle, (whole - weight).min())
    ending = own.optimizer / replicas.shards + replicas.once_a_step(own)
    return float(step + ending.min() / ranks), overflow


def _least_replay(
    model: Recomputation, scale: float, cluster: Cluster, variant: Variant, recompute: str
) -> tuple[float, float]:
    """The share of forward that must run again for the ranks together to fit, and the share that they lack even so."""
    chain, ranks, (name, stages_per_rank, count) = model.chain, len(cluster.kinds), variant
    replicas, totals = cluster.replicas(chain), chain.totals[0]
    state, grads = replicas.state(totals) + replicas.gathered(totals), replicas.grads(totals, count)
    room = sum(cluster.limits) - ranks * cluster.resident - state
    if grads > room:
        return 0.0, float((grads - room) / sum(cluster.limits))
    if name in ("gpipe", "looped-bfs"):
        in_flight = float(count)
    else:  # the mean over equal stages, less a margin for what unequal ones and large last ones save
        lead = ranks if name in (*V_SHAPED, "interleaved") else ranks * (1 - 0.5 / stages_per_rank)
        in_flight = 0.75 * min(lead, count) * (ranks - 1) / ranks
        if count > lead:  # a backward comes before the fullest moment
            room -= grads
    if name in ("zb-h1", "interleaved-zb"):  # rank r puts off r weight halves, and no recomputation shrinks those
        room -= 0.3 * min(ranks - 1, count) / stages_per_rank * chain.totals.deferred[0] * scale
    affordable = room / max(in_flight * scale, 1e-9)
    # Each stage holds what it received and what it sent.
    messages = 2 * max(ranks * stages_per_rank - 2, 0) * chain.narrow_cut
    if max(chain.kept[-1], messages) <= affordable:
        return 0.0, 0.0
    levels = [model.plain] if recompute == "none" else model.levels
    kept = np.minimum.accumulate([level.kept[-1] for level in levels])
    shares = [level.time[0, -1] / (chain.totals.forward[0] or 1.0) for level in levels]
    # Half of what the top level keeps is allowed for, since larger regions than its own can keep less.
    lacking = (
        (max(kept[-1] * (0.5 if len(levels) > 1 else 1), messages) - affordable)
        * in_flight
        * scale
        / sum(cluster.limits)
    )
    return float(np.interp(-affordable, -kept, shares)), float(max(lacking, 0))
