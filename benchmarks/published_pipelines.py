"""Predicted step times beside vTrain's measurements of GPT under Megatron-DeepSpeed on A100s.

python -m benchmarks.published_pipelines DATA_FOLDER

The folder holds gpt-pipeline-a100.csv (VIA-Research/vTrain, MIT). As its authors do, this takes the runs
to be fp16 under 1F1B with full recomputation and a vocabulary of 50,257. They used fused kernels and the
model here is eager, so the rank correlation says more than the error. Nothing is fitted to this file.
"""

import argparse
import csv
import functools
import pathlib

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcost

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
def model_of(width: int, heads: int, layers: int) -> GPT:
    with fxcost.MetaTensorMode():
        return GPT(width, heads, layers).half()


def predict(row: list[int]) -> float:
    _, batch, size, width, heads, layers, length, _, replicas, ranks = row
    return fxcost.plan(
        model_of(width, heads, layers),
        torch.empty(batch, length, dtype=torch.long, device="meta"),
        ranks=ranks,
        data_parallel=replicas,
        microbatches=batch // replicas // size,
        device="a100-80gb",
        schedule="1f1b",
        split="blocks",
        recompute="none",
        optimizer=fxcost.Optimizer("adam", form="fused", master_weights=True),
        measurements=None,
    ).step_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    with open(parser.parse_args().folder / "gpt-pipeline-a100.csv") as file:
        rows = list(csv.reader(file))[1:]
    real = np.array([float(row[-1]) / 1e3 for row in rows])
    ours = np.array([predict(list(map(int, row[:-1]))) for row in rows])
    sizes = np.array([int(row[2]) for row in rows])
    print(f"{'micro-batch':<12}{'runs':>6}{'median error':>14}{'90th':>7}{'ours / real':>13}{'rank correlation':>18}")
    for name, chosen in [("all", sizes > 0), *((size, sizes == size) for size in np.unique(sizes))]:
        ratio = ours[chosen] / real[chosen]
        median, high = np.quantile(abs(ratio - 1), [0.5, 0.9])
        correlation = spearmanr(ours[chosen], real[chosen]).statistic
        print(f"{name:<12}{chosen.sum():>6}{median:>14.1%}{high:>7.1%}{np.median(ratio):>13.2f}{correlation:>18.3f}")


if __name__ == "__main__":
    main()
