"""Following the batch axis through a trace of the whole batch, beside a trace of one micro-batch.

Each value of the whole batch gets a twin in the micro-batch, and a placement that says how the two are related. Where
that takes a change to the micro-batch's step, the step gets a patch. Where it cannot be shown, the step gets a finding,
and its results get the placements that their shapes suggest, so that the rest of the graph is still followed.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fxcost.exactness.batch_norm import can_be_shared
from fxcost.exactness.lengths import rescaling
from fxcost.exactness.loop_sums import LoopSums, adds, collect
from fxcost.exactness.means import Means
from fxcost.exactness.twin_shapes import by_shape, confirmed
from fxcost.exactness.value_facts import ValueFacts
from fxcost.exactness.weights import Patch, Weight
from fxcost.ir import graph_ops
from fxcost.ir.tape import Step, Tape, Value, ancestors
from fxcost.sharding import twins
from fxcost.sharding.indexing import CHOSEN_HERE
from fxcost.sharding.op_names import name_of
from fxcost.sharding.placements import (
    MINE,
    OTHERS,
    SAME,
    Averaged,
    Cut,
    Filled,
    Mixed,
    Owned,
    Placement,
    Reason,
    Rows,
    Same,
    Split,
)
from fxcost.sharding.steps import as_operand, follow_step


class Finding(NamedTuple):
    step: Step
    reason: Reason
    cause: Step | None = None  # the reduction whose result it misuses


class BatchAxis:
    """`whole` may be `part` itself, for a model that takes one size of batch. `axes` then gives its inputs' own."""

    def __init__(self, whole: Tape, part: Tape, cut: Cut, axes: Mapping[Value, int] | None = None) -> None:
        self.whole, self.facts, self.parts = whole, ValueFacts(whole), cut.parts
        self._part_state = {id(value.tensor): value for value in part.state.values()}
        self.blind = whole is part  # there is only one trace, so no shapes can be compared
        self.cut = Cut(1) if self.blind else cut
        self._pairing = twins.pair_steps(whole, part, self.cut)
        self.twin: dict[Value, Value] = dict(zip(whole.inputs, part.inputs, strict=True))
        self.placed: dict[Value, Placement] = {
            value: Split(axes[value]) if axes and value in axes else by_shape(value, twin, self.cut)
            for value, twin in self.twin.items()
        }
        self._means = Means(self.facts, cut, self.blind, self.twin, self.placed, self._is_early)
        self.weights = self._means.weights
        self.from_whole: set[Value] = set()  # worked out from the whole batch's inputs, and handed to each part
        self.averaged_inputs: set[Value] = set()  # those of them that are plain sums or means over the batch
        self.findings: dict[Step, Finding] = {}
        self.patches: dict[Step, tuple[Step, Patch]] = {}  # by the whole batch's step: its twin, and the change
        self.is_for_one_part = False  # what was shown holds for this part alone, as with a loop over samples
        self.unproven: set[Value] = set()  # results of findings, which need none of their own
        self.batch_norms: set[Step] = set()  # findings whose replicas need to share only their statistics
        self.rescaled: dict[Step, Weight] = {}  # steps that scale by a count of the batch, where lengths are uneven
        self.sized: set[Step] = set()  # the other steps with a number that depends on the batch's size, in that case
        self.checks = [step for step in whole.steps if not step.outputs and self._is_check(step)]
        self.followed: Sequence[Step] = ()
        self.sums = LoopSums(whole, part)
        self._mismatched: set[Value] = set()  # whose twin is only what the part reads in their place
        self._late: set[Value] = set()  # that follow from the inputs, but in a part also from `from_whole`
        self._comparisons: dict[Hashable, twins.CallComparison] = {}
        self._guessed: set[Step | None] = set()
        self._plain: dict[Hashable, list[Placement]] = {}  # the results of calls that needed no patch and no weight

    def _is_check(self, step: Step) -> bool:
        """Of a step without results: whether it is a hook, or a guard that cannot be checked before the step."""
        if step.func is graph_ops.check_shape and not self.whole.reads_dynamic_shapes:
            return False
        return not all(map(self.facts.follows_from_inputs, step.inputs))

    def follow(self, wanted: Sequence[Value]) -> None:
        """Through all that these values and the checks need."""
        self.followed = ancestors([*self.checks, *(value.producer for value in wanted)])
        needed = {*wanted, *(value for step in self.followed for value in step.inputs)}
        for step in self.followed:
            if not step.outputs:
                continue
            if self.from_whole and any(value in self.from_whole or value in self._late for value in step.inputs):
                self._late.update(step.outputs)
            inputs = [self.placed.get(value, SAME) for value in step.inputs]
            twin = self._pairing.twins.get(step)
            key = twin and step not in self._pairing.looped and (step.effect, twin.effect, *inputs)
            if twin and (results := self._plain.get(key)) is not None and self._is_plain(step, twin):
                self.twin.update(zip(step.outputs, twin.outputs, strict=True))
                self.placed.update(zip(step.outputs, results, strict=True))
                continue
            owned = any(isinstance(each, Owned) for each in inputs)
            if (owned or any(value in self.sums for value in step.inputs)) and self._add_up(step, twin):
                continue
            if step in self._pairing.looped and twin is None:
                self._follow_anothers_turn(step, inputs)
            elif owned and step not in self._pairing.looped:
                self._collect(step, twin)
            else:
                self._follow_pair(step, twin, needed)
                if twin and key and self._was_plain(step, twin, inputs):
                    self._plain[key] = [self.placed[value] for value in step.outputs]

    def _is_plain(self, step: Step, twin: Step) -> bool:
        """Whether its inputs are proved twins of the twin's, so that their placements say all there is to know."""
        for value, own in zip(step.inputs, twin.inputs, strict=False):
            known = self.twin.get(value, value)
            if known is not own and not twins.same_value(known, own):
                return False
            if value in self.unproven or value in self.from_whole:
                return False
        return True

    def _was_plain(self, step: Step, twin: Step, inputs: Sequence[Placement]) -> bool:
        """Whether the same call in the next layer can take its results, which saves most of a deep model's proof."""
        placements = (*inputs, *(self.placed.get(value) for value in step.outputs))
        return (
            step not in self.findings
            and step not in self.patches
            and (len(step.inputs), len(step.outputs)) == (len(twin.inputs), len(twin.outputs))
            and all(isinstance(each, Same) or (isinstance(each, Split) and not each.rows) for each in placements)
            and self.unproven.isdisjoint(step.outputs)
            and self.from_whole.isdisjoint(step.outputs)
            and step not in self._guessed
            and self._is_plain(step, twin)
        )

    def resolve(self, value: Value, twin: Value) -> bool:
        """Whether `twin` is the value's twin. One that has none yet, after a finding or a loop, takes this one."""
        if value in self.sums:
            matches = self.sums.matches(value, twin)
            self.twin[value] = twin
            if matches and self.facts.follows_from_inputs(value):
                self._take_from_whole(value)
            return matches
        if value not in self.twin and value.producer:
            self.twin[value], self.placed[value] = twin, by_shape(value, twin, self.cut)
            if value not in self.unproven:
                self._mismatched.add(value)
            return value in self.unproven
        return twins.same_value(self.twin.get(value, value), twin)

    def twin_step(self, step: Step) -> Step | None:
        return self._pairing.twins.get(step)

    def proved_twin(self, value: Value) -> Value | None:
        """The part's value that its placement speaks of. A constant that the trace itself made has none."""
        if value.producer is None and value not in self.twin:
            return self._part_state.get(id(value.tensor))
        twin = self.twin.get(value)
        if twin is None or value in self._mismatched or (value in self.sums and not self.sums.matches(value, twin)):
            return None
        return twin

    def has_same_inputs(self, step: Step) -> bool:
        """Whether it has a twin whose inputs stand, one by one, for its own."""
        twin = self.twin_step(step)
        collects = any(value in self.sums or isinstance(self.placed.get(value), Owned) for value in step.inputs)
        return twin is not None and len(twin.inputs) == len(step.inputs) and not collects

    def has_same_call(self, step: Step) -> bool:
        twin = self.twin_step(step)
        return twin is not None and twin.effect.signature.arguments == step.effect.signature.arguments

    def is_sum_over_samples(self, value: Value) -> bool:
        """Whether it is an averaged value that the very step which made it has averaged."""
        return value in self.sums or self._means.reductions.get(value) is value.producer

    def findings_behind(self, roots: Iterable[Value]) -> list[Finding]:
        """Those that bear on `roots`, in order."""
        steps = self._behind(roots, alone=False) if self.findings else ()
        return [self.findings[step] for step in sorted(steps, key=lambda step: step.index) if step in self.findings]

    def patches_behind(self, roots: Iterable[Value], alone: bool) -> dict[Step, Patch]:
        """By twin. With `alone`, what leads up to a result that each part computes by itself is left as it is."""
        steps = self._behind(roots, alone) if self.patches else ()
        return dict(patched for step, patched in self.patches.items() if step in steps)

    def _behind(self, roots: Iterable[Value], alone: bool) -> set[Step]:
        found: set[Step] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            step = value.producer
            if step is None or step in found or value in self.from_whole:
                continue
            mixes = step in self.findings and self.findings[step].reason is not Reason.LATE
            if not (alone and mixes and not isinstance(self.placed.get(value), Split)):
                found.add(step)
                pending += step.inputs
        return found

    def _is_early(self, value: Value) -> bool:
        """Whether a part can work it out before the step, from its own inputs."""
        return self.facts.follows_from_inputs(value) and value not in self._late and value not in self.from_whole

    def _follow_pair(self, step: Step, twin: Step | None, needed: set[Value]) -> None:
        if twin is None and twins.may_be_skipped(step) and step.inputs[0] in self.twin:
            outputs: Sequence[Value | None] = [self.twin[step.inputs[0]]]
        elif twin is None or len(twin.inputs) != len(step.inputs):
            return self._give_up(step, Reason.DIFFERS, twin.outputs if twin else None)
        elif not all(map(self.resolve, step.inputs, twin.inputs)):
            return self._give_up(step, Reason.DIFFERS, twin.outputs)
        else:
            outputs = twin.outputs
        inputs = tuple(as_operand(value, self.placed.get(value, SAME)) for value in step.inputs)
        if twin and can_be_shared(step, twin, inputs):
            return self._share_statistics(step, twin, inputs[0])
        numbered = twins.numbered_rows(step.effect, twin.effect, self.cut) if twin else 0
        results, shifts = follow_step(step.effect, inputs, self.cut, numbered)
        if shifts or OTHERS in results:
            if step not in self._pairing.looped and len(results) == 1:
                return self._give_up(step, Reason.ALONG, outputs)
            self.is_for_one_part = True
        if step not in self._pairing.looped and OTHERS in results and results.count(MINE) == len(outputs):
            own = iter(outputs)
            outputs = [next(own) if each == MINE else None for each in results]
        if len(outputs) != len(results):
            return self._give_up(step, Reason.ALONG, None)

        comparison = self._compare(step, twin, shifts, numbered)
        patch = Patch(comparison.arguments, whole_values=self._whole_values(step))
        if twin and self.cut.uneven and comparison.arguments:
            patch.rescaling = self._follow_lengths(step, twin)
        scatters = any(name_of(call) == "masked_scatter" for call in step.effect.calls)
        patch.checks_rows = scatters and len(inputs) == 3 and isinstance(inputs[2], Split)
        problem = None
        for value, own_twin, result in zip(step.outputs, outputs, results, strict=True):
            result = self._checked(step, value, own_twin, result, comparison)
            if isinstance(result, Mixed):
                self._guess(value, own_twin)
                problem = problem or (result.reason if value in needed and value not in self.from_whole else None)
            else:
                self._place(step, value, own_twin, result)
        if problem:
            self._find(step, problem)
        else:
            patch.weights = self._weights_of_inputs(step)
        if twin and patch != Patch():
            self.patches[step] = twin, patch

    def _whole_values(self, step: Step) -> dict[int, Value]:
        return {at: value for at, value in enumerate(step.inputs) if value in self.from_whole}

    def _share_statistics(self, step: Step, twin: Step, rows: Placement) -> None:
        self.twin.update(zip(step.outputs, twin.outputs, strict=True))
        self.placed.update(zip(step.outputs, [rows, *[SAME] * (len(step.outputs) - 1)], strict=True))
        self.findings[step] = Finding(step, Reason.ALONG)
        self.batch_norms.add(step)
        if whole_values := self._whole_values(step):
            self.patches[step] = twin, Patch(whole_values=whole_values)

    def _follow_lengths(self, step: Step, twin: Step) -> Weight | None:
        if weight := rescaling(step, twin, self.parts):
            self.rescaled[step] = weight
        else:
            self.sized.add(step)
        return weight

    def _compare(self, step: Step, twin: Step | None, shifts: dict[int, int], numbered: int) -> twins.CallComparison:
        if twin is None or twin is step:
            return twins.CallComparison()
        if step.func is torch.nn.functional.ctc_loss:
            self.is_for_one_part = True
            return twins.compare_lengths(step, twin, self.cut)
        key = step.effect, twin.effect, tuple(shifts.items())
        if key not in self._comparisons:
            self._comparisons[key] = twins.compare(step.effect, twin.effect, shifts, numbered)
        return self._comparisons[key]

    def _checked(
        self, step: Step, value: Value, twin: Value | None, result: Placement, comparison: twins.CallComparison
    ) -> Placement:
        if isinstance(result, Mixed) or twin is None:
            return result
        result = confirmed(step, value, twin, result, comparison, self.cut)
        if not isinstance(result, Same | Filled):
            return result
        if step in self._pairing.looped:
            return MINE
        # With only one trace, nothing shows whether a constant grows with the batch. So it keeps its possible splits.
        return result if self.blind and value.spec.shape else SAME

    def _place(self, step: Step, value: Value, twin: Value | None, result: Placement) -> None:
        if twin is not None:
            self.twin[value] = twin
        if isinstance(result, Split) and result.rows and result.rows.source == CHOSEN_HERE:
            result = dataclasses.replace(result, rows=result.rows._replace(source=self._means.name_rows(step)))
        self.placed[value] = result
        if not isinstance(result, Averaged):
            if result == SAME and any(each in self.unproven for each in step.inputs):
                self.unproven.add(value)
        elif self.facts.follows_from_inputs(value) and not self.blind:
            self._take_from_whole(value)
            if result.rows is None:
                self.averaged_inputs.add(value)
        else:
            self.placed[value] = Averaged()
            self._means.add(step, self.twin_step(step), value, result)

    def _weights_of_inputs(self, step: Step) -> dict[int, Weight]:
        weights = {at: self.weights[value] for at, value in enumerate(step.inputs) if value in self.weights}
        for at, weight in list(weights.items()):
            if not self._means.is_known_in_time(weight, step):
                self.findings[step] = Finding(step, Reason.LATE, self._means.reductions.get(step.inputs[at]))
                del weights[at]
        return weights

    def _take_from_whole(self, value: Value, placement: Placement = SAME) -> None:
        self.from_whole.add(value)
        self.placed[value] = placement
        self.weights.pop(value, None)

    def _guess(self, value: Value, twin: Value | None) -> None:
        """Give a value that could not be proved the placement that its shape suggests.

        One that follows from the inputs alone needs no proof, since each part can be handed the whole batch's.
        """
        self.unproven.add(value)
        self._guessed.add(value.producer)
        self.placed[value] = by_shape(value, twin, self.cut) if twin else Mixed(Reason.DIFFERS)
        if twin:
            self.twin[value] = twin
            if self._can_be_handed(value, twin):
                self._take_from_whole(value, self.placed[value])
                self.unproven.remove(value)
            elif isinstance(self.placed[value], Split):
                self.unproven.remove(value)

    def _can_be_handed(self, value: Value, twin: Value) -> bool:
        """Where lengths are uneven, no rank has the whole batch's inputs."""
        if self.blind or value.dynamic or value.spec.dtype != twin.spec.dtype or (self.cut.uneven and value.varies):
            return False
        placement = self.placed[value]
        fits = placement == SAME or (isinstance(placement, Split) and not value.storage.written)
        return fits and self.facts.follows_from_inputs(value)

    def _give_up(self, step: Step, reason: Reason, outputs: Sequence[Value | None] | None) -> None:
        paired = outputs if outputs and len(outputs) == len(step.outputs) else [None] * len(step.outputs)
        for value, twin in zip(step.outputs, paired, strict=True):
            self._guess(value, twin)
        if not self.from_whole.issuperset(step.outputs):
            self._find(step, reason)

    def _find(self, step: Step, reason: Reason) -> None:
        follows_another = any(isinstance(self.placed.get(value), Mixed) for value in step.inputs)
        if reason is Reason.NONLINEAR:
            self.findings[step] = Finding(step, reason, self._means.reduction_behind(step))
        else:
            self.findings[step] = Finding(step, Reason.FOLLOWS if follows_another else reason)

    def _follow_anothers_turn(self, step: Step, inputs: list[Placement]) -> None:
        self.is_for_one_part = True
        results = follow_step(step.effect, tuple(inputs), self.cut).results
        if any(value in self.sums for value in step.inputs) or MINE in results:
            return self._give_up(step, Reason.DIFFERS, None)
        for value, result, kept in zip(step.outputs, results, step.effect.results, strict=True):
            self.placed[value] = result if isinstance(result, Split) else OTHERS
            if isinstance(result, Mixed | Averaged) and MINE not in inputs and Split not in map(type, inputs):
                continue
            if isinstance(result, Mixed | Averaged):
                return self._give_up(step, Reason.ALONG, None)
            if kept.same and isinstance(result, Split) and step.inputs[kept.block] in self.twin:
                self.twin[value] = self.twin[step.inputs[kept.block]]  # it wrote to rows that this part lacks

    def _add_up(self, step: Step, twin: Step | None) -> bool:
        """Whether the step is one of a running sum over samples."""
        if not adds(step):
            return False
        if step in self._pairing.looped and twin and len(twin.inputs) == len(step.inputs):
            own = all(self.placed.get(value) != OTHERS and value not in self.sums for value in step.inputs)
            if own and all(map(self.resolve, step.inputs, twin.inputs)):
                return False
        if not self.sums.add_up(step, self.placed, self.twin):
            return False
        total = step.outputs[0]
        self.placed[total] = Averaged() if total in self.sums else OTHERS
        if total in self.sums:
            self.weights[total], self._means.reductions[total] = Weight(self.parts), step
        return True

    def _collect(self, step: Step, twin: Step | None) -> None:
        if twin is None:
            return self._give_up(step, Reason.ALONG, None)
        found = collect(step, twin, self.placed, self.resolve, self.cut)
        if isinstance(found, Reason):
            return self._give_up(step, found, twin.outputs)
        value, own, dim = step.outputs[0], twin.outputs[0], found.dim
        self._means.of_rows[step] = Weight(self.parts * own.spec.shape[dim] / max(value.spec.shape[dim], 1))
        self.twin[value], self.placed[value] = own, Split(dim, rows=None if found.even else Rows(step))
