"""The pick where offloading is left to the search. It is chosen only if nothing else fits, or it is clearly faster."""

from collections.abc import Callable, Sequence

from fxcost.costs.time.error import OFFLOADED, comparison_error
from fxcost.hardware.device import Device
from fxcost.planner.fitting import Candidate
from fxcost.planner.meshes import Degrees
from fxcost.planner.search import Search
from fxcost.planner.trials import BatchSharing
from fxcost.records.layout import Layout
from fxcost.records.mesh import TENSOR
from fxcost.search.picking import Parts, Pick, fastest_within, parts_of, pick, simplest_if_unbeaten

WORTH_LISTING = 1.005  # times as fast. A layout that may offload and does not only ties with the plain one
NEARLY_WINNING = 1.02  # an estimate of a large model's offloading has been that much too slow
ABOVE_THE_FLOOR = 1.1  # about what uneven stages and a state on the host add to a large model's least time


class Offloads:
    """`plain` searches the layouts of `degrees` that offload nothing. `shapes_of` lists those of any degrees."""

    def __init__(
        self, plain: Search, degrees: Degrees, shapes_of: Callable[[Degrees], list[BatchSharing]], device: Device
    ) -> None:
        self._plain = plain
        self._degrees = degrees
        self._shapes_of = shapes_of
        self._device = device
        self._forms = plain.question.forms

    def everywhere(self) -> Search:
        """Over every layout, with each kind of offloading."""
        return self._plain.over([shape for each in self._degrees.offloading() for shape in self._shapes_of(each)])

    def pick(self) -> tuple[Search, Pick | None]:
        """With the search that is to give the alternatives."""
        plain, device = self._plain, self._device
        # A large model's fastest plain layout is dear to find, and of no interest if one that offloads is faster.
        simplest = simplest_if_unbeaten(plain, device) if plain.is_large() else None
        if picked := Pick(simplest, simplest) if simplest else pick(plain, device):
            return plain, self._of_a_large_model(picked) if self._forms.large else self._of_a_small_model(picked)
        if not plain.fits() and (picked := pick(offloading := self.everywhere(), device)):
            return offloading, picked
        return plain, None

    def _of_a_small_model(self, picked: Pick) -> Pick:
        within = picked.fastest.step_time / WORTH_LISTING
        layouts = [layout for layout, time in self._held_back(picked.chosen) if time < within]
        faster = fastest_within(self._plain.over(self._on_the_meshes_of(layouts)), lambda _: within)
        return Pick(self._winner(picked.chosen, faster), faster) if faster else picked

    def _of_a_large_model(self, picked: Pick) -> Pick:
        """Only a likely winner is settled. The state goes to the host only in known forms, where that could win."""
        chosen, fastest = picked
        held_back, within = self._held_back(chosen), fastest.step_time / WORTH_LISTING
        hopeful = [layout for layout, time in held_back if time < within]
        far_ahead = [
            layout
            for layout, time in held_back
            if ABOVE_THE_FLOOR * time < self._to_beat(chosen, parts_of(layout) | {OFFLOADED})
        ]
        shapes = self._on_the_meshes_of(hopeful, state_too=False) + [
            shape
            for shape in self._on_the_meshes_of(far_ahead)
            if shape.cluster.layout.sharding.on_host and shape.form in self._forms.known
        ]
        offloading = self._plain.over(shapes)
        if offloading.best(within=within):
            near = fastest_within(offloading, lambda parts: NEARLY_WINNING * self._to_beat(chosen, parts))
            chosen = self._winner(chosen, near) if near else chosen
        fastest = offloading.best(within=within) or fastest
        plain = self._plain.best(within=fastest.step_time * (1 if fastest is picked.fastest else WORTH_LISTING))
        return Pick(chosen, min(chosen, plain or fastest, key=lambda each: each.step_time))

    def _held_back(self, chosen: Candidate) -> list[tuple[Layout, float]]:
        """The layouts that would be faster with more memory, each with the least time that it would then take."""
        unhindered = float(chosen.pricing.step_times(chosen.prices, 0 * chosen.replay)[0])
        return [*self._plain.question.held_back_by_memory(), (chosen.layout, unhindered)]

    def _on_the_meshes_of(self, layouts: Sequence[Layout], state_too: bool = True) -> list[BatchSharing]:
        """The shapes that offload, however they shard."""
        grids = sorted({(each.mesh.ranks, each.mesh.replicas, each.mesh.size(TENSOR)) for each in layouts})
        pinned = (self._degrees._replace(ranks=r, data_parallel=n, tensor_parallel=t) for r, n, t in grids)
        kinds = (kind for each in pinned for kind in each.offloading()[: None if state_too else 1])
        return [shape for kind in kinds for shape in self._shapes_of(kind)]

    def _winner(self, chosen: Candidate, faster: Candidate) -> Candidate:
        """The faster one may turn out to fit without offloading, and then has less to prove."""
        return faster if faster.step_time < self._to_beat(chosen, parts_of(faster.layout)) else chosen

    def _to_beat(self, chosen: Candidate, parts: Parts) -> float:
        """The step that a layout with these parts must take less than."""
        return chosen.step_time / (1 + comparison_error(self._device, parts_of(chosen.layout), parts))
