"""Steps in which each replica is given only its own samples.

A replica traces and proves the batch that it would be part of if all replicas had its samples. What the loss needs of
the real whole batch, its counts and its sums, is then exchanged before the step. Where Python reads the
samples' values, or the replicas have different numbers of samples, that is not enough, and they pool their batches.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fxcost.capture.inputs import Inputs
from fxcost.errors import NotExact, UsageError
from fxcost.exactness.batch_axis import BatchAxis
from fxcost.exactness.readings import first_that_is_no_count, readings_in
from fxcost.ir.batches import get_batch_size, map_tensors, tensors_of
from fxcost.ir.graphs import partial_graph
from fxcost.ir.tape import Step, Tape, Value
from fxcost.runtime.processes.groups import Peers, hosts
from fxcost.runtime.tracing.input_values import InputValues, Tensors, make_ready

AS_MANY = "For that, give each replica as many samples, or pass every rank the whole batch, without local_batches."


def repeated(inputs: Inputs, times: int) -> Inputs:
    def repeat(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
        return tensor if axis is None else torch.cat([tensor] * times, axis)

    return Inputs(map_tensors(repeat, inputs.tree, inputs.dims), inputs.dims)


def pooled(inputs: Inputs, replicas: Peers) -> Inputs:
    """The whole batch, from batches of one shape. This replica's own rows still lead back to its inputs."""

    def pool(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
        if axis is None:
            return tensor
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in replicas.ranks]
        dist.all_gather([_bytes(part) for part in parts], _bytes(tensor.detach().contiguous()), replicas.group)
        parts[replicas.ranks.index(dist.get_rank())] = tensor
        return torch.cat(parts, axis)

    return Inputs(map_tensors(pool, inputs.tree, inputs.dims), inputs.dims)


def size_of(inputs: Inputs) -> int:
    """A replica's own batch may be empty."""
    return get_batch_size(inputs.tree, inputs.dims) and inputs.size


def pooled_unevenly(inputs: Inputs, replicas: Peers) -> Inputs:
    """The whole batch, from batches of different sizes. Every process calls it. A sample must have one shape on all."""
    size = size_of(inputs)
    tensors = [(tensor, axis) for tensor, axis in tensors_of(inputs.tree, inputs.dims) if axis is not None]
    own = [(tensor.movedim(axis, 0).shape[1:], tensor.dtype) for tensor, axis in tensors]
    everywhere: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everywhere, (size, own, any(tensor.requires_grad for tensor, _ in tensors)), hosts())
    samples = next(forms for size, forms, _ in everywhere if size)
    if any(len(forms) != len(samples) or (size and forms != samples) for size, forms, _ in everywhere):
        raise UsageError(
            "The replicas got different numbers of samples, and those differ in shape too. Give each as many, or pad "
            "all samples alike."
        )
    if any(needs_gradient for *_, needs_gradient in everywhere):
        raise UsageError(f"An input needs a gradient. {AS_MANY}")
    sizes, forms = [everywhere[rank][0] for rank in replicas.ranks], iter(samples)
    largest = max(size for size, *_ in everywhere)

    def pool(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
        if axis is None:
            return tensor
        shape, dtype = next(forms)
        padded = torch.zeros(largest, *shape, dtype=dtype, device=tensor.device)
        if size:
            padded[:size] = tensor.movedim(axis, 0)
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather([_bytes(part) for part in parts], _bytes(padded), replicas.group)
        return torch.cat([part[:count] for part, count in zip(parts, sizes, strict=True)]).movedim(0, axis).contiguous()

    return Inputs(map_tensors(pool, inputs.tree, inputs.dims), inputs.dims)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class Readings(NamedTuple):
    """Of a trace in which Python has read from the samples."""

    where: str  # it first does
    beyond_counts: str  # where it first reads what no sum over the replicas gives, if anywhere
    path: list[str]  # the calls that it went on to make

    @classmethod
    def of(cls, whole: Tape | None, part: Tape, axis: BatchAxis | None) -> "Readings | None":
        if not (whole and axis and (found := readings_in(whole))):
            return None
        other = first_that_is_no_count(whole, part, axis.cut)
        return cls(str(found[0].source), str(other.source) if other else "", [step.op for step in whole.steps])

    def facts(self) -> dict[str, object]:
        """What replicas that cannot pool their batches must agree on. It raises if that would not do."""
        remedy = "Keep it a tensor, or pad the replicas' batches to one shape."
        if self.beyond_counts:
            raise NotExact(
                [f"Python reads a value of the batch at {self.beyond_counts}, and no replica has all of it. {remedy}"]
            )
        return {f"take different paths after reading a count of their own batch at {self.where}. {remedy}": self.path}


class SharedValues:
    """Values of the whole batch, which no replica sees, worked out from the sums over samples that they depend on.

    Each replica takes those `sums` over its own repeated batch. Their mean over the replicas is the whole batch's.
    """

    def __init__(self, whole: Tape, wanted: Sequence[Value], axis: BatchAxis, device: torch.device) -> None:
        self._wanted, self.sums = list(dict.fromkeys(wanted)), list[Value]()
        steps: set[Step] = set()
        pending = list(self._wanted)
        while pending:
            value = pending.pop()
            if value in axis.averaged_inputs:
                if value not in self.sums:
                    self.sums.append(value)
            elif value in whole.inputs:
                raise UsageError(
                    f"The model or its loss reads {wanted[0].producer and wanted[0].producer.op} of the whole batch, "
                    "which no sum over the replicas gives. Pass every rank the whole batch, without local_batches."
                )
            elif value.producer and value.producer not in steps:
                steps.add(value.producer)
                pending += value.producer.inputs
        ordered = sorted(steps, key=lambda step: step.index)
        make_ready((value for step in ordered for value in step.inputs), device)
        self.own_sums = InputValues(whole, self.sums, (), device)
        self._graph = partial_graph(whole, ordered, self.sums, self._wanted, dict.fromkeys(ordered, ()))

    def __call__(self, sums: Mapping[Hashable, torch.Tensor]) -> dict[Value, torch.Tensor]:
        given: Tensors = [_as(sums[value], value.spec.dtype) for value in self.sums]
        with torch.no_grad():
            return dict(zip(self._wanted, self._graph.forward(*given), strict=True))


def _as(number: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (number if dtype.is_floating_point else number.round()).to(dtype, copy=True)
