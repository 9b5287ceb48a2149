"""The effects that have been worked out. A search records the same calls again and again, and shares them."""

import contextlib
import contextvars
from collections.abc import Iterator

from fxcost.ir.contexts import set_meanwhile
from fxcost.ir.effects import Effect
from fxcost.ir.signatures import Signature

_shared: contextvars.ContextVar[dict[Signature, Effect] | None] = contextvars.ContextVar("effects", default=None)


def known_effects() -> dict[Signature, Effect]:
    """To read and to add to. It is a new table, unless one is being shared."""
    shared = _shared.get()
    return {} if shared is None else shared


@contextlib.contextmanager
def sharing_effects() -> Iterator[None]:
    """For a time in which neither the model's code nor torch's settings change."""
    with set_meanwhile(_shared, {}):
        yield
