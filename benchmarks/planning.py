"""Planned cuts beside equal blocks and equal parameters, by predicted step time.

python -m benchmarks.planning

Every model has 32 micro-batches under 1F1B on 8 H200s, in bf16.
"""

import statistics
import warnings

import torch

import fxcost
from benchmarks.options import parser_of
from fxcost.models.loading import load_model
from fxcost.models.request import Request
from tests.zoo import UNet

# MODEL, the size of a micro-batch, and the sequence length.
MODELS = (
    ("llama-3-8b", 1, 4096),
    ("mixtral-8x7b", 1, 4096),
    ("t5-small", 64, 512),
    ("unet", 8, None),
    ("swin_s", 128, None),
    ("resnet50", 128, None),
)


def workload(name: str, batch: int, seq: int | None) -> tuple:
    if name == "unet":
        with fxcost.MetaTensorMode():
            return UNet((64, 128, 256, 512, 1024)).bfloat16(), torch.empty(batch, 3, 512, 512, dtype=torch.bfloat16), {}
    work = load_model(name, Request(batch=batch, seq=seq, dtype=torch.bfloat16))
    return work.model, work.args, work.kwargs


def main() -> None:
    quick = parser_of(__doc__).parse_args().quick
    warnings.simplefilter("ignore")
    print(
        f"{'model':<14}{'step':>9}{'slowest/mean':>14}   times as fast as: equal blocks, equal parameters, whole blocks"
    )
    for name, size, seq in [("unet", 1, None), ("resnet18", 1, None)] if quick else MODELS:
        options = {"ranks": 8, "device": "h200", "microbatches": 32, "schedule": "1f1b", "measurements": None}
        plan, whole = (
            fxcost.plan(*workload(name, 32 * size, seq), **options, split=s) for s in ("auto", "whole-blocks")
        )
        times = [stage.time for stage in plan.stages]
        others = [*(plan.baselines.get(rule) for rule in ("blocks", "params")), whole]
        ratios = "".join(f"{other.step_time / plan.step_time:>16.2f}" if other else f"{'-':>16}" for other in others)
        print(
            f"{name:<14}{plan.step_time:>8.3f}s{max(times) / statistics.mean(times):>14.3f}{'':>14}{ratios}", flush=True
        )


if __name__ == "__main__":
    main()
