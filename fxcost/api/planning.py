"""`plan`: check what was asked for, search, and gather the result."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import torch

from fxcost.api.plan import Plan
from fxcost.api.plan_assembly import plan_record, with_comparisons
from fxcost.api.remedies import Question, what_would_fit
from fxcost.capture.inputs import Inputs
from fxcost.capture.model_tapes import as_callable
from fxcost.costs.memory.optimizers import Optimizer
from fxcost.errors import DoesNotFit, FxcostWarning, UsageError
from fxcost.hardware.catalogue import DeviceSpec, configured, resolve_device
from fxcost.hardware.clusters import parse_cluster
from fxcost.hardware.device import Device
from fxcost.ir import collector
from fxcost.passes.own_rewrite import splits_on
from fxcost.passes.partition_stages import Partition, label_stages
from fxcost.passes.shard_experts import USUAL_IMBALANCE
from fxcost.planner.choices import Choices
from fxcost.planner.meshes import MAX_DEVICES, Degrees
from fxcost.probing.known_effects import sharing_effects
from fxcost.recipe.options import Arguments, BatchDims, LossFn, Model, OpaqueModules, Recipe, Rules
from fxcost.recipe.rewrites import Passes
from fxcost.recipe.splitting import splits_of, with_splits
from fxcost.records.files import PathLike
from fxcost.records.limits import whole_number
from fxcost.records.mesh import TENSOR
from fxcost.records.schedule import Schedule
from fxcost.runtime.weights.quantised import quantisation_notes
from fxcost.runtime.weights.state import state_of
from fxcost.search.choice import choose
from fxcost.search.tracings import Tracings

Devices = DeviceSpec | Sequence[DeviceSpec]  # one for all ranks, or one for each


def plan(
    model: Model,
    args: Arguments = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    ranks: int | None = None,
    cluster: str | tuple[int, DeviceSpec] | None = None,
    device: Devices = None,
    memory_limit: int | float | str | None = None,
    microbatches: int | str = "auto",
    schedule: str | Schedule = "auto",
    split: str | Sequence[str] = "auto",
    recompute: str | bool = "auto",
    stages_per_rank: int | str = "auto",
    data_parallel: int | str = "auto",
    tensor_parallel: int | str = "auto",
    context_parallel: int | str = "auto",
    expert_parallel: int | str = "auto",
    expert_imbalance: float = USUAL_IMBALANCE,
    shard: str | None = None,
    shard_group: int | str = "auto",
    offload: str | Sequence[str] = "auto",
    batch_dims: BatchDims = 0,
    autocast: torch.dtype | str | None = None,
    optimizer: str | Optimizer | None = "adamw",
    loss_fn: LossFn | None = None,
    target: object = None,
    measurements: PathLike | None = "auto",
    rules: Rules | None = None,
    opaque: OpaqueModules = (),
    discount_masked: bool = False,
    passes: Passes = (),
    fuse: bool = False,
    fp8: str | None = None,
    network: str | None = None,
    headroom: float | str | None = None,
    exact: bool = True,
) -> Plan:
    """The fastest way to train on this batch that fits.

    With `cluster`, as in "64xh100", every degree that is not given is searched. Without, the plan has `data_parallel`
    pipelines of `ranks` groups of `tensor_parallel` devices, and a degree that is not given is 1. `shard` is "none",
    "state", "full" or "auto", and `shard_group` is how many replicas share one copy of the state.

    `context_parallel` groups share each sequence, and multiply the devices. `expert_parallel` of the replicas and
    context groups share out the experts. The fullest of those is taken to get `expert_imbalance` times the mean.

    `offload` keeps any of "optimizer", "weights" and "activations" on the host. "auto" does so only for a `cluster`,
    where nothing else fits or it is clearly faster.

    `args` is one whole step's batch. `device` may be a list with one entry for each rank. Whatever is
    "auto" is searched. `split` may also be "whole-blocks" (the best cuts between repeated blocks),
    "blocks" (equal numbers of them), "params", or the modules at which the stages start. `recompute` may
    also be "none" or "full". The other options are those of `analyze`; `passes` run at each size of micro-batch.

    Only layouts whose step equals the eager one are searched. With `exact=False`, each micro-batch computes alone
    whatever mixes samples, such as a batch norm or a contrastive loss.
    """
    choices = Choices.checked(microbatches, schedule, stages_per_rank, split, recompute, memory_limit)
    count, device = cluster_size(cluster, device)
    degrees = Degrees.checked(
        choices.depth(ranks),
        data_parallel,
        tensor_parallel,
        shard,
        shard_group,
        context_parallel=context_parallel,
        expert_parallel=expert_parallel,
        offload=offload,
        devices=count,
        whole_cluster=count is not None,
    )
    devices = devices_of(device, degrees.ranks or 1, network, headroom)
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
        fp8=fp8,
    ).assuming(expert_imbalance)
    return plan_over(
        degrees, model, Inputs.given(args, kwargs, target, batch_dims), devices, choices, recipe, bool(exact)
    )


def cluster_size(cluster: object, device: Devices) -> tuple[int | None, Devices]:
    """How many devices `cluster` has, if one is given, and the device or devices to plan for."""
    if cluster is None:
        return None, device
    if device is not None:
        raise UsageError(f"cluster={cluster!r} names its device, and so does `device`. Give only one of the two.")
    count, device = parse_cluster(cluster)
    return whole_number("The number of devices in the cluster", count, MAX_DEVICES), device


def devices_of(device: Devices, ranks: int, network: str | None, headroom: float | str | None) -> list[Device]:
    if isinstance(device, str) or not isinstance(device, Sequence):
        return [configured(resolve_device(device), network, headroom)] * ranks
    if len(device) != ranks:
        raise UsageError(
            f"device lists {len(device)} devices for {ranks} ranks. Give one for each rank, or one for all."
        )
    return [configured(resolve_device(each), network, headroom) for each in device]


@collector.paused()
@sharing_effects()
def plan_over(
    degrees: Degrees,
    model: Model,
    inputs: Inputs,
    devices: Sequence[Device],
    choices: Choices,
    recipe: Recipe,
    exact: bool,
) -> Plan:
    """`devices` has one entry for each rank, or one for all."""
    recipe = dataclasses.replace(recipe.as_compiled(model), joins_chunks=True, groups_experts=True)
    model, degrees = as_callable(model), _with_the_passes_degree(degrees, recipe)
    degrees = _as_the_devices_allow(degrees, devices)
    tracings = Tracings(model, inputs, list(dict.fromkeys(devices)), recipe)
    question = Question(degrees, model, inputs, devices, choices, recipe, exact, tracings)
    try:
        searched, exactness = choose(*question)
    except DoesNotFit as error:
        raise DoesNotFit(str(error), what_would_fit(question)) from None
    search, tracings, found = searched
    form, (graph_module, costed, _) = searched.winner
    layout = found.candidates[0].pricing.cluster.layout
    example, notes = inputs.part(0, form.size), tracings.notes(form)
    if (
        degrees.sharding
        and degrees.sharding.divides
        and layout.dense_mesh.replicas == 1
        and not layout.sharding.on_host
    ):
        notes.append(f"shard={degrees.sharding.name!r} does nothing with one replica. Give data_parallel above 1.")
    if (tensors := splits_on(graph_module).get(TENSOR)) and not tensors.weights.dims:
        notes.append(f"No weight can be split {tensors.degree} ways, so each device of a group repeats the same work.")
    label_stages(graph_module, Partition(costed, found.candidates, search.devices_of(layout.mesh), search.choices))
    state = state_of(model, lambda: costed.tape)
    record = plan_record(graph_module, state, example, [*notes, *quantisation_notes(state, layout)])
    record = dataclasses.replace(with_comparisons(record, found, graph_module), exactness=exactness)
    for message in record.notes:
        warnings.warn(message, FxcostWarning, stacklevel=3)
    return Plan(record, example.tree, with_splits(recipe, form.splits))


def _as_the_devices_allow(degrees: Degrees, devices: Sequence[Device]) -> Degrees:
    if all(device.kind != "cpu" for device in devices):
        return degrees
    if degrees.offload:
        raise UsageError(
            "A CPU is its own host, so there is nowhere to offload to. Plan for a GPU, as in device='h100'."
        )
    return degrees._replace(offload=())


def _with_the_passes_degree(degrees: Degrees, recipe: Recipe) -> Degrees:
    for axis, degree in splits_of(recipe).items():
        option = f"{axis}_parallel"
        if (given := getattr(degrees, option)) not in (None, 1, degree):
            raise UsageError(
                f"{option} is {given}, and one of the passes splits that axis {degree} ways. Give one of the two."
            )
        degrees = degrees._replace(**{option: degree})  # type: ignore[arg-type]
    return degrees
