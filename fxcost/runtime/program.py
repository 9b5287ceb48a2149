"""One rank's stages and schedule for inputs of one shape, in one mode."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fxcost.capture.inputs import Inputs
from fxcost.capture.meta_mode import constant_data
from fxcost.errors import FxcostError, FxcostWarning, UsageError
from fxcost.ir import trees
from fxcost.ir.batches import merge_batch
from fxcost.ir.graphs import partial_graph
from fxcost.ir.tape import STATE_KINDS, Step, Tape, Value
from fxcost.planner.events import Events
from fxcost.planner.schedules import SPLIT_BACKWARD
from fxcost.records.mesh import Coordinates
from fxcost.runtime import losses
from fxcost.runtime.retracing import Retracer
from fxcost.runtime.stages import StageGraph, Timetable
from fxcost.runtime.weights import fill
from fxcost.stages.dataflow import Dataflow, ancestors
from fxcost.stages.deferral import Deferral
from fxcost.stages.modules import stage_module
from fxcost.torch_compat.pipelining import Task


class ThisProcess(NamedTuple):
    at: Coordinates
    device: torch.device
    group: dist.ProcessGroup | None  # its pipeline


class Feed(NamedTuple):
    """One step's data."""

    parts: list[dict[Value, torch.Tensor]]  # this replica's micro-batches
    weights: torch.Tensor | None  # [this replica's micro-batch, term of the loss]


