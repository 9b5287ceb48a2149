"""The costs of any range of a chain's ops as a stage, in a time that does not grow with the chain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxcost.planner.costs import Costs, running_sum

_FEW_TIED = 32  # groups of weights, each of which can be followed through every partition
_NEIGHBOURS = 16  # ops


class Shared(NamedTuple):
    """Costs that fall once on each stage that has one of `users`: tied weights, and values that are made again."""

    users: tuple[int, ...]
    costs: Costs  # [kind of device]


class Ranges:
    """A value that is made again is charged to its first user, and to each stage that starts among the later ones.

    State that is `tied` is left to the caller, since a rank holds it once for all its stages. Where a few neighbours
    share a weight in every block, that is charged like a value: only a cut among them makes a second copy.
    """

    def __init__(self, costs: Costs, shared: Sequence[Shared]) -> None:
        kinds, ops = costs.shape
        self.tied = [each for each in shared if each.costs.state.any()]
        if len(self.tied) > _FEW_TIED:
            self.tied = [each for each in self.tied if each.users[-1] - each.users[0] > _NEIGHBOURS]
        tied_users = {each.users for each in self.tied}
        remade = [each for each in shared if each.users not in tied_users]
        self.tied_costs = _stacked(self.tied, kinds)  # [kind of device, tied]
        uses = np.zeros((ops, len(self.tied)), np.int32)
        for at, each in enumerate(self.tied):
            uses[list(each.users), at] = 1
        self.uses = running_sum(uses)  # [position, tied]: how many of its users come before

        own, table = costs.table.copy(), _stacked(remade, kinds).table
        for each in remade:
            own[:, each.users[0]] += each.costs.table
        self.prefix = Costs(running_sum(own, axis=1)).by_figure()  # [kind of device, position]
        self._next_users, awaited = _awaited(remade, ops)
        is_new = np.append(True, np.diff(awaited, axis=0).any(axis=1))
        lists, self._list_at = awaited[is_new], is_new.cumsum() - 1
        table = np.pad(table, ((0, 0), (0, 1), (0, 0)))  # for the -1 that fills a list up
        self.again = Costs(running_sum(table[:, lists], axis=2).reshape(kinds, -1, table.shape[2])).by_figure()

    def made_again(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The entry of `again` with what these ops need and earlier ones have made."""
        entry = self._list_at[start] * (self._next_users.shape[1] + 1) + np.zeros_like(stop)
        for next_users in self._next_users.T:
            entry += next_users[start] < stop
        return entry


def _stacked(shared: Sequence[Shared], kinds: int) -> Costs:
    return Costs(np.concatenate([Costs.zeros(kinds, 0).table, *(each.costs.table[:, None] for each in shared)], axis=1))


def _awaited(remade: Sequence[Shared], ops: int) -> tuple[np.ndarray, np.ndarray]:
    """[position, entry]: for the values with users on both sides of it, the next user and the value, soonest first."""
    columns: list[np.ndarray] = []  # [next user or value, position]. Values whose users lie apart share one
    ends: list[int] = []
    for at, (users, _) in sorted(enumerate(remade), key=lambda pair: pair[1].users[0]):
        column = next((column for column, end in enumerate(ends) if end <= users[0]), len(ends))
        if column == len(ends):
            columns.append(np.tile([[ops + 1], [-1]], ops + 1))
            ends.append(0)
        ends[column] = users[-1]
        among = slice(users[0] + 1, users[-1] + 1)
        columns[column][0, among] = np.repeat(users[1:], np.diff(users))
        columns[column][1, among] = at
    next_users, values = np.array(columns, np.int32).reshape(len(columns), 2, ops + 1).transpose(1, 2, 0)
    order = np.argsort(next_users, axis=1, kind="stable")
    return np.take_along_axis(next_users, order, 1), np.take_along_axis(values, order, 1)
