"""Real training steps on this machine's GPU, beside the time and the peak that its catalogue entry predicts.

python -m benchmarks.gpu_steps [CASE ...]

Nothing is calibrated or measured first, so these are the figures that a user without the GPU would get. A step is
forward, backward and AdamW. Large models keep their width, and lose layers until they fit 80 GB.
"""

import gc
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import fxcost
from benchmarks import step_models
from benchmarks.fusing import seconds
from benchmarks.options import parser_of
from benchmarks.step_models import Case
from fxcost.hardware.catalogue import described_device
from fxcost.models.presets import preset

WARM_UP = 1.0  # seconds of work, by which the power limit has lowered the clock
STEPS = 5
BF16 = torch.bfloat16


class Prepared(NamedTuple):
    step: Callable[[], object]
    prediction: fxcost.Report | fxcost.Plan


class Outcome(NamedTuple):
    seconds: float
    predicted_seconds: float
    peak: int
    predicted_peak: int
    reserved: int


Builder = Callable[[], Case]
Preparer = Callable[[fxcost.Device], Prepared]


def text(
    name: str, batch: int, length: int, *, padded: bool = False, checkpoints: bool = False, **fields: Any
) -> Builder:
    def build() -> Case:
        import transformers

        config = transformers.AutoConfig.for_model(**(preset(name) or {}) | {"use_cache": False} | fields)
        auto = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(config.model_type, "CausalLM")
        model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).train()
        if checkpoints:
            model.gradient_checkpointing_enable()
        ids = torch.randint(config.vocab_size, (batch, length))
        inputs = {"input_ids": ids, "labels": ids.clone()}
        if padded:
            inputs["attention_mask"] = (torch.arange(length) < length - 7 * torch.arange(batch)[:, None]).long()
        return Case(model, inputs)

    return build


def image(name: str, batch: int, layout: torch.memory_format = torch.contiguous_format) -> Builder:
    def build() -> Case:
        model, inputs = step_models.image(name, batch, 224)(1)
        return Case(model.to(memory_format=layout), inputs | {"x": inputs["x"].to(memory_format=layout)})  # type: ignore[call-overload]

    return build


def llama(batch: int, length: int, layers: int = 8, **options: Any) -> Builder:
    return text("llama-3-8b", batch, length, num_hidden_layers=layers, **options)


def eager(build: Builder, autocast: torch.dtype | None = None) -> Preparer:
    """The model's own Python, against `analyze`."""

    def prepare(device: fxcost.Device) -> Prepared:
        with torch.device(device.kind):
            model, inputs = build()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

        def step() -> None:
            with torch.autocast(device.kind, autocast, enabled=autocast is not None):
                output = model(**inputs)
            getattr(output, "loss", output).backward()
            del output
            optimizer.step()
            optimizer.zero_grad()

        return Prepared(step, fxcost.analyze(model, (), inputs, device=device, autocast=autocast, measurements=None))

    return prepare


def planned(build: Builder, masters: bool = True, **options: Any) -> Preparer:
    """A pipeline of one process, against its plan."""

    def prepare(device: fxcost.Device) -> Prepared:
        with torch.device(device.kind):
            model, inputs = build()
        described = fxcost.Optimizer("adamw", form="fused", master_weights=masters)
        plan = fxcost.plan(model, (), inputs, ranks=1, device=device, optimizer=described, measurements=None, **options)
        pipe = plan.pipeline(model)
        optimizer = torch.optim.AdamW(pipe.parameters(), 1e-5, fused=True)

        def step() -> None:
            pipe.step((), inputs)
            optimizer.step()
            optimizer.zero_grad()

        return Prepared(step, plan)

    return prepare


def _recurrent() -> Case:
    return step_models.recurrent(nn.LSTM, 256, 256, 1024)(1)


