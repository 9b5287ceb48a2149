"""The lifetimes of a step's storages, worked out when they are first read."""

import functools
from collections.abc import Sequence
from typing import Any

from fxcost.costs.memory.ledger import Ledger
from fxcost.ir.tape import Tape
from fxcost.records.lifetimes import StorageLifetime


class Lifetimes(Sequence[StorageLifetime]):
    """In order of allocation."""

    def __init__(self, ledger: Ledger, tape: Tape) -> None:
        self._ledger, self._tape = ledger, tape

    @functools.cached_property
    def _all(self) -> tuple[StorageLifetime, ...]:
        return self._ledger.lifetimes([step.node for step in self._tape.steps])

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __len__(self) -> int:
        return len(self._all)

    def __deepcopy__(self, memo: object) -> "Lifetimes":
        return self

    def __reduce__(self) -> tuple[type, tuple[tuple[StorageLifetime, ...]]]:
        return tuple, (self._all,)
