"""Predicted step times beside vTrain's measurements of GPT under Megatron-DeepSpeed on A100s.

python -m benchmarks.published_pipelines DATA_FOLDER

The folder holds gpt-pipeline-a100.csv (VIA-Research/vTrain, MIT). As its authors do, this takes the runs
to be fp16 under 1F1B with full recomputation and a vocabulary of 50,257. They used fused kernels and the
model here is eager, so the rank correlation says more than the error. The first table fits nothing
to this file. The second sets one constant, the host's time to launch an op, from one run.
"""

import argparse
import dataclasses
import functools
import pathlib

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.stats import spearmanr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcost
from fxcost.hardware.catalogue import resolve_device
from fxcost.passes.partition_stages import costed_ops
from fxcost.planner.choices import Choices
from fxcost.planner.layouts import best_layouts
from fxcost.planner.search import BatchSharing
from fxcost.stages.cluster import cluster_of
from fxcost.stages.costing import CostedOps

VOCABULARY = 50_257


class Layer(nn.Module):
    """Megatron's layer of the time, which forms the attention matrix."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(0.1)
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self.run, x, use_reentrant=True)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        # Its fused softmax scales and masks in the same pass, so those two are left out.
        x = x + self.drop(self.out((self.drop((q @ k.mT).softmax(-1)) @ v).transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(-(-VOCABULARY // 128) * 128, width)  # Megatron pads it
        self.layers, self.norm = nn.Sequential(*(Layer(width, heads) for _ in range(layers))), nn.LayerNorm(width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = nn.functional.linear(self.norm(self.layers(self.embed(ids))), self.embed.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


@functools.cache
def costed(width: int, heads: int, layers: int, size: int, length: int, device: fxcost.Device) -> CostedOps:
    with fxcost.MetaTensorMode():
        model, ids = GPT(width, heads, layers).half(), torch.empty(size, length, dtype=torch.long)
    optimizer = fxcost.Optimizer("adam", form="fused", master_weights=True)
    return costed_ops(
        fxcost.analyze(model, ids, device=device, optimizer=optimizer, measurements=None).graph_module, "plan"
    )


def predict(row: np.ndarray, device: fxcost.Device) -> float:
    """What `fxcost.plan` does, but with one trace for all the runs that share a model and a micro-batch."""
    _, batch, size, width, heads, layers, length, _, replicas, ranks = map(int, row[:-1])
    shapes = [BatchSharing(cluster_of([device] * ranks, replicas, 0, None), batch // replicas // size, size)]
    choices = Choices.checked("auto", "1f1b", 1, "blocks", "none", None)
    flow = costed(width, heads, layers, size, length, device)
    return best_layouts(choices, shapes, lambda _: shapes, lambda _: flow)[0].step_time


def report(rows: np.ndarray, device: fxcost.Device) -> None:
    real, ours = rows[:, -1] / 1e3, np.array([predict(row, device) for row in rows])
    print(f"{'micro-batch':<12}{'runs':>6}{'median error':>14}{'90th':>7}{'ours / real':>13}{'rank correlation':>18}")
    for name, chosen in [("all", real > 0), *((int(size), rows[:, 2] == size) for size in np.unique(rows[:, 2]))]:
        ratio = ours[chosen] / real[chosen]
        median, high = np.quantile(abs(ratio - 1), [0.5, 0.9])
        correlation = spearmanr(ours[chosen], real[chosen]).statistic
        print(f"{name:<12}{chosen.sum():>6}{median:>14.1%}{high:>7.1%}{np.median(ratio):>13.2f}{correlation:>18.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    rows = np.loadtxt(parser.parse_args().folder / "gpt-pipeline-a100.csv", delimiter=",", skiprows=1)
    device = resolve_device("a100-80gb")
    print("With the catalogue's A100:")
    report(rows, device)

    def with_launch(seconds: float) -> fxcost.Device:
        return dataclasses.replace(device, factors=dict(device.factors) | {"launch": seconds})

    one = next(row for row in rows if row[2] == row[9] == 1)
    launch = brentq(lambda seconds: predict(one, with_launch(seconds)) - one[-1] / 1e3, 1e-6, 1e-3, xtol=1e-6)
    print(f"\nWith {launch * 1e6:.0f} µs to launch an op, from one run of {one[5]:.0f} layers, on the other depths:")
    report(rows[rows[:, 5] != one[5]], with_launch(launch))


if __name__ == "__main__":
    main()
