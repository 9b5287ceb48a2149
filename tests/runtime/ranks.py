"""Running a check on several processes, and comparing a pipeline with the unsplit model there."""

import copy
import functools
import math
import multiprocessing
import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import fxcost
from fxcost.runtime.processes.launch import run_locally
from tests import zoo
from tests.runtime import tiny
from tests.schedules import LOOPED, V_SHAPED
from tests.second_device import BACKEND, install

# Processes fork from a server that has done the slow imports once.
multiprocessing.set_forkserver_preload(["tests.runtime.preload"])
on_either_device = pytest.mark.parametrize(
    "second_device", [pytest.param(False, id="cpu"), pytest.param(True, id="second device", marks=pytest.mark.sweep)]
)


def on_ranks(processes, function, *args, timeout=120, second_device=False, **options):
    """With `second_device`, pipelines train on the device of `tests/second_device`, and not on the CPU."""
    if second_device:
        options |= {"backend": BACKEND, "prepare": install}
    return run_locally(_quietly, processes, function, args, timeout=timeout, start_method="forkserver", **options)


def on_gpus(processes, function, *args, timeout=150):
    """Over NCCL, on however many GPUs there are. A process that has used CUDA cannot fork, so these start afresh."""
    options = {"backend": "nccl", "prepare": functools.partial(_take_a_gpu, processes), "timeout": timeout}
    return run_locally(_quietly, processes, function, args, **options)


def _take_a_gpu(processes):
    """NCCL lets two ranks share a GPU only if it takes them for two machines. They then talk over loopback."""
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if gpus < processes:
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket", "LOCAL_RANK": str(rank % gpus)}
    torch.cuda.set_device(rank % gpus)
    torch.backends.cudnn.allow_tf32 = False  # the truth is a CPU's


def _quietly(function, args):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    return function(*args)


def make_plan(model, args=(), kwargs=None, **options):
    """For an H100, so that every run also has to find its cuts in another device's trace."""
    if "ranks" not in options:
        degrees = (options.get(f"{axis}_parallel", 1) for axis in ("data", "context", "tensor"))
        options["ranks"] = dist.get_world_size() // math.prod(degrees)
    return fxcost.plan(model, args, kwargs, **{"device": "h100", "measurements": None} | options)


def mse(output, target):
    return torch.nn.functional.mse_loss(output, target)


def example(name, batch=8, dropout=0.0):
    """The model, its inputs, and the options that give it a loss. Language models ignore unequal numbers of labels."""
    model, args, kwargs = tiny.build(name, batch) if name in tiny.MODELS else zoo.build(name, batch, dropout)
    if "labels" in kwargs:
        kwargs["labels"][0, 3:], kwargs["labels"][-1, :5] = -100, -100
        return model, args, kwargs, {}
    generator = torch.Generator().manual_seed(1)
    if name == "unet":
        return model, args, kwargs, {"loss_fn": mse, "target": torch.randn(args[0].shape, generator=generator)}
    target = torch.randint(10, (batch,), generator=generator)
    return model, args, kwargs, {"loss_fn": torch.nn.CrossEntropyLoss(), "target": target}


def unsplit(model, args=(), kwargs=None, loss_fn=None, target=None, parts=1, autocast=None):
    """A copy of the model after one backward, and its loss. `parts` averages over that many micro-batches."""
    model, batch, total = copy.deepcopy(model), (args if isinstance(args, tuple) else (args,), kwargs or {}, target), 0
    size = fxcost.get_batch_size(batch) // parts
    for part in range(parts):
        args, kwargs, target = fxcost.get_micro_batch(batch, part * size, size) if parts > 1 else batch
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            output = model(*args, **kwargs)
            loss = loss_fn(output, target) if loss_fn else getattr(output, "loss", output)
        loss = (loss[0] / loss[1] if isinstance(loss, tuple) else loss) / parts
        loss.backward()
        total += loss.detach()
    return model, total


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(pipe, reference, times=1, tolerance=1e-4):
    """Each is compared with the largest entry of its own, or with a thousandth of the model's where it vanishes."""
    expected = dict(reference.named_parameters())
    largest = max(float(p.grad.abs().max()) for p in expected.values() if p.grad is not None)
    for name, parameter in pipe.named_parameters(local=True):
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), name
        if wanted is not None:
            error = float((whole(parameter.grad).cpu() - times * wanted).abs().max())
            assert error <= times * tolerance * max(float(wanted.abs().max()), 1e-2 * largest), (name, error)
    names = [None] * dist.get_world_size()
    dist.all_gather_object(names, [name for name, _ in pipe.named_parameters(local=True)])
    assert {name for own in names for name in own} == expected.keys()


