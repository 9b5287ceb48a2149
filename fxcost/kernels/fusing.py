"""From a site to the compiled chain that stands for it, and which sites are worth that without a race."""

import hashlib
from collections.abc import Collection, Sequence

import torch

from fxcost.costs.counts.backward import BackwardStep, backward_pass
from fxcost.costs.counts.counting import Counter
from fxcost.costs.counts.rules import count
from fxcost.costs.time.streams import family_of
from fxcost.ir.effects import Effect
from fxcost.ir.graphs import GraphBuilder, partial_graph
from fxcost.ir.signatures import Signature
from fxcost.ir.tape import Step, Tape, Value
from fxcost.ir.trees import Slot
from fxcost.kernels import fused
from fxcost.kernels.chains import Site, equal_sites, find_chains, is_settled, is_view
from fxcost.kernels.compiling import Function
from fxcost.probing.rewriting import Draft

Replacements = dict[Step, list[Step]]
# Those whose compiled form reads each operand and writes each result about once.
_STREAMING = {"free", "fill", "pointwise", "transcendental", "reduction", "norm", "softmax", "copy"}
_ADDS = (torch.add, torch.Tensor.add, torch.Tensor.__add__, torch.Tensor.__radd__, torch.ops.aten.add.Tensor)


def find_fusions(tape: Tape, modules: Collection[str]) -> Replacements:
    """Every chain of two kernels or more within `modules`. It follows from the graph's structure alone.

    What follows from the inputs and constants alone, such as a mask, is left for each stage to make again.
    """
    weighted = _after_weights(tape)
    within = tuple(f"{path}." if path else "" for path in modules)

    def wanted(step: Step) -> bool:
        return step in weighted and f"{step.module}.".startswith(within) and _streams(step.effect)

    replacements: Replacements = {}
    effects: dict[Signature, Effect] = {}
    for sites in equal_sites(filter(_saves_a_pass, find_chains(tape, wanted))):
        key = register(tape, sites[0])
        for site in sites:
            replacements |= in_place_of(site, fused_steps(key, site, effects))
    return replacements


def in_place_of(site: Site, steps: list[Step]) -> Replacements:
    return {step: [] for step in site.replaced} | {site.replaced[-1]: steps + list(site.views)}


def fused_steps(key: str, site: Site, effects: dict[Signature, Effect] | None = None) -> list[Step]:
    last_kernel = next((step for step in reversed(site.steps) if not is_view(step)), site.steps[-1])
    draft = Draft(last_kernel, autocast=False, effects=effects)
    draft.call(fused.fused, key, *site.inputs)
    return draft.giving(site.outputs)


def function_of(tape: Tape, site: Site, steps: Sequence[Step]) -> Function:
    """`steps` as a function from the site's inputs to its outputs, outside any checkpoint."""
    return partial_graph(tape, steps, site.inputs, site.outputs, dict.fromkeys(steps, ())).forward


def key_of(tape: Tape, site: Site) -> str:
    """It follows from all that the site computes, and so holds in another process."""
    graph = partial_graph(tape, site.steps, site.inputs, site.outputs, dict.fromkeys(site.steps, ()))
    layouts = [(value.spec, value.requires_grad, is_settled(value)) for value in site.inputs + site.outputs]
    text = repr((graph.code, [step.effect.calls for step in site.steps], layouts))
    return f"{site.steps[-1].op}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def register(tape: Tape, site: Site) -> str:
    """Make the site's chain known in this process, and return its key. Nothing is compiled yet."""
    key, counter, saved = key_of(tape, site), Counter(), _least_to_save(site)
    seeds = [value for value in site.outputs if value.requires_grad]
    actions = backward_pass(site.steps, seeds, dict.fromkeys(site.steps, ()))
    backward = [counter.backward(action) for action in actions if isinstance(action, BackwardStep)]
    chain = fused.FusedChain(
        function=_resumable(tape, site),
        inputs=tuple(value.spec for value in site.inputs),
        outputs=tuple(value.spec for value in site.outputs),
        needs=tuple(value.requires_grad for value in site.inputs),
        differentiable=tuple(value.requires_grad for value in site.outputs),
        saved=tuple(at for at, value in enumerate(site.inputs + site.outputs) if value in saved),
        twins=_twins(site),
        forward_flops=sum(work.flops for step in site.steps for _, work in counter.forward(step) if work),
        backward_flops=sum(work.flops for calls in backward for _, work in calls if work),
        ops=tuple(step.op for step in site.steps if not is_view(step)),
    )
    fused.register_chain(key, chain)
    return key


def _after_weights(tape: Tape) -> set[Step]:
    steps: set[Step] = set()
    for step in tape.steps:
        if any(v.requires_grad or v.storage.kind == "param" or v.producer in steps for v in step.inputs):
            steps.add(step)
    return steps


def _streams(effect: Effect) -> bool:
    if "streams" not in effect.cache:
        effect.cache["streams"] = all(
            (work := count(call)) is not None
            and not work.macs
            and (family_of(call.op) in _STREAMING or call.op.__name__.startswith("nll_loss"))
            and not call.op.__name__.startswith(("cum", "linalg", "_linalg"))
            for call in effect.calls
        )
    return effect.cache["streams"]


def _saves_a_pass(site: Site) -> bool:
    calls = (call for step in site.steps for call in step.effect.calls if family_of(call.op) != "free")
    return sum(any(spec.shape for spec in call.results) for call in calls) > 1


def _least_to_save(site: Site) -> set[Value]:
    """Backward starts from the inputs, or from the outputs where those hold less: a sum, and not both its terms."""
    options = [_needed_by_backward(site, stops) for stops in ((), list(filter(is_settled, site.outputs)))]
    return min(options, key=lambda values: sum(value.spec.nbytes for value in values))


def _needed_by_backward(site: Site, stops: Sequence[Value]) -> set[Value]:
    """The inputs and the `stops` from which all that the steps would save can be formed again."""
    needed: set[Value] = set()
    for step in reversed(site.steps):
        runs_again = any(value in needed and value not in stops for value in step.outputs)
        if runs_again or any(block >= len(step.inputs) for block in step.effect.saved):
            needed.update(step.inputs)
        else:
            needed.update(step.inputs[block] for block in step.effect.saved)
    return needed.intersection([*site.inputs, *stops])


def _twins(site: Site) -> dict[int, int]:
    """Two inputs that are only added to each other have one gradient."""
    twins = {}
    for step in site.steps:
        if step.func in _ADDS and step.arguments() == (step.inputs, {}) and len(step.inputs) == 2:
            alike = all(value.spec == step.outputs[0].spec and value.requires_grad for value in step.inputs)
            read_once = sum(value in other.inputs for other in site.steps for value in step.inputs) == 2
            if alike and read_once and all(value in site.inputs for value in step.inputs):
                first, second = sorted(map(site.inputs.index, step.inputs))
                twins[second] = first
    return twins


def _resumable(tape: Tape, site: Site) -> Function:
    """The site as a function of its inputs and then, for each output, None or what it is known to be."""
    builder = GraphBuilder(tape, dict.fromkeys(site.steps, ()))
    builder.take_values(site.inputs)
    known = {value: builder.graph.placeholder(f"known{at}") for at, value in enumerate(site.outputs)}
    needed = [*site.outputs, *(value for step in site.steps for value in step.inputs)]
    for step in site.steps:
        builder.emit([step], needed)
        for value in filter(known.__contains__, step.outputs):
            builder.nodes[value] = builder.graph.call_function(fused.known_as, (builder.nodes[value], known[value]))
    return builder.finish(tuple(map(Slot, range(len(site.outputs)))), site.outputs).forward
