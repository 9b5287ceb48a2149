"""The search over layouts: the best of each family, what sharding would gain, and what would fit if none does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fxcost.errors import DoesNotFit, UsageError
from fxcost.hardware.device import Device
from fxcost.planner.choices import Choices
from fxcost.planner.fitting import Candidate, has_room_to_spare, settle
from fxcost.planner.forms import Forms
from fxcost.planner.making import with_best_schedule
from fxcost.planner.meshes import CONTEXT_FAMILY, FAMILIES, MAX_DEVICES, Degrees, family_of
from fxcost.planner.pricing import Pricing
from fxcost.planner.refusals import last_resort, more_ranks
from fxcost.planner.search import Search
from fxcost.planner.trials import BatchSharing
from fxcost.records.layout import LEANEST, SHARDED_STATE, SHARDINGS, Layout
from fxcost.records.limits import MAX_MICROBATCHES, MAX_RANKS
from fxcost.records.mesh import CONTEXT, Mesh
from fxcost.records.units import format_seconds
from fxcost.search.offloads import Offloads
from fxcost.search.picking import Pick, pick, reason_for
from fxcost.search.splits import suiting_the_model
from fxcost.search.tracings import Tracings
from fxcost.stages.cluster import cluster_of

RUNNERS_UP = 3
WORTH_SAYING = 1.03  # times as fast
MOST_GROWTH = 64  # how many times as many devices are tried, where nothing fits
_LONG_SHARE = 8192  # tokens. The usual length of a sample, for which sharding and recomputing have room


class Found(NamedTuple):
    candidates: list[Candidate]  # the chosen one, then the runners-up
    families: list[Candidate]  # the best of each, or the nearest to fitting, where a whole cluster was searched
    reason: str  # for the layout, where there was a choice
    advice: str


class MeshSearch:
    """`devices` has one entry for each rank, or one for all. `resident` is the bytes of the batch."""

    def __init__(
        self, tracings: Tracings, devices: Sequence[Device], choices: Choices, batch: int, resident: int
    ) -> None:
        self._tracings, self._devices, self.choices = tracings, devices, choices
        self._batch, self._resident = batch, resident
        names_cuts = not isinstance(choices.split, str)  # and a sketch has no names
        self._forms = Forms(tracings.costed, None if names_cuts else tracings.sketch, tracings.dispatching)

    def run(self, degrees: Degrees, progress: Callable[[float], None], explains: bool) -> Found:
        degrees = suiting_the_model(degrees, self._tracings.tapes, self._batch)
        layouts, shapes = degrees.layouts(self._devices[0].per_machine), self._shapes(degrees)
        if not layouts:
            raise degrees.without_a_mesh(self._devices[0].per_machine)
        if not shapes:
            fewest = min(each.mesh.replicas for each in layouts)
            raise _indivisible(self._batch, fewest, self.choices.microbatches, degrees)
        self.choices = self._tracings.following_the_passes(self.choices, [shape.form for shape in shapes])
        search = Search(self._forms, self.choices, shapes, progress)
        offloads = Offloads(search, degrees, self._shapes, self._devices[0]) if degrees.offload is None else None
        if not explains:  # only what fits in no other way is offloaded, and a large model gets about the fastest
            search, offloads = _that_fits(search, offloads), None
            if self._forms.large and (rough := search.best_loser(lambda _: True)) and has_room_to_spare(rough):
                return Found([rough], [], "", "")
        search, picked = offloads.pick() if offloads else (search, pick(search, self._devices[0]))
        if picked is None:
            nearest = last_resort(search, functools.partial(self._remedy, degrees) if explains else lambda _: "")
            picked = Pick(nearest, nearest)
        if not explains:
            return Found(with_best_schedule([picked.chosen], self.choices)[:1], [], "", "")
        return self._explained(picked, search, degrees, layouts)

    def _explained(self, picked: Pick, search: Search, degrees: Degrees, layouts: Sequence[Layout]) -> Found:
        named, fastest = picked
        others = [] if degrees.whole_cluster else search.runners_up(named, RUNNERS_UP)
        chosen, *others = with_best_schedule([named, *others], self.choices)[: 1 + RUNNERS_UP]
        if degrees.whole_cluster:
            others, families = [], _best_of_each_family(search, chosen, fastest)
            advice = self._what_the_batch_rules_out(layouts, chosen)
        else:
            families, advice = (
                [],
                self._gain_from_sharding(chosen) if degrees.keeps_weights_whole and not degrees.offload else "",
            )
        reason = reason_for(search, chosen, [*others, *families], self._devices[0])
        return Found([chosen, *others], families, reason, advice)

    def devices_of(self, mesh: Mesh) -> list[Device]:
        """One for each rank of its pipeline."""
        return [*self._devices, *[self._devices[-1]] * mesh.ranks][: mesh.ranks]

    def _shapes(self, degrees: Degrees) -> list[BatchSharing]:
        shapes = [shape for layout in degrees.layouts(self._devices[0].per_machine) for shape in self._sharings(layout)]
        if degrees.context_parallel or degrees.data_parallel or degrees.shard_group:
            return shapes
        return [shape for shape in shapes if _may_gain_from_its_context(shape, degrees.sequence)]

    def _sharings(self, layout: Layout) -> list[BatchSharing]:
        counts = [n for n in _counts(self._batch, layout.mesh.replicas) if self.choices.microbatches in (None, n)]
        if not counts:
            return []
        cluster = cluster_of(self.devices_of(layout.mesh), self._resident, self.choices.memory_limit, layout)
        share, is_exact = self._batch // layout.mesh.replicas, self._tracings.proofs is not None
        return [BatchSharing(cluster, count, share // count, exchanges=is_exact and count == 1) for count in counts]

    def _what_the_batch_rules_out(self, layouts: Sequence[Layout], chosen: Candidate) -> str:
        counts = {layout.mesh.replicas for layout in layouts}
        more = [
            count
            for count in sorted(counts)
            if self._batch % count and count > chosen.pricing.cluster.layout.mesh.replicas
        ]
        if max(counts) not in more:
            return ""
        which = f"{more[0]} to {more[-1]}" if len(more) > 2 else " or ".join(map(str, more))
        return (
            f"A batch of {self._batch} cannot be shared by {which} replicas, which rules out the simplest layouts. "
            f"One of {-(-self._batch // more[-1]) * more[-1]} can."
        )

    def _more_devices(self, degrees: Degrees) -> str:
        """By doubling. What needs the least memory is enough to try."""
        given = count = tried = degrees.devices or 1
        leanest = degrees._replace(sharding=degrees.sharding or LEANEST)
        while (count := 2 * count) <= min(MOST_GROWTH * given, MAX_DEVICES):
            shapes = self._shapes(leanest._replace(devices=count))
            if self._fits(shapes):
                return f"{count} GPUs would do."
            tried = count if shapes else tried
        if tried == given:
            return "The batch and the degrees that are pinned allow no mesh of more GPUs."
        return f"Even {tried} GPUs would not do."

    def _fits(self, shapes: Sequence[BatchSharing]) -> bool:
        return Search(self._forms, self.choices, shapes).fits()

    def _remedy(self, degrees: Degrees, nearest: Candidate) -> str:
        freer = self._tracings.without_checkpoints()
        if freer and MeshSearch(freer, self._devices, self.choices, self._batch, self._resident)._fits(
            self._shapes(degrees)
        ):
            return (
                "It would fit without the model's own checkpointing, since the plan could then choose what to "
                "recompute. Turn that off, or leave out --checkpointing."
            )
        if degrees.whole_cluster:
            return self._more_devices(degrees)
        layout = nearest.pricing.cluster.layout
        mesh = layout.mesh
        if degrees.sharding is not LEANEST and self._could_shard(layout):
            for ranks in dict.fromkeys((1, mesh.ranks) if mesh.replicas > 1 else (1,)):
                shapes = self._shapes(Degrees.resharding(layout, ranks, LEANEST))
                if self._fits(shapes):
                    return f"Sharded, it would fit on the same devices: {_options(shapes[0].cluster.layout)}."
        replicas = min(shape.cluster.layout.mesh.replicas for shape in self._shapes(degrees))
        pinned = degrees._replace(devices=None, data_parallel=replicas)
        deeper = more_ranks(self._forms, self.choices, nearest, lambda n: self._shapes(pinned._replace(ranks=n)))
        if degrees.keeps_weights_whole and not layout.splits:
            return f"{deeper} Give `cluster` to search sharding and tensor parallelism too."
        return deeper

    def _could_shard(self, layout: Layout) -> bool:
        return len(set(self._devices)) == 1 and layout.mesh.ranks * layout.dense_mesh.replicas > 1

    def _gain_from_sharding(self, candidate: Candidate) -> str:
        """It looks only at what needs no further trace: no pipeline at all, or this one as it is."""
        pricing, layout = candidate.pricing, candidate.pricing.cluster.layout
        if not self._could_shard(layout):
            return ""
        free = self.choices._replace(schedule=None, stages_per_rank=None, split="auto")
        shapes = [
            shape
            for sharding in SHARDINGS.values()
            for shape in self._shapes(Degrees.resharding(layout, 1, sharding))
            if sharding.divides and shape.form in self._tracings.traced
        ]
        others = list(filter(None, [Search(self._forms, free, shapes).best(within=candidate.step_time)]))
        if layout.mesh.ranks > 1 and layout.mesh.replicas > 1:
            cluster = self._shapes(Degrees.resharding(layout, layout.mesh.ranks, SHARDED_STATE))[0].cluster
            priced = Pricing(pricing.recomputation, cluster, pricing.events, pricing.recompute)
            others.append(settle(priced, np.array(candidate.cuts)[:, None], candidate.split))
        best = min((each for each in others if each.shortfall <= 0), key=lambda each: each.step_time, default=None)
        if best is None or best.step_time * WORTH_SAYING > candidate.step_time:
            return ""
        options = _options(best.pricing.cluster.layout)
        return f"Sharded, the same devices would take {format_seconds(best.step_time)}: {options}."


def _that_fits(plain: Search, offloads: Offloads | None) -> Search:
    if plain.fits():
        return plain
    if offloads and (offloading := offloads.everywhere()).fits():
        return offloading
    raise DoesNotFit("No plan fits in memory.")


def _may_gain_from_its_context(shape: BatchSharing, sequence: int) -> bool:
    """Devices that could take whole samples of a micro-batch gain nothing by sharing its sequences instead.

    Those that could take whole micro-batches gain only memory.
    """
    degree = shape.form.degree(CONTEXT)
    is_needed = math.gcd(shape.microbatches, degree) == 1 or sequence // degree >= _LONG_SHARE
    return is_needed and math.gcd(shape.size, degree) == 1


def _best_of_each_family(search: Search, chosen: Candidate, fastest: Candidate) -> list[Candidate]:
    """Or the one that comes nearest to fitting. Split sequences are listed only where they are needed, or win."""
    found = []
    for family in FAMILIES:

        def among(layout: Layout, family: str = family) -> bool:
            return family_of(layout) == family

        known = [each for each in (chosen, fastest) if among(each.pricing.cluster.layout)]
        if not known and family == CONTEXT_FAMILY:  # most of theirs were never tried: see `_may_gain_from_its_context`
            continue
        if best := min(known, key=lambda each: each.step_time, default=None) or search.best_loser(among):
            found.append(best)
    return found


def _options(layout: Layout) -> str:
    return f"ranks={layout.mesh.ranks}, data_parallel={layout.mesh.replicas}, shard={layout.sharding.name!r}"


@functools.lru_cache(maxsize=64)
def _counts(batch: int, replicas: int) -> tuple[int, ...]:
    """The numbers of micro-batches that share a replica's samples evenly."""
    share = 0 if batch % replicas else batch // replicas
    return tuple(count for count in range(1, min(share, MAX_MICROBATCHES) + 1) if share % count == 0)


def _indivisible(batch: int, replicas: int, microbatches: int | None, degrees: Degrees) -> UsageError:
    if batch % replicas and degrees.data_parallel is None:
        return UsageError(
            f"A batch of {batch} cannot be shared out over {degrees.devices} devices. Every mesh of them has at least "
            f"{replicas} replicas, since a pipeline has at most {degrees.ranks or MAX_RANKS} ranks and a tensor group "
            f"keeps to one machine. Use fewer devices, or a multiple of {replicas} samples."
        )
    if batch % replicas:
        return UsageError(f"A batch of {batch} cannot be shared by {replicas} replicas. Use a multiple of {replicas}.")
    each = f" over {replicas} replicas" if replicas > 1 else ""
    offer = ", ".join(map(str, _counts(batch, replicas)))
    return UsageError(
        f"A batch of {batch}{each} does not divide into {microbatches} micro-batches. Choose from {offer}."
    )
