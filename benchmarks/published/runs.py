"""The published runs on several GPUs, each as the options of `fxcost.plan` that describe it.

Left out are those that fxcost cannot yet describe: in fp8, and with a head split by vocabulary over the stages.
"""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fxcost
from benchmarks.published import language_models, run_models
from benchmarks.published.rows import analyze, read_table
from fxcost.costs.time.error import traits_of
from fxcost.hardware.catalogue import configured, resolve_device
from fxcost.passes import FuseKernels, ShardExperts, ShardSequence, ShardTensors
from fxcost.records.layout import Layout, LayoutFields
from fxcost.records.mesh import CONTEXT, EXPERT

_SHARDED_ADAM = fxcost.Optimizer("adam", form="fused", master_weights=True)
TITANS_H100 = "h100:memory=96GB:bandwidth=2.4TB/s:power_limit=71.4%"  # 500 W of 700
_DEEPSEEK_V2 = {
    "hidden_size": 5120,
    "intermediate_size": 12_288,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "vocab_size": 102_400,
}
_MEGATRON_MODELS = {  # as a preset, and what differs from it
    "llama3-70b": ("llama3-70b", {"num_key_value_heads": 8}),
    "llama3-405b": ("llama3-405b", {"num_key_value_heads": 16}),
    "deepseekv2": ("deepseek-v3", {"first_k_dense_replace": 1, **_DEEPSEEK_V2}),
    "deepseekv3": ("deepseek-v3", {"first_k_dense_replace": 1}),
}


class Work(NamedTuple):
    """What one device computes for a micro-batch. Runs that agree in it share a trace."""

    build: Callable[..., run_models.Example]
    arguments: tuple[object, ...]  # all but the last, which is the size of the batch
    size: int
    optimizer: fxcost.Optimizer
    autocast: torch.dtype | None = None
    tensor_parallel: int = 1
    by_sequence: bool = True
    fused: str = ""  # "kernels", or "all" with the loss in pieces
    context_parallel: int = 1
    attention: str = "keys"
    expert_parallel: int = 1  # the published runs all force their routing to be even

    def options(self) -> dict[str, object]:
        """Those that `plan` and `analyze` share."""
        splitters = (
            ShardSequence(self.context_parallel, attention=self.attention),
            ShardExperts(self.expert_parallel, imbalance=1),
            ShardTensors(self.tensor_parallel, by_sequence=self.by_sequence),
        )
        passes = [each for each in splitters if each.degree > 1]
        return {
            "optimizer": self.optimizer,
            "autocast": self.autocast,
            "passes": passes + [FuseKernels()] * (self.fused == "kernels"),
            "fuse": self.fused == "all",
        }

    def analyzed(self, device: fxcost.Device) -> fxcost.Report:
        example = self.build(*self.arguments, self.size)
        return analyze(example.model, (), example.kwargs, device=device, **example.options, **self.options())


class Run(NamedTuple):
    table: str
    family: str  # of models, which is left out of a fit together
    seconds: float
    device: fxcost.Device
    work: Work
    microbatches: int = 1
    ranks: int = 1
    replicas: int = 1
    shard: str = "none"
    blocks: tuple[int, ...] = ()  # in each stage, where they are not equal
    contest: tuple[
        object, ...
    ] = ()  # equal among the runs of one job, whose layouts can be ranked. Its model comes first
    peak: float = 0.0  # bytes, where published
    fits_ops: bool = False  # whether the factors of ops are fitted to it too, so that it cannot be left out
    stages_per_rank: int = 1

    @property
    def schedule(self) -> str:
        return "1f1b" if self.stages_per_rank == 1 else "interleaved"

    @property
    def traits(self) -> frozenset[str]:
        return traits_of(self.layout, bool(self.work.fused))

    @property
    def spread(self) -> frozenset[str]:
        """Its traits that spread experts or a sequence. They would hide the errors of its others, and fit nothing."""
        return self.traits & {CONTEXT, EXPERT}

    @property
    def layout(self) -> Layout:
        group = 1 if self.shard == "none" else self.replicas
        degrees = {name: value for name, value in self.work._asdict().items() if name.endswith("_parallel")}
        fields = LayoutFields(data_parallel=self.replicas, shard=self.shard, shard_group=group, **degrees)
        return fields.layout_of(self.ranks, self.device.per_machine)


