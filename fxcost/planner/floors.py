"""Bounds from the model's totals alone, so that the search can pass over a schedule without building it."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxcost.planner.forms import Least
from fxcost.planner.offloading import Offloading
from fxcost.planner.patterns import ONE_BY_ONE, Pattern
from fxcost.planner.pricing import Cluster
from fxcost.planner.replicas import Replicas
from fxcost.records.schedule import B, F, I, W

# The share of the bubble of equal stages that is sure to remain. Stages that shrink towards the end hide up to half,
# but a model of many blocks has too many micro-batches in flight to gain much by that.
UNEVEN_BUBBLE, EVEN_BUBBLE = 0.5, 0.9
LEANEST_REGIONS = 0.5  # of what the last level of recomputation keeps. Regions of other sizes can keep less
SAMPLED_RANKS = 5


class Bound(NamedTuple):
    """What nothing of some kind can beat."""

    lack: float  # of memory, as a share of the limit
    time: float


class Variant(NamedTuple):
    pattern: Pattern
    stages_per_rank: int
    microbatches: int

    @property
    def actions(self) -> int:
        """Of each rank, in a step."""
        return self.microbatches * self.stages_per_rank * (3 if self.pattern.splits_backward else 2)


def floor_of(least: Least, cluster: Cluster, variants: Sequence[Variant], recompute: str, alike: bool) -> Bound:
    """For any of `variants`, which have one number of micro-batches. `alike` says that stages are about equal."""
    ranks, count = len(cluster.kinds), variants[0].microbatches
    replicas = cluster.replicas(least.model.chain.weights).quickest()
    # No named schedule holds fewer micro-batches than 1F1B does.
    leanest = variants[0] if len(variants) == 1 else Variant(ONE_BY_ONE, 1, count)
    lack, replayed = _least_replay(least, replicas, cluster, leanest, recompute, alike)

    if cluster.hosts:
        lack = max(
            lack, float(cluster.hosts.lack(np.full((ranks, 1), replicas.host_state(least.totals[0]) / ranks))[0])
        )

    kinds = Counter(cluster.kinds)
    own = least.totals[list(kinds)]
    forward = replicas.forward(own, own.forward)
    whole = forward + replicas.backward(own, own.forward * replayed + own.backward)
    alone = np.maximum(count * whole + (count - 1) * replicas.accumulation(own, own.accumulate), 1e-30)
    busy = 1 / (np.array(list(kinds.values())) / alone).sum()
    # By whether backward is split: a micro-batch's way there and back, and what of it the weight halves cannot fill.
    round_trip = {False: whole.min(), True: (whole - own.weight).min()}
    unfilled = {False: whole.min(), True: np.maximum(whole - 2 * own.weight, forward).min()}
    bubble = (EVEN_BUBBLE if alike else UNEVEN_BUBBLE) * (ranks - 1) / ranks
    action = min(cluster.action_times)

    def step(variant: Variant) -> float:
        split = variant.pattern.splits_backward
        idle = bubble * unfilled[split] / variant.stages_per_rank
        return max(busy + variant.actions * action + idle, round_trip[split])

    ending = replicas.stepping(own) + replicas.once_a_step(own)
    return Bound(lack, float(min(map(step, variants)) + ending.min() / ranks))


def _least_replay(
    least: Least, replicas: Replicas, cluster: Cluster, variant: Variant, recompute: str, alike: bool
) -> tuple[float, float]:
    """The share of their memory that the ranks lack at best, and the share of forward that must run again.

    Equal stages each hold what their place in the schedule demands. Unequal ones hold at least what the last does.
    """
    (totals, model, scale), ranks, count = least, len(cluster.kinds), variant.microbatches
    first, limit = totals[0], sum(cluster.limits) / ranks
    room = limit - cluster.resident - (replicas.state(first) + replicas.gathered(first)) / ranks
    grads = replicas.grads(first, count) / ranks
    stages = ranks * variant.stages_per_rank
    allowed = "none" if recompute == "none" else "auto"
    if cluster.host_link and cluster.hosts:
        most = float(cluster.hosts.rooms.sum() - replicas.lasting_on_host(first)) / scale
        kept, seconds = Offloading.of(model, cluster.host_link).level_totals(allowed, most, stages if alike else 1)
    else:
        kept, seconds = np.array([(level.kept[-1], level.time[0, -1]) for level in model.levels_for(allowed)]).T
    held = np.minimum.accumulate(kept) * scale / stages
    shares = seconds / (model.chain.totals.forward[0] or 1.0)
    deferred = alike * model.chain.totals.deferred[0] * scale / stages
    received = (alike and stages > 1) * model.chain.narrow_cut * scale
    leanest = 0.0 if cluster.host_link else held[-1] * (LEANEST_REGIONS if len(kept) > 1 else 1)
    sampled = variant._replace(microbatches=min(count, 4 * ranks))
    forwards, halves, after_a_backward = _fullest_on_some_ranks(sampled, ranks, alike)
    beside = forwards * received + halves * deferred + after_a_backward * grads
    needed = (forwards[..., None] * held + beside[..., None]).max(axis=1)
    replayed = sum(np.interp(-room, own, shares) for own in -needed) / len(needed)
    lacks = np.maximum((forwards * leanest + beside).max(axis=1), grads) - room
    return max(float(lacks.sum()) / len(lacks) / limit, 0.0), float(replayed)


@functools.lru_cache(maxsize=4096)
def _fullest_on_some_ranks(variant: Variant, ranks: int, alike: bool) -> np.ndarray:
    """[figure, rank, moment], as `_fullest` gives them."""
    sampled = {round(at) for at in np.linspace(0, ranks - 1, SAMPLED_RANKS)} if alike else {ranks - 1}
    return np.array([_fullest(variant, rank, ranks) for rank in sampled], float).transpose(2, 0, 1)


def _fullest(variant: Variant, rank: int, ranks: int) -> list[tuple[int, int, bool]]:
    """When the most forwards await their backward, and when the most weight halves are put off: those two counts, and
    whether each stage has its gradients by then.
    """
    pattern, stages_per_rank, count = variant
    codes = np.array(pattern.order(rank, ranks, stages_per_rank, count).codes)
    kinds = codes % 4
    forwards = np.cumsum(kinds == F) - np.cumsum((kinds == B) | (kinds == I))
    halves = np.cumsum(kinds == I) - np.cumsum(kinds == W)
    with_grads = max(np.argmax((codes // 4 == at) & ((kinds == B) | (kinds == W))) for at in range(stages_per_rank))
    fullest = np.lexsort((halves, forwards))[-1], np.lexsort((forwards, halves))[-1]
    return [(int(forwards[at]), int(halves[at]), bool(at >= with_grads)) for at in fullest]