_FOUR = {"microbatches": 4}
CASES: dict[str, Preparer] = {
    "llama": eager(llama(1, 8192)),
    "llama-checkpoints": eager(llama(4, 4096, checkpoints=True)),
    "llama-padded": eager(llama(2, 4096, padded=True)),
    "llama-short": eager(llama(1, 256)),
    "mixtral": eager(text("mixtral-8x7b", 1, 4096, num_hidden_layers=2)),
    "qwen3-moe": eager(text("qwen3-30b-a3b", 1, 4096, num_hidden_layers=4)),
    "gpt2": eager(text("gpt2", 16, 1024), BF16),
    "gpt2-fp32": eager(text("gpt2", 8, 1024)),
    "bert": eager(text("bert-base", 64, 512), BF16),
    "t5": eager(text("t5-small", 32, 512), BF16),
    "vit-b": eager(image("vit_base_patch16_224", 256), BF16),
    "swin-t": eager(image("swin_tiny_patch4_window7_224", 256), BF16),
    "convnext-t": eager(image("convnext_tiny", 256, torch.channels_last), BF16),
    "resnet50": eager(image("resnet50", 256), BF16),
    "resnet50-last": eager(image("resnet50", 256, torch.channels_last), BF16),
    "efficientnet-b0": eager(image("efficientnet_b0", 256, torch.channels_last), BF16),
    "lstm": eager(_recurrent),
    "plan": planned(llama(4, 4096, 4), **_FOUR),
    "plan-recomputed": planned(llama(4, 4096, 4), **_FOUR, recompute="full"),
    "plan-experts": planned(text("qwen3-30b-a3b", 4, 4096, num_hidden_layers=4), **_FOUR),
    "plan-fused": planned(llama(4, 4096, 4), **_FOUR, fuse=True),
    "plan-fp8": planned(llama(4, 4096, 4), **_FOUR, fuse=True, fp8="tensorwise"),
    "plan-fp8-rowwise": planned(llama(4, 4096, 4), **_FOUR, fuse=True, fp8="rowwise"),
    "offloaded-activations": planned(
        llama(4, 8192, 4, vocab_size=8192),
        microbatches=2,
        offload="activations",
        recompute="none",
        memory_limit="26GiB",
    ),
    "offloaded-optimizer": planned(llama(4, 4096, 2, vocab_size=8192), microbatches=2, offload="optimizer"),
    "offloaded-weights": planned(llama(4, 4096, 2, vocab_size=8192), microbatches=2, offload="weights"),
}


def held_by_libraries() -> int:
    """What stays allocated between cases, which is cuBLAS's workspaces. A plan counts those under `overhead`."""
    layer = nn.Linear(8, 8, device="cuda")
    layer(layer.weight).sum().backward()
    del layer
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def outcome_of(prepared: Prepared, workspaces: int) -> Outcome:
    step, prediction = prepared
    torch.cuda.empty_cache()
    seconds(step, "cuda")  # it compiles, and makes the optimizer's state
    warm = 0.0
    while warm < WARM_UP:
        warm += seconds(step, "cuda")
    torch.cuda.reset_peak_memory_stats()
    median = statistics.median(seconds(step, "cuda") for _ in range(STEPS))
    peak, reserved = torch.cuda.max_memory_allocated() - workspaces, torch.cuda.max_memory_reserved() - workspaces
    predicted_peak = prediction.peak_memory[0] if isinstance(prediction, fxcost.Plan) else prediction.memory.peak
    return Outcome(median, prediction.step_time, peak, predicted_peak, reserved)


def row(name: str, found: Outcome) -> str:
    return (
        f"{name:<22}{found.seconds * 1e3:>9.1f}{found.predicted_seconds / found.seconds - 1:>+9.1%}"
        f"{found.peak / 2**30:>10.2f}{found.predicted_peak / found.peak - 1:>+9.1%}"
        f"{found.reserved / found.peak - 1:>+10.1%}"
    )


def compare(names: Iterable[str]) -> None:
    device, outcomes = described_device("cuda"), []
    print(f"{torch.cuda.get_device_name()} as {device.name}, torch {torch.__version__}")
    print(f"{'':<22}{'real ms':>9}{'error':>9}{'peak GiB':>10}{'error':>9}{'reserved':>10}")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for name in names:
        workspaces = held_by_libraries()
        outcomes.append(outcome_of(CASES[name](device), workspaces))
        print(row(name, outcomes[-1]), flush=True)
    dist.destroy_process_group()
    in_time = statistics.median(abs(each.predicted_seconds / each.seconds - 1) for each in outcomes)
    in_peak = statistics.median(abs(each.predicted_peak / each.peak - 1) for each in outcomes)
    print(f"{'median error':<31}{in_time:>9.1%}{in_peak:>19.1%}")


def quick() -> None:
    """On the CPU, whose allocator keeps no peak."""
    small = text("gpt2", 2, 16, n_layer=1, vocab_size=64, bos_token_id=0, eos_token_id=0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for prepare in (eager(small), planned(small, masters=False)):
        step, prediction = prepare(described_device("cpu"))
        print(f"{seconds(step, 'cpu'):.4f} s, predicted {prediction.step_time:.4f} s")
    dist.destroy_process_group()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if args.quick:
        quick()
    elif torch.cuda.is_available():
        compare(args.cases or CASES)
    else:
        parser.error("this needs a CUDA device")


if __name__ == "__main__":
    main()
