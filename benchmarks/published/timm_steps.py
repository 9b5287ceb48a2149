"""Whole steps of vision models (Ross Wightman, pytorch-image-models)."""

import collections
import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

import fxcost
from benchmarks.published.rows import Row, analyze, cached, read_table
from fxcost.costs.time.fit import Sample
from fxcost.costs.time.load import sustained
from fxcost.costs.time.op_time import op_load, optimizer_load
from fxcost.costs.time.step import sustained_share
from fxcost.hardware.catalogue import resolve_device
from fxcost.ir import annotations
from fxcost.passes.estimate_time import step_calls

Run = tuple[bool, bool, int, int, float]  # training, channels last, batch, image size, millions of parameters


def rows(folder: Path, cache: Path | None, per_family: int | None) -> Iterator[Row]:
    """The batches are large, so the host is ahead throughout and each step is taken as one stretch."""
    import timm

    runs, families = collections.defaultdict(list), collections.defaultdict(list)
    for path in sorted(folder.glob("timm-*.csv")):
        for row in read_table(path):
            if timm.is_model(row["model"]):
                runs[row["model"]].append((path.stem, row))
    for name in sorted(runs, key=lambda name: (-len(runs[name]), random.Random(name).random())):
        families[timm.model_entrypoint(name).__module__.rpartition(".")[2]].append(name)
    chosen = [
        (rank, family, name) for family, names in families.items() for rank, name in enumerate(names[:per_family])
    ]
    for _, family, name in track(sorted(chosen), "Costing timm's models"):
        steps = cached(cache, name, functools.partial(_trace_all, name, [_run(*each) for each in runs[name]]))
        for table, row in runs[name]:
            if (step := steps[_run(table, row)]) is not None:
                calls, *update = step
                _, mode, _, gpu = table.split("-")
                device, seconds = resolve_device(gpu), float(row[f"{mode}_step_time"]) / 1e3
                share = sustained_share(seconds, training=mode == "train")
                loads = [(op_load(call, work, device), count) for call, work, count in calls]
                loads = [(sustained(load, share), count) for load, count in loads if load]
                yield Row(table, device, family, name, Sample([*loads, (optimizer_load(*update, device), 1)], seconds))


def _run(table: str, row: dict[str, str]) -> Run:
    _, mode, layout, _ = table.split("-")
    batch, size = int(row[f"{mode}_batch_size"]), int(row[f"{mode}_img_size"])
    return mode == "train", layout == "nhwc", batch, size, float(row["param_count"])


def _trace_all(name: str, runs: list[Run]) -> dict[Run, Any]:
    models: dict[bool, Any] = {}
    return {run: _trace(name, models, *run) for run in dict.fromkeys(runs)}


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
        report = analyze(model, images, device="rtx3090", autocast=torch.float16, **options)
    except fxcost.FxcostError as error:
        print(f"{name} is left out: {error}")
        return None
    calls = step_calls(report.graph_module, resolve_device("rtx3090")).distinct()
    update = annotations.peek(report.graph_module, "EstimateMemory").liveness.optimizer
    return [(*each, count) for each, count in calls.items() if not each.call.op.is_view], update.traffic, update.kernels


def _cross_entropy(output: Any, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(output[0] if isinstance(output, tuple) else output, labels)
