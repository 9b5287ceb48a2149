"""Predictions for runs on several GPUs, beside the published ones. Its argument is the folder of tables.

Each run is predicted by constants that were fitted without its family of models. The error that it is to lie within
is also found without that family.
"""

import argparse
import collections
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fxcost
from benchmarks.options import parse_with_tables, parser_of
from benchmarks.published import run_errors, run_fit, run_times
from benchmarks.published.liger import cublas_workspace
from benchmarks.published.run_fit import Outcome
from benchmarks.published.runs import read_runs
from fxcost.costs.time.error import STEP_KINDS, time_error
from fxcost.costs.time.fit import Samples
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.device import factors_of
from fxcost.hardware.factors import fitted
from fxcost.models.loading import load_model
from fxcost.models.request import Request

_NEAR = 1.05  # times the best step
PRACTICE = (
    ("llama-3-8b", 8, 32, {"ranks": 1, "tensor_parallel": 1}),
    ("llama-3-70b", 64, 256, {"ranks": 8, "tensor_parallel": 4}),
    ("llama-3-70b", 256, 512, {"ranks": 1, "tensor_parallel": 8, "shard": "full"}),
    ("llama-3-405b", 512, 512, {"ranks": 8, "tensor_parallel": 8}),
)


def summary(name: str, ratios: Sequence[float]) -> str:
    errors = np.abs(np.array(ratios) - 1)
    return (
        f"{name}: {len(ratios)} rows, median error {np.median(errors):.1%}, "
        f"9 in 10 within {np.quantile(errors, 0.9):.1%}, bias {np.median(ratios) - 1:+.1%}"
    )


def times(args: argparse.Namespace) -> Iterator[str]:
    outcomes = _outcomes(args.folder, args.cache)
    stated = {
        fold: fitted()["runs"] if args.quick else run_errors.errors_of([e for e in outcomes if e.fold != fold])
        for fold in {each.fold for each in outcomes}
    }
    parts = collections.defaultdict(list)
    for each in outcomes:
        for part in (
            "",
            f", {each.run.device.hardware}",
            f", {STEP_KINDS[each.kind]}",
            *(f", {t}" for t in each.run.spread),
        ):
            parts[each.run.table + part].append(each)
    for name, own in sorted(parts.items()):
        if name == own[0].run.table or len(own) < len(parts[own[0].run.table]):
            covered = [
                abs(each.left_out / each.run.seconds - 1)
                <= time_error(each.run.device, each.kind, 0.0, each.run.traits, stated[each.fold]).high
                for each in own
            ]
            shipped = np.median([abs(each.shipped / each.run.seconds - 1) for each in own])
            held_out = summary(name, [each.left_out / each.run.seconds for each in own])
            yield f"{held_out}; {np.mean(covered):.0%} within the stated error; as shipped {shipped:.1%}"
    contests = run_errors.contests(outcomes)
    for name, choose in (("pick", run_errors.pick), ("fastest", lambda own: min(own, key=lambda e: e.left_out))):
        regrets = [choose(own).run.seconds / min(each.run.seconds for each in own) for own in contests]
        near = sum(regret <= _NEAR for regret in regrets)
        yield f"Our {name} is within 5% of the best in {near} of {len(regrets)} groups; at worst {max(regrets):.2f}×"


def plans(args: argparse.Namespace) -> Iterator[str]:
    """`fxcost.plan` itself, for each table's last run and those whose memory is published."""
    outcomes = [each for each in _outcomes(args.folder, args.cache) if not each.run.blocks]
    last, agreement, peaks = {each.run.table: each for each in outcomes}, [], collections.defaultdict(list)
    for each in outcomes:
        if each.run.peak or each is last[each.run.table]:
            plan = run_times.planned(each.run)
            agreement.append(plan.step_time / each.shipped)
            if each.run.peak:
                peaks[each.run.table].append(
                    (max(plan.peak_memory) + cublas_workspace(each.run.device)) / each.run.peak
                )
    yield f"The steps of {len(agreement)} plans are {min(agreement):.3f} to {max(agreement):.3f} times those above"
    yield from (summary(f"{table}, peak", own) for table, own in peaks.items())


def spread(args: argparse.Namespace) -> Iterator[str]:
    """Each run that spreads its experts or its sequence over devices, as `fxcost.plan` predicts it."""
    for run in (each for each in read_runs(args.folder) if each.spread):
        plan = run_times.planned(run)
        peak = max(plan.peak_memory) + cublas_workspace(run.device)
        name = f"{run.table}, {run.family}, {run.microbatches} × {run.work.arguments[-1]} tokens, {run.layout}"
        memory = f", peak {peak / run.peak - 1:+.1%}" if run.peak else ""
        yield f"{name}: time {plan.step_time / run.seconds - 1:+.1%}{memory}"


def defaults(args: argparse.Namespace) -> Iterator[str]:
    """The runs whose devices describe other software, as predicted for fxcost's own runtime."""
    described = [
        run for run in read_runs(args.folder) if run.device.fused_accumulation or run.device.dispatch_share < 1
    ]
    plain = [run._replace(device=resolve_device(run.device.hardware)) for run in described]
    ratios = collections.defaultdict(list)
    for run, step, _ in run_times.timed(plain, args.cache):
        seconds = Samples([step], "cuda").predict(factors_of(run.device))[0]
        for part in ("", *(f", {trait}" for trait in run.spread)):
            ratios[run.table + part].append(seconds / run.seconds)
    for name, own in ratios.items():
        yield f"{summary(f'{name}, with default devices', own)}; {min(own) - 1:+.1%} to {max(own) - 1:+.1%}"


@functools.cache
def _outcomes(folder: Path, cache: Path | None) -> list[Outcome]:
    return run_fit.outcomes(run_times.timed(read_runs(folder), cache))


def practice(args: argparse.Namespace, layouts: Sequence[tuple] = PRACTICE, length: int = 8192) -> Iterator[str]:
    """The layouts that practitioners publish, beside those that the search finds."""
    for name, gpus, batch, published in layouts:
        model, inputs = _preset(name, batch, length)
        options = {"cluster": f"{gpus}xh100", "optimizer": fxcost.Optimizer(master_weights=True), "measurements": None}
        for label, pinned in (("published", published), ("searched", {})):
            plan = fxcost.plan(model, kwargs=inputs, **options, **pinned)
            mesh = f"{plan.ranks}×{plan.data_parallel}×{plan.tensor_parallel}"
            yield f"{name} on {gpus}, {label}: {mesh}, {plan.shard}, {plan.schedule}, {plan.step_time:.2f} s"


@functools.cache
def _preset(name: str, batch: int, length: int) -> tuple[Any, Any]:
    work = load_model(name, Request(batch=batch, seq=length, dtype=torch.bfloat16))
    return work.model, work.kwargs


def main() -> None:
    parts = {each.__name__: each for each in (times, plans, spread, defaults, practice)}
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the traced models between runs")
    args = parse_with_tables(parser)
    if args.quick:
        parts["practice"] = functools.partial(practice, layouts=[("gpt2", 2, 4, {"ranks": 1})], length=128)
    warnings.simplefilter("ignore")
    for name in args.only:
        for line in parts[name](args):
            print(line, flush=True)


if __name__ == "__main__":
    main()