class Program:
    """Building one sends nothing, so that a failure can be shared with the other ranks first."""

    def __init__(self, retracer: Retracer, process: ThisProcess, inputs: Inputs, loss_fn: Any, backward: bool) -> None:
        plan, self._process, self._has_target = retracer.plan, process, loss_fn is not None
        batch = inputs.size
        self._size = max(size for size in range(1, min(plan.microbatch_size, batch) + 1) if batch % size == 0)
        self._count = batch // self._size
        replica = plan.mesh.replica(process.at)
        first, last = (-(-self._count * each // plan.data_parallel) for each in (replica, replica + 1))
        self._share = slice(first, last)
        self.tape = tape = retracer.trace(inputs.part(0, self._size).tree, loss_fn, backward)
        try:
            self._whole: Tape | None = retracer.trace(inputs.tree, loss_fn, backward) if self._count > 1 else tape
        except FxcostError:  # a graph that holds for one shape
            self._whole = None
        self.loss = self._read_loss(backward)
        flow = Dataflow(tape, self.loss.results if self.loss else tape.outputs)
        self.random = any(step.effect.random for step in flow.ops)
        self.trained = {id(v.tensor) for v in flow.last_grad if v.storage.kind == "param" and v.tensor is not None}
        self.changed = {id(value.tensor) for value in tape.state.values() if value.storage in flow.written}
        if backward and not any(value.requires_grad for value in flow.results):
            raise UsageError("The loss needs no gradient. Unfreeze a parameter, or call `evaluate`.")

        counted = [each for term in (self.loss.terms if self.loss else ()) for each in (term.counted or ())[:2]]
        self._prelude = _Prelude(
            tape, [each for each in counted if isinstance(each, Value)], flow.checks, process.device
        )
        cuts, regions = retracer.place(flow)
        self.boundaries = [[(str(value.spec), grad) for value, grad in flow.crossing(cut)] for cut in cuts[1:-1]]
        self._stages: list[StageGraph] = []
        for index in (index for index, stage in enumerate(plan.stages) if stage.rank == process.at.pipeline):
            final, deferral = index == len(plan.stages) - 1, Deferral()
            contents = flow.contents(cuts[index], cuts[index + 1], False, final)
            _make_ready(contents.steps, process.device)
            split = backward and plan.schedule in SPLIT_BACKWARD
            module = stage_module(flow, contents, regions[index], final, deferral.rewrite if split else None)
            self._stages.append(StageGraph(index, module, contents, final, deferral, tape.home))
        self._timetable = None
        if last > first:  # a short batch may leave a replica nothing
            events = Events(plan.schedule, len(plan.ranks), len(self._stages), last - first)
            self._timetable = Timetable(events, process.at.pipeline, backward, process.device, process.group)
        for value in (*tape.inputs, *(self._whole.inputs if self._whole else ())):
            value.tensor = None  # or each kept trace would keep a batch alive
        notes = [*tape.warnings, *(self.loss.warnings() if self.loss else ())]
        for message in (*notes, *losses.coupling_warnings(tape, self._size, self._count)):
            warnings.warn(message, FxcostWarning, stacklevel=2)

    def _read_loss(self, backward: bool) -> losses.Loss | None:
        if losses.loss_of(self.tape) is None:
            if backward:
                raise UsageError("The model returns no loss. Pass it labels, or give `loss_fn` and a `target`.")
            return None
        whole = self._whole
        loss = losses.read_loss(self.tape, whole, self._count)
        factors = list(dict.fromkeys(value for term in loss.terms for value, _ in term.factors))
        self._factors = _Prelude(whole, factors, (), self._process.device) if whole and factors else None
        return loss

    def feed(self, inputs: Inputs) -> Feed:
        """Every rank looks at every micro-batch, so a guard on the inputs fails on all of them."""
        parts = [self._bind(self.tape, inputs.part(at * self._size, self._size)) for at in range(self._count)]
        known = [self._prelude(part) for part in parts]
        if self.loss is None:
            return Feed(parts[self._share], None)
        whole = self._factors(self._bind(self._factors.tape, inputs)) if self._factors else {}
        return Feed(parts[self._share], losses.weights_of(self.loss, known, whole, self._process.device)[self._share])

    def run(self, feed: Feed) -> list[Any]:
        """On the last stage's rank, for each micro-batch: its share of the loss and its count, or else its output."""
        found: list[Any] = []

        def finish(microbatch: int, outputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            if self.loss is None or feed.weights is None:
                found.append(trees.fill(self.tape.template, outputs))
                return ()
            results = dict(zip(self.loss.results, outputs, strict=True))
            share = losses.weighted(self.loss, results, feed.weights[microbatch])
            count = results[self.loss.late_count].detach() if self.loss.late_count else share.new_zeros(())
            found.append(torch.stack([share.detach().double(), count.double().reshape(())]))
            return (share,)

        def tasks(stage: StageGraph) -> list[Task]:
            return [stage.task(part, functools.partial(finish, at)) for at, part in enumerate(feed.parts)]

        if self._timetable:
            self._timetable.run({stage.index: tasks(stage) for stage in self._stages})
        return found

    def merged(self, outputs: Sequence[Any]) -> Any:
        """The micro-batches' outputs as the batch's. A tensor's batch axis is the one that grows with the batch."""
        parts = [trees.flatten(output).tensors for output in outputs]
        grown = self._whole.outputs if self._whole and len(self._whole.outputs) == len(parts[0]) else None
        merged = []
        for at, own in enumerate(zip(*parts, strict=True)):
            sizes = zip(own[0].shape, grown[at].spec.shape, strict=False) if grown else [(0, 1)]
            merged.append(merge_batch(own, next((axis for axis, (a, b) in enumerate(sizes) if a != b), None)))
        return trees.fill(self.tape.template, merged)

    def _bind(self, tape: Tape, inputs: Inputs) -> dict[Value, torch.Tensor]:
        tensors = trees.flatten(inputs.tree if self._has_target else inputs.tree[:2]).tensors
        return dict(zip(tape.inputs, tensors, strict=True))


class _Prelude:
    """Works out values that follow from the inputs alone, and checks the guards that do."""

    def __init__(self, tape: Tape, values: list[Value], guards: Sequence[Step], device: torch.device) -> None:
        steps = ancestors([*guards, *(value.producer for value in values)])
        _make_ready(steps, device, values)
        self.tape, self._values = tape, values
        self._written = {value.storage for step in steps for value in step.writes}
        self._graph: Callable[..., Any] | None = None
        if steps or values:
            self._graph = partial_graph(tape, steps, tape.inputs, values, dict.fromkeys(steps, ()))

    def __call__(self, inputs: Mapping[Value, torch.Tensor]) -> dict[Value, torch.Tensor]:
        if self._graph is None:
            return {}
        with torch.no_grad():
            given = [tensor.clone() if value.storage in self._written else tensor for value, tensor in inputs.items()]
            return dict(zip(self._values, self._graph(*given), strict=True))


def _make_ready(steps: Sequence[Step], device: torch.device, also: Sequence[Value] = ()) -> None:
    """Fill or move the constants that these steps read and that the plan gave this rank no copy of."""
    for value in (*(value for step in steps for value in step.inputs), *also):
        tensor = value.tensor
        if tensor is not None and value.storage.kind in STATE_KINDS and tensor.device != device:
            if not tensor.is_meta:
                tensor.data = tensor.data.to(device)
            elif value.storage.kind == "buffer" and (data := constant_data(tensor)) is not None:
                fill(tensor, device, data)
            else:
                raise UsageError(f"{value.name} is on the meta device and has no data. Register it as a buffer.")
