"""Tracing a model that takes its tokens in chunks, as in `cat([f(each) for each in x.split(n)])`, as if it did not.

Such chunks cut across samples, and grow in number with the batch. So no micro-batch would make the batch's calls, and a
large batch would make too many to trace. A first trace shows that every chunk goes through the same steps, which take
each row by itself. It has only a few turns of a loop that cannot count them. A second, with all rows in one chunk, must
make just those steps.
"""

from collections.abc import Callable, Collection, Hashable

from fxcost.capture.chunking import Chunking, Place, following
from fxcost.errors import FxcostError
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.rewriting import with_steps
from fxcost.sharding.chunks import loops_in_one_go

MOST_TURNS = 8  # that are traced of such a loop, unless it turns out to be of another kind


def without_chunk_loops(record: Callable[[], Tape], samples: Collection[int]) -> Tape:
    """A model without such a loop is traced once. `samples` are the inputs' lengths along their first axis."""
    return _undone(record, Chunking(samples, MOST_TURNS)) or _undone(record, Chunking(samples)) or record()


def _undone(record: Callable[[], Tape], chunking: Chunking) -> Tape | None:
    """None if a loop has been cut short, and cannot be undone."""
    try:
        with following(chunking):
            tape = record()
    except FxcostError:
        if chunking.shortened:
            return None
        raise
    as_written = None if chunking.shortened else tape
    if not (chunking.splits and tape.eager):
        return as_written
    splits = set(chunking.splits)
    loops = [loop for loop in loops_in_one_go(tape) if not splits.isdisjoint(loop) and not _has_checkpoints(loop)]
    replaced = {step: new for loop in loops for step, new in loop.items()}
    if not (replaced and all(step in replaced for step in chunking.shortened)):
        return as_written
    places: set[Place] = {(step.module, step.source) for step in replaced if step in splits or replaced[step]}
    try:
        with following(Chunking(chunking.samples, whole=places)):
            whole = record()
    except FxcostError:
        return as_written
    return whole if _calls(whole) == _calls(with_steps(tape, replaced)) else as_written


def _has_checkpoints(loop: Collection[Step]) -> bool:
    """Chunks that are recomputed one by one save far less than the whole would."""
    return len({step.regions for step in loop}) > 1


def _calls(tape: Tape) -> list[Hashable]:
    """Equal for two tapes that do the same. A guard has objects of its own, so only its inputs count."""

    def origin(value: Value) -> Hashable:
        return (value.producer.index, value.producer.outputs.index(value)) if value.producer else value.name

    calls = [(step.func if step.is_guard else step.effect.signature, *map(origin, step.inputs)) for step in tape.steps]
    assigned = [(id(each.attributes), each.name, each.value) for each in tape.assignments]
    return [*calls, *map(origin, tape.outputs), *assigned]
