"""What a rank holds at its fullest moments, as multiples of a few sizes of each of its stages.

The multiples depend on the schedule alone, so one matrix product prices any number of partitions.
"""

from typing import Any, NamedTuple

import numpy as np

from fxcost.planner.events import Events
from fxcost.records.schedule import B, F, I, W

Size = Any  # bytes, or an array of them


class StageMemory(NamedTuple):
    """One stage's bytes for one micro-batch, beyond weights and optimizer state."""

    held: Size  # from forward to backward, its inputs and outputs included
    deferred: Size  # from the input half of backward to the weight half
    received: Size  # the buffer for its inputs
    output_grads: Size  # the buffer for the gradients that it receives
    input_grads: Size  # the gradients that it sends
    early_grads: Size  # of the parameters whose gradient the input half forms
    late_grads: Size  # of the other parameters
    # The peak of each kind of action, with all that the micro-batch holds. A stage's first backward
    # allocates its parameters' gradients, and counts them; a later one adds to them, and does not.
    forward: Size
    first_backward: Size
    backward: Size
    first_input: Size
    input: Size
    first_weight: Size
    weight: Size
    on_host: Size  # what it keeps there from forward to backward. No moment on the device counts it


SIZES = len(StageMemory._fields)
HELD, DEFERRED, RECEIVED, OUTPUT_GRADS, INPUT_GRADS, EARLY, LATE, FORWARD = range(8)
FIRST_WEIGHT = StageMemory._fields.index("first_weight")  # recomputation lowers only the peaks before it


def fullest_moments(events: Events) -> np.ndarray:
    """[rank, moment, SIZES × local stage + size]: how many of each size are alive. Lesser moments are left out."""
    rows = [_moments(events, rank) for rank in range(events.ranks)]
    moments = np.zeros((events.ranks, max(map(len, rows)), rows[0].shape[1]), np.int32)
    for rank, own in enumerate(rows):
        moments[rank, : len(own)] = own
    return moments


def most_in_flight(events: Events) -> np.ndarray:
    """[stage]: the most micro-batches that await their backward."""
    order = np.argsort(events.stage, kind="stable")
    waiting = np.array([1, -1, -1, 0])[events.kind[order]].cumsum()  # each stage ends with none
    return np.maximum.reduceat(waiting, np.searchsorted(events.stage[order], np.arange(events.stages))).astype(float)


def in_flight_at(moments: np.ndarray) -> np.ndarray:
    """[moment, local stage] from one rank's `fullest_moments`: the micro-batches that await their backward."""
    by_stage = moments.reshape(len(moments), -1, SIZES)
    return by_stage[..., HELD] + by_stage[..., FORWARD]


def peaks(moments: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[rank, case] from `fullest_moments` and sizes [rank, local stage, size, case]."""
    return (moments @ sizes.reshape(len(sizes), -1, sizes.shape[-1])).max(axis=1)


def _moments(events: Events, rank: int) -> np.ndarray:
    alive, peak = _alive(events, rank)
    fullest = _corners(alive.reshape(len(alive), -1), peak)
    by_stage = np.zeros((len(fullest), alive.shape[1], SIZES), np.int32)
    by_stage[..., :FORWARD] = alive[fullest]
    rows = by_stage.reshape(len(fullest), -1)
    rows[np.arange(len(fullest)), peak[fullest]] = 1
    for _ in range(6):  # drop those that hold no more of anything than a neighbour
        rows = rows[np.append((rows[:-1] > rows[1:]).any(axis=1), True)][::-1]
    return rows


def _alive(events: Events, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """[action, local stage, size]: what lies beside each action. And [action]: the column that has its own peak."""
    own = events.of(rank)
    local, kind = np.divmod(events.code[own], 4)
    stages, at = events.stages_of[rank], np.arange(len(local))
    # `change[k]` applies as action k starts, so `change[k + 1]` is also what action k leaves behind.
    change = np.zeros((len(at) + 1, len(stages), FORWARD), np.int32)
    forward, sends = kind == F, (kind == B) | (kind == I)
    for when, chosen, size, sign in (
        (1, forward, HELD, 1),
        (0, sends, HELD, -1),
        (1, kind == I, DEFERRED, 1),
        (0, kind == W, DEFERRED, -1),
    ):
        change[at[chosen] + when, local[chosen], size] += sign
    takers, posted = events.receives(rank)
    buffers = events.code[takers] // 4, np.where(events.kind[takers] == F, RECEIVED, OUTPUT_GRADS)
    np.add.at(change, (posted, *buffers), np.int32(1))
    change[takers - own.start, *buffers] -= 1

    first, sums = np.zeros(len(at), bool), (kind == B) | (kind == W)
    for index, stage in enumerate(stages):
        is_its = local == index
        early, late = (is_its & sends).argmax(), (is_its & sums).argmax()
        change[early + 1, index, EARLY] = change[late + 1, index, LATE] = 1
        first[[early, late]] = True
        if stage and events.placement[stage - 1] != rank:
            change[early + 1, index, INPUT_GRADS] = 1  # each is kept until the next is sent
    return change[:-1].cumsum(axis=0, dtype=np.int32), SIZES * local + FORWARD + 2 * kind - first


def _corners(alive: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """The actions at which a weighted sum of `alive` may be largest, among those that have the same `peak`.

    A schedule fills, turns and drains at an even pace. So most moments repeat another, or lie halfway between two.
    """
    order = np.argsort(peak, kind="stable")
    steps = np.diff(alive[order], axis=0)
    same_peak = np.diff(peak[order]) == 0
    is_between = same_peak[:-1] & same_peak[1:] & (steps[:-1] == steps[1:]).all(axis=1)
    order = np.delete(order, np.flatnonzero(is_between) + 1)
    rows = np.column_stack([peak[order].astype(np.int32), alive[order]])
    return order[np.sort(np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)[1])]
