"""Blank micro-batches, for a replica that has fewer samples than the others and still has to run its experts for them.

A blank is a copy of a real micro-batch, so it makes the same collectives, and its values are as finite as that one's.
Its results are left out, and its backward starts from zeros.
"""

from fxcost.ir import sources
from fxcost.ir.tape import Tape
from fxcost.sharding.custom_backward import is_linear


def reasons_against_blanks(tape: Tape) -> list[str]:
    """Why a backward from zeros may still give the weights a gradient, as one that adds a penalty of its own does."""
    step = next((step for step in tape.steps if not is_linear(step.effect)), None) if tape.grad else None
    if step is None:
        return []
    return [
        f"The replicas cannot share this batch evenly, and under expert parallelism each still runs every layer. "
        f"{step.op} in {sources.place(step.scope, step.source)} has a backward, or a hook, that may turn a gradient of "
        "zeros into another. Give a multiple of the replicas, as a loader does with drop_last=True."
    ]
