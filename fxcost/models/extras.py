"""The model libraries, which are an optional extra."""

import importlib
import importlib.util
from typing import Any

from fxcost.errors import UsageError


def installed(library: str) -> Any:
    return importlib.import_module(library) if importlib.util.find_spec(library) else None


def require(library: str, purpose: str, extra: str = "models") -> Any:
    module = installed(library)
    if module is None:
        raise UsageError(f"{purpose} needs {library}. Install fxcost's `{extra}` extra, or run: pip install {library}")
    return module
