"""Training on a device that is not the CPU, in a group that is as strict as NCCL's. The truth is an eager run."""

import copy
import datetime
import functools
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxcost
from fxcost.kernels import reductions
from fxcost.runtime.files import weight_files
from fxcost.runtime.processes.devices import process_device
from tests.runtime import layouts
from tests.runtime.layouts import Divided, Plain
from tests.runtime.ranks import assert_same_gradients, check_cases, example, make_plan, mse, on_ranks, unsplit
from tests.second_device import BACKEND, device, unbatched_peers, waits

X, Y = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(1))
MESHES = {
    2: [{}, {"data_parallel": 2}, {"data_parallel": 2, "shard": "full"}, {"tensor_parallel": 2}],
    4: [
        {"data_parallel": 2, "shard": "state"},
        {"data_parallel": 4, "shard": "full", "shard_group": 2},
        {"tensor_parallel": 2},
        {"data_parallel": 2, "shard": "full", "tensor_parallel": 2},
    ],
}


def _steady_steps(meshes):
    """With the batch on the host, as a loader gives it."""
    for mesh in meshes:
        model, args, kwargs, _ = example("llama", batch=4)
        records = [
            make_plan(model, args, kwargs, microbatches=1 if mesh else 2, **mesh)._record
            if dist.get_rank() == 0
            else None
        ]
        dist.broadcast_object_list(records)
        reference, _ = unsplit(model, args, kwargs)
        pipe = fxcost.Plan(*records).pipeline(model)
        optimizer = torch.optim.AdamW(pipe.parameters())
        pipe.step(args, kwargs)
        assert_same_gradients(pipe, reference)
        optimizer.step()
        with waits() as places:
            optimizer.zero_grad()
            loss = pipe.step(args, kwargs)
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
        assert loss.device == device()
        assert len(places) <= 1, (mesh, places)


def _files(folder, names, dtype=torch.float64, tolerance=1e-9):
    """Each layout loads the weights that the one before has saved, and resumes from its checkpoint."""
    plain = Plain(dtype)
    expected = torch.optim.AdamW(plain.model.parameters())
    for at, layout in enumerate(names):
        with fxcost.MetaTensorMode():
            blank = layouts.build(dtype)
        run = Divided(layout, dtype, blank, weights=folder / "weights") if at else Divided(layout, dtype)
        optimizer = torch.optim.AdamW(run.model.parameters())
        if at:
            assert dtype != torch.float64 or run.error(plain) < tolerance
            assert run.pipe.load_checkpoint(folder / "checkpoint", optimizer) == at
        for each, own in ((run, optimizer), (plain, expected)):
            each.backward()
            each.clip(0.1, 2)
            own.step()
        assert run.error(plain) < tolerance, layout
        run.pipe.save_checkpoint(folder / "checkpoint", optimizer, extra=at + 1)
        unbatched_peers.clear()
        allocator = torch.get_device_module(process_device())
        held = allocator.memory_allocated()
        allocator.reset_peak_memory_stats()
        run.pipe.save_weights(folder / "weights")
        assert (unbatched_peers, allocator.max_memory_allocated()) == (set(), held)


def _to_be_scripted(x):
    return x + torch.arange(8, device=x.device) + torch.ones(8).to(x.device)


@functools.cache
def _scripted():
    return torch.jit.script(_to_be_scripted)


class Asking(nn.Module):
    """Each layer's input goes through `function(self, x)`, so that every rank runs it."""

    def __init__(self, function):
        super().__init__()
        self.layers, self.function = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), function
        self.register_buffer("limit", torch.arange(8.0))

    def forward(self, x):
        for layer in self.layers:
            x = layer(self.function(self, x)).tanh()
        return x


