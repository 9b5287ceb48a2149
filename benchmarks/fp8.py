"""What fp8 gains: the predicted gain beside the published one, for each published run that has a bf16 twin.

A run without a twin has only its speed compared. fxcost has no tensor parallelism that overlaps its collectives, and
gathers nothing in fp8. Runs that do either are predicted as if they did not.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import fxcost
from benchmarks.options import parse_with_tables, parser_of
from benchmarks.published import run_models
from benchmarks.published.rows import read_table
from benchmarks.published.runs import TITANS_H100
from fxcost.costs.time import compiled
from fxcost.passes import FuseKernels, ShardSequence

_WITHIN = 0.08


class Job(NamedTuple):
    model: str
    device: str
    length: int
    local_batch: int
    checkpointing: str
    replicas: int
    tensor_parallel: int = 1
    context_parallel: int = 1
    ranks: int = 1
    schedule: str = "1f1b"

    def __str__(self) -> str:
        mesh = f"dp {self.replicas} tp {self.tensor_parallel} cp {self.context_parallel} pp {self.ranks}"
        return f"{self.model}, {self.length} tokens, {mesh}" + (f" {self.schedule}" if self.ranks > 1 else "")


class Row(NamedTuple):
    job: Job
    variant: tuple[str, ...]  # what else a run shares with its twin: its date, and whether collectives overlap
    scaling: str | None
    tokens_per_second: float  # of one GPU


_SMALL = Job("llama-3-8b", "h100", 2048, 1, "none", 2)
_INVENTED = [Row(_SMALL, ("invented",), None, 5000.0), Row(_SMALL, ("invented",), "tensorwise", 6000.0)]


def rows_in(folder: Path) -> Iterator[Row]:
    """Rows that do not give their mesh are left out. Where one gives no length, it is that of the others."""
    for row in read_table(folder / "torchtitan.csv"):
        if row["compile"] == "1" and row["fsdp"]:
            sizes = int(row["seq"] or 8192), int(row["local_batch"])
            degrees = (int(row[column]) for column in ("fsdp", "tp", "cp", "pp"))
            schedule = "interleaved" if row["schedule"].startswith("Interleaved") else "1f1b"
            job = Job(f"llama-3-{row['model'].lower()}", TITANS_H100, *sizes, row["checkpointing"], *degrees, schedule)
            variant = row["date"], "async" if row["async_tp"] == "1" else ""
            yield Row(job, variant, _scaling(row["precision"]), float(row["tokens_s_gpu"]))
    for row in read_table(folder / "recent-runs.csv"):
        if row["source"] == "torchao":
            sizes = int(row["seq"]), int(row["micro_batch"])
            job = Job(row["model"].lower(), "h100", *sizes, row["checkpointing"], int(row["fsdp"]))
            yield Row(job, ("torchao", ""), _scaling(row["precision"]), float(row["tokens_s_gpu"]))


def _scaling(precision: str) -> str | None:
    return None if precision == "bf16" else precision.partition(" ")[2] or "tensorwise"


@functools.cache
def predicted(job: Job, scaling: str | None, slowdown: float = compiled.ROWWISE_SLOWDOWN) -> float:
    """Tokens a second on one GPU, where rowwise casts have this `slowdown`."""
    with mock.patch.object(compiled, "ROWWISE_SLOWDOWN", slowdown):
        return _speed(job, scaling)


def _speed(job: Job, scaling: str | None) -> float:
    """As in torchtitan, every linear layer but the head is converted, and a split sequence gathers its keys."""
    batch = job.local_batch * job.replicas
    example = run_models.titan_llama(job.model, job.checkpointing, job.length, batch)
    float8 = [fxcost.passes.CastToFloat8(scaling, modules="model.layers")] if scaling else []
    split = [ShardSequence(job.context_parallel, attention="keys")] if job.context_parallel > 1 else []
    plan = fxcost.plan(
        example.model,
        kwargs=example.kwargs,
        device=job.device,
        optimizer=fxcost.Optimizer("adam", form="fused", master_weights=True),
        passes=[*split, *float8, FuseKernels()],
        ranks=job.ranks,
        data_parallel=job.replicas,
        tensor_parallel=job.tensor_parallel,
        context_parallel=job.context_parallel,
        shard="full",
        microbatches=job.local_batch if job.ranks > 1 else 1,
        schedule=job.schedule,
        stages_per_rank=1 if job.schedule == "1f1b" else 2,
        split="blocks",
        recompute="none",
        memory_limit="100TB",
        measurements=None,
    )
    return plan.throughput * job.length / plan.world_size


def fit_rowwise(gains: Sequence[tuple[Job, float]]) -> None:
    """By least squares on the step's time over its twin's, which is linear in the slowdown."""
    jobs, published = [job for job, _ in gains], 1 / (1 + np.array([gain for _, gain in gains]))
    at_one, shipped = (
        np.array([predicted(job, None) / predicted(job, "rowwise", *own) for job in jobs]) for own in ((1.0,), ())
    )
    slopes = (shipped - at_one) / (compiled.ROWWISE_SLOWDOWN - 1)

    def fitted(rows: np.ndarray) -> float:
        return 1 + slopes[rows] @ (published - at_one)[rows] / (slopes[rows] @ slopes[rows])

    print(f"The slowdown of rowwise casts fits as {fitted(np.full(len(jobs), True)):.2f}. Without each run's own job:")
    for at, (job, gain) in enumerate(gains):
        slowdown = fitted(np.array([other != job for other in jobs]))
        ours, plain = 1 / (at_one[at] + slopes[at] * (slowdown - 1)) - 1, 1 / at_one[at] - 1
        print(f"{job}: {slowdown:.2f}; gains {gain:+.1%}, predicted {ours:+.1%}; with no slowdown {plain:+.1%}")


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--only", choices=("gains", "speeds"), help="the runs with a twin, or those without")
    parser.add_argument("--model", default="", help="only the models whose name has this")
    args = parse_with_tables(parser)
    rows = [row for row in (_INVENTED if args.quick else rows_in(args.folder)) if args.model in row.job.model]
    twins = {(row.job, row.variant): row.tokens_per_second for row in rows if row.scaling is None}
    errors, rowwise = [], []
    for job, variant, scaling, speed in (row for row in rows if row.scaling):
        label, twin = f"{job}, {scaling}, {' '.join(variant).strip()}", twins.get((job, variant))
        if twin and args.only != "speeds":
            published, ours = speed / twin - 1, predicted(job, scaling) / predicted(job, None) - 1
            errors.append(abs(ours - published))
            rowwise += [(job, published)] * (scaling == "rowwise")
            print(f"{label}: gains {published:+.1%}, predicted {ours:+.1%}", flush=True)
        elif not twin and args.only != "gains":
            print(f"{label}: {speed:,.0f} tokens a second, predicted {predicted(job, scaling):,.0f}", flush=True)
    print(f"{sum(error <= _WITHIN for error in errors)} of {len(errors)} gains are within {100 * _WITHIN:.0f} points.")
    if len(dict(rowwise)) > 1:
        fit_rowwise(rowwise)


if __name__ == "__main__":
    main()
