"""Undoing a loop over chunks of tokens, as in `cat([f(each) for each in x.split(n)])`.

Models write that to bound a temporary. The chunks would cut across micro-batches and devices' shares.
"""

from fxcost.ir.effects import Effect
from fxcost.ir.signatures import Signature
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.known_effects import known_effects
from fxcost.probing.rewriting import Draft, with_steps
from fxcost.sharding.placements import SAME, Cut, Split
from fxcost.sharding.steps import follow_step
from fxcost.sharding.structure import Structure

_LONGEST_BODY = 32  # steps


def without_chunks(tape: Tape) -> Tape:
    replaced = {step: new for loop in loops_in_one_go(tape) for step, new in loop.items()}
    return with_steps(tape, replaced) if replaced else tape


def loops_in_one_go(tape: Tape) -> list[dict[Step, list[Step]]]:
    """For each loop, its steps with what takes their place: nothing, but for the one that joins the chunks."""
    structure, effects = Structure(tape), known_effects()
    joins = (step for step in tape.steps if step.op in ("cat", "concat", "concatenate"))
    return [loop for step in joins if (loop := _in_one_go(step, structure, effects))]


def _in_one_go(joining: Step, structure: Structure, effects: dict[Signature, Effect]) -> dict[Step, list[Step]]:
    """Empty unless every chunk goes through the same steps, which take each row by itself."""
    parts, result = joining.inputs, joining.outputs[0]
    if sum(part.spec.shape[0] for part in parts if part.spec.shape) != result.spec.shape[0]:
        return {}
    bodies = [_body(part, at, len(parts), structure) for at, part in enumerate(parts)]
    inside = {joining, *(step for body in bodies for step in body)}
    made = [value for body in bodies for step in body for value in step.outputs]
    is_private = all(inside.issuperset(structure.readers[each]) and each not in structure.tape.outputs for each in made)
    if not all(bodies) or not is_private or len({_outline(body, len(parts)) for body in bodies}) > 1:
        return {}
    sources = {_source(value, len(parts)) for step in bodies[0] for value in step.inputs} - {None}
    splits = {value.producer for step in inside for value in step.inputs if _source(value, len(parts))}
    lengths = {tuple(value.spec.shape[0] for value in each.outputs) for each in splits if each}
    if lengths != {tuple(part.spec.shape[0] for part in parts)} or not all(
        map(structure.can_be_split, filter(None, sources))
    ):
        return {}
    if any(each and each.mode.grad != joining.mode.grad for each in splits):  # it cuts the gradient off
        return {}
    whole: dict[Value, Value] = {}
    steps: list[Step] = []
    for step in bodies[0]:
        inputs = [whole.get(value) or _source(value, len(parts)) or value for value in step.inputs]
        given = tuple(SAME if new is old else Split(0) for new, old in zip(inputs, step.inputs, strict=True))
        if Split(0) not in given:  # it reads state alone, as `weight.T` does
            steps.append(step)
            continue
        if set(follow_step(step.effect, given, Cut(parts[0].spec.shape[0])).results) != {Split(0)}:
            return {}
        draft = Draft(step, autocast=True, effects=effects)
        try:
            outputs = draft.add(step.func, step.effect.signature.arguments, inputs)
        except RuntimeError:  # its arguments hold the length of a chunk
            return {}
        whole.update(zip(step.outputs, outputs, strict=True))
        steps += draft.steps
    if steps[-1].outputs != (whole.get(parts[0]),) or whole[parts[0]].spec != result.spec:
        return {}
    steps[-1].outputs = joining.outputs
    unread = (each for each in splits if each and all(inside.issuperset(structure.readers[v]) for v in each.outputs))
    return {step: [] for step in (*inside, *unread)} | {joining: steps}


def _source(value: Value, count: int) -> Value | None:
    """The tensor of which it is one of `count` chunks of rows."""
    step = value.producer
    if step is None or step.op not in ("split", "chunk") or len(step.outputs) != count:
        return None
    return step.inputs[0] if value.spec.shape[1:] == step.inputs[0].spec.shape[1:] else None


def _body(result: Value, number: int, count: int, structure: Structure) -> list[Step]:
    """The steps that make it from the chunks of this number, from state and from nothing else."""
    steps, pending = set[Step](), [result]
    while pending:
        value = pending.pop()
        if (step := value.producer) is None or step in steps:
            continue
        if _source(value, count):
            if step.outputs[number] is not value:
                return []
        elif len(steps) == _LONGEST_BODY or step.writes or step.effect.random or not structure.can_work_on_shares(step):
            return []
        else:
            steps.add(step)
            pending += step.inputs
    return sorted(steps, key=lambda step: step.index)


def _outline(body: list[Step], count: int) -> tuple[object, ...]:
    """Equal for two that do the same to their chunks."""
    places = {value: at for at, value in enumerate(value for step in body for value in step.outputs)}
    return tuple(
        (
            step.func,
            step.effect.signature.arguments,
            step.mode,
            tuple(places.get(value, _source(value, count) or value) for value in step.inputs),
        )
        for step in body
    )
