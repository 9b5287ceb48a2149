"""Choosing a layout that trains exactly, and saying what that costs or why there is none.

Most models mix no samples. So the first search takes that for granted, and its winner is then proved. Only where that
proof changes the micro-batch's graph does a second search follow, over the graphs that really run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fxcost.capture.inputs import Inputs
from fxcost.errors import NotExact, PlanError, TraceError
from fxcost.exactness.separation import Method, Separation
from fxcost.exactness.verdicts import where_samples_meet
from fxcost.hardware.device import Device
from fxcost.ir.batches import tensors_of
from fxcost.planner.choices import Choices
from fxcost.planner.fitting import Candidate
from fxcost.planner.forms import Form
from fxcost.planner.meshes import Degrees
from fxcost.progress import progress_bar
from fxcost.recipe.options import Model, Recipe
from fxcost.records.plan import Exactness
from fxcost.records.units import format_bytes, format_seconds
from fxcost.search.layouts import Found, MeshSearch
from fxcost.search.proofs import Proofs, changes_the_costs
from fxcost.search.tracings import Tracing, Tracings


class Searched(NamedTuple):
    search: MeshSearch
    tracings: Tracings
    found: Found

    @property
    def winner(self) -> tuple[Form, Tracing]:
        chain = self.found.candidates[0].pricing.recomputation.chain
        return next(item for item in self.tracings.traced.items() if item[1].costed.chain is chain)


def choose(
    degrees: Degrees,
    model: Model,
    inputs: Inputs,
    devices: Sequence[Device],
    choices: Choices,
    recipe: Recipe,
    exact: bool,
    tracings: Tracings | None = None,
    explains: bool = True,
) -> tuple[Searched, Exactness]:
    """`tracings` are those that an earlier search has made. Unless it `explains`, a large model's winner is rough."""
    resident = sum({id(tensor): tensor.nbytes for tensor, _ in tensors_of(inputs.tree)}.values())
    kinds, proofs = list(dict.fromkeys(devices)), Proofs(model, inputs, recipe, exact)

    def run(tracings: Tracings) -> Searched:
        search = MeshSearch(tracings, devices, choices, inputs.size, resident)
        with progress_bar("Planning") as progress:
            try:
                return Searched(search, tracings, search.run(degrees, progress, explains))
            finally:
                tracings.raise_if_all_failed()

    def as_proved(searched: Searched, plain: Searched | None) -> tuple[Searched, Exactness]:
        form, tracing = searched.winner
        if not exact:
            return as_it_is(searched, form)
        note = _price(tracing.separation, searched.found.candidates[0], plain and plain.found.candidates[0])
        found = searched.found._replace(advice=f"{note} {searched.found.advice}".strip())
        departures = tracing.costed.tape.departures
        return searched._replace(found=found), Exactness(exact, departures, is_possible=not departures)

    def as_it_is(searched: Searched, form: Form) -> tuple[Searched, Exactness]:
        reasons = tuple(proofs.check(form, exact).reasons)
        is_possible = not reasons or (not exact and not proofs.check(form, True).reasons)
        return searched, Exactness(exact, reasons, is_possible)

    first = tracings or Tracings(model, inputs, kinds, recipe)
    second = Tracings(model, inputs, kinds, recipe, proofs, first.tapes)
    try:
        plain = run(first)
    except TraceError:  # a loss of the whole batch may fail on every micro-batch
        if not (exact and proofs.whole):
            raise
        return as_proved(run(second), None)
    proofs.reuse(plain.tracings.tapes.finished)
    forms = [_form_of(candidate, inputs.size) for candidate in (*plain.found.candidates, *plain.found.families)]
    divided = next((form for form in forms if form.size < inputs.size), forms[0])
    proved = proofs.check(divided, exact)
    if not (changes_the_costs(proved.separation) and proofs.whole):
        reasons = tuple(proved.reasons)
        if divided is forms[0] and not reasons:
            return plain, Exactness(exact)
        return as_it_is(plain, forms[0])
    try:
        return as_proved(run(second), plain)
    except NotExact:  # the pinned layout has no exact form
        return as_it_is(plain, forms[0])
    except PlanError as error:
        if degrees.devices is None and proved.reasons:
            return as_it_is(plain, forms[0])
        cause = " ".join(proved.reasons) or f"{_meeting(proved.separation)}An exact step needs memory for that."
        would = f"With exact=False a plan fits, at {format_seconds(plain.found.candidates[0].step_time)} a step."
        raise PlanError(f"{error} {cause} {would}") from None


def _form_of(candidate: Candidate, batch: int) -> Form:
    layout, count = candidate.pricing.cluster.layout, candidate.pricing.events.microbatches
    return Form.of(batch // layout.mesh.replicas // count, layout, exchanges=count == 1)


def _meeting(separation: Separation) -> str:
    return f"Samples meet: {where_samples_meet(separation)}. " if separation.findings else ""


def _price(separation: Separation | None, candidate: Candidate, plain: Candidate | None) -> str:
    """How the step is made exact, and what the best candidate that need not be would save."""
    how = ""
    if separation and separation.method is Method.TWO_PASSES:
        how = f"{_meeting(separation)}So forward runs twice, and the loss once, on the whole batch. "
    elif separation and separation.method is Method.COLLECTIVES:
        how = f"{_meeting(separation)}So the replicas exchange values there. "
    if plain is None or (not how and plain.step_time >= candidate.step_time):
        return how.rstrip()
    time, memory = candidate.step_time - plain.step_time, max(candidate.peaks) - max(plain.peaks)
    saved = f"{format_seconds(max(time, 0.0))} ({max(time, 0.0) / candidate.step_time:.0%} of a step)"
    saved += f" and {format_bytes(memory)} on the fullest rank" if memory > 0 else ""
    how = how or "Samples meet inside the model, so a replica has one micro-batch. "
    return f"{how}exact=False would save {saved}, and train on other gradients."
