"""`plan`: cost the model at each size of micro-batch that could win, and search."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxcost.api.plan import Plan
from fxcost.api.plan_assembly import plan_record
from fxcost.capture.inputs import Inputs
from fxcost.capture.model_tapes import as_callable
from fxcost.costs.memory.optimizers import Optimizer
from fxcost.errors import FxcostWarning, GuardError, TraceError, UsageError
from fxcost.hardware.catalogue import DeviceSpec, configured, resolve_device
from fxcost.hardware.device import Device
from fxcost.ir import collector
from fxcost.ir.batches import tensors_of
from fxcost.passes import EstimateTime
from fxcost.passes.partition_stages import Partition, costed_ops, follow_stages, has_stages, label_stages
from fxcost.planner.choices import Choices
from fxcost.planner.layouts import best_layouts
from fxcost.planner.search import BatchSharing
from fxcost.recipe.microbatches import planning_warnings
from fxcost.recipe.options import LossFn, Recipe, Rules
from fxcost.recipe.rewrites import Passes
from fxcost.recipe.road import annotate
from fxcost.records.files import PathLike
from fxcost.records.limits import MAX_MICROBATCHES, MAX_RANKS, whole_number
from fxcost.runtime.state import state_of
from fxcost.stages.cluster import cluster_of
from fxcost.stages.costing import CostedOps


def plan(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ranks: int,
    device: DeviceSpec | Sequence[DeviceSpec] = None,
    memory_limit: int | float | str | None = None,
    microbatches: int | str = "auto",
    schedule: str = "auto",
    split: str | Sequence[str] = "auto",
    recompute: str | bool = "auto",
    stages_per_rank: int | str = "auto",
    data_parallel: int = 1,
    batch_dims: Any = 0,
    autocast: torch.dtype | str | None = None,
    optimizer: str | Optimizer | None = "adamw",
    loss_fn: LossFn | None = None,
    target: Any = None,
    measurements: PathLike | None = "auto",
    rules: Rules | None = None,
    opaque: Any = (),
    discount_masked: bool = False,
    passes: Passes = (),
    fuse: bool = False,
    network: str | None = None,
    headroom: float | str | None = None,
) -> Plan:
    """The fastest way to train on this batch that fits, on `data_parallel` pipelines of `ranks` devices each.

    `args` is one whole step's batch. `device` may be a list with one entry for each rank. Whatever is
    "auto" is searched. `split` may also be "whole-blocks" (the best cuts between repeated blocks),
    "blocks" (equal numbers of them), "params", or the modules at which the stages start. `recompute` may
    also be "none" or "full". The other options are those of `analyze`; `passes` run at each size of micro-batch.
    """
    choices = Choices.checked(microbatches, schedule, stages_per_rank, split, recompute, memory_limit)
    ranks = whole_number("ranks", ranks, MAX_RANKS)
    grid = [(ranks, whole_number("data_parallel", data_parallel, 64 * MAX_RANKS))]
    devices = devices_of(device, ranks, network, headroom)
    recipe = Recipe.checked(
        device=devices[0],
        autocast=autocast,
        optimizer=optimizer,
        loss_fn=loss_fn,
        target=target,
        measurements=measurements,
        rules=rules,
        opaque=opaque,
        discount_masked=discount_masked,
        passes=passes,
        fuse=fuse,
    )
    return plan_over(grid, model, Inputs.given(args, kwargs, target, batch_dims), devices, choices, recipe)


def devices_of(device: Any, ranks: int, network: str | None, headroom: float | str | None) -> list[Device]:
    if not isinstance(device, list | tuple):
        return [configured(resolve_device(device), network, headroom)] * ranks
    if len(device) != ranks:
        raise UsageError(
            f"device lists {len(device)} devices for {ranks} ranks. Give one for each rank, or one for all."
        )
    return [configured(resolve_device(each), network, headroom) for each in device]


@collector.paused()
def plan_over(
    grid: Sequence[tuple[int, int]],
    model: Any,
    inputs: Inputs,
    devices: Sequence[Device],
    choices: Choices,
    recipe: Recipe,
) -> Plan:
    """`grid` has the pairs (ranks, replicas) to choose from."""
    model, batch = as_callable(model), inputs.size
    resident = sum({id(tensor): tensor.nbytes for tensor, _ in tensors_of(inputs.tree)}.values())
    sizes = _Sizes(model, inputs, list(dict.fromkeys(devices)), recipe)

    def shapes(ranks: int, replicas: int) -> list[BatchSharing]:
        padded = [*devices, *[devices[-1]] * ranks][:ranks]
        cluster = cluster_of(padded, replicas, resident, choices.memory_limit)
        counts = [count for count in _counts(batch, replicas) if choices.microbatches in (None, count)]
        return [BatchSharing(cluster, count, batch // replicas // count) for count in counts]

    wanted = [shape for pair in grid for shape in shapes(*pair)]
    if not wanted:
        raise _indivisible(batch, min(replicas for _, replicas in grid), choices.microbatches)
    replicas = min(shape.cluster.mesh.data_parallel for shape in wanted)
    with _progress_bar() as progress:
        try:
            if recipe.passes:
                choices = sizes.following_the_passes(choices, sorted({shape.size for shape in wanted}))
            layouts = best_layouts(
                choices, wanted, lambda ranks: shapes(ranks, replicas), sizes.costed, progress=progress
            )
        finally:
            sizes.raise_if_all_failed()
    chain = layouts[0].pricing.chain
    size, (graph_module, costed) = next(item for item in sizes.traced.items() if item[1][1].chain is chain)
    example = inputs.part(0, size)
    notes = [f"No smaller micro-batch could be traced: {sizes.refused[at]}" for at in sizes.blocking(size)]
    tapes = {size: costed.tape for size, (_, costed) in sizes.traced.items()}
    notes += planning_warnings(model, inputs, size, recipe, tapes)
    label_stages(graph_module, Partition(costed, layouts, devices, choices))
    record = plan_record(graph_module, state_of(model, lambda: costed.tape), example, notes)
    for message in record.warnings:
        warnings.warn(message, FxcostWarning, stacklevel=3)
    return Plan(record, example.tree, recipe)


class _Sizes:
    """The model, costed at each size of micro-batch that is asked for. It may refuse some, as BatchNorm does 1."""

    def __init__(self, model: Any, inputs: Inputs, kinds: Sequence[Device], recipe: Recipe) -> None:
        self._model, self._inputs, self._recipe = model, inputs, recipe
        measurements = recipe.costing.measurements if recipe.costing else None
        self._other_kinds = [EstimateTime(device, measurements=measurements) for device in kinds[1:]]
        self._cuts: tuple[str, ...] | None = None  # those that the recipe's passes have set
        self.traced: dict[int, tuple[fx.GraphModule, CostedOps]] = {}
        self.refused: dict[int, Exception] = {}

    def costed(self, size: int) -> CostedOps | None:
        if size not in self.traced and size not in self.refused:
            try:
                graph_module = annotate(self._model, self._inputs.part(0, size).tree, self._recipe)
            except (TraceError, GuardError) as error:
                self.refused[size] = error
                return None
            costed = costed_ops(
                graph_module, "plan", others=[each.estimate(graph_module) for each in self._other_kinds]
            )
            if self._recipe.passes and has_stages(graph_module):
                self._cuts = follow_stages(graph_module, costed)
            self.traced[size] = graph_module, costed
        return self.traced[size][1] if size in self.traced else None

    def following_the_passes(self, choices: Choices, sizes: Sequence[int]) -> Choices:
        """A pass that gives nodes their stages has chosen the cuts."""
        if not any(map(self.costed, sizes)) or self._cuts is None:
            return choices
        if choices.split != "auto":
            raise UsageError("A pass sets node.meta['stage'], and `split` names cuts too. Give one or the other.")
        return choices._replace(split=self._cuts)

    def blocking(self, size: int) -> list[int]:
        """The refused size just below `size`, if the whole batch had to go in one piece because of it."""
        return [max(self.refused)] if self.refused and size == self._inputs.size == min(self.traced) else []

    def raise_if_all_failed(self) -> None:
        if self.refused and not self.traced:
            raise self.refused[max(self.refused)]


@functools.lru_cache(maxsize=64)
def _counts(batch: int, replicas: int) -> tuple[int, ...]:
    """The numbers of micro-batches that share a replica's samples evenly."""
    share = 0 if batch % replicas else batch // replicas
    return tuple(count for count in range(1, min(share, MAX_MICROBATCHES) + 1) if share % count == 0)


def _indivisible(batch: int, replicas: int, microbatches: int | None) -> UsageError:
    if batch % replicas:
        return UsageError(f"A batch of {batch} cannot be shared by {replicas} replicas. Use a multiple of {replicas}.")
    each = f" over {replicas} replicas" if replicas > 1 else ""
    offer = ", ".join(map(str, _counts(batch, replicas)))
    return UsageError(
        f"A batch of {batch}{each} does not divide into {microbatches} micro-batches. Choose from {offer}."
    )


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("Planning", total=1.0)
        yield lambda done: bar.update(task, completed=max(done, bar.tasks[0].completed))
