"""Small layers that between them exercise every factor of the time model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Probe = tuple[Callable[..., Any], tuple[Tensor, ...]]


def probes(batch: int, dtype: torch.dtype) -> Iterator[Probe]:
    """Layers with their inputs, on the meta device. `batch` scales the work of each."""

    def tensor(*shape: int) -> Tensor:
        return torch.empty(shape, device="meta", dtype=dtype, requires_grad=True)

    def indices(*shape: int) -> Tensor:
        return torch.empty(shape, device="meta", dtype=torch.int64)

    made: dict[str, Any] = {"device": "meta", "dtype": dtype}
    for tokens, inputs, outputs in (
        (256, 384, 1536),
        (512, 128, 128),
        (64, 1024, 1024),
        (4, 2048, 512),
        (99, 500, 333),
    ):
        yield nn.Linear(inputs, outputs, **made), (tensor(batch * tokens, inputs),)
    yield torch.bmm, (tensor(8 * batch, 96, 64), tensor(8 * batch, 64, 96))
    for length, causal in ((96, False), (384, True)):
        heads = tuple(tensor(batch, 4, length, 64) for _ in range(3))
        yield (lambda q, k, v, causal=causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal)), heads
    for layer, rows, width in ((nn.LSTM, 8, 192), (nn.LSTM, 2, 384), (nn.GRU, 8, 192)):
        yield layer(width, width, **made), (tensor(24, batch * rows, width),)

    for layout in (torch.contiguous_format, torch.channels_last):
        for channels, size in ((48, 48), (160, 20), (384, 6)):
            image = tensor(batch, channels, size, size).detach().to(memory_format=layout).requires_grad_()
            layers = [
                nn.Conv2d(channels, outputs, kernel, stride, kernel // 2, groups=groups, bias=False, **made)
                for outputs, kernel, stride, groups in (
                    (channels, 3, 1, 1),
                    (2 * channels, 1, 1, 1),
                    (18, 1, 1, 1),
                    (channels, 3, 1, channels // 16),
                    (channels, 3, 2 if size > 20 else 1, channels),
                    (channels, 5, 1, channels),
                )
            ]
            for each in (*layers, nn.BatchNorm2d(channels, device="meta"), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)):
                yield each.to(memory_format=layout), (image,)  # type: ignore[call-overload]

    for tokens in (64, 1024):
        x = tensor(batch, tokens, 384)
        yield nn.LayerNorm(384, **made), (x,)
        yield nn.Embedding(2000, 384, **made), (indices(batch, tokens),)
        for unary in (F.relu, F.gelu, F.silu, torch.tanh, nn.Dropout(0.1), nn.Softmax(-1), torch.Tensor.double):
            yield unary, (x,)
        yield (lambda x: x.mT.contiguous()), (x,)
        yield (lambda x: torch.cat([x, x], -1).mean(-1)), (x,)
        for other in (tensor(*x.shape), tensor(384)):
            yield torch.mul, (x, other)
    yield F.cross_entropy, (tensor(batch * 128, 3000), indices(batch * 128))
    for megabytes in (40, 64):
        yield torch.neg, (tensor(megabytes * 2**20 // dtype.itemsize),)


def launch_probe(device: torch.device) -> tuple[nn.Module, Tensor]:
    """A model so narrow that its step is all host time."""
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 4), torch.ones(1, 4, 16, device=device).cumsum(-1)
