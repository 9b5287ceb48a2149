"""`Report`: what `analyze` returns."""

import collections
import functools
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from fxcost.api.result import Result
from fxcost.errors import UsageError
from fxcost.records.report import (
    Cost,
    Memory,
    MemoryProfile,
    ModuleRecord,
    OpRecord,
    OpTypeRecord,
    ReportRecord,
    TimeError,
    total,
)
from fxcost.records.units import format_bytes, format_count, format_seconds, parse_bytes

if TYPE_CHECKING:
    import networkx
    from torch import fx


class Report(Result):
    """The cost of one step, in bytes and seconds. It comes from `fxcost.analyze` or `fxcost.load`."""

    _record: ReportRecord

    def __init__(
        self,
        record: ReportRecord,
        graph_module: "fx.GraphModule | None" = None,
        largest_batch: Callable[[int], int] | None = None,
    ) -> None:
        self._record, self._graph_module, self._largest_batch = record, graph_module, largest_batch

    @property
    def params(self) -> int:
        """How many parameters there are, a tied one counted once."""
        return self._record.params

    @property
    def forward(self) -> Cost:
        return self._record.forward

    @property
    def backward(self) -> Cost:
        return self._record.backward

    @property
    def recompute(self) -> Cost:
        """Forward work that checkpoint regions do again during backward."""
        return self._record.recompute

    @property
    def step_time(self) -> float:
        """Forward, backward, recomputation and the optimizer."""
        return self._record.step_time

    @property
    def time_error(self) -> TimeError | None:
        """The error that was measured on steps and devices of this kind, or None if none was."""
        return self._record.time_error

    @property
    def measured_share(self) -> float:
        """The share of `step_time` that comes from measurements, not from the analytic model."""
        return self._record.measured_share

    @property
    def memory(self) -> Memory:
        return self._record.memory

    @property
    def memory_profile(self) -> MemoryProfile:
        """Memory over the step by category, the point at which it peaks, and the largest tensors alive then."""
        return self._record.profile

    @property
    def unknown_ops(self) -> Mapping[str, int]:
        """The ops that are neither counted nor known to be free, and how often each runs."""
        return dict(self._record.unknown_ops)

    @property
    def ops(self) -> tuple[OpRecord, ...]:
        return self._record.ops

    @functools.cached_property
    def modules(self) -> Mapping[str, ModuleRecord]:
        """By name, each with everything below it. The model itself is ""."""
        return types.MappingProxyType({module.name: module for module in self._record.modules})

    @functools.cached_property
    def op_types(self) -> Mapping[str, OpTypeRecord]:
        groups = collections.defaultdict(list)
        for op in self.ops:
            groups[op.op].append(op)
        return types.MappingProxyType(
            {
                name: OpTypeRecord(
                    len(ops),
                    total(op.forward for op in ops),
                    total(op.backward for op in ops),
                    total(op.recompute for op in ops),
                )
                for name, ops in groups.items()
            }
        )

    @property
    def graph_module(self) -> "fx.GraphModule | None":
        """The annotated graph. A report loaded from a file has none."""
        return self._graph_module

    def to_networkx(self) -> "networkx.DiGraph":
        """A node for each op, by name, with its figures as attributes. Edges follow the data, and carry `shape`."""
        from fxcost.render.dataflow import op_graph

        return op_graph(self._record)

    def max_batch(self, memory_limit: int | float | str | None = None) -> int:
        """The largest batch whose peak fits in `memory_limit`, by default the device's. 0 if one sample does not."""
        limit = self._record.device.memory if memory_limit is None else parse_bytes("memory_limit", memory_limit)
        if self._largest_batch is None:
            raise UsageError("A report loaded from a file holds no model to trace again. Call fxcost.analyze first.")
        return self._largest_batch(limit)

    def __repr__(self) -> str:
        record = self._record
        return (
            f"<Report of {record.model} on {record.device.name}: {format_count(record.params)} parameters, "
            f"{format_seconds(record.step_time)}, {format_bytes(record.memory.peak)}>"
        )
