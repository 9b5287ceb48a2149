"""`fxcost plan MODEL`."""

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

from fxcost.api.exports import FORMATS
from fxcost.cli import options, padding, plan_sizes
from fxcost.errors import DoesNotFit, PlanError, UsageError
from fxcost.planner.patterns import MADE, PATTERNS, plainest
from fxcost.records.layout import fields_of
from fxcost.records.limits import whole_number
from fxcost.records.report import PADDED

if TYPE_CHECKING:
    from fxcost.api.plan import Plan
    from fxcost.models.request import Workload
    from fxcost.planner.choices import Choices
    from fxcost.planner.meshes import Degrees

_LENGTH_UNIT = 128  # tokens, so that any tensor group can split a sequence evenly
_LONGEST_TRIED = _LARGEST_TRIED = 2**24
_LARGE_MASK = 0.01  # of the memory. Recomputing a little more makes room for a smaller one
_NO_LIMIT = 10**18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, several_sizes=True)
    parser.add_argument("--ranks", type=int, metavar="N", help="the depth of one pipeline")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--gpus", type=int, metavar="N", help="devices in all: search the depth and the replicas")
    size.add_argument(
        "--cluster", metavar="NxDEVICE[,...]", help="as in 64xh100 or 8x8xh100: search every degree that is not given"
    )
    add_choice_arguments(parser)
    parser.add_argument(
        "--export",
        choices=FORMATS,
        help="plan on whole blocks, and print only the cuts or all settings, for that trainer",
    )
    options.add_sizing_arguments(parser)
    options.add_costing_arguments(parser)
    options.add_output_arguments(parser)


def add_choice_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-parallel", type=_count, metavar="N", help="replicas of the pipeline (default: 1)")
    parser.add_argument(
        "--tensor-parallel", type=_count, default="auto", metavar="N", help="devices that share a layer"
    )
    parser.add_argument("--context-parallel", type=_count, default="auto", metavar="N", help="that share a sequence")
    parser.add_argument("--expert-parallel", type=_count, default="auto", metavar="N", help="that share out experts")
    parser.add_argument(
        "--expert-imbalance", type=float, metavar="X", help="the fullest device's tokens over the mean (default: 1.2)"
    )
    parser.add_argument("--shard", help="none, state, full or auto (default: none; auto with --cluster)")
    parser.add_argument("--shard-group", type=_count, default="auto", metavar="N", help="replicas that share a state")
    parser.add_argument(
        "--offload",
        default="auto",
        metavar="WHAT",
        help="none, or any of optimizer,weights,activations (default: auto)",
    )
    parser.add_argument("--memory-limit", metavar="SIZE", help="for each rank, as in 60GB (default: the device's)")
    parser.add_argument("--microbatches", type=_count, default="auto", metavar="N", help="in each replica")
    parser.add_argument("--schedule", default="auto", help=", ".join([*(each.name for each in PATTERNS), MADE]))
    parser.add_argument("--stages-per-rank", type=_count, default="auto", metavar="N")
    parser.add_argument(
        "--split", default="auto", help="auto, whole-blocks, blocks, params, or the modules that start stages: a,b,c"
    )
    parser.add_argument("--recompute", default="auto", help="auto (the least that fits), none or full")
    parser.add_argument("--inexact", action="store_true", help="let each micro-batch compute alone what mixes samples")


def _count(text: str) -> int | str:
    return int(text) if text.strip().lstrip("+-").isdecimal() else text


def run(args: argparse.Namespace) -> None:
    runs = options.each_size(args)
    if len(runs) > 1:
        return plan_sizes.run_several(runs, lambda each: make_plan(each, None))
    args = runs[0]
    options.check_outputs(args)
    if args.max_batch and args.max_seq:
        raise UsageError("--max-batch and --max-seq each give a plan of their own. Ask for one at a time.")
    if args.export and args.json:
        raise UsageError("--export and --json both print to the terminal. Save the plan with -o FILE.json.")
    if args.export and args.split == "auto":
        args.split = "whole-blocks"
    if args.export in ("megatron", "megatron-settings") and args.schedule == "auto":  # it has no others
        args.schedule = plainest(1 if args.stages_per_rank == "auto" else args.stages_per_rank).name
    if args.export and args.offload == "auto":
        args.offload = "none"
    if args.export == "accelerate" and args.ranks is None:
        args.ranks = 1
    plan, answer = (_longest if args.max_seq else _largest_batch if args.max_batch else _as_given)(args)
    (_export if args.export else options.emit)(plan, args)
    if answer:
        print(answer, file=sys.stderr if args.json or args.export else sys.stdout)


def _as_given(args: argparse.Namespace) -> "tuple[Plan, str]":
    from fxcost.cli.workload import load_workload

    work = load_workload(args, batch=default_batch(args))
    plan = make_plan(args, work)
    _note_padding(plan, args, work)
    return plan, ""


def _longest(args: argparse.Namespace) -> "tuple[Plan, str]":
    from fxcost.cli.workload import load_workload

    work = load_workload(args, batch=default_batch(args))
    examples = work.examples
    assert examples  # or `load_workload` has refused --max-seq
    most = examples.longest or _LONGEST_TRIED

    def plan_at(seq: int) -> "Plan":
        return make_plan(args, work._replace(kwargs=examples.make(examples.batch, max(seq, examples.shortest))))

    unit = min(_LENGTH_UNIT, most)
    try:
        seq, plan = plan_sizes.largest_plan(plan_at, examples.seq, unit, most)
    except DoesNotFit as error:
        lines = error.lines()
        raise DoesNotFit(f"The figures are for {unit} tokens, the fewest tried. {next(lines)}", lines) from error
    _note_padding(plan, args, work)
    return plan, f"Longest sequence that fits, to within 3%: {seq:,}{examples.context_note(seq)}"


