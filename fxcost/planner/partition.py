"""Where to cut. Partitions are arrays [edge, case] that hold each stage's start, and then the end.

Few enough partitions are all tried. Otherwise dynamic programming finds the contiguous partition with
the lightest heaviest stage, and the simulated step time then judges moves from there.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fxcost.planner.chain import LARGE, Chain
from fxcost.planner.costs import Costs, running_sum
from fxcost.planner.pricing import OVERFLOW, Pricing
from fxcost.planner.recomputation import RecomputeLevel

# Effort is counted in work, never in seconds, so that the same inputs give the same plan.
MOST_ENUMERATED = 1_500_000  # partitions × actions
STAGE_RANGES = 80_000  # that one round of dynamic programming prices
POLISH_WORK = 12_000_000  # partitions × actions
POLISH_ROUNDS = 12
FEW_STAGES, GRID_POSITIONS = 4, 16
STEPS = (1, -1, 2, -2, 3, -3, 5, -5, 8, -8)


def edges(chain: Chain, starts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.array([0, *starts, len(chain)], np.int64)[:, None]


def every_partition(pricing: Pricing, positions: np.ndarray) -> np.ndarray | None:
    """None where there are too many."""
    cuts = pricing.events.stages - 1
    count = math.comb(len(positions), cuts)
    if count > 1 and count * max(len(pricing.events.code), 250) > MOST_ENUMERATED:
        return None
    return np.array([(0, *each, len(pricing.chain)) for each in itertools.combinations(positions.tolist(), cuts)]).T


def by_rule(chain: Chain, stages: int) -> dict[str, np.ndarray]:
    """Equal blocks and equal parameters, where they exist."""
    found = {"blocks": equal_blocks(chain, stages), "params": equal_parameters(chain, stages)}
    return {name: cuts for name, cuts in found.items() if cuts is not None}


def equal_blocks(chain: Chain, stages: int) -> np.ndarray | None:
    """The same number of repeated blocks in each stage, and one more in the first few if they do not divide."""
    each, extra = divmod(len(chain.blocks), stages)
    if not each:
        return None
    starts = [chain.blocks[stage * each + min(stage, extra)] for stage in range(1, stages)]
    return edges(chain, starts) if np.isin(starts, chain.valid).all() else None


def equal_parameters(chain: Chain, stages: int) -> np.ndarray | None:
    """The cuts between whole layers that leave the fewest parameters in the largest stage."""
    positions = edges(chain, np.intersect1d(chain.layers, chain.valid))[:, 0]
    if len(positions) <= stages or not chain.totals.params[0]:
        return None
    before, uses = chain.ranges.prefix.params[0, positions], chain.ranges.uses[positions]
    shared = chain.ranges.tied_costs.params[0]
    width = min(max(4 * len(positions) // stages, 32), 256)  # a cut moves by two stages at the most
    windows = _windows(_quantiles(np.diff(before), np.ones(stages)), len(positions), width)
    tables = []
    for start, stop in itertools.pairwise(windows):
        used = uses[stop] > uses[start, None]
        tables.append(np.where(stop > start[:, None], before[stop] - before[start, None] + used @ shared, np.inf))
    return positions[_lightest_path(windows, tables)][:, None]


def balance(pricing: Pricing, positions: np.ndarray, thorough: bool) -> np.ndarray:
    """Partitions that even out the stages' times, recomputation included, under the ranks' limits."""
    chain, events = pricing.chain, pricing.events
    positions = edges(chain, positions)[:, 0]
    times = chain.ranges.prefix.time
    speeds = 1 / np.maximum(times[pricing.kinds, -1], 1e-30)
    path = _quantiles(np.diff(times[0, positions]), speeds)
    width = max(math.isqrt(STAGE_RANGES // events.stages), 24)
    if len(chain) >= LARGE:  # equal blocks leave the best cuts near the even ones
        width = max(width // 2, 20 if thorough else 14)
    others = np.zeros(events.stages)
    found = []
    for _ in range(6 if thorough else 2):
        windows = _windows(path, len(positions), width)
        tables = _stage_tables(pricing, [positions[window] for window in windows])
        path = _lightest_path(windows, [busy + waiting for busy, waiting in tables])
        found.append(path)
        if not any(
            at in (w[0], w[-1]) and 0 < w[0] < w[-1] < len(positions) - 1 for at, w in zip(path, windows, strict=True)
        ):
            break
    if thorough:
        found.append(path := _lightest_path(windows, [busy for busy, _ in tables]))
        # A rank is as busy as its stages together, so each stage is charged part of its fellows' excess.
        for _ in range(4 if events.stages > events.ranks else 0):
            at = [index - window[0] for index, window in zip(path, windows, strict=True)]
            own = np.array([busy[pair] for (busy, _), pair in zip(tables, itertools.pairwise(at), strict=True)])
            load = own[events.stages_of].mean(axis=1)
            others += (load - load.mean())[events.placement]
            shifted = others - others.min()
            path = _lightest_path(
                windows, [busy + waiting / 2 + shifted[s] for s, (busy, waiting) in enumerate(tables)]
            )
            found.append(path)
    return positions[np.unique(found, axis=0).T]


def polish(pricing: Pricing, positions: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The best of `seeds`, improved by moving cuts for as long as the simulated step gets shorter."""
    positions = np.union1d(positions, seeds)
    if pricing.events.microbatches <= pricing.events.stages <= FEW_STAGES:
        # The step is then one long path, and its shortest may be far from any even partition.
        seeds = np.concatenate([seeds, _grid(positions, pricing.events.stages)], axis=1)
    scores = pricing.estimate(seeds).score
    path, score = np.searchsorted(positions, seeds[:, scores.argmin()]), scores.min()
    actions, work = len(pricing.events.code), POLISH_WORK
    for _ in range(POLISH_ROUNDS):
        moves = _moves(pricing, positions, path)[:, : max(POLISH_WORK // 4 // max(actions, 1000), 8)]
        if work <= 0 or not moves.size:
            break
        work -= (moves.shape[1] + 200 * pricing.events.depth / actions) * actions
        scores = pricing.estimate(positions[moves]).score
        better = np.argsort(scores, kind="stable")[: min(np.count_nonzero(scores < score * (1 - 1e-5)), 32)]
        if not len(better):
            break
        together, trials = path, []
        for move in moves.T[better]:  # moves that help alone often help together
            merged = np.where(move != path, move, together)
            if (together == path)[move != path].all() and (np.diff(merged) > 0).all():
                trials.append(together := merged)
        scores = pricing.estimate(positions[np.array(trials).T]).score
        path, score = trials[scores.argmin()], scores.min()
    return positions[path][:, None]


def _grid(positions: np.ndarray, stages: int) -> np.ndarray:
    """Every partition at a few evenly spaced ones of `positions`, which include the start and the end."""
    inner = positions[1:-1]
    spaced = inner[np.linspace(0, len(inner) - 1, min(len(inner), GRID_POSITIONS)).astype(np.int64)]
    return np.array([(0, *cuts, positions[-1]) for cuts in itertools.combinations(spaced, stages - 1)]).T


def _quantiles(weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Rising indices that cut `weights` in proportion to `shares`. An item above a share counts as one share."""
    stages = len(shares)
    weights = weights + (weights.sum() or 1.0) * 1e-9
    for _ in range(8):
        weights = np.minimum(weights, weights.sum() * shares.max() / shares.sum())
    before, steps = running_sum(weights), np.arange(stages + 1)
    path = np.rint(np.interp(running_sum(shares) / shares.sum() * before[-1], before, np.arange(len(before))))
    path[0], path[-1] = 0, len(weights)
    return np.minimum(np.maximum.accumulate(path.astype(np.int64) - steps), len(weights) - stages) + steps


def _windows(path: np.ndarray, count: int, width: int) -> list[np.ndarray]:
    """For each edge, the `width` indices around where it is now."""
    firsts = np.clip(path[1:-1] - width // 2, 0, max(count - width, 0))
    return [path[:1], *(np.arange(first, min(first + width, count)) for first in firsts), path[-1:]]


def _lightest_path(windows: list[np.ndarray], tables: list[np.ndarray]) -> np.ndarray:
    """The index in each window such that the largest of `tables[stage][start, stop]` is least; then, most even."""
    worst = np.zeros(1)
    for table in tables:
        worst = np.maximum(table, worst[:, None]).min(axis=0)
    total, choices = np.zeros(1), []
    for table in tables:
        sums = np.where(table <= worst[0], table * table, np.inf) + total[:, None]
        choices.append(sums.argmin(axis=0))
        total = sums.min(axis=0)
    at = [0]
    for choice in reversed(choices):
        at.append(choice[at[-1]])
    return np.array([window[index] for window, index in zip(windows, reversed(at), strict=True)])


def _stage_tables(pricing: Pricing, windows: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each stage, [start, stop] from its two windows: its time for a micro-batch, and that of its transfers."""
    chain, events, count = pricing.chain, pricing.events, pricing.events.microbatches
    width = max(map(len, windows))
    edges = np.array([np.resize(window, width) for window in windows])  # all stages are priced in one go
    start, stop = edges[:-1, :, None], edges[1:, None, :]
    kinds, ranks = pricing.kinds[:, None], events.placement
    replicas = pricing.stage_replicas
    gathering, sending = replicas.least_waiting(count)  # so that the figures add up along the chain

    def figures(costs: Costs) -> np.ndarray:
        """[figure, stage, entry]: the time for a micro-batch, the bytes that stay, and the optimizer's scratch."""
        time = costs.time + pricing.repeats * replicas.accumulation(costs, costs.accumulate)
        time = time + sending * costs.grads + gathering * costs.weights
        staying = replicas.state(costs) + replicas.gathered(costs) + replicas.grads(costs, count)
        return np.stack([time, staying, costs.scratch * replicas.spread(costs)])

    ranges = chain.ranges
    before, after = (figures(ranges.prefix.take(kinds, each)) for each in (edges[:-1], edges[1:]))
    time, fixed, scratch = own = after[:, :, None] - before[..., None]
    for uses, tied in zip(ranges.uses.T, figures(ranges.tied_costs[pricing.kinds]).transpose(2, 0, 1), strict=True):
        own += (uses[stop] > uses[start]) * tied[..., None, None]
    again = ranges.made_again(start, stop)
    time += ranges.again.time[kinds[..., None], again]
    fixed += (ranges.again.state + ranges.again.grads)[0, again] / replicas.shards

    # Stages that share a rank split its memory as average stages would.
    total_time, total_fixed, _ = figures(chain.totals[kinds])[..., 0]
    needs = 1 + total_fixed + pricing.in_flight * chain.kept[-1]
    share, in_flight, limit, room, mean = (
        column[:, None, None]
        for column in (
            needs / needs[events.stages_of].sum(axis=1)[ranks],
            pricing.in_flight,
            pricing.limits[ranks],
            (pricing.limits - pricing.cluster.resident - pricing.bias)[ranks],
            total_time / events.stages,
        )
    )
    activations = pricing.activations(start, stop)

    def at(level: RecomputeLevel) -> tuple[np.ndarray, np.ndarray]:
        held, peak = activations(level)
        running = in_flight * held / share + peak - held + chain.crossing[start] + chain.returning[start]
        over = fixed / share + np.maximum(running, scratch / share) - room
        return over, level.time[kinds[..., None], stop] - level.time[kinds[..., None], start]

    over, replay = pricing.climb(at)
    busy = np.where(stop > start, time + replay + OVERFLOW * mean * np.maximum(over, 0) / limit, np.inf)
    sent = np.zeros(edges.shape)
    sent[1:-1] = pricing.transfer(np.arange(events.stages - 1)[:, None], edges[1:-1])
    waiting = sent[:-1, :, None] + sent[1:, None, :]
    parts = (np.s_[stage, : len(first), : len(last)] for stage, (first, last) in enumerate(itertools.pairwise(windows)))
    return [(busy[part], waiting[part]) for part in parts]


def _moves(pricing: Pricing, positions: np.ndarray, path: np.ndarray) -> np.ndarray:
    """Neighbours of `path`, the likeliest first: one cut moved, or a run of cuts moved by the same time."""
    chain, events = pricing.chain, pricing.events
    before = chain.ranges.prefix.time[0, positions]
    own = pricing.prices(positions[path][:, None]).costs.time[:, 0]
    load = own + own[events.stages_of].mean(axis=1)[events.placement]
    order = np.argsort(-load, kind="stable").tolist()
    smooth = np.flatnonzero(chain.roughness[positions] == 0)
    moves = []
    for cut in list(dict.fromkeys(c for s in order for c in (s, s + 1) if 0 < c < events.stages))[:64]:
        near = np.searchsorted(smooth, path[cut])
        for target in (*(path[cut] + step for step in STEPS), *smooth[max(near - 1, 0) : near + 1]):
            moves.append(np.concatenate([path[:cut], [target], path[cut + 1 :]]))
    shifts = []
    for heavy, light in itertools.product(order[:3], dict.fromkeys([*order[-6:], 0, events.stages - 1])):
        run = slice(min(heavy, light) + 1, max(heavy, light) + 1)
        for share in (0.02, 0.05, 0.12, 0.3) if abs(heavy - light) > 1 else ():
            shifts.append(move := path.copy())
            aim = before[path[run]] + share * own.mean() * np.sign(heavy - light)
            move[run] = np.rint(np.interp(aim, before, np.arange(len(before))))
    found = np.array([*moves[:24], *shifts, *moves[24:]], np.int64).reshape(-1, len(path))
    found = found[(np.diff(found, axis=1) > 0).all(axis=1) & (found != path).any(axis=1)]
    return found[np.sort(np.unique(found, axis=0, return_index=True)[1])].T if len(found) else found.T