def random_cuts(model, args, kwargs, stages, seed, size):
    """The names of ops at which stages can start, anywhere in the graph."""
    from fxcost.capture.graph_tapes import graph_of
    from fxcost.capture.model_tapes import record
    from fxcost.costs.counts.backward import seeds_of
    from fxcost.ir.signatures import Backend
    from fxcost.stages.dataflow import Dataflow

    tape = record(model, *fxcost.get_micro_batch((args, kwargs), 0, size), backend=Backend("cuda", (9, 0)))
    graph_of(tape)
    flow = Dataflow(tape, seeds_of(tape))
    valid = [at for at in range(1, len(flow.ops)) if flow.valid[at] and flow.ops[at].name not in tape.modules]
    return [flow.ops[at].name for at in sorted(random.Random(seed).sample(valid, stages - 1))]


def check_case(name, schedule, seed=None, **options):
    """Two accumulated steps of a zoo model against the unsplit one. With a `seed`, the cuts are random."""
    model, args, kwargs, loss = example(name)
    replicas = options.get("data_parallel", 1)
    per_rank = 2 if schedule in LOOPED + V_SHAPED else 1
    stages = dist.get_world_size() // replicas // options.get("tensor_parallel", 1) * per_rank
    records = [None]
    if dist.get_rank() == 0:  # the others would only take its cores
        split = "auto" if seed is None or stages == 1 else random_cuts(model, args, kwargs, stages, seed, 2)
        options |= {"schedule": schedule, "microbatches": 4 // replicas, "stages_per_rank": per_rank, "split": split}
        options |= {"exact": name != "resnet"}
        records = [make_plan(model, args, kwargs, **loss, **options)._record]
    dist.broadcast_object_list(records)
    reference, expected = unsplit(model, args, kwargs, **loss, parts=4 if name == "resnet" else 1)
    pipe = fxcost.Plan(*records).pipeline(model, loss_fn=loss.get("loss_fn"))
    for times in (1, 2):
        found = pipe.step(args, kwargs, target=loss.get("target"))
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-6)
        assert_same_gradients(pipe, reference, times)


def shared_plan(model, inputs, **options):
    """Made by one process, since the others would only take its cores."""
    records = [make_plan(model, kwargs=inputs, **options)._record if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(records)
    return fxcost.Plan(*records)


def check_training(model, inputs, steps=3, **options):
    """Steps with clipping and momentum, against the eager model's. It returns the plan, its pipeline and that model."""
    reference = copy.deepcopy(model)
    plan = shared_plan(model, inputs, **options)
    loss_fn, target = options.get("loss_fn"), options.get("target")
    pipe = plan.pipeline(model, loss_fn=loss_fn)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.2, momentum=0.5) for each in (pipe, reference))
    for _ in range(steps):
        ours.zero_grad()
        theirs.zero_grad()
        output = reference(**inputs)
        expected = loss_fn(output, target) if loss_fn else getattr(output, "loss", output)
        expected.backward()
        torch.testing.assert_close(pipe.step((), inputs, target=target).cpu(), expected, rtol=1e-5, atol=1e-6)
        assert_same_gradients(pipe, reference)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5).cpu(), norm, rtol=1e-4, atol=1e-6)
        ours.step()
        theirs.step()
    return plan, pipe, reference


def check_cases(cases):
    for name, schedule, seed, options in cases:
        try:
            check_case(name, schedule, seed, **options)
        except Exception as error:
            error.add_note(f"in {name}, {schedule}, seed {seed}, {options}")
            raise
    return len(cases)