def _largest_batch(args: argparse.Namespace) -> "tuple[Plan, str]":
    """With enough micro-batches any batch fits, so their number is held."""
    degrees, count = degrees_of(args)[0], _choices(args).microbatches or 1
    in_a_replica = (degrees.ranks or 1) * (degrees.tensor_parallel or 1)
    replicas = degrees.data_parallel or max((degrees.devices or 1) // in_a_replica, 1)

    def plan_at(batch: int) -> "Plan":
        return make_plan(argparse.Namespace(**vars(args) | {"batch": batch, "microbatches": count}), None)

    try:
        batch, plan = plan_sizes.largest_plan(plan_at, args.batch or 1, count * replicas, _LARGEST_TRIED)
    except PlanError:  # a smaller batch may fit on fewer, larger replicas
        if replicas == 1 or degrees.data_parallel:
            raise
        batch, plan = plan_sizes.largest_plan(plan_at, 1, count, count * (replicas - 1))
    held = f"{count} micro-batches" if count > 1 else "one micro-batch"
    return plan, f"Largest batch that fits in {held}, to within 3%: {batch:,}. More --microbatches take more."


def _note_padding(plan: "Plan", args: argparse.Namespace, work: "Workload") -> None:
    """The same layout is planned again for padded batches, in the least memory, if their masks are large."""
    record, examples = plan._record, work.examples
    limit, tokens = min(rank.limit for rank in record.ranks), record.report.tokens
    if not examples or not tokens or padding.mask_bytes(record.report) < _LARGE_MASK * limit:
        return
    pinned = {
        **fields_of(record.layout),
        "ranks": plan.ranks,
        "microbatches": record.microbatches,
        "schedule": plainest(1).name,
        "stages_per_rank": 1,
        "split": "blocks" if plan.ranks > 1 else "auto",
        "recompute": "none" if _choices(args).recompute == "none" else "full",
        "memory_limit": _NO_LIMIT,
    }

    def padded_peak() -> int:
        padded = work._replace(kwargs=examples.make(record.batch_size, tokens.length, filling=PADDED))
        return max(make_plan(argparse.Namespace(**vars(args) | pinned), padded).peak_memory)

    notes = padding.padding_notes(padded_peak, limit)
    plan._record = dataclasses.replace(record, warnings=(*record.warnings, *notes))


def _export(plan: "Plan", args: argparse.Namespace) -> None:
    exported = plan.export(args.export)
    for path in args.output:
        plan.save(path)
    print(exported if isinstance(exported, str) else json.dumps(exported, default=lambda point: point.name))


def degrees_of(args: argparse.Namespace) -> "tuple[Degrees, Any]":
    """With the device that the flags name, or the list of them."""
    from fxcost.api.planning import cluster_size
    from fxcost.planner.meshes import MAX_DEVICES, Degrees

    gpus, cluster = vars(args).get("gpus"), vars(args).get("cluster")
    if args.ranks is None and gpus is None and cluster is None:
        raise UsageError("Say what to plan for: --cluster, as in 8xh100, or --gpus or --ranks.")
    names = args.device.split(",") if args.device and "," in args.device else args.device
    if isinstance(names, list) and args.ranks is None:
        raise UsageError("A list of devices fixes the depth. Give --ranks with it, not --gpus.")
    count, names = cluster_size(cluster, names)
    if gpus is not None:
        count = whole_number("--gpus", gpus, MAX_DEVICES)
    pinned = args.ranks, args.data_parallel, args.tensor_parallel, args.shard, args.shard_group
    splits = {"context_parallel": args.context_parallel, "expert_parallel": args.expert_parallel}
    return Degrees.checked(
        *pinned, **splits, offload=args.offload, devices=count, whole_cluster=cluster is not None
    ), names


def default_batch(args: argparse.Namespace) -> int:
    """Four samples for each device, or one for each micro-batch that is asked for."""
    degrees, count = degrees_of(args)[0], _choices(args).microbatches
    devices = degrees.devices or (degrees.ranks or 1) * (degrees.data_parallel or 1)
    return count * (degrees.data_parallel or devices) if count else 4 * devices


def make_plan(args: argparse.Namespace, work: "Workload | None", **given: Any) -> "Plan":
    """Without `work`, the model is built on the meta device. `given` adds to the costing options."""
    from fxcost.api.planning import devices_of, plan_over
    from fxcost.capture.inputs import Inputs
    from fxcost.cli.workload import as_asked, load_workload, warn_of_frozen_weights
    from fxcost.recipe.options import Recipe

    degrees, names = degrees_of(args)
    choices, devices = _choices(args), devices_of(names, degrees.ranks or 1, args.network, args.headroom)
    recipe = Recipe.checked(device=devices[0], **options.costing_options(args), **given)
    recipe = recipe if args.expert_imbalance is None else recipe.assuming(args.expert_imbalance)
    work = work or load_workload(args, batch=default_batch(args))
    warn_of_frozen_weights(work)
    inputs = Inputs.given(work.args, work.kwargs, None, 0)
    plan = plan_over(degrees, work.model, inputs, devices, choices, recipe, not args.inexact)
    plan._record = dataclasses.replace(plan._record, report=as_asked(plan._record.report, work, args))
    return plan


def _choices(args: argparse.Namespace) -> "Choices":
    from fxcost.planner.choices import SPLITS, Choices

    named = args.split.lower().replace("_", "-") in SPLITS
    split = args.split if named else [name.strip() for name in args.split.split(",")]
    return Choices.checked(
        args.microbatches, args.schedule, args.stages_per_rank, split, args.recompute, args.memory_limit
    )
