"""Real architectures at sizes whose training step takes a CPU a fraction of a second."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, torch.Tensor]


class _Classifier(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.body(x).flatten(0, -2), labels.flatten())


class _Loss(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.body(input_ids=x, labels=labels).loss


class _Recurrent(nn.Module):
    def __init__(self, layer: type[nn.RNNBase], width: int, words: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = layer(width, width, num_layers=2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embed(x))[0])


def image(name: str, batch: int, size: int, **options: Any) -> Callable[[int], Case]:
    def build(scale: int) -> Case:
        import timm

        x, labels = torch.randn(batch * scale, 3, size, size), torch.randint(1000, (batch * scale,))
        return Case(_Classifier(timm.create_model(name, **options)), {"x": x, "labels": labels})

    return build


def _text(auto: str, kind: str, batch: int, length: int, **options: Any) -> Callable[[int], Case]:
    def build(scale: int) -> Case:
        import transformers

        config = transformers.AutoConfig.for_model(kind, use_cache=False, bos_token_id=0, eos_token_id=0, **options)
        x = torch.randint(config.vocab_size, (batch * scale, length))
        return Case(_Loss(getattr(transformers, auto).from_config(config)).train(), {"x": x, "labels": x.clone()})

    return build


def recurrent(layer: type[nn.RNNBase], batch: int, length: int, width: int) -> Callable[[int], Case]:
    def build(scale: int) -> Case:
        x = torch.randint(1000, (batch * scale, length))
        return Case(_Classifier(_Recurrent(layer, width, 1000)), {"x": x, "labels": x.clone()})

    return build


_LAYERS = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 4000}

# Each takes a multiple of its batch, and returns a model whose output is its loss.
MODELS: dict[str, Callable[[int], Case]] = {
    "resnet18": image("resnet18", 8, 112),
    "mobilenet_v2": image("mobilenetv2_100", 8, 128),
    "efficientnet_b0": image("efficientnet_b0", 4, 128),
    "convnext_atto": image("convnext_atto", 8, 128),
    "regnetz_evos": image("regnetz_b16_evos", 8, 128),
    "vit_tiny": image("vit_tiny_patch16_224", 2, 224),
    "gpt2": _text("AutoModelForCausalLM", "gpt2", 4, 128, **_LAYERS),
    "llama": _text("AutoModelForCausalLM", "llama", 4, 256, intermediate_size=688, num_key_value_heads=2, **_LAYERS),
    "bert": _text("AutoModelForMaskedLM", "bert", 8, 64, intermediate_size=1024, **_LAYERS),
    "lstm": recurrent(nn.LSTM, 32, 64, 256),
    "gru": recurrent(nn.GRU, 32, 64, 256),
}
