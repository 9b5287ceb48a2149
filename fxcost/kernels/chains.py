"""Finding chains of memory-bound steps that one compiled kernel could run."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fxcost.costs.time.streams import family_of
from fxcost.ir.signatures import has_live_numbers
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.rewriting import readers_of

_LONGEST = 64  # steps; compile time grows faster than the gain beyond this


class Site(NamedTuple):
    """Steps that a kernel can replace, by running where the last of them does."""

    steps: tuple[Step, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    views: tuple[Step, ...] = ()  # steps to run again afterwards, since a kernel's result cannot be a view


def find_chains(tape: Tape, contracts: Callable[[Step], bool]) -> list[Site]:
    """Each chain grows until a step outside it reads one of its results. `contracts` tells matmuls and their kin."""
    chain_of: dict[Value, list[Step]] = {}  # only of the chains that can still grow
    chains: list[list[Step]] = []
    way = None
    for step in tape.steps:
        if step.regions != way:
            chain_of.clear()
            way = step.regions
        feeding = list({id(chain_of[value]): chain_of[value] for value in step.inputs if value in chain_of}.values())
        for chain in feeding:
            for value in (value for member in chain for value in member.outputs):
                del chain_of[value]
        if not _fusible(step) or contracts(step):
            continue
        joined = [step]
        for chain in feeding:
            if chain[0].mode == step.mode and len(joined) + len(chain) <= _LONGEST:
                joined += chain
                chain.clear()
        chains.append(joined)
        chain_of |= {value: joined for member in joined for value in member.outputs}
    readers = readers_of(tape)
    sites = (_site(sorted(chain, key=lambda step: step.index), readers) for chain in chains if chain)
    return [site for site in sites if site.inputs and site.outputs]


def _fusible(step: Step) -> bool:
    """It can run later than it does, and again in backward, with the same result."""
    effect = step.effect
    plain = any(value.varies for value in step.outputs) and not (
        effect.random
        or effect.answers
        or step.is_guard
        or hasattr(step.func, "owner")
        or has_live_numbers(effect.signature.arguments)
    )
    settled = all(value.writes_seen == len(value.storage.written) for value in step.inputs)
    at_home = len({value.device for value in step.inputs + step.outputs}) == 1
    return bool(plain and settled and at_home) and all(call.op.namespace == "aten" for call in effect.calls)


def _site(steps: list[Step], readers: Mapping[Value, list[Step | None]]) -> Site:
    inside = set(steps)
    needed = {value for step in steps for value in step.outputs if not inside.issuperset(readers[value])}
    views: list[Step] = []
    for step in reversed(steps):
        if all(family_of(call.op) == "free" for call in step.effect.calls) and needed.intersection(step.outputs):
            needed = needed.difference(step.outputs).union(step.inputs)
            views.insert(0, step)
    made = [value for step in steps for value in step.outputs]
    inputs = dict.fromkeys(value for step in steps for value in step.inputs if value.producer not in inside)
    return Site(tuple(steps), tuple(inputs), tuple(value for value in made if value in needed), tuple(views))
