"""Predictions for sharded and tensor-parallel runs, beside the published ones. Its argument is the folder of tables."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fxcost
from benchmarks.options import parse_with_tables, parser_of
from benchmarks.published import language_models, pipelines
from benchmarks.published.liger import cublas_workspace
from benchmarks.published.rows import read_table
from fxcost.hardware.catalogue import resolve_device
from fxcost.models.loading import load_model
from fxcost.models.request import Request

DEEPSPEED_CHECKPOINT = 0.9e-3  # seconds, as the rows of gpt-pipeline-a100.csv without a pipeline imply
UNLIMITED = {"memory_limit": "100TB", "recompute": "none", "measurements": None}
PRACTICE = (
    ("llama-3-8b", 8, 32, {"ranks": 1, "tensor_parallel": 1}),
    ("llama-3-70b", 64, 256, {"ranks": 8, "tensor_parallel": 4}),
    ("llama-3-70b", 256, 512, {"ranks": 1, "tensor_parallel": 8, "shard": "full"}),
    ("llama-3-405b", 512, 512, {"ranks": 8, "tensor_parallel": 8}),
)


def summary(name: str, ratios: list[float]) -> str:
    errors = np.abs(np.array(ratios) - 1)
    return (
        f"{name}: {len(ratios)} rows, median error {np.median(errors):.1%}, "
        f"9 in 10 within {np.quantile(errors, 0.9):.1%}, bias {np.median(ratios) - 1:+.1%}"
    )


def trainer(folder: Path) -> Iterator[str]:
    times, peaks = [], []
    options = {"ranks": 1, "data_parallel": 2, "shard": "full", "microbatches": 1, "device": "a100-80gb", **UNLIMITED}
    for row in read_table(folder / "hf-trainer-a100.csv"):
        if (row["gpus"], row["finished"]) == ("2", "1"):
            name, batch = row["model"].rpartition("/")[2], 2 * int(row["batch_per_gpu"])
            model, inputs, loss = language_models.trainer_workload(name, row["method"], batch)
            plan = fxcost.plan(model, (), inputs, **loss, **options)
            times.append(plan.step_time * 100 / float(row["seconds_100_steps"]))
            peak = plan.peak_memory[0] + cublas_workspace(resolve_device("a100-80gb"))
            peaks.append(peak / float(row["peak_allocated_bytes"]))
            yield f"  {name} {row['method']} {batch}: time {times[-1] - 1:+.1%}, peak {peaks[-1] - 1:+.1%}"
    yield summary("Trainer on two A100s, time", times)
    yield summary("Trainer on two A100s, peak", peaks)


def mpt(folder: Path) -> Iterator[str]:
    ratios = collections.defaultdict(list)
    for row in read_table(folder / "mpt-fsdp.csv"):
        if row["precision"] == "amp_fp8":
            continue
        gpus, count, length = int(row["gpus"]), int(row["accumulation"]), int(row["seq"])
        with fxcost.MetaTensorMode():
            sizes = int(row["hidden"]), int(row["heads"]), int(row["layers"])
            model = language_models.Mpt(*sizes, recomputes=row["checkpointing"] == "1").bfloat16()
            ids = torch.empty(gpus * count * int(row["micro_batch"]), length, dtype=torch.int64)
        plan = fxcost.plan(
            model,
            ids,
            ranks=1,
            data_parallel=gpus,
            shard="full" if row["sharding"] == "FULL_SHARD" else "state",
            shard_group=gpus,
            microbatches=count,
            device=row["gpu"],
            network="4x400Gb/s" if row["gpu"].startswith("a100") else None,
            autocast=torch.bfloat16 if row["precision"] == "amp_bf16" else None,
            optimizer=fxcost.Optimizer(master_weights=row["fsdp_precision"] == "DEFAULT"),
            **UNLIMITED,
        )
        ratio = plan.step_time * float(row["tokens_s"]) / ids.numel()
        ratios[row["gpu"][:4].upper()].append(ratio)
        ratios[f"{row['gpu']}, {'one machine' if gpus <= 8 else 'several machines'}"].append(ratio)
    yield from (summary(f"MPT, {name}", own) for name, own in sorted(ratios.items()))


def gpt_3d(folder: Path) -> Iterator[str]:
    """Its small models wait for the host, whose time to enter a checkpoint is longer in DeepSpeed than in torch."""
    device = resolve_device("a100-80gb")
    device = dataclasses.replace(device, factors={**dict(device.factors), "checkpoint": DEEPSPEED_CHECKPOINT})
    groups, by_degree = collections.defaultdict(list), collections.defaultdict(list)
    for run in pipelines.read_runs(folder, "gpt-3d-a100.csv"):
        predicted = pipelines.predict(run, device)[0]
        groups[run.width, run.layers, run.gpus, run.batch].append((predicted, run.seconds))
        by_degree[f"width {'1024' if run.width == 1024 else 'above'}, tensor {run.tensor_parallel}"].append(
            predicted / run.seconds
        )
    yield from (summary(f"  {name}", own) for name, own in sorted(by_degree.items()))
    yield summary("GPT in three dimensions", [ratio for own in by_degree.values() for ratio in own])
    regrets = [min(own)[1] / min(real for _, real in own) for own in groups.values() if len(own) > 1]
    yield f"Our fastest is within 5% of the best in {sum(r <= 1.05 for r in regrets)} of {len(regrets)} groups"


def megatron(folder: Path) -> Iterator[str]:
    import transformers

    times, peaks = [], []
    for row in read_table(folder / "megatron-b200.csv"):
        if row["model"].startswith("llama") and row["cp"] == "1":
            config = _preset(row["model"].replace("llama3", "llama-3"), 1, 8)[0].config.to_dict()
            config["num_hidden_layers"] = int(row["layers"])
            config["num_key_value_heads"] *= 2 if "405" in row["model"] else 1
            with fxcost.MetaTensorMode():
                model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).bfloat16()
            ids = torch.zeros(int(row["dp"]) * int(row["micro_batches"]), int(row["seq"]), dtype=torch.int64)
            plan = fxcost.plan(
                model,
                kwargs={"input_ids": ids, "labels": ids},
                ranks=int(row["pp"]),
                data_parallel=int(row["dp"]),
                tensor_parallel=int(row["tp"]),
                shard="state",
                microbatches=int(row["micro_batches"]),
                schedule="1f1b",
                split="blocks",
                device="b200",
                optimizer=fxcost.Optimizer("adam", form="fused", master_weights=True),
                fuse=True,
                **UNLIMITED,
            )
            times.append(plan.step_time * 1e3 / float(row["step_ms"]))
            if row["memory_from_this_run"] == "1":
                peaks.append(max(plan.peak_memory) / 2**30 / float(row["peak_allocated_gib"]))
    yield summary("Megatron on B200s, time", times)
    yield summary("Megatron on B200s, peak", peaks)


def practice(folder: Path, layouts: Sequence[tuple] = PRACTICE, length: int = 8192) -> Iterator[str]:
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
    parts = {each.__name__: each for each in (trainer, mpt, gpt_3d, megatron, practice)}
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parse_with_tables(parser)
    if args.quick:
        parts["practice"] = functools.partial(practice, layouts=[("gpt2", 2, 4, {"ranks": 1})], length=128)
    warnings.simplefilter("ignore")
    for name in args.only:
        for line in parts[name](args.folder):
            print(line, flush=True)


if __name__ == "__main__":
    main()
