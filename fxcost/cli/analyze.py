"""`fxcost analyze MODEL`."""

import argparse
import dataclasses
import sys

from fxcost.cli import options
from fxcost.errors import UsageError
from fxcost.records.units import format_bytes, parse_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_costing_arguments(parser)
    parser.add_argument("--inference", action="store_true", help="cost the forward pass alone, in eval mode")
    parser.add_argument("--max-batch", action="store_true", help="also find the largest batch that fits")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for --max-batch, as in 80GB (default: the device's)")
    options.add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options.check_outputs(args)
    if args.memory_limit is not None and not args.max_batch:
        raise UsageError("--memory-limit is the limit for --max-batch. Give both.")
    limit = None if args.memory_limit is None else parse_bytes("--memory-limit", args.memory_limit)

    from fxcost.api.analysis import analyze
    from fxcost.cli.workload import load_workload
    from fxcost.hardware.catalogue import configured, resolve_device

    device, costing = (
        configured(resolve_device(args.device), args.network, args.headroom),
        options.costing_options(args),
    )
    work = load_workload(args)
    if args.inference:
        work = work.for_inference()
    report = analyze(work.model, work.args, work.kwargs, device=device, backward=not args.inference, **costing)
    report._record = dataclasses.replace(report._record, model=work.name)
    options.emit(report, args)
    if args.max_batch:
        limit = limit or device.memory_budget
        line = f"Largest batch that fits in {format_bytes(limit)}: {report.max_batch(limit):,}"
        print(line, file=sys.stderr if args.json else sys.stdout)