def read_runs(folder: Path) -> list[Run]:
    tables = {
        "hf-trainer-a100": _trainer,
        "mpt-fsdp": _mpt,
        "gpt-3d-a100": _gpt_3d,
        "megatron-b200": _megatron,
        "vocab-parallel-a100": _vocabulary,
        "torchtitan": _torchtitan,
        "recent-runs": _recent,
    }
    return [
        run for name, read in tables.items() for row in read_table(folder / f"{name}.csv") for run in read(name, row)
    ]


def _counts(row: dict[str, str], columns: str) -> list[int]:
    return [int(row[column]) for column in columns.split()]


def _trainer(table: str, row: dict[str, str]) -> Iterator[Run]:
    if (row["gpus"], row["finished"]) == ("2", "1"):
        name = row["model"].rpartition("/")[2]
        work = Work(run_models.trainer, (name, row["method"]), int(row["batch_per_gpu"]), fxcost.Optimizer())
        seconds, peak = float(row["seconds_100_steps"]) / 100, float(row["peak_allocated_bytes"])
        yield Run(table, row["model"], seconds, resolve_device("a100-80gb"), work, replicas=2, shard="full", peak=peak)


def _mpt(table: str, row: dict[str, str]) -> Iterator[Run]:
    if row["precision"] != "amp_fp8":
        gpus, count, size, length = _counts(row, "gpus accumulation micro_batch seq")
        work = Work(
            run_models.mpt,
            (*_counts(row, "hidden heads layers"), row["checkpointing"] == "1", length),
            size,
            fxcost.Optimizer(master_weights=row["fsdp_precision"] == "DEFAULT"),
            autocast=torch.bfloat16 if row["precision"] == "amp_bf16" else None,
        )
        device = configured(resolve_device(row["gpu"]), "4x400Gb/s" if row["gpu"].startswith("a100") else None)
        seconds = gpus * count * size * length / float(row["tokens_s"])
        shard = "full" if row["sharding"] == "FULL_SHARD" else "state"
        family, fits_ops = f"mpt-{row['model']}", device.name == "h100" and language_models.hides_its_gathers(row)
        yield Run(table, family, seconds, device, work, count, replicas=gpus, shard=shard, fits_ops=fits_ops)


def _gpt_3d(table: str, row: dict[str, str]) -> Iterator[Run]:
    """As its authors do, this takes the runs to be fp16 under 1F1B, with full recomputation."""
    width, heads, layers, length, degree = _counts(row, "hidden heads layers seq tp")
    gpus, batch, size, replicas, ranks = _counts(row, "gpus global_batch micro_batch dp pp")
    arguments = width, heads, layers, degree, length
    work = Work(run_models.megatron_gpt, arguments, size, _SHARDED_ADAM, tensor_parallel=degree, by_sequence=False)
    yield Run(
        table,
        f"gpt of {layers} layers",
        float(row["step_ms"]) / 1e3,
        resolve_device("a100-80gb"),
        work,
        batch // replicas // size,
        ranks,
        replicas,
        contest=(width, layers, gpus, batch),
        fits_ops=ranks == size == degree == 1 and batch // replicas >= 8,
    )


def _megatron(table: str, row: dict[str, str]) -> Iterator[Run]:
    layers, length, replicas, degree, ranks, count = _counts(row, "layers seq dp tp pp micro_batches")
    name, changes = _MEGATRON_MODELS[row["model"]]
    arguments = name, (("num_hidden_layers", layers), *changes.items()), "none", 0, length
    work = Work(run_models.llama, arguments, 1, _SHARDED_ADAM, tensor_parallel=degree, fused="all", **_spread(row))
    if work.context_parallel > 1:  # its runs trade tokens for heads
        work = work._replace(attention="heads")
    peak = float(row["peak_allocated_gib"]) * 2**30 * (row["memory_from_this_run"] == "1")
    seconds = float(row["step_ms"]) / 1e3
    device = resolve_device("b200:fused_accumulation=true")
    device = dataclasses.replace(device, factors=dict(device.factors) | {"contention": 1.0})  # nothing overlaps
    contest = row["model"], length, replicas * count
    yield Run(table, row["model"], seconds, device, work, count, ranks, replicas, "state", (), contest, peak)


