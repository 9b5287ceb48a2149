"""What works without sharding works with it: optimizers, masters, meta models, checkpoints, errors, short batches."""

import copy
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

import fxcost
from fxcost.errors import FxcostError, PlanError, UsageError
from fxcost.runtime.files import checkpoint_files
from fxcost.runtime.real_memory import peak_of
from tests.runtime.ranks import assert_same_gradients, make_plan, on_ranks, unsplit, whole

FULL, STATE = ({"data_parallel": 2, "shard": kind} for kind in ("full", "state"))
TENSOR = {"tensor_parallel": 2}
ON_TWO = [FULL, STATE | {"schedule": "zb-h1"}, TENSOR]
ON_FOUR = [FULL | {"schedule": "zbv"}, FULL | {"data_parallel": 4, "shard_group": 2}, TENSOR | STATE, TENSOR]
MIXED = fxcost.Optimizer("adamw", master_weights=True)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = dropout

    def forward(self, x):
        inner = nn.functional.dropout(self.up(self.norm(x)).relu_(), self.dropout, self.training)
        return x + nn.functional.dropout(self.down(inner), self.dropout, self.training)


class Net(nn.Module):
    """It has a tie, a scalar, and first axes that no group divides."""

    def __init__(self, width=6, depth=4, dropout=0.0):
        super().__init__()
        self.embed, self.scale = nn.Embedding(11, width), nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.gate, self.head = nn.Linear(width, 1), nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.gate(x).sigmoid())


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def batch(samples=8, length=4, seed=0):
    ids, labels = torch.randint(11, (2, samples, length), generator=torch.Generator().manual_seed(seed))
    labels[0, 1:] = -100
    return ids, labels


def build(**sizes):
    torch.manual_seed(0)
    return Net(**sizes)


def plan_for(model, options, loss=loss_fn, **more):
    ids, labels = batch()
    options = {
        "schedule": "1f1b",
        "split": "blocks",
        "microbatches": 8 // options.get("data_parallel", 1) // 2,
    } | options
    if options["schedule"] == "zbv":
        options["stages_per_rank"] = 2
    return make_plan(model, ids, loss_fn=loss, target=labels, **options | more)


def each_case(check, cases, *args):
    for options in cases:
        try:
            check(options, *args)
        except Exception as error:
            error.add_note(f"in {check.__name__}, {options}")
            raise


def train(pipe, optimizer, seeds):
    for seed in seeds:
        ids, labels = batch(seed=seed)
        pipe.step(ids, target=labels)
        norm = pipe.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()
    return norm


