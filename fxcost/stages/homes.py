"""Which ops each parameter and buffer stays with, and so which ranks hold it."""

from collections.abc import Sequence

import numpy as np

from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Value
from fxcost.stages.dataflow import Dataflow


class StateHomes:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        # The positions of the ops that read each. One that none reads stays with the one listed before it.
        self.users: dict[Value, tuple[int, ...]] = {}
        before: tuple[int, ...] = (0,)
        for value in dict.fromkeys(flow.tape.state.values()):
            readers = flow.state_users.get(id(value.tensor))
            self.users[value] = before = tuple(sorted(readers)) if readers else before[:1]
        self._values = list(self.users)
        pairs = [(index, user) for index, users in enumerate(self.users.values()) for user in users]
        self._owners, self._positions = np.array(pairs, np.int64).reshape(-1, 2).T

    def held(self, ranges: Sequence[tuple[int, int]]) -> list[Value]:
        """The parameters and buffers of a rank that has these ranges of ops, in the model's order."""
        inside = np.any([(self._positions >= start) & (self._positions < stop) for start, stop in ranges], axis=0)
        return [self._values[index] for index in np.unique(self._owners[inside])]

    def names(self, ranges: Sequence[tuple[int, int]]) -> tuple[str, ...]:
        """Those of what is `held`, a tied weight under each of its own."""
        own = set(self.held(ranges))
        return tuple(name for name, value in self._flow.tape.state.items() if value in own)

    def is_trained(self, value: Value) -> bool:
        return value.storage.kind == "param" and value in self._flow.last_grad

    def trained(self, ranges: Sequence[tuple[int, int]]) -> list[TensorSpec]:
        return [value.spec for value in self.held(ranges) if self.is_trained(value)]