class Crossing(nn.Module):
    """A tensor of integers, and one that stays on the host, are made before the cut and read after it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.plain = torch.rand(8)

    def forward(self, x):
        x = self.layers[0](x)
        signs, on_host = x.sign().to(torch.int16), x.detach().cpu()
        constant = torch.from_numpy(numpy.arange(8, dtype="float32"))
        return self.layers[1](x) * signs + (on_host * constant * self.plain).to(x.device)


WAYS_TO_ASK = {
    "a value": lambda self, x: x * 2 if (self.layers[0].weight.abs().sum() + self.limit * x.size(1)).max() > 0 else x,
    "a value of the batch": lambda self, x: x * 2 if (x.abs() + self.limit).min() >= 0 else x,
    "a parameter's device": lambda self, x: x + torch.ones(8, device=next(self.parameters()).device),
    "the device's type": lambda self, x: x + torch.ones(8, device=x.device.type),
    "type()": lambda self, x: x + torch.arange(8).type(x.type()),
    "TorchScript": lambda self, x: _scripted()(x),
    "vmap": lambda self, x: x + torch.vmap(lambda one: one + torch.ones(2, device=one.device))(self.limit).sum(1),
    "get_device()": lambda self, x: x if x.get_device() < 0 else x + torch.zeros(8, device=x.get_device()),
}


def _models_built_on_the_cpu():
    for name, model in {"crossing": Crossing(), **{way: Asking(each) for way, each in WAYS_TO_ASK.items()}}.items():
        try:
            reference, _ = unsplit(model, X, None, mse, Y)
            plan = make_plan(model, X, loss_fn=mse, target=Y, split=["layers.1"], microbatches=2, schedule="1f1b")
            pipe = plan.pipeline(model)
            pipe.step(X, target=Y)
            assert_same_gradients(pipe, reference)
        except Exception as error:
            error.add_note(f"with {name}")
            raise


def _graphs_that_move():
    """Traced on either device, a graph runs on the other. Only the text "cpu" cannot be told from a choice."""
    for name, function in WAYS_TO_ASK.items():
        model = Asking(function)
        moves = [(device(), "cpu")] if name == "the device's type" else [(device(), "cpu"), ("cpu", device())]
        for traced, runs in moves:
            graph = fxcost.trace(copy.deepcopy(model).to(traced), X.to(traced))
            torch.testing.assert_close(graph.to(runs)(X.to(runs)).cpu(), model(X), msg=name)


def _random_numbers(folder):
    """Dropout resumes with the same masks, also where it is recomputed, and leaves the device's generator alone."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8))
    options = {"loss_fn": mse, "target": Y, "split": ["2"], "microbatches": 2, "schedule": "1f1b"}
    gradients = []
    for recompute in ("none", "full"):
        pipe = make_plan(model, X, recompute=recompute, **options).pipeline(copy.deepcopy(model))
        optimizer = torch.optim.SGD(pipe.parameters())
        if gradients:
            pipe.load_checkpoint(folder, optimizer)
        else:
            pipe.step(X, target=Y)
            pipe.save_checkpoint(folder, optimizer)
            optimizer.zero_grad()
        before = torch.second.get_rng_state()
        pipe.step(X, target=Y)
        assert torch.equal(before, torch.second.get_rng_state())
        gradients.append([*(each.grad for each in pipe.parameters(local=True)), torch.rand(3, device=device())])
    torch.testing.assert_close(*gradients)


def _clipping_without_a_compiler():
    def launch(_):
        raise AssertionError("Triton would be asked, which needs a C compiler")

    run, plain = Divided("replicas"), Plain()
    run.backward()
    plain.backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "backend", launch)
        torch.testing.assert_close(run.clip(1.0).cpu(), plain.clip(1.0, 2).float())


def _on_two(folder):
    _steady_steps(MESHES[2][:1])
    _files(folder, layouts.TWO)
    _models_built_on_the_cpu()
    _graphs_that_move()
    _random_numbers(folder / "random")
    _clipping_without_a_compiler()


def test_on_two_processes(tmp_path):
    on_ranks(2, _on_two, tmp_path, second_device=True)


