"""`fxcost plan MODEL`."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from fxcost.cli import options
from fxcost.errors import UsageError
from fxcost.records.limits import MAX_RANKS, whole_number
from fxcost.records.plan import SCHEDULES

if TYPE_CHECKING:
    from fxcost.api.plan import Plan
    from fxcost.models.loading import Workload
    from fxcost.planner.choices import Choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--ranks", type=int, metavar="N", help="the depth of one pipeline")
    size.add_argument("--gpus", type=int, metavar="N", help="devices in all: search the depth and the replicas")
    add_choice_arguments(parser)
    parser.add_argument(
        "--export",
        choices=("split-spec", "torchtitan", "megatron"),
        help="plan on whole blocks, and print only the cuts, for that trainer",
    )
    options.add_costing_arguments(parser)
    options.add_output_arguments(parser)


def add_choice_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-parallel", type=int, metavar="N", help="replicas of the pipeline (default: 1)")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for each rank, as in 60GB (default: the device's)")
    parser.add_argument("--microbatches", type=_count, default="auto", metavar="N", help="in each replica")
    parser.add_argument("--schedule", default="auto", help=", ".join(SCHEDULES))
    parser.add_argument("--stages-per-rank", type=_count, default="auto", metavar="N")
    parser.add_argument(
        "--split", default="auto", help="auto, whole-blocks, blocks, params, or the modules that start stages: a,b,c"
    )
    parser.add_argument("--recompute", default="auto", help="auto (the least that fits), none or full")


def _count(text: str) -> int | str:
    return int(text) if text.strip().lstrip("+-").isdecimal() else text


def run(args: argparse.Namespace) -> None:
    options.check_outputs(args)
    if args.export and args.json:
        raise UsageError("--export and --json both print to the terminal. Save the plan with -o FILE.json.")
    if args.export and args.split == "auto":
        args.split = "whole-blocks"
    if args.export == "megatron" and args.schedule == "auto":  # it has no others
        args.schedule = "1f1b" if args.stages_per_rank in ("auto", 1) else "interleaved"
    plan = make_plan(args, grid_of(args.ranks, args.gpus, args.data_parallel), None)
    if not args.export:
        return options.emit(plan, args)
    exported = plan.export(args.export)
    for path in args.output:
        plan.save(path)
    print(exported if isinstance(exported, str) else json.dumps(exported, default=lambda point: point.name))


def grid_of(ranks: int | None, gpus: int | None, replicas: int | None) -> list[tuple[int, int]]:
    """The pairs (ranks, replicas) to choose from."""
    replicas = None if replicas is None else whole_number("--data-parallel", replicas, 64 * MAX_RANKS)
    if gpus is None:
        return [(whole_number("--ranks", ranks, MAX_RANKS), replicas or 1)]
    gpus = whole_number("--gpus", gpus, 64 * MAX_RANKS)
    pairs = [(depth, gpus // depth) for depth in range(1, min(gpus, MAX_RANKS) + 1) if gpus % depth == 0]
    if pairs := [pair for pair in pairs if replicas in (None, pair[1])]:
        return pairs
    raise UsageError(f"{gpus} devices cannot form {replicas} replicas. Give a number that divides them.")


def default_batch(args: argparse.Namespace, grid: list[tuple[int, int]]) -> int:
    """Four samples for each device, or one for each micro-batch that is asked for."""
    ranks, replicas = grid[-1]
    return (_choices(args).microbatches or 4 * ranks) * (
        replicas if len(grid) == 1 or args.microbatches == "auto" else ranks
    )


def make_plan(args: argparse.Namespace, grid: list[tuple[int, int]], work: "Workload | None", **given: Any) -> "Plan":
    """Without `work`, the model is built on the meta device. `given` adds to the costing options."""
    from fxcost.api.planning import devices_of, plan_over
    from fxcost.capture.inputs import Inputs
    from fxcost.cli.workload import load_workload
    from fxcost.recipe.options import Recipe

    names = args.device.split(",") if args.device and "," in args.device else args.device
    if isinstance(names, list) and len(grid) > 1:
        raise UsageError("A list of devices fixes the depth. Give --ranks with it, not --gpus.")
    choices, devices = _choices(args), devices_of(names, grid[-1][0], args.network, args.headroom)
    recipe = Recipe.checked(device=devices[0], **options.costing_options(args), **given)
    work = work or load_workload(args, batch=default_batch(args, grid))
    plan = plan_over(grid, work.model, Inputs.given(work.args, work.kwargs, None, 0), devices, choices, recipe)
    report = dataclasses.replace(plan._record.report, model=work.name)
    plan._record = dataclasses.replace(plan._record, report=report)
    return plan


def _choices(args: argparse.Namespace) -> "Choices":
    from fxcost.planner.choices import SPLITS, Choices

    named = args.split.lower().replace("_", "-") in SPLITS
    split = args.split if named else [name.strip() for name in args.split.split(",")]
    return Choices.checked(
        args.microbatches, args.schedule, args.stages_per_rank, split, args.recompute, args.memory_limit
    )
