"""Each rank's real peak against the plan's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fxcost.records.plan import SCHEDULES
from tests.oracle import Storages, tensors_in
from tests.runtime.ranks import example, make_plan, on_ranks


def real_peak(plan, model, args, kwargs, target, optimizer):
    pipe = plan.pipeline(model)
    parameters = list(pipe.parameters())
    adamw = torch.optim.AdamW(parameters) if optimizer else None
    for _ in range(2):  # the first step traces, and makes the optimizer's state
        model.zero_grad()
        with Storages() as storages:
            state = tensors_in(adamw and list(adamw.state.values()))
            storages.add([*parameters, *pipe.state_dict().values(), *state, *tensors_in((args, kwargs, target))])
            pipe.step(args, kwargs, target=target)
            if adamw:
                adamw.step()
    return storages.peak


def _errors(cases):
    errors = {}
    for name, schedule, options in cases:
        model, args, kwargs, loss = example(name, 16)
        options = {"device": "cpu", "schedule": schedule, "microbatches": 4, "optimizer": None} | options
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
    ]
    check(2, cases)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["resnet", "vit", "unet", "gpt2", "bert", "llama", "t5", "mixtral"])
def test_sweep(name):
    extras = [{}, {"recompute": "full"}, {"optimizer": "adamw"}]
    check(3, [(name, schedule, extras[(at + len(name)) % 3]) for at, schedule in enumerate(SCHEDULES)])


def _logits():
    model, x, y = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 512)), torch.randn(512, 4), torch.randint(512, (512,))
    options = {"loss_fn": nn.CrossEntropyLoss(), "target": y, "microbatches": 8, "schedule": "1f1b", "split": ["1"]}
    return real_peak(make_plan(model, x, **options), model, x, None, y, None)


def test_the_last_stage_does_not_keep_every_micro_batch_of_logits():
    one = 64 * 512 * 4
    assert 2 * one < on_ranks(2, _logits)[1] < 4 * one
