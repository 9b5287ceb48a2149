"""A setting that holds for the recordings made meanwhile."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

_Setting = TypeVar("_Setting")


@contextlib.contextmanager
def set_meanwhile(variable: contextvars.ContextVar[_Setting], value: _Setting) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
