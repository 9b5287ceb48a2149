"""Published GPU timings as samples for the time model, and the fit of its factors to them.

The folder holds timm-*.csv (Ross Wightman, pytorch-image-models), matmul-bf16.csv and attention-bf16.csv
(NVIDIA, aiconfigurator), and send-recv.csv (Microsoft, vidur). docs/time.md gives their columns.
"""

import argparse
import collections
import csv
import pickle
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.progress import track

import fxcost
from fxcost.costs.counts.work import Work
from fxcost.costs.time.fit import Sample, Samples
from fxcost.costs.time.op_time import op_load, optimizer_load
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.factors import FACTORS
from fxcost.hardware.links import Link
from fxcost.ir import annotations
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.passes.estimate_time import step_calls

aten = torch.ops.aten
Factors = dict[str, float]

# Where the fit starts, and where it leaves a factor of which the data say nothing.
PRIOR = dict.fromkeys(FACTORS, 1.25) | {
    "launch": 5e-6, "latency": 3e-6, "unaligned": 1.0, "weight_gradient": 0.3, "layout": 0.7, "layout_1x1": 0.2,
    "padding": 0.7,
    "depthwise": 6.0, "depthwise_last": 6.0, "depthwise_backward": 12.0, "depthwise_backward_last": 12.0,
    "attention_backward": 0.3, "attention_memory": 2.0, "scores": 0.5, "recurrent": 2.0, "recurrent_memory": 0.5,
    "transposed": 2.5, "pooling": 2.0, "pooling_last": 2.0, "interpolation": 5e-7, "indexing": 1.6, "allocation": 0.0,
    "filter_layout": 0.0, "window": 10.0,
}  # fmt: skip
# No kernel beats the datasheet's arithmetic, and no memory delivers all of its bandwidth.
FLOORS = {name: 1.1 for name, value in PRIOR.items() if value > 1}
FLOORS |= dict.fromkeys(("matmul", "convolution", "grouped", "attention"), 1.0)
_WEIGHTS = {"matmul": 0.1, "attention": 0.05}  # of one kernel's row, beside a whole model's
_KIND_PULL, _DEVICE_PULL = 5.0, 10.0


class Row(NamedTuple):
    table: str
    device: str
    group: str  # what is left out together: a model family, or one shape of weight or of heads
    name: str
    sample: Sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the published CSV files")
    parser.add_argument("--per-family", type=int, metavar="N", help="cost at most N timm models of each family")
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the traced models between runs")


def read_rows(args: argparse.Namespace) -> list[Row]:
    rows = [*_matmul_rows(args.folder), *_attention_rows(args.folder), *_timm_rows(args)]
    if not rows:
        raise SystemExit(f"{args.folder} holds none of the published CSV files.")
    return rows


def fit(rows: list[Row], samples: Samples, chosen: np.ndarray) -> tuple[Factors, dict[str, Factors]]:
    """Factors for GPUs in general, and then for each GPU, drawn toward those."""
    kind = samples.fit(PRIOR, _KIND_PULL, chosen, FLOORS)
    devices = np.array([row.device for row in rows])
    own = {name: samples.fit(kind, _DEVICE_PULL, chosen & (devices == name), FLOORS) for name in sorted(set(devices))}
    for factors in (kind, *own.values()):  # only consumer cards have convolution rows, and they reach their peak
        factors.update({name: max(factors[name], factors["matmul"]) for name in ("convolution", "grouped")})
    return kind, own


def read_transfers(folder: Path) -> dict[tuple[str, str], np.ndarray]:
    """Bytes and seconds, by device and by "link" (inside a machine) or "network"."""
    series = collections.defaultdict(list)
    for row in _table(folder / "send-recv.csv"):
        where = "link" if row["same_node"] == "True" else "network"
        series[resolve_device(row["gpu"]).name, where].append((float(row["bytes"]), float(row["ms"]) / 1e3))
    return {key: np.array(points) for key, points in series.items()}


def fit_link(points: np.ndarray) -> Link:
    """The latency and bandwidth with the least relative error."""
    nbytes, seconds = points.T
    terms, weights = np.stack([1 / seconds, nbytes / seconds], 1), np.ones(len(points))
    for _ in range(20):  # reweighting makes it the least absolute error
        (latency, pace), *_ = np.linalg.lstsq(terms * weights[:, None], weights)
        weights = np.maximum(np.abs(terms @ (latency, pace) - 1), 0.01) ** -0.5
    return Link(float(f"{latency:.3g}"), float(f"{1 / pace:.3g}"))


def _table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec.contiguous(shape, torch.bfloat16)


def _kernel_row(table: str, row: dict[str, str], group: Any, call: OpCall, macs: int, *others: OpCall) -> Row:
    device = resolve_device(row["gpu"])
    loads = [op_load(call, Work(macs, 2 * macs), device), *(op_load(each, None, device) for each in others)]
    # These rows time kernels, some shorter than a launch from Python, so the host takes no part.
    sample = Sample([(load._replace(launches=0), 1) for load in loads], float(row["ms"]) / 1e3, _WEIGHTS[table])
    return Row(f"{table}-{row['gpu']}", device.name, str(group), " ".join(map(str, call.inputs)), sample)


