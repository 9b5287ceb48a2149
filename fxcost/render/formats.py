"""Which writer a file's suffix picks."""

import importlib
import os
import shutil

from fxcost.errors import FormatError
from fxcost.records import codec
from fxcost.records.files import PathLike, write_atomically
from fxcost.records.plan import PlanRecord
from fxcost.render.tables import Record

# Longer suffixes first. Each writer is imported when it is used.
_WRITERS = {
    ".trace.json": "timeline.chrome_trace",
    ".explorer.json": "explorer.model_explorer",
    ".json": "",
    ".html": "html.page",
    ".md": "documents.markdown",
    ".csv": "documents.csv_of_ops",
    ".dot": "graphviz.dot",
    ".svg": "graphviz.svg",
    ".png": "graphviz.png",
}


def check_format(path: PathLike, plan: bool) -> str:
    """The suffix of `path`, if it can be written here."""
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"Cannot save to {path!r}. Give a path.")
    suffix = next((each for each in _WRITERS if os.fspath(path).lower().endswith(each)), None)
    if suffix is None:
        raise FormatError(f"Cannot tell a format from the name {path}. End it in one of {', '.join(_WRITERS)}.")
    if suffix == ".trace.json" and not plan:
        raise FormatError("A .trace.json file shows a plan's schedule, and a report has none. Save it as .json.")
    if suffix in (".svg", ".png") and not shutil.which("dot"):
        raise FormatError(
            f"Writing {suffix} needs Graphviz's `dot` on the PATH. Install Graphviz, or save .html or .dot."
        )
    return suffix


def save(record: Record, path: PathLike) -> None:
    module, _, name = _WRITERS[check_format(path, isinstance(record, PlanRecord))].partition(".")
    writer = getattr(importlib.import_module(f"fxcost.render.{module}"), name) if module else codec.dumps
    write_atomically(path, writer(record))
