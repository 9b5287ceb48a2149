"""A cold `analyze` beside one forward and backward under torch's FlopCounterMode on fake tensors.

python -m benchmarks.speed [--repeats N]

Each timing is the first call in a fresh process, after imports and after the model is built.
"""

import argparse
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks.options import parser_of

MODELS = ("llama-3-8b", "llama-3-70b", "resnet50", "efficientnet_b0", "gpt2")


def build(name: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    import torch

    if name in ("resnet50", "efficientnet_b0"):
        import torchvision

        return torchvision.models.get_model(name), (torch.empty(8, 3, 224, 224),), {}
    import transformers

    from fxcost.models.presets import PRESETS

    transformers.logging.set_verbosity_error()
    preset, _, layers = name.partition(":")
    config = transformers.AutoConfig.for_model(**PRESETS[preset], use_cache=False)
    config.num_hidden_layers = int(layers or config.num_hidden_layers)
    ids = torch.zeros(1, min(4096, config.max_position_embeddings), dtype=torch.long)
    return transformers.AutoModelForCausalLM.from_config(config).train(), (), {"input_ids": ids, "labels": ids}


def time_once(tool: str, name: str) -> float:
    import torchvision  # noqa: F401  (imported before any mode is active)
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode

    from fxcost import MetaTensorMode, analyze

    if tool == "fxcost":
        with MetaTensorMode():
            model, args, kwargs = build(name)
        start = time.perf_counter()
        analyze(model, args, kwargs, device="h100", measurements=None)
        return time.perf_counter() - start
    with FakeTensorMode():
        model, args, kwargs = build(name)
        start = time.perf_counter()
        with FlopCounterMode(display=False):
            output = model(*args, **kwargs)
            getattr(output, "loss", output).sum().backward()
        return time.perf_counter() - start


def cold(cases: list[tuple[str, str]], repeats: int) -> list[float]:
    """The median for each (tool, model). They take turns, so that a slow spell of the machine falls on all."""
    command = [sys.executable, "-m", "benchmarks.speed", "--once"]
    rounds = [[float(subprocess.check_output([*command, *case])) for case in cases] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return print(time_once(*options.once))
    models, layers, repeats = (["gpt2"], 2, 1) if options.quick else (MODELS, 32, options.repeats)
    print(f"{'model':<18}{'fxcost':>9}{'FlopCounterMode':>17}{'times as fast':>15}")
    for name in models:
        ours, peer = cold([("fxcost", name), ("peer", name)], repeats)
        print(f"{name:<18}{ours:>8.2f}s{peer:>16.2f}s{peer / ours:>15.1f}", flush=True)
    few, many = cold([("fxcost", f"llama-3-8b:{count}") for count in (layers, 10 * layers)], repeats)
    print(f"Llama with {layers} and {10 * layers} layers: {few:.2f}s and {many:.2f}s, {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
