"""A plan in terms of its report's ops: each stage's own, those that run twice, and what crosses each cut."""

import itertools

from fxcost.records.plan import PlanRecord, ReceivedTensor
from fxcost.render.tables import Record, report_of


def stage_ranges(record: Record) -> list[range]:
    """A report is one stage."""
    starts = [stage.start for stage in record.stages] if isinstance(record, PlanRecord) else [0]
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(report_of(record).ops)])))


def recomputed_ops(record: Record) -> list[bool]:
    """For each op, whether it runs again in backward, by the model's own checkpoint or by the plan's."""
    recomputed = [op.recompute.time > 0 for op in report_of(record).ops]
    for stage in record.stages if isinstance(record, PlanRecord) else ():
        for start, end in stage.regions:
            recomputed[start:end] = [True] * (end - start)
    return recomputed


def received_tensors(plan: PlanRecord) -> list[tuple[ReceivedTensor, ...]]:
    """For each stage. Where a file gives only their sum, one tensor without a shape stands for them all."""
    found: list[tuple[ReceivedTensor, ...]] = [()]
    ops = plan.report.ops
    for (before, stage), own in zip(itertools.pairwise(plan.stages), stage_ranges(plan)[1:], strict=True):
        if stage.received or not before.sent:
            found.append(stage.received)
            continue
        readers = tuple(at for at in own if any(source < own.start for source in ops[at].inputs))
        sources = (source for at in readers for source in ops[at].inputs if source < own.start)
        last = max(sources, default=own.start - 1)
        found.append((ReceivedTensor(last, result=0, shape="", bytes=before.sent, grad=False, readers=readers),))
    return found
