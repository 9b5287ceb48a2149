"""The code that users write between steps gives the one-process result under every layout, or is refused."""

import copy
import functools

import pytest
import timm.optim
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fxcost.errors import UsageError
from tests.runtime.layouts import FOUR, IDS, LABELS, TWO, Divided, Plain, build, resumed_outcomes, train
from tests.runtime.ranks import on_ranks, whole

# Of the distance that a parameter has moved. Each bf16 gradient is rounded by up to 0.4%, in other places when divided.
TOLERANCES = {torch.float64: 1e-6, torch.bfloat16: 3e-2}


def by_torch_s_norm(run):
    return nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)


def by_the_largest_entry(run):
    return nn.utils.clip_grad_norm_(run.model.parameters(), 0.01, torch.inf, foreach=True)


def by_a_hand_written_norm(run):
    norm = sum(each.grad.norm().item() ** 2 for each in run.model.parameters()) ** 0.5
    for each in run.model.parameters():
        each.grad /= norm
    return norm


def by_a_sum_of_squares(run):
    norm = sum(each.grad.pow(2).sum() for each in run.model.parameters()).sqrt()
    for each in run.model.parameters():
        each.grad.mul_(1 / norm)
    return norm


def by_the_pipeline_s_norm(run):
    return run.clip(1.0, 1) + run.clip(0.1, 2) + run.clip(0.001, torch.inf)


def by_value(run):
    nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
    nn.utils.clip_grad_value_(run.model.parameters(), 0.005, foreach=True)


def writing_to_weights(run):
    for each in run.model.parameters():
        each.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            each.copy_(each * 0.9)


NORMS = (by_torch_s_norm, by_the_largest_entry, by_a_sum_of_squares, by_a_hand_written_norm)


def _steps_with(change, run):
    optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    for _ in range(2):
        run.backward()
        found = change(run)
        optimizer.step()
    return float(0 if found is None else whole(found))


def _clipping_and_writing(layout, run, dtype):
    for change in (*NORMS, by_the_pipeline_s_norm, by_value, writing_to_weights):
        if (change in NORMS and "pipeline" in layout) or (change is by_a_hand_written_norm and layout != "replicas"):
            assert "pipe.clip_grad_norm_" in run.refusal(functools.partial(_steps_with, change, run))
            continue
        plain = Plain(dtype)
        expected = _steps_with(change, plain)
        assert _steps_with(change, run.reset()) == pytest.approx(expected, rel=TOLERANCES[dtype]), change
        assert run.error(plain) < TOLERANCES[dtype], change


def _averaged_by_hand(run, parameters):
    optimizer = torch.optim.SGD(parameters, 0.1)
    averages = [each.detach().clone() for each in parameters]
    with torch.no_grad():
        for _ in range(2):
            torch.enable_grad()(train)(run, [optimizer], 1)
            torch._foreach_lerp_(averages, parameters, 0.25)
            averages = [0.5 * average + 0.5 * each for average, each in zip(averages, parameters, strict=True)]
        for average, each in zip(averages, parameters, strict=True):
            each.copy_(average)


def _averaged_by_torch(run):
    averaged = AveragedModel(run.model)
    for _ in range(2):
        train(run, [torch.optim.SGD(run.model.parameters(), 0.1)], 1)
        averaged.update_parameters(run.model)
    run.model.load_state_dict(averaged.module.state_dict())


def save_pretrained(model):
    return model.state_dict()


def _averaging(layout, run, dtype):
    plain = Plain(dtype)
    _averaged_by_hand(plain, list(plain.model.parameters()))
    _averaged_by_hand(run.reset(), list(run.pipe.parameters()))
    assert run.error(plain) < TOLERANCES[dtype]
    if layout != "replicas":
        assert "pipe.save_weights" in run.refusal(functools.partial(save_pretrained, run.model))
    if "pipeline" in layout:
        for save in (lambda: AveragedModel(run.model), run.model.state_dict):
            assert "pipe.save_weights" in run.refusal(save)
    else:
        _averaged_by_torch(plain)
        _averaged_by_torch(run)
        assert run.error(plain) < TOLERANCES[dtype]


def _scheduled(run, steps, load=None, save=None):
    """Each parameter has a rate of its own, and a decay that follows from its name, its mark and its shape."""
    groups = [
        {"params": [each], "weight_decay": 0.5 * (not hasattr(each, "no_decay")) + 0.1 * each.ndim * ("up" in name)}
        for name, each in run.model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.5)
    rates = [lambda step, at=at: 0.9**at / (1 + step) for at in range(len(groups))]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rates)
    if load:
        scheduler.load_state_dict(run.pipe.load_checkpoint(load, optimizer))
    for _ in range(steps):
        train(run, [optimizer], 1)
        scheduler.step()
    if save:
        run.pipe.save_checkpoint(save, optimizer, extra=scheduler.state_dict())
    return [group["lr"] for group in optimizer.param_groups]


def _facts(named):
    return [(name, each.shape, each.dtype, each.device, hasattr(each, "no_decay")) for name, each in named]


