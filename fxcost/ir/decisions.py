"""Choices that depend on a stopwatch, which the ranks of a run must all make alike to get the same graph."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Arbiter = Callable[[str, str], str]  # from a question and this process's answer to the answer that stands

_arbiter: contextvars.ContextVar[Arbiter | None] = contextvars.ContextVar("arbiter", default=None)


def agreed(question: str, answer: str) -> str:
    """`answer`, unless another rank has given its own first."""
    arbiter = _arbiter.get()
    return arbiter(question, answer) if arbiter else answer


@contextlib.contextmanager
def settled_by(arbiter: Arbiter) -> Iterator[None]:
    token = _arbiter.set(arbiter)
    try:
        yield
    finally:
        _arbiter.reset(token)
