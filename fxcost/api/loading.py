"""`load`: a saved report or plan."""

from fxcost.api.plan import Plan
from fxcost.api.report import Report
from fxcost.records import codec
from fxcost.records.files import PathLike
from fxcost.records.plan import PlanRecord
from fxcost.records.report import ReportRecord


def load(path: PathLike) -> Report | Plan:
    """Read what `save` wrote as JSON. This runs no code from the file, and needs no torch."""
    record: ReportRecord | PlanRecord = codec.read(path, ReportRecord, PlanRecord)
    return Report(record) if isinstance(record, ReportRecord) else Plan(record)
