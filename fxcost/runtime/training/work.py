"""One step of one rank: its micro-batches with their data, the passes over them, and what those give."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fxcost.exactness.editing import Extra, Given, GradientOf, ShareOf
from fxcost.exactness.weights import Count, Weight, weighted
from fxcost.ir import generators, trees
from fxcost.ir.batches import merge_batch
from fxcost.ir.tape import Value
from fxcost.runtime.processes.groups import Peers
from fxcost.runtime.tracing.input_values import Tensors
from fxcost.runtime.tracing.microbatch import MicrobatchGraph, ThisProcess
from fxcost.runtime.tracing.stages import Timetable
from fxcost.runtime.tracing.tail import TailResults
from fxcost.runtime.training.totals import Totals
from fxcost.sharding.experts.routing import tallying
from fxcost.sharding.placements import Split
from fxcost.stages.deferral import Deferral
from fxcost.torch_compat.pipelining import Around, Task

_DIVISOR = "divisor"


class Microbatch(NamedTuple):
    number: int  # among those of the whole batch
    graph: MicrobatchGraph
    inputs: Tensors
    is_blank: bool = False  # a copy that counts for nothing, as in `tracing/blanks.py`


class Seeds(NamedTuple):
    own: int  # of this rank of this replica
    shared: int  # of all processes


class Outcome(NamedTuple):
    loss: torch.Tensor | None
    divisor: torch.Tensor  # by which the gradients are still to be divided
    metrics: dict[str, torch.Tensor]

    @property
    def with_the_loss(self) -> dict[str, torch.Tensor]:
        return {} if self.loss is None else {"loss": self.loss, **self.metrics}


class BatchWork:
    """`seen` are the micro-batches that this rank has looked at, and `own` those that its replica runs.

    `batch` has the inputs of the whole batch, which is cut into `parts`. `turns` is how many micro-batches the schedule
    has: a replica that holds shards takes its turns even without a micro-batch. It runs a blank in `blanks` of those.
    """

    def __init__(
        self,
        process: ThisProcess,
        seen: Sequence[Microbatch],
        own: Sequence[Microbatch],
        blanks: int,
        batch: Tensors,
        parts: int,
        turns: int,
        timetable: Callable[[bool, int], Timetable],
        count_up: Callable[[], None] | None,
    ) -> None:
        self._process = process
        self._own = own
        self._running = [*own, *[seen[0]._replace(is_blank=True)] * blanks]
        self._parts = parts
        self.timetable = timetable
        self._count_up = count_up
        self.turns = turns
        graphs = list(dict.fromkeys(each.graph for each in seen))
        self._first = first = graphs[0]  # every rank runs its tail, also one that has no micro-batch
        self.overlaps = collections.defaultdict[int, list[Sequence[int]]](list)
        for stage in dict.fromkeys(stage for each in self._running for stage in each.graph.stages):
            self.overlaps[stage.index].append(stage.overlaps)
        self.divides_late = bool(first.share and first.share.late)
        self.has_two_passes = bool(first.tail and first.tail.differentiable)
        self.axes = set[str]().union(*(graph.axes for graph in graphs))  # of the mesh, that have collectives
        self.has_fp16_gradients = any(graph.has_fp16_gradients for graph in graphs)
        self.shares_draws = any(graph.shares_draws for graph in graphs)
        self.random = self.shares_draws or any(graph.random for graph in graphs)
        self.trained = set[int]().union(*(graph.trained for graph in graphs))
        self.looked_up = set[int]().union(*(graph.looked_up for graph in graphs))
        self.changed = set[int]().union(*(graph.changed for graph in graphs))
        self.readings = first.readings
        self.boundaries = [graph.boundaries for graph in graphs]

        self._counts = {each.number: each.graph.counts(each.inputs) for each in seen}
        self._means: dict[Hashable, torch.Tensor] = {}  # counts and sums, each averaged over the micro-batches
        for count, number in (pair for each in self._counts.values() for pair in each.items()):
            self._means[count.name] = self._means.get(count.name, 0) + number / len(seen)
        used = dict.fromkeys([first, *(each.graph for each in own)])
        self._whole = {graph: graph.whole_values(batch) for graph in used}
        for graph in used if process.sees_only_its_own else ():
            if graph.shared:
                self._means.update(graph.shared.own_sums(batch).items())
            if graph.share and not isinstance(graph.share.divisor, Value):
                self._means[_DIVISOR] = torch.tensor(graph.share.divisor, dtype=torch.float64)

        self._totals = Totals(first.taps, parts, process.device)
        self._outputs: list[list[torch.Tensor]] = []  # of each micro-batch, where there is no loss
        self._met: TailResults | None = None

    @property
    def has_a_loss(self) -> bool:
        return self._first.loss_dtype is not None

    @property
    def gathers(self) -> bool:
        """Whether `meet` needs more than a few sums, and so may run out of memory."""
        return self._first.gathers

    @property
    def is_independent(self) -> bool:
        """Whether it changes nothing that a later batch reads, and takes every replica one pass of equal turns."""
        is_even = self._parts % self._process.mesh.replicas == 0
        stands_alone = self.divides_late or self.has_two_passes or self.shares_draws
        return is_even and not (stands_alone or self.changed or self._count_up)

    def facts_of_local_batches(self) -> dict[str, object]:
        """What replicas with batches of their own must agree on, as `together` takes it."""
        first = self._first
        means = [each.shape for each in self._means.values()]
        return {
            "traced different losses. Give them the same model, mode and kinds of input.": (first.kinds, means),
            f"have batches of different lengths, which {first.lengths_matter} cannot take. Pad them alike, or "
            "pass every rank the whole batch, without local_batches.": first.lengths,
        }

    def pool(self, tensors: Sequence[int], replicas: Peers, device: torch.device) -> None:
        """With local batches, take in what the other replicas have seen. `tensors` are the ids of the model's."""
        flags = [[each in found for each in tensors] for found in (self.trained, self.looked_up, self.changed)]
        parts = [torch.tensor(flags), *self._means.values()]
        flat = torch.cat([part.to(device, torch.float64).flatten() for part in parts])
        dist.all_reduce(flat, group=replicas.group)
        anywhere, *totals = flat.split([part.numel() for part in parts])
        for found, row in zip((self.trained, self.looked_up, self.changed), anywhere.view(3, -1).tolist(), strict=True):
            found.update(itertools.compress(tensors, row))
        for (name, own), total in zip(list(self._means.items()), totals, strict=True):
            self._means[name] = total.view(own.shape) / len(replicas.ranks)
        self._whole.update({graph: graph.shared(self._means) for graph in self._whole if graph.shared})

    def run(
        self, around: Mapping[int, Around], backward: bool, seeds: Seeds | None, scale: torch.Tensor | None = None
    ) -> None:
        """One pass over this replica's micro-batches. Backward starts from the loss times `scale`."""
        if not self.turns:
            return
        timetable = self.timetable(backward, self.turns)
        tasks: dict[int, list[Task]] = {index: [] for index in timetable.stages}
        self.add_tasks(tasks, backward, seeds, scale)
        timetable.run(tasks, around)

    def add_tasks(
        self, tasks: Mapping[int, list[Task]], backward: bool, seeds: Seeds | None, scale: torch.Tensor | None
    ) -> None:
        """One for each of its turns, to the list of each of this rank's stages."""
        is_final = backward or not self.has_two_passes
        for turn, each in enumerate(self._running, 1):
            last = is_final and turn == len(self._running)
            extras = [self._extra(source, like, each, last, seeds) for source, like in each.graph.extras]
            inputs = dict(zip(each.graph.inputs, (*each.inputs, *extras), strict=True))
            for stage in each.graph.stages:
                task = stage.task(inputs, functools.partial(self._finish, each, scale), backward)
                if seeds and self.has_two_passes:
                    task = _seeded(task, hash((seeds.own, stage.index, each.number)), self._process.device)
                tasks[stage.index].append(_untallied(task) if each.is_blank else task)
        for own in tasks.values():
            own += [Task(None, (), (), Deferral())] * (self.turns - len(self._running))

    def exchange(self) -> None:
        """After the first pass. Every process calls it, and then `meet`."""
        self._totals.exchange(contributes=self._process.leads_its_group)

    def meet(self, seeds: Seeds | None, scale: torch.Tensor | None) -> Outcome:
        first, device = self._first, self._process.device
        loss, count = self._totals.loss_and_count
        count = count if self.divides_late else count.new_ones(())
        if first.tail:
            handed = [self._of_the_batch(source, first, next(iter(self._counts))) for source in first.tail.extras]
            with generators.forked(device, seeds.shared) if seeds and first.tail.random else contextlib.nullcontext():
                self._met = first.tail([*self._totals.wholes(), *handed], scale)
            if not any(stage.is_last for each in self._own[:1] for stage in each.graph.stages):
                self._met.gradients.clear()
        metrics = self._met.metrics if self._met else {}
        if first.share:
            return Outcome((loss / count).to(first.loss_dtype), count, metrics)
        return Outcome(self._met and self._met.loss, count, metrics)

    def update_state(self) -> None:
        """Once nothing can fail any more: the buffers that the meeting writes, and the numbers that forward counts."""
        for buffer, values in self._met.state if self._met else ():
            if not buffer.is_meta:
                buffer.detach().copy_(values)
        if self._count_up:
            self._count_up()

    def output_of(self, tensors: Sequence[torch.Tensor]) -> object:
        """The model's output, with `output_tensors` in it."""
        return trees.fill(self._first.template, tensors)

    def output_tensors(self, replicas: Peers) -> list[torch.Tensor]:
        """Of a model without a loss, on the ranks of the last stage. With local batches, this replica's share."""
        first, process, parts = self._first, self._process, self._outputs
        if len(replicas.ranks) > 1 and not process.local_batches:
            gathered: list[list[list[torch.Tensor]]] = [[] for _ in replicas.ranks]
            dist.all_gather_object(gathered, [[tensor.cpu() for tensor in part] for part in parts], replicas.group)
            parts = [[tensor.to(process.device) for tensor in part] for own in gathered for part in own]
        found = dict(self._met.outputs) if self._met else {}
        for at, dim in first.batch_axes.items() if process.local_batches else ():
            found[at] = found[at].chunk(len(replicas.ranks), dim)[replicas.ranks.index(dist.get_rank())]
        for (at, placed), own in zip(first.outputs.items(), zip(*parts, strict=True), strict=True):
            if isinstance(placed, Split) and placed.outer > 1:
                turns = [tensor.unflatten(placed.dim, (placed.outer, -1)) for tensor in own]
                found[at] = merge_batch(turns, placed.dim + 1).flatten(placed.dim, placed.dim + 1)
            else:
                found[at] = merge_batch(own, placed.dim if isinstance(placed, Split) else None)
        return [found[at] for at in range(len(found))]

    def _finish(self, microbatch: Microbatch, scale: torch.Tensor | None, results: Tensors) -> tuple[torch.Tensor, ...]:
        """From the last stage's results to where its backward starts, if it has one."""
        graph = microbatch.graph
        named = trees.fill(graph.results, results)
        if self._met:  # the second pass
            return (named["loss"],)
        if microbatch.is_blank:
            return (
                (weighted(named["loss"].reshape(()), self._totals.loss_and_count.new_zeros(())),) if graph.share else ()
            )
        self._totals.add(microbatch.number, graph.taps, named["tapped"])
        if not self.has_a_loss:
            self._outputs.append(list(named["outputs"]))
        if not (share := graph.share):
            return ()
        if isinstance(share.divisor, Value):
            divisor: torch.Tensor | float = self._whole[graph][share.divisor].double().reshape(())
        else:
            divisor = self._means.get(_DIVISOR, share.divisor)
        weight = self._weight(share.weight, microbatch.number) / (self._parts * divisor)
        count = share.late.of(*named["late"]).detach().double().reshape(()) if share.late else weight.new_zeros(())
        if share.late and share.late is share.weight.by:
            weight = weight * count
        if share.late and self._parts == 1:  # the count is already the whole batch's
            weight, count = weight / count, torch.ones_like(count)
        loss = named["loss"].reshape(())
        part = weighted(loss.to(torch.promote_types(loss.dtype, torch.float32)), weight)
        self._totals.loss_and_count.add_(torch.stack([part.detach().double(), count / self._parts]))
        return (part if scale is None else part * scale,)

    def _extra(
        self, source: Extra, like: Value, microbatch: Microbatch, last: bool, seeds: Seeds | None
    ) -> torch.Tensor:
        device = self._process.device
        if source is Given.IS_LAST:
            return torch.full((), last, device=device)
        if source is Given.SEED:
            return torch.full((), seeds.shared if seeds else 0, device=device)
        if isinstance(source, GradientOf):
            if microbatch.is_blank or not (self._met and self._met.gradients):
                return torch.zeros((), dtype=like.spec.dtype, device=device).expand(like.spec.shape)
            return self._totals.share_of(self._met.gradients[source.tap], source.tap, microbatch.number)
        if isinstance(source, ShareOf):
            rows = self._whole[microbatch.graph][source.value].chunk(self._parts, source.dim)[microbatch.number]
            return like.spec.empty(rows.device).copy_(rows)
        return self._of_the_batch(source, microbatch.graph, microbatch.number)

    def _of_the_batch(self, source: Extra, graph: MicrobatchGraph, index: int) -> torch.Tensor:
        if isinstance(source, Weight):
            return self._weight(source, index)
        assert isinstance(source, Value)
        return self._whole[graph][source].clone()

    def _weight(self, weight: Weight, index: int) -> torch.Tensor:
        scale = torch.full((), weight.scale, dtype=torch.float64, device=self._process.device)
        count: Count | None = weight.by
        if not (count and count.early):
            return scale
        return scale * (self._counts[index][count] / self._means[count.name]) ** weight.power


def _untallied(task: Task) -> Task:
    """A forward whose tokens are left out of the experts' load."""

    def run(*received: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert task.graph is not None
        with tallying():
            return task.graph(*received)

    return task._replace(graph=run)


def _seeded(task: Task, seed: int, device: torch.device) -> Task:
    """A forward that draws the same numbers in both passes, whatever has run before it."""

    def run(*received: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert task.graph is not None
        generators.seed(seed % 2**62, device)
        return task.graph(*received)

    return task._replace(graph=run)
