"""A language model that traces in a moment, for sweeps over many meshes and schedules."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        return x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Tiny(nn.Module):
    def __init__(self, vocabulary, tied):
        super().__init__()
        self.embed, self.layers = nn.Embedding(vocabulary, 8), nn.Sequential(Layer(8), Layer(8), Layer(8))
        self.head = nn.Linear(8, vocabulary)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(
            self.head(self.layers(self.embed(input_ids))).flatten(0, 1), labels.flatten()
        )


MODELS = {"tiny-tied": (16, True), "tiny-odd": (13, False)}


def build(name, batch):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Tiny(*MODELS[name]), (), {key: torch.randint(13, (batch, 8)) for key in ("input_ids", "labels")}