def _on_four(folder):
    check_cases([("tiny-tied", "1f1b", None, MESHES[4][1])])
    _files(folder, layouts.FOUR)


@pytest.mark.sweep
def test_on_four_processes(tmp_path):
    on_ranks(4, _on_four, tmp_path, second_device=True)


@pytest.mark.sweep
@pytest.mark.parametrize("processes", MESHES)
def test_a_steady_step_of_a_llama_waits_once_on_every_mesh(processes):
    on_ranks(processes, _steady_steps, MESHES[processes], second_device=True)


@pytest.mark.sweep
def test_files_with_master_weights(tmp_path):
    on_ranks(2, _files, tmp_path, list(layouts.TWO), torch.bfloat16, 0.1, second_device=True)


def _slow_download(folder):
    run = Divided("pipeline")
    run.pipe.save_weights(folder / "weights")
    rank, locate = dist.get_rank(), weight_files.locate
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, f"file://{folder}/store", datetime.timedelta(seconds=5), 2, rank)
    weight_files.locate = lambda name: time.sleep(7 * rank) or locate(name)
    assert Divided("pipeline", weights=folder / "weights").backward().isfinite()


@pytest.mark.sweep
def test_a_download_may_outlast_the_groups_timeout(tmp_path):
    on_ranks(2, _slow_download, tmp_path, second_device=True)


def _autocast(counts_waits=True):
    """The truth is an eager run on the same device, under the same autocast."""
    own = process_device()
    for dtype, mesh in (
        (torch.bfloat16, {"recompute": "full"}),
        (torch.float16, MESHES[2][2]),
        (torch.float16, MESHES[2][3]),
    ):
        model, args, kwargs, _ = example("llama", batch=4)
        reference = copy.deepcopy(model).to(own)
        with torch.autocast(own.type, dtype):
            loss = reference(**{name: each.to(own) for name, each in kwargs.items()}).loss
        (128 * loss).backward()
        pipe = make_plan(model, args, kwargs, autocast=dtype, microbatches=2, **mesh).pipeline(model)
        scaler, optimizer = torch.amp.GradScaler(own.type, 128.0), torch.optim.SGD(pipe.parameters())
        pipe.step(args, kwargs, scaler=scaler)
        assert_same_gradients(pipe, reference.cpu(), tolerance=8 * torch.finfo(dtype).eps)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 128
        if counts_waits:
            with waits() as places:
                pipe.step(args, kwargs, scaler=scaler)
            assert len(places) == 1


@pytest.mark.sweep
def test_autocast_with_a_scaler():
    on_ranks(2, _autocast, second_device=True)


def _meetings_and_passes():
    """Batch norm over replicas with batches of their own; and a user's pass, after which the graph is traced again."""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
    reference, _ = unsplit(model, X, None, mse, Y)
    pipe = make_plan(model, X, loss_fn=mse, target=Y, data_parallel=2).pipeline(model, local_batches=True)
    pipe.step(X.chunk(2)[pipe.replica], target=Y.chunk(2)[pipe.replica])
    assert_same_gradients(pipe, reference)
    torch.testing.assert_close(model[1].running_var.cpu(), reference[1].running_var)

    def eliminate_dead_code(graph_module):
        graph_module.graph.eliminate_dead_code()
        graph_module.recompile()

    for model in (Crossing(), *map(Asking, WAYS_TO_ASK.values())):
        reference, _ = unsplit(model, X, None, mse, Y)
        options = {"split": ["layers.1"], "microbatches": 2, "schedule": "1f1b", "passes": [eliminate_dead_code]}
        pipe = make_plan(model, X, loss_fn=mse, target=Y, **options).pipeline(model)
        pipe.step(X, target=Y)
        assert_same_gradients(pipe, reference)


@pytest.mark.sweep
def test_meetings_and_passes():
    on_ranks(2, _meetings_and_passes, second_device=True)
