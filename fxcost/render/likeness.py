"""When two blocks are equal, and so may be shown as one. The graph and the tables of modules both ask here."""

from collections.abc import Hashable, Sequence

from fxcost.records.report import ModuleRecord, OpRecord


def op_likeness(op: OpRecord) -> Hashable:
    """What it does, without what it owes to its neighbours: autograd's sums, saved tensors, and its inputs' layout.

    Only their times tell apart two convolutions that give one shape with the same work, at different strides.
    """
    time = f"{op.forward.time:.6g}" if op.forward.macs else ""
    work = op.forward.macs, op.forward.flops, time, op.backward.macs, op.recompute.macs
    return op.op, op.shape, work, bool(op.memory.gradient), op.fuses, op.collectives


def block_likeness(module: ModuleRecord, ops: Sequence[OpRecord], positions: Sequence[int]) -> Hashable:
    """Equal for modules of one class and size whose ops, at `positions`, are equal and wired alike."""
    place = {position: at for at, position in enumerate(positions)}
    steps = tuple(
        (op_likeness(op), op.module.removeprefix(module.name), tuple(place[at] for at in op.inputs if at in place))
        for op in map(ops.__getitem__, positions)
    )
    return module.type, module.params, module.memory.params, steps


def stem(name: str) -> str:
    """Only siblings whose names differ in a final number fold."""
    return name.rstrip("0123456789")
