"""Each rank's real peak against the plan's."""

import platform
import re
import resource
import statistics
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxcost
from fxcost.runtime.real_memory import steady_peak_of
from fxcost.runtime.tracing import overruns
from tests.oracle import Storages, tensors_in
from tests.runtime.alone import our_warnings
from tests.runtime.ranks import example, make_plan, mse, on_ranks
from tests.schedules import SCHEDULES

MIXED = fxcost.Optimizer("adamw", master_weights=True)


def real_peak(plan, model, args, kwargs, target, optimizer):
    pipe = plan.pipeline(model)
    parameters = list(pipe.parameters(local=True))
    copies = pipe._holdings.working_copies()
    adamw = torch.optim.AdamW(parameters) if optimizer else None
    for _ in range(2):  # the first step traces, and makes the optimizer's state
        model.zero_grad()
        with Storages() as storages:
            state = tensors_in(adamw and list(adamw.state.values()))
            storages.add(
                [*parameters, *copies, *pipe.state_dict().values(), *state, *tensors_in((args, kwargs, target))]
            )
            pipe.step(args, kwargs, target=target)
            if adamw:
                adamw.step()
    return storages.peak


def _errors(cases):
    errors = {}
    for name, schedule, options in cases:
        model, args, kwargs, loss = example(name, 16)
        options = {"device": "cpu", "schedule": schedule, "microbatches": 4, "optimizer": None} | options
        options["exact"] = name != "resnet"  # its batch norms see one micro-batch
        if options["optimizer"] is MIXED:
            model.bfloat16()
        plan = make_plan(model, args, kwargs, **loss, **options)
        real = real_peak(plan, model, args, kwargs, loss.get("target"), options["optimizer"])
        errors[name, schedule, str(options)] = plan.peak_memory[dist.get_rank()] / real - 1
    return errors


def check(processes, cases):
    errors = on_ranks(processes, _errors, cases, timeout=280)
    assert not {key: round(error, 3) for own in errors for key, error in own.items() if abs(error) > 0.05}


def test_real_peaks_are_within_five_percent():
    cases = [
        ("gpt2", "1f1b", {"optimizer": "adamw"}),
        ("unet", "gpipe", {"recompute": "full"}),
        ("vit", "zbv", {}),
        ("llama", "interleaved", {"autocast": "bf16"}),
        ("llama", "zb-h1", {"optimizer": MIXED}),
        ("gpt2", "1f1b", {"optimizer": MIXED}),
    ]
    check(2, cases)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["resnet", "vit", "unet", "gpt2", "bert", "llama", "t5", "mixtral"])
def test_sweep(name):
    extras = [{}, {"recompute": "full"}, {"optimizer": "adamw"}]
    check(3, [(name, schedule, extras[(at + len(name)) % 3]) for at, schedule in enumerate(SCHEDULES)])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_sweep_with_master_weights(name):
    check(2, [(name, schedule, {"optimizer": MIXED}) for schedule in SCHEDULES])


def _heavy_weights():
    """SGD adds nothing, so the peak is in backward, among the gradients."""
    errors, (x, y) = [], torch.randn(2, 8, 256).bfloat16()
    options = {"loss_fn": nn.MSELoss(), "target": y, "device": "cpu"}
    options["optimizer"] = fxcost.Optimizer("sgd", master_weights=True)
    for schedule, microbatches in [("1f1b", 1), ("1f1b", 4), ("zb-h1", 1), ("zb-h1", 4)]:
        model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)).bfloat16()
        plan = make_plan(model, x, **options, schedule=schedule, microbatches=microbatches)
        real = real_peak(plan, model, x, None, y, None)
        errors.append(plan.peak_memory[0] / real - 1)
        if (schedule, microbatches) == ("1f1b", 1):
            errors.append(plan.report.memory.peak / real - 1)
    return errors


def test_the_fp32_sums_of_master_weights_are_in_the_plan_and_the_report():
    errors = on_ranks(1, _heavy_weights)[0]
    assert max(map(abs, errors)) < 0.02, errors


def _logits():
    model, x, y = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 512)), torch.randn(512, 4), torch.randint(512, (512,))
    options = {"loss_fn": nn.CrossEntropyLoss(), "target": y, "microbatches": 8, "schedule": "1f1b", "split": ["1"]}
    return real_peak(make_plan(model, x, **options), model, x, None, y, None)


def _pages_mapped_by_a_later_step():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Linear(4096, 4)) for _ in range(2)))
    x = torch.randn(4096, 4)
    options = {"device": "cpu", "schedule": "gpipe", "microbatches": 8, "loss_fn": mse, "target": x}
    plan = make_plan(model, x, **options)
    pipe, counts = plan.pipeline(model, loss_fn=mse), []
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        pipe.step(x, target=x)
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median(counts[2:]) * resource.getpagesize() / plan.peak_memory[0]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep what is freed")
def test_a_step_on_a_cpu_does_not_map_its_activations_again():
    assert on_ranks(1, _pages_mapped_by_a_later_step)[0] < 0.25


def test_the_last_stage_does_not_keep_every_micro_batch_of_logits():
    one = 64 * 512 * 4
    assert 2 * one < on_ranks(2, _logits)[1] < 4 * one


class Attention(nn.Module):
    """It keeps its matrix of scores, so its memory grows with the square of the length."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        return x + (queries @ keys.mT).softmax(-1) @ values


def _errors_of_warnings(cases):
    errors = []
    for options in cases:
        model = nn.Sequential(*(Attention() for _ in range(4)))
        short, long = torch.randn(8, 32, 16), torch.randn(16, 160, 16)
        settings = {"device": "cpu", "microbatches": 2, "optimizer": None, "loss_fn": mse, "target": short}
        pipe = make_plan(model, short, **settings | options).pipeline(model)
        with mock.patch.object(overruns, "format_bytes", str), our_warnings() as warned:
            pipe.step(long, target=long)
        told = int(re.search(r"needs about (\d+)", " ".join(warned))[1])

        def step(pipe=pipe, model=model, long=long):
            model.zero_grad()
            pipe.step(long, target=long)

        errors.append(told / steady_peak_of(step, [*pipe.parameters(local=True), long], torch.device("cpu")) - 1)
    return errors


@pytest.mark.parametrize(
    "cases",
    [
        [{"schedule": "1f1b"}, {"data_parallel": 2, "shard": "full"}],
        pytest.param(
            [
                {"schedule": "gpipe", "recompute": "full"},
                {"schedule": "zbv"},
                {"schedule": "interleaved"},
                {"data_parallel": 2, "shard": "state"},
            ],
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_the_warning_of_a_longer_batch_tells_its_real_peak(cases):
    errors = on_ranks(2, _errors_of_warnings, cases)
    assert max(abs(error) for own in errors for error in own) < 0.05