def _matmul_rows(folder: Path) -> Iterator[Row]:
    for row in _table(folder / "matmul-bf16.csv"):
        m, n, k = (int(row[size]) for size in "mnk")
        call = OpCall(aten.mm.default, (_bf16(m, k), _bf16(k, n)), (), (_bf16(m, n),))
        yield _kernel_row("matmul", row, (n, k), call, m * n * k)


def _attention_rows(folder: Path) -> Iterator[Row]:
    for row in _table(folder / "attention-bf16.csv"):
        batch, length, width = int(row["batch_size"]), int(row["sequence"]), int(row["head_dim"])
        q, kv = (_bf16(batch, int(row[heads]), length, width) for heads in ("num_heads", "num_key_value_heads"))
        call = OpCall(aten._scaled_dot_product_flash_attention.default, (q, kv, kv, 0.0, True), (), (q,))
        # The rows come from an inference server, which is taken to write keys and values to its cache as well.
        write = OpCall(aten.index_put_.default, (kv, (), kv), (), (kv,))
        yield _kernel_row("attention", row, (q.shape[1], kv.shape[1]), call, 2 * q.numel * length, write, write)


def _timm_rows(args: argparse.Namespace) -> Iterator[Row]:
    import timm

    runs, families = collections.defaultdict(list), collections.defaultdict(list)
    for path in sorted(args.folder.glob("timm-*.csv")):
        for row in _table(path):
            if timm.is_model(row["model"]):
                runs[row["model"]].append((path.stem, row))
    for name in sorted(runs, key=lambda name: (-len(runs[name]), random.Random(name).random())):
        families[timm.model_entrypoint(name).__module__.rpartition(".")[2]].append(name)
    chosen = [
        (rank, family, name) for family, names in families.items() for rank, name in enumerate(names[: args.per_family])
    ]
    for _, family, name in track(sorted(chosen), "Costing timm's models"):
        for (table, row), step in zip(runs[name], _cached_calls(name, runs[name], args.cache), strict=True):
            if step is not None:
                calls, *update = step
                device = resolve_device(table.rpartition("-")[2])
                seconds = float(row[f"{table.split('-')[1]}_step_time"]) / 1e3
                loads = [(op_load(call, work, device), count) for call, work, count in calls]
                loads.append((optimizer_load(*update, device), 1))
                yield Row(table, device.name, family, name, Sample([each for each in loads if each[0]], seconds))


def _cached_calls(name: str, runs: list[tuple[str, dict[str, str]]], cache: Path | None) -> list[Any]:
    path = cache and cache / f"{name}.pickle"
    known = _Unpickler(path.open("rb")).load() if path and path.exists() else {}
    models: dict[bool, Any] = {}
    keys = []
    for table, row in runs:
        _, mode, layout, _ = table.split("-")
        keys.append(
            (
                mode == "train",
                layout == "nhwc",
                int(row[f"{mode}_batch_size"]),
                int(row[f"{mode}_img_size"]),
                float(row["param_count"]),
            )
        )
        if keys[-1] not in known:
            known[keys[-1]] = _trace(name, models, *keys[-1])
    if path and models:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            _Pickler(file).dump(known)
    return [known[key] for key in keys]


def _trace(name: str, models: dict[bool, Any], train: bool, last: bool, batch: int, size: int, millions: float) -> Any:
    """The calls of one step as timm's benchmark runs it, or None if the model is no longer the one measured."""
    import timm

    if train not in models:
        timm.layers.set_fused_attn(not train)  # the training rows predate fused attention
        with fxcost.MetaTensorMode():
            models[train] = timm.create_model(name).train(train)
    layout = torch.channels_last if last else torch.contiguous_format
    model = models[train].to(memory_format=layout)
    if abs(sum(parameter.numel() for parameter in model.parameters()) / 1e6 - millions) > 0.0051:
        return None
    options: dict[str, Any] = {"backward": False}
    if train:
        labels = torch.empty(batch, dtype=torch.int64, device="meta")
        options = {"optimizer": "sgd", "loss_fn": _cross_entropy, "target": labels}
    images = torch.empty(batch, 3, size, size, device="meta").to(memory_format=layout)
    try:
        with warnings.catch_warnings(action="ignore"):
            report = fxcost.analyze(
                model, images, device="rtx3090", autocast=torch.float16, measurements=None, **options
            )
    except fxcost.FxcostError as error:
        print(f"{name} is left out: {error}")
        return None
    calls = step_calls(report.graph_module, resolve_device("rtx3090")).distinct()
    update = annotations.peek(report.graph_module, "EstimateMemory").liveness.optimizer
    return [(*each, count) for each, count in calls.items() if not each.call.op.is_view], update.traffic, update.kernels


def _cross_entropy(output: Any, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(output[0] if isinstance(output, tuple) else output, labels)


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: Any) -> str | None:
        return str(item) if isinstance(item, torch._ops.OpOverload) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        namespace, op, overload = name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), op), overload)