def _spread(row: dict[str, str]) -> dict[str, Any]:
    return {"context_parallel": int(row["cp"]), "expert_parallel": int(row.get("ep", 1))}


def _vocabulary(table: str, row: dict[str, str]) -> Iterator[Run]:
    """The runs are fp16, and these bf16."""
    if row["method"] in ("baseline", "redis"):
        width, _, layers, vocabulary, length = sizes = _counts(row, "hidden heads layers vocab seq")
        inner, ranks, size, batch = _counts(row, "ffn pp micro_batch global_batch")
        per_token = 2 * width * vocabulary + layers * (8 * width**2 + 4 * length * width + 4 * width * inner)
        seconds = 3 * batch * length * per_token / (ranks * 312e12 * float(row["mfu_percent"]) / 100)
        blocks = ()
        if row["last_stage_layers"]:
            last = int(row["last_stage_layers"])
            each, extra = divmod(layers - last, ranks - 1)
            blocks = (*(each + (stage < extra) for stage in range(ranks - 1)), last)
        work = Work(run_models.untied_gpt, tuple(sizes), size, _SHARDED_ADAM, fused="kernels")
        device = resolve_device("a100-80gb")
        yield Run(table, f"untied gpt of {vocabulary}", seconds, device, work, batch // size, ranks, blocks=blocks)


def _torchtitan(table: str, row: dict[str, str]) -> Iterator[Run]:
    """Where a row gives no length, it is that of the others."""
    if (row["precision"], row["async_tp"], row["pp"], row["cp"]) == ("bf16", "0", "1", "1"):
        device = resolve_device(TITANS_H100)
        name, length, size = f"llama-3-{row['model']}".lower(), int(row["seq"] or 8192), int(row["local_batch"])
        replicas, degree = _counts(row, "fsdp tp")
        arguments, fused = (name, row["checkpointing"], length), "kernels" if row["compile"] == "1" else ""
        work = Work(run_models.titan_llama, arguments, size, _SHARDED_ADAM, tensor_parallel=degree, fused=fused)
        seconds = size * length / degree / float(row["tokens_s_gpu"])
        yield Run(table, name, seconds, device, work, replicas=replicas, shard="full")


def _recent(table: str, row: dict[str, str]) -> Iterator[Run]:
    if row["precision"] == "bf16" and row["gpus"] != "1":
        gpus, batch, size, length, replicas, degree = _counts(row, "gpus batch micro_batch seq fsdp tp")
        name, lora = row["model"].lower(), int(row["tuning"].removeprefix("lora").replace("full", "0"))
        arguments = name, (), row["checkpointing"], lora, length
        work = Work(run_models.llama, arguments, size, _SHARDED_ADAM, tensor_parallel=degree, fused="kernels")
        work = work._replace(**_spread(row))
        if row["source"] == "torchao":
            work = work._replace(build=run_models.titan_llama, arguments=(name, row["checkpointing"], length))
        device = _with_deep_ep(name) if work.expert_parallel > 1 else resolve_device("h100")
        seconds, count = batch * length / gpus / float(row["tokens_s_gpu"]), batch // replicas // size
        ranks, per_rank = _counts(row, "pp stages_per_rank")
        run = Run(table, name, seconds, device, work, count, ranks, replicas)
        yield run._replace(shard="full" if ranks == 1 else "state", stages_per_rank=per_rank)


def _with_deep_ep(model: str) -> fxcost.Device:
    """DeepEP sends a token once to each machine or device that has any of its experts.

    Automodel forces balance by giving each token consecutive experts. Those share a machine, so one copy travels.
    """
    return resolve_device(f"h100:dispatch_share={1 / run_models.experts_per_token(model)}")
