"""Costs that add up, such as those of ops, stages or ranks, with one array for each named figure."""

from typing import Any, ClassVar

import numpy as np


class _Figure:
    """One figure of every entry, as a view that can be assigned to."""

    def __set_name__(self, owner: type["Costs"], name: str) -> None:
        self._index = ..., len(owner.FIGURES)
        owner.FIGURES.append(name)

    def __get__(self, costs: "Costs", owner: type) -> np.ndarray:
        return costs.table[self._index]

    def __set__(self, costs: "Costs", value: np.ndarray | float) -> None:
        costs.table[self._index] = value


class Costs:
    """An array of costs. The figures share one `table`, along its last axis, so that one operation adds them all.

    >>> ops = Costs.zeros(3, forward=np.array([1.0, 2.0, 4.0]))
    >>> float(ops[1:].sum(axis=0).forward)
    6.0
    """

    FIGURES: ClassVar[list[str]] = []
    # The figures that no size of micro-batch changes.
    OF_THE_STATE = (
        *("optimizer", "accumulate", "state", "weights", "outer_weights", "rounded", "buffers", "grads", "outer_grads"),
        *("expert_state", "expert_weights", "expert_grads", "stepped"),
    )

    # Seconds for one micro-batch.
    forward = _Figure()
    backward = _Figure()  # with `weight` and `replay`
    weight = _Figure()  # the part of backward that a zero-bubble schedule puts off
    replay = _Figure()  # the model's own recomputation
    communication = _Figure()  # the part of both that waits for collectives in the graph
    accumulate = _Figure()  # adding its gradients to the earlier ones, with `late_accumulate`
    late_accumulate = _Figure()  # that, for the weights whose gradient can be put off
    # Seconds for one step.
    optimizer = _Figure()
    # A count.
    params = _Figure()
    # Bytes.
    state = _Figure()  # parameters, buffers and optimizer state
    weights = _Figure()  # the parameters as they are computed with
    outer_weights = _Figure()  # of those, the ones outside the repeated blocks
    rounded = _Figure()  # and the ones that are 16-bit copies of master weights
    buffers = _Figure()  # and some quantised weights: the state that is never sharded
    grads = _Figure()
    outer_grads = _Figure()
    expert_state = _Figure()  # the parts of `state`, `weights` and `grads` that belong to routed experts
    expert_weights = _Figure()
    expert_grads = _Figure()
    widening = _Figure()  # the part of `grads` that is freed when fp32 sums are rounded, before the optimizer steps
    stepped = _Figure()  # what the optimizer reads and writes
    scratch = _Figure()  # the optimizer's temporaries
    copies = _Figure()  # what a stage saves of the values that it makes again
    deferred = _Figure()  # what the weight half of backward needs

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @classmethod
    def zeros(cls, *shape: int, **figures: np.ndarray | float) -> "Costs":
        """Zero in all but `figures`."""
        costs = cls(np.zeros((*shape, len(cls.FIGURES))))
        for name, value in figures.items():
            getattr(costs, name)[...] = value
        return costs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[:-1]

    @property
    def time(self) -> np.ndarray:
        """Forward and backward."""
        return self.forward + self.backward

    @property
    def experts_share(self) -> np.ndarray:
        """Of what is trained."""
        return self.expert_grads / np.maximum(self.grads, 1)

    def with_a_share_of_the_experts(self, share: float) -> "Costs":
        """Only its figures of the state change."""
        costs, trained = Costs(self.table.copy()), 1 - (1 - share) * self.experts_share
        for name in ("optimizer", "accumulate", "rounded", "stepped"):
            getattr(costs, name)[...] *= trained
        for name in ("state", "weights", "grads"):
            getattr(costs, name)[...] -= (1 - share) * getattr(self, f"expert_{name}")
            getattr(costs, f"expert_{name}")[...] *= share
        return costs

    def by_figure(self) -> "Costs":
        """A copy in which each figure lies together in memory. Arithmetic on many entries is then far quicker."""
        return Costs(np.moveaxis(np.ascontiguousarray(np.moveaxis(self.table, -1, 0)), 0, -1))

    def take(self, rows: np.ndarray, columns: np.ndarray) -> "Costs":
        """`self[rows, columns]`, for costs that lie `by_figure`, and lying so too."""
        flat = self.table.transpose(2, 0, 1).reshape(len(self.FIGURES), -1)
        taken = flat.take(rows * self.shape[1] + columns, axis=1)
        return Costs(taken.transpose(*range(1, taken.ndim), 0))

    def grouped(self, groups: np.ndarray) -> "Costs":
        """The sum of the entries that each row of `groups` names, lying `by_figure`."""
        return Costs(self.table.transpose(2, 0, 1).take(groups, axis=1).sum(axis=2).transpose(1, 2, 0))

    def sum(self, axis: int) -> "Costs":
        return Costs(self.table.sum(axis=axis))

    def __getitem__(self, index: Any) -> "Costs":
        return Costs(self.table[index])

    def __setitem__(self, index: Any, costs: "Costs") -> None:
        self.table[index] = costs.table

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(self.table + other.table)

    def __sub__(self, other: "Costs") -> "Costs":
        return Costs(self.table - other.table)


def running_sum(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Sums of the first 0, 1, ... entries."""
    return np.insert(values.cumsum(axis=axis), 0, 0, axis=axis)