def train_plainly(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    for seed in range(steps):
        ids, labels = batch(seed=seed)
        loss_fn(model(ids), labels).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return norm


def started(options):
    model = build()
    pipe = plan_for(model, options).pipeline(model)
    return pipe, torch.optim.AdamW(pipe.parameters(), 0.01, eps=1e-4)


def assert_same_weights(pipe, model):
    for name, tensor in pipe.state_dict().items():
        torch.testing.assert_close(whole(tensor), model.state_dict()[name], rtol=1e-4, atol=1e-5)


def _resumes_under_each_mesh_in_turn(cases, folder, done):
    for step, options in enumerate(cases, done):
        (pipe, optimizer), reference = started(options), build()
        if step:
            pipe.load_checkpoint(folder, optimizer)
        torch.testing.assert_close(train(pipe, optimizer, [step]), train_plainly(reference, step + 1))
        assert_same_weights(pipe, reference)
        pipe.save_checkpoint(folder, optimizer)


@pytest.mark.parametrize("on_four", [[], pytest.param([*ON_FOUR, TENSOR | FULL], marks=pytest.mark.sweep)])
def test_clipped_training_resumes_under_each_mesh_in_turn(tmp_path, on_four):
    on_ranks(2, _resumes_under_each_mesh_in_turn, [{}, *ON_TWO], tmp_path, 0)
    if on_four:
        on_ranks(4, _resumes_under_each_mesh_in_turn, on_four, tmp_path, 4, timeout=300)
    loaded, reference = build(), build()
    train_plainly(reference, 4 + len(on_four))
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def _killed_while_saving(folder):
    pipe, optimizer = started(FULL)
    train(pipe, optimizer, [0])
    pipe.save_checkpoint(folder, optimizer)
    train(pipe, optimizer, [1])
    if dist.get_rank() == 1:
        checkpoint_files._Writer.write_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    pipe.save_checkpoint(folder, optimizer)


def test_a_killed_rank_loses_nothing_that_was_checkpointed(tmp_path):
    with pytest.raises(FxcostError, match="Rank"):
        on_ranks(2, _killed_while_saving, tmp_path)
    on_ranks(2, _resumes_under_each_mesh_in_turn, [STATE], tmp_path, 1)


def _other_batches_modes_and_errors(options):
    model, reference = build(), build()
    pipe = plan_for(model, options).pipeline(model)
    assert all(isinstance(parameter, DTensor) for parameter in pipe.parameters(local=True))
    with torch.inference_mode():
        torch.testing.assert_close(
            pipe.evaluate(batch()[0], target=batch()[1]), loss_fn(reference(batch()[0]), batch()[1])
        )
    ids, labels = batch()
    ids[-1, 0] = 11  # in the last replica alone
    with pytest.raises(IndexError):
        pipe.step(ids, target=labels)
    for samples, length, frozen in [(8, 4, False), (3, 5, False), (1, 6, True)]:
        ids, labels = batch(samples, length)
        for each in (model, reference):
            each.blocks[1].requires_grad_(not frozen)
        model.zero_grad()
        expected, loss = unsplit(reference, ids, loss_fn=loss_fn, target=labels)
        torch.testing.assert_close(pipe.step(ids, target=labels), loss)
        assert_same_gradients(pipe, expected)
    with pytest.raises(UsageError, match="already sharded"):
        plan_for(reference, options).pipeline(model)


def _master_weights(options):
    model, (ids, labels) = build(width=16).bfloat16(), batch()
    model.blocks[0].up.requires_grad_(False)
    expected, _ = unsplit(copy.deepcopy(model).float(), ids, loss_fn=loss_fn, target=labels)
    pipe = plan_for(model, options, optimizer=MIXED).pipeline(model)
    first = pipe.step(ids, target=labels)
    assert all(
        each.dtype == (torch.float32 if each.requires_grad else torch.bfloat16) for each in pipe.parameters(local=True)
    )
    pairs = [
        (whole(p.grad), expected.get_parameter(name).grad)
        for name, p in pipe.named_parameters(local=True)
        if p.requires_grad
    ]
    ours, theirs = (torch.cat([grad.flatten() for grad in grads]) for grads in zip(*pairs, strict=True))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    torch.optim.SGD(pipe.parameters(), 0.01).step()
    assert pipe.evaluate(ids, target=labels) < first


def initialise(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter)


def _meta_models(options, file):
    with fxcost.MetaTensorMode():
        models = Net(), Net(), Net()
    assert_same_weights(plan_for(models[0], options).pipeline(models[0], weights=file), build())
    torch.manual_seed(1)
    replicated = plan_for(models[1], {"data_parallel": dist.get_world_size()})
    torch.manual_seed(1)
    replicated.pipeline(models[1], weights=initialise)
    plan = plan_for(models[2], options)
    with pytest.raises(FxcostError, match="meta device"):
        plan.pipeline(models[2])
    torch.manual_seed(1)
    assert_same_weights(plan.pipeline(models[2], weights=initialise), models[1])


def _everything(cases, file):
    each_case(_other_batches_modes_and_errors, cases)
    each_case(_master_weights, cases)
    each_case(_meta_models, cases, file)


@pytest.mark.parametrize(("processes", "cases"), [(2, ON_TWO), pytest.param(4, ON_FOUR, marks=pytest.mark.sweep)])
def test_other_batches_errors_master_weights_and_meta_models(tmp_path, processes, cases):
    save_file({name: tensor.clone() for name, tensor in build().state_dict().items()}, tmp_path / "net.safetensors")
    on_ranks(processes, _everything, cases, tmp_path / "net.safetensors")


def _filling_and_dropout():
    with fxcost.MetaTensorMode():
        model = Net(width=64, depth=16)
    total, plan = sum(each.nbytes for each in model.parameters()), plan_for(model, FULL)
    assert total / 2 < peak_of(lambda: plan.pipeline(model, weights=initialise), [], torch.device("cpu")) < 0.7 * total

    model, (ids, labels) = build(width=16, dropout=0.5), batch()
    pipe = plan_for(model, TENSOR).pipeline(model)
    torch.manual_seed(dist.get_rank())
    pipe.step(ids[:1, :1], target=labels[:1, :1])
    for parameter in (each for each in pipe.parameters(local=True) if each.placements[0].is_replicate()):
        grads = [None, None]
        dist.all_gather_object(grads, parameter.grad.to_local())
        assert torch.equal(*grads)


def test_no_process_holds_the_whole_model_and_a_tensor_group_draws_alike():
    on_ranks(2, _filling_and_dropout)


class Detours(Net):
    """It runs its first block again at the end, and a replica whose first token is even skips the third."""

    def forward(self, ids):
        x = self.embed(ids)
        for at in (0, 1, 3, 0) if ids[0, 0] % 2 == 0 else (0, 1, 2, 3, 0):
            x = self.blocks[at](x)
        return self.head(x)


def _detours_and_mistakes():
    ids, labels = batch(2)
    ids[:, 0], labels[0] = torch.tensor([1, 2]), labels[1]
    for schedule in ("1f1b", "zb-h1"):
        model = Detours()
        model.embed.sparse, model.head.weight = True, nn.Parameter(torch.randn(11, 6))
        expected, _ = unsplit(model, ids, loss_fn=loss_fn, target=labels, parts=2)
        expected.embed.weight.grad = expected.embed.weight.grad.to_dense()
        too_early = torch.optim.SGD(model.parameters())
        options = {"loss_fn": loss_fn, "target": labels, "schedule": schedule, **FULL}
        other = Detours()
        of_the_whole_batch, _ = unsplit(other, ids, loss_fn=loss_fn, target=labels)
        pipe = make_plan(other, ids, **options).pipeline(other)
        pipe.step(ids, target=labels)
        assert_same_gradients(pipe, of_the_whole_batch)
        pipe = make_plan(model, ids, exact=False, **options).pipeline(model)
        pipe.step(ids, target=labels)
        assert_same_gradients(pipe, expected)
    with pytest.raises(UsageError, match="before it was sharded"):
        too_early.step()
    model = build()
    with pytest.raises(PlanError, match="different plans"):
        plan_for(model, [FULL, STATE][dist.get_rank()]).pipeline(model)
    stages = plan_for(model, TENSOR).split(model)
    torch.testing.assert_close(stages[0](batch(2)[0]), model(batch(2)[0]))


def test_replicas_that_take_different_paths_and_mistakes_that_every_rank_reports():
    on_ranks(2, _detours_and_mistakes)


def _sums_started_when_backward_reaches_the_embedding():
    model, (ids, labels), started = build(), batch(), []

    class Watched(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            started.append([call.args[0].numel() for call in all_reduce.call_args_list if call.kwargs.get("async_op")])
            return grad

    model.embed.register_forward_hook(lambda module, args, output: Watched.apply(output))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        plan_for(model, {"data_parallel": 2}).pipeline(model).step(ids, target=labels)
    return started[-2:], [each.numel() for each in model.parameters() if each is not model.embed.weight]


def test_plain_replicas_sum_gradients_during_the_last_backward():
    for (first, last), sizes in on_ranks(2, _sums_started_when_backward_reaches_the_embedding):
        waiting = sum(sizes) - sum(last)  # in the bucket that is still open
        assert not first and 0 <= waiting <= sum(sizes) / 16 and len(last) < len(sizes) / 2


def masked_mean(logits, labels):
    kept = labels >= 0
    return (logits.square().sum(-1) * kept).sum() / kept.sum().clamp(min=1)


def plain_mean(logits, labels):
    return logits.square().mean()


def sum_and_count(logits, labels):
    return logits.square().sum(), logits.numel()


def _local_batches(options):
    for loss in (loss_fn, masked_mean, plain_mean, sum_and_count):
        model, reference = build(), build()
        pipe = plan_for(model, options, loss).pipeline(model, local_batches=True)
        batches = [batch(4, 4 + 2 * replica, replica) for replica in range(pipe.replicas)]
        ids, labels = (torch.cat([each.flatten() for each in part])[None] for part in zip(*batches, strict=True))
        expected, value = unsplit(reference, ids, loss_fn=loss, target=labels)  # no op of this model mixes tokens
        ids, labels = batches[pipe.replica]
        torch.testing.assert_close(pipe.step(ids, target=labels), value)
        assert_same_gradients(pipe, expected)
    with pytest.raises(UsageError, match="different numbers of samples, and those differ in shape"):
        pipe.step(ids[: 1 + pipe.replica], target=labels[: 1 + pipe.replica])
    if dist.get_world_size() > pipe.replicas:
        with pytest.raises(PlanError, match="different data"):
            pipe.step(ids.roll(int(dist.get_rank() == 0)), target=labels)


@pytest.mark.parametrize(
    ("processes", "cases"),
    [(2, [{"data_parallel": 2}]), pytest.param(4, [FULL, TENSOR | STATE], marks=pytest.mark.sweep)],
)
def test_local_batches_of_their_own_lengths_give_the_whole_batch_s_gradient(processes, cases):
    on_ranks(processes, each_case, _local_batches, cases)
