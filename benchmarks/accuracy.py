"""MACs from fxcost and four other counters, beside those of a real run with fused kernels off.

python -m benchmarks.accuracy
"""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxcost
from benchmarks.options import parser_of
from tests import oracle, zoo
from tests.costs.test_count_cases import Experts, Packed, Product

Counts = tuple[float, float | None]


class Call(nn.Module):
    """A module with positional inputs and one output, which is all that some of the peers take."""

    def __init__(self, function: Callable[..., Any], inner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.function(*args) if self.inner is None else self.function(self.inner, *args)


def cases() -> dict[str, tuple[nn.Module, tuple[torch.Tensor, ...]]]:
    import timm
    import torchvision

    def leaf(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, requires_grad=True)

    def language(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        model, _, kwargs = zoo.build(name)
        return Call(lambda m, ids: m(input_ids=ids, labels=ids).loss, model), (kwargs["input_ids"],)

    def first(layer: nn.Module) -> nn.Module:
        return Call(lambda m, *args: oracle.tensors_in(m(*args))[0], layer)

    image, heads = (torch.randn(2, 3, 224, 224),), tuple(leaf(2, 4, 32, 16) for _ in range(3))
    grouped = Call(lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True))
    return {
        "linear": (nn.Linear(16, 32), (leaf(4, 7, 16),)),
        "broadcast matmul": (Call(torch.matmul), (leaf(8, 1, 3, 4), leaf(10, 4, 5))),
        "matrix · vector": (Call(torch.matmul), (leaf(8, 4), leaf(4))),
        "einsum": (Call(lambda a, b: torch.einsum("bhid,bhjd->bhij", a, b)), (leaf(2, 4, 8, 16), leaf(2, 4, 12, 16))),
        "convolution": (nn.Conv2d(8, 16, 3), (leaf(2, 8, 16, 16),)),
        "depthwise": (nn.Conv2d(32, 32, 3, padding=1, groups=32), (leaf(2, 32, 16, 16),)),
        "transposed": (nn.ConvTranspose2d(8, 4, 2, stride=2), (leaf(1, 8, 5, 5),)),
        "dilated 3-D": (nn.Conv3d(2, 4, 3, dilation=2), (leaf(1, 2, 8, 8, 8),)),
        "attention": (Call(F.scaled_dot_product_attention), heads),
        "grouped-query": (grouped, (leaf(1, 8, 32, 16), leaf(1, 2, 32, 16), leaf(1, 2, 32, 16))),
        "MultiheadAttention": (first(nn.MultiheadAttention(16, 4)), (leaf(5, 2, 16), leaf(7, 2, 16), leaf(7, 2, 16))),
        "encoder layer": (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True), (leaf(1, 10, 64),)),
        "LSTM": (first(nn.LSTM(8, 16, 2, bidirectional=True)), (leaf(6, 2, 8),)),
        "GRU": (first(nn.GRU(8, 16)), (leaf(6, 2, 8),)),
        "packed LSTM": (first(Packed()), (leaf(5, 3, 8), torch.tensor([5, 2, 1]))),
        "experts": (Experts(), (leaf(10, 16),)),
        "custom function": (Call(Product.apply), (leaf(8, 16), leaf(16, 32))),
        "ResNet-18": (torchvision.models.resnet18(), image),
        "MobileNetV3": (torchvision.models.mobilenet_v3_small(), image),
        "Swin": (timm.create_model("swin_tiny_patch4_window7_224"), image),
        **{name: zoo.build(name)[:2] for name in ("vit", "unet")},
        **{name: language(name) for name in ("gpt2", "bert", "llama", "t5", "mixtral")},
    }


def ours(model: nn.Module, args: Any) -> Counts:
    report = fxcost.analyze(model, args, device="cpu")
    return report.forward.macs, report.backward.macs


def flop_counter_mode(model: nn.Module, args: Any) -> Counts:
    with FlopCounterMode(display=False) as forward:
        output = model(*args)
    with FlopCounterMode(display=False) as backward:
        oracle.run_backward(output)
    return forward.get_total_flops() / 2, backward.get_total_flops() / 2


def fvcore(model: nn.Module, args: Any) -> Counts:
    from fvcore.nn import FlopCountAnalysis

    return FlopCountAnalysis(model, args).total(), None


def thop(model: nn.Module, args: Any) -> Counts:
    from thop import profile

    return profile(model, args, verbose=False)[0], None


def torchprofile(model: nn.Module, args: Any) -> Counts:
    from torchprofile import profile_macs

    return profile_macs(model, args), None


def main() -> None:
    quick = parser_of(__doc__).parse_args().quick
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tools = {
        "fxcost": ours,
        "FlopCounterMode": flop_counter_mode,
        "fvcore": fvcore,
        "thop": thop,
        "torchprofile": torchprofile,
    }
    scores = {tool: [0, 0, 0] for tool in tools}
    torch.manual_seed(0)
    print("Each tool's MACs ÷ a real run's, forward / backward")
    print(f"{'':<20}" + "".join(f"{tool:>17}" for tool in tools))
    found = dict(list(cases().items())[: 2 if quick else None])
    for name, (model, args) in found.items():
        truth, cells = oracle.real_macs(model, args), []
        for tool, count in tools.items():
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    counts = count(copy.deepcopy(model), args)
            except Exception:
                cells.append("error")
                continue
            cells.append(
                " / ".join(f"{each / real:.2f}" for each, real in zip(counts, truth, strict=True) if each is not None)
            )
            # Three of the peers add norms and biases to their MACs, so nearness is scored beside exactness.
            hits = (abs(counts[0] / truth[0] - 1) <= 0.05, counts[0] == truth[0], counts == truth)
            scores[tool] = [score + hit for score, hit in zip(scores[tool], hits, strict=True)]
        print(f"{name:<20}" + "".join(f"{cell:>17}" for cell in cells))
    for index, label in enumerate(("forward within 5%", "forward exact", "both exact")):
        print(f"{label:<20}" + "".join(f"{f'{score[index]} of {len(found)}':>17}" for score in scores.values()))


if __name__ == "__main__":
    main()
