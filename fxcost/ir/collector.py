"""Pausing Python's cycle collector while a graph is built or searched."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_waiting = 0
_was_enabled = False


def sweep() -> None:
    """Free the cycles that have been made since the last sweep. What is still in use is not walked again."""
    gc.collect(0)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the collector off meanwhile. Pauses may nest, and may overlap between threads.

    Each collection walks the whole tape so far, which makes a large model's analysis slow. It would also free tensors
    at arbitrary steps.
    """
    global _waiting, _was_enabled
    with _lock:
        if not _waiting:
            _was_enabled = gc.isenabled()
            if _was_enabled:
                gc.collect(1)  # what the analysis before this one left
            gc.disable()
        _waiting += 1
    try:
        yield
    finally:
        with _lock:
            _waiting -= 1
            if not _waiting and _was_enabled:
                gc.enable()