def _ordinary_code(runs, dtype, folder):
    plain = Plain(dtype)
    rates = _scheduled(plain, 4)
    for (layout, run), following in zip(runs.items(), [*runs.values()][1:] + [*runs.values()][:1], strict=True):
        try:
            assert _facts(run.pipe.named_parameters()) == _facts(plain.model.named_parameters())
            assert list(map(id, run.pipe.parameters())) == list(map(id, run.model.parameters()))
            with_values = [name for name, each in run.pipe.named_parameters() if not each.is_meta]
            assert with_values == [name for name, _ in run.pipe.named_parameters(local=True)]
            _averaging(layout, run, dtype)
            _clipping_and_writing(layout, run, dtype)
            _scheduled(run.reset(), 2, save=folder)
            assert _scheduled(following, 2, load=folder) == rates
            assert following.error(plain) < TOLERANCES[dtype]
        except Exception as error:
            error.add_note(f"under {layout}, in {dtype}")
            raise


class Subclass(torch.optim.Adafactor):
    """torch calls the hooks around both steps."""

    def step(self, closure=None):
        return super().step(closure)


def _muon_and_adafactor(model):
    matrices, rest = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    torch.optim.Adafactor(rest)  # from now on, torch wraps the base's step too
    muon = torch.optim.Muon(matrices[1:])
    muon.register_step_post_hook(lambda *_: [each.data.mul_(0.99) for each in matrices[1:]])
    return [muon, Subclass([matrices[0], *rest])]


def _wrapped(model):
    return [timm.optim.Lookahead(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), k=2)]


class Normalising(torch.optim.Optimizer):
    """It takes for granted that every parameter has a gradient."""

    def step(self):
        for group in self.param_groups:
            for name, each in zip(group["param_names"], group["params"], strict=True):
                each.data.sub_(each.grad / float(each.grad.norm()), alpha=0.01 * len(name))


class Noisy(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.add_(torch.randn_like(each))


def _optimizers(runs, folder):
    for make in (_muon_and_adafactor, _wrapped, lambda model: [Normalising(model.named_parameters(), {})]):
        outcomes = resumed_outcomes(make, runs, folder)
        assert max(outcomes.values()) < 1e-6, outcomes
    plain = Plain()
    train(plain, [torch.optim.Adafactor(plain.model.parameters())], 1)
    clipped = Plain()
    train(clipped, [timm.optim.Lamb(clipped.model.parameters(), max_grad_norm=0.1)], 2)
    for layout, run in runs.items():
        torch.optim.Adafactor(run.reset().model.parameters()).step(run.backward)
        assert run.error(plain) < 1e-6, layout
        lamb = timm.optim.Lamb(run.reset().model.parameters(), max_grad_norm=0.1)
        refusal = run.refusal(functools.partial(train, run, [lamb], 2))
        assert (
            "Lamb updates each parameter from others" in refusal if "pipeline" in layout else run.error(clipped) < 1e-6
        )
        if layout != "replicas":
            assert "Noisy draws random numbers" in run.refusal(Noisy(run.model.parameters()).step)
        with pytest.raises(UsageError, match=r"Two optimizers hold 0\.weight"):
            run.pipe.save_checkpoint(folder, [lamb, torch.optim.SGD(run.model.parameters())])


def _made_before_the_pipeline():
    plain = Plain(torch.bfloat16)
    train(plain, [torch.optim.SGD(plain.model.parameters(), 1e-3)], 2)
    model = build(torch.bfloat16)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 1e-3)
    run = Divided("pipeline", torch.bfloat16, model)
    average = copy.deepcopy(model)
    train(run, [optimizer], 2)
    assert run.error(plain) < TOLERANCES[torch.bfloat16]
    assert "pipe.clip_grad_norm_" in run.refusal(lambda: nn.utils.clip_grad_norm_(parameters, 1.0))
    assert "another rank" in run.refusal(lambda: torch.tensor([each.grad.norm() for each in parameters]))
    assert "To average" in run.refusal(
        lambda: torch._foreach_lerp_([*average.requires_grad_(False).parameters()], parameters, 0.5)
    )
    model.load_state_dict(build(torch.bfloat16).state_dict())
    expected = Plain(torch.bfloat16).backward()
    with torch.inference_mode():
        assert run.pipe.evaluate(IDS, target=LABELS) == expected
    assert run.backward() == expected


def _first_stepped_with_a_closure():
    """Before the pipeline has run or listed its parameters. Adagrad has state from the start."""
    plain, run = Plain(), Divided("pipeline")
    for each in (plain, run):
        optimizer = torch.optim.Adagrad(each.model.parameters())
        for _ in range(2):
            optimizer.step(each.backward)
    assert run.error(plain) < TOLERANCES[torch.float64]


def _all(layouts_by_dtype, folder):
    for dtype, layouts in layouts_by_dtype.items():
        runs = {layout: Divided(layout, dtype) for layout in layouts}
        _ordinary_code(runs, dtype, folder)
        if dtype == torch.float64:
            _optimizers(runs, folder)
            if "pipeline" in layouts:
                _first_stepped_with_a_closure()
        elif "pipeline" in layouts:
            _made_before_the_pipeline()


def test_on_two_processes_with_and_without_master_weights(tmp_path):
    layouts = {torch.float64: ["pipeline", "sharded"], torch.bfloat16: ["pipeline", "replicas"]}
    on_ranks(2, _all, layouts, tmp_path, timeout=280)


@pytest.mark.sweep
@pytest.mark.parametrize("processes, layouts", [(2, TWO), (4, FOUR)])
def test_under_every_layout_and_two_at_once(processes, layouts, tmp_path):
    on_ranks(processes, _all, dict.fromkeys(TOLERANCES, layouts), tmp_path, timeout=280)
