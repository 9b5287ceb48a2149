"""Expert parallelism against eager training."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers

import fxcost
from fxcost.errors import NotExact, UsageError
from tests import routed
from tests.runtime.ranks import assert_same_gradients, check_training, on_either_device, on_ranks, shared_plan, whole
from tests.runtime.test_sharded_peaks import real_peak

ALONE = {"data_parallel": 2, "expert_parallel": 2, "microbatches": 2}
SHARDED = {"data_parallel": 4, "expert_parallel": 2, "microbatches": 1, "shard": "full"}
ON_FOUR = {
    "alone": {"data_parallel": 4, "expert_parallel": 4, "microbatches": 1},
    "copied": SHARDED | {"shard": "none"},
    "sharded": SHARDED,
    "pipeline": ALONE | {"schedule": "1f1b"},
    "zero bubble": ALONE | {"schedule": "zbv", "recompute": "full"},
    "tensor-parallel": ALONE | {"tensor_parallel": 2},
}
MODELS = (*routed.FAMILIES, "numbers", "masks", "skipping")


def _by_a_sum_of_squares(parameters, _limit):
    grads = [each.grad for each in parameters if each.grad is not None]
    norm = sum(each.pow(2).sum() for each in grads).sqrt()
    for each in grads:
        each.div_(2 * norm)
    return norm


def _clip_as_on_one_device(plan, pipe, reference):
    """Where a process lacks some gradients altogether, as in a pipeline or of a loop's modules, that is refused."""
    clip = torch.nn.utils.clip_grad_norm_
    largest = functools.partial(clip, norm_type=torch.inf, foreach=False, error_if_nonfinite=True)
    if len(plan.stages) > 1 or any(weight.owner is not None for weight in plan._record.expert_weights):
        with pytest.raises(UsageError, match=r"pipe\.clip_grad_norm_"):
            clip(pipe.parameters(), 0.1)
        return
    for way, limit in ((clip, 0.1), (largest, 1e-3), (_by_a_sum_of_squares, None)):
        found = whole(way(pipe.parameters(), limit)).cpu()
        torch.testing.assert_close(found, way(reference.parameters(), limit), rtol=1e-4, atol=0)
        assert_same_gradients(pipe, reference)


def _train(cases):
    for name, built, options in cases:
        model, inputs = routed.build(name, **built)
        plan, pipe, reference = check_training(model, inputs, **options)
        _clip_as_on_one_device(plan, pipe, reference)
        assert plan.expert_parallel == options["expert_parallel"] and pipe.expert_load, name
        for key, buffer in pipe.state_dict().items():
            if key.endswith(".bias") and key in dict(reference.named_buffers()):
                torch.testing.assert_close(buffer.cpu(), reference.get_buffer(key))


def test_stacked_experts_and_a_loop_train_as_the_eager_model():
    cases = [
        ("mixtral", {}, ALONE),
        ("skipping", {"one_expert": True}, ALONE | {"shard": "full"}),  # the second device gets no token
        ("adding", {}, ALONE),
        ("balanced", {}, ALONE | {"microbatches": 1}),
    ]
    on_ranks(2, _train, cases)


@pytest.mark.sweep
@on_either_device
@pytest.mark.parametrize("name", MODELS)
def test_each_model_on_two(name, second_device):
    cases = [(name, {}, ALONE), (name, {"one_expert": True}, ALONE), (name, {}, ALONE | {"shard": "full"})]
    on_ranks(2, _train, cases, second_device=second_device)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_each_model_on_four(name):
    cases = [(name, {}, options) for options in ON_FOUR.values()]
    on_ranks(4, _train, [*cases, (name, {"one_expert": True}, SHARDED)], timeout=400)


@pytest.mark.sweep
def test_the_other_ways_in_which_transformers_runs_experts():
    on_ranks(2, _train, [("mixtral", {"experts_implementation": way}, ALONE) for way in ("eager", "batched_mm")])


def _with_some_experts_frozen(meshes):
    """A device whose own experts are frozen, or idle, still has to send the others' gradients back."""
    for name, built, trained in (
        ("numbers", {}, ("experts.0", "head")),
        ("numbers", {}, ("0.experts.3",)),
        ("skipping", {"one_expert": True}, ("experts.0", "experts.3", "head")),
    ):
        for options in meshes:
            model, inputs = routed.build(name, **built)
            for key, weight in model.named_parameters():
                weight.requires_grad_(any(part in key for part in trained))
            check_training(model, inputs, steps=2, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(("processes", "meshes"), [(2, [ALONE]), (4, [SHARDED, ON_FOUR["pipeline"]])])
def test_only_some_experts_of_a_loop_train(processes, meshes):
    on_ranks(processes, _with_some_experts_frozen, meshes, timeout=200)


def _in_chunks():
    """As transformers sums the experts' results of a large model."""
    transformers.integrations.moe._weighted_sum.__defaults__ = (5 * 2 * 32 * 4,)
    _train([("mixtral", {}, ALONE), ("deepseek_v3", {}, ALONE | {"shard": "full"})])


@pytest.mark.sweep
def test_results_that_are_summed_in_chunks_across_samples():
    on_ranks(2, _in_chunks)


def _with_lora():
    import peft

    stacked, inputs = routed.build("qwen3_moe")
    on_stacks = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    for model, targets in ((stacked, on_stacks), (routed.build("numbers")[0], {"target_modules": r".*experts\.\d\.0"})):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
        plan, *_ = check_training(model, inputs, **ALONE)
        assert any("lora_A" in weight.name for weight in plan._record.expert_weights)


@pytest.mark.sweep
def test_adapters_of_experts_lie_with_them():
    on_ranks(2, _with_lora)


def _load_and_batches():
    model, inputs = routed.build("numbers")
    expected = {}
    for name, layer in model.layers.named_children():
        layer.router.register_forward_hook(lambda _, __, scores, name=name: expected.update({name: scores.topk(2)[1]}))
    model(**inputs)
    expected = {f"layers.{name}": choice.flatten().bincount(minlength=4) for name, choice in expected.items()}
    model, _ = routed.build("numbers")
    pipe = shared_plan(model, inputs, **ALONE, recompute="full").pipeline(model)
    pipe.step((), inputs)
    torch.testing.assert_close(pipe.expert_load, expected)
    pipe.accumulate([{"kwargs": inputs}] * 2)
    torch.testing.assert_close(pipe.expert_load, {name: 2 * load for name, load in expected.items()})
    by_device = sum(expected.values()).view(2, 2).sum(1)
    assert pipe.expert_imbalance == pytest.approx(2 * by_device.max() / by_device.sum())
    _short_batches([("balanced", ALONE, [3, (0, 1)])])


def test_each_experts_load_is_what_the_router_chose_also_in_short_batches():
    on_ranks(2, _load_and_batches)


def _rows(inputs, start, stop):
    return {key: value[start:stop].clone() for key, value in inputs.items()}


def _choices_of(model):
    """Each forward of this eager model adds its layers' loads to the list."""
    loads = []

    def note(layer, args):
        scores = layer.router(args[0].flatten(0, 1)).softmax(-1)
        loads.append((scores + layer.bias).topk(layer.slots).indices.flatten().bincount(minlength=4))

    for layer in model.modules():
        if isinstance(layer, routed.Routed):
            layer.register_forward_pre_hook(note)
    return loads


def _short_batches(cases):
    """A size is that of the whole batch, or those of the replicas' own."""
    for name, options, sizes in cases:
        reference, inputs = routed.build(name)
        plan, loads = shared_plan(reference, inputs, **options), _choices_of(reference)
        for size in sizes:
            model, is_local = routed.build(name)[0], isinstance(size, tuple)
            model.load_state_dict(reference.state_dict())
            pipe = plan.pipeline(model, local_batches=is_local)
            given = batch = _rows(inputs, 0, sum(size) if is_local else size)
            if is_local:
                given = _rows(batch, sum(size[: pipe.replica]), sum(size[: pipe.replica + 1]))
            reference.zero_grad()
            for run in (pipe.step, pipe.evaluate):
                loads.clear()
                output = reference(**batch)
                expected = getattr(output, "loss", output)
                if run == pipe.step:
                    expected.backward()
                torch.testing.assert_close(run((), given).cpu(), expected, rtol=1e-5, atol=1e-6)
                assert_same_gradients(pipe, reference)
                if loads:
                    torch.testing.assert_close(list(pipe.expert_load.values()), loads)
                for key in pipe.state_dict().keys() & dict(reference.named_buffers()):
                    torch.testing.assert_close(pipe.state_dict()[key].cpu(), reference.get_buffer(key))


@pytest.mark.sweep
@on_either_device
@pytest.mark.parametrize("name", [*MODELS, "balanced"])
def test_batches_that_two_replicas_cannot_share(name, second_device):
    cases = [(name, ALONE, [1, 5, (1, 2)]), (name, ALONE | {"shard": "full", "microbatches": 1}, [3, 7, (3, 0)])]
    on_ranks(2, _short_batches, cases, second_device=second_device, timeout=300)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["mixtral", "skipping", "balanced"])
def test_batches_that_the_replicas_of_four_processes_cannot_share(name):
    cases = [
        (name, options, [1, 5, (0, 2, 1, 0) if options["data_parallel"] == 4 else (0, 3)])
        for options in ON_FOUR.values()
    ]
    on_ranks(4, _short_batches, cases, timeout=500)


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-3 * ctx.saved_tensors[0]


def _what_short_batches_cannot_do():
    model, inputs = routed.build("numbers")
    model.embedding.register_forward_hook(lambda _, __, output: _Penalty.apply(output))
    pipe = shared_plan(model, inputs, **ALONE).pipeline(model)
    with pytest.raises(NotExact, match=r"_Penalty.*gradient of zeros.*drop_last"):
        pipe.step((), _rows(inputs, 0, 3))
    pipe.evaluate((), _rows(inputs, 0, 3))

    reference, inputs = routed.build("deepseek_v3")
    model = copy.deepcopy(reference)
    plan, ids = shared_plan(model, inputs, **ALONE), {"input_ids": inputs["input_ids"][:3]}
    torch.testing.assert_close(plan.pipeline(model).evaluate((), ids).logits, reference(**ids).logits)
    pipe = plan.pipeline(copy.deepcopy(reference), local_batches=True)
    with pytest.raises(UsageError, match=r"outputs of its own samples.*as many"):
        pipe.evaluate((), _rows(ids, 0, 1 + pipe.replica))


@pytest.mark.sweep
def test_a_short_batch_gives_its_outputs_and_is_refused_where_a_blank_would_count():
    on_ranks(2, _what_short_batches_cannot_do)


def _resume(folder, name, meshes):
    reference, inputs = routed.build(name)
    start, theirs = copy.deepcopy(reference), torch.optim.AdamW(reference.parameters(), eps=1e-4)
    for at, options in enumerate(meshes):
        model = copy.deepcopy(start)
        pipe = shared_plan(model, inputs, **options).pipeline(model)
        ours = torch.optim.AdamW(pipe.parameters(), eps=1e-4)
        if at:
            pipe.load_checkpoint(folder / "checkpoint", ours)
        theirs.zero_grad()
        output = reference(**inputs)
        getattr(output, "loss", output).backward()
        pipe.step((), inputs)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.1), norm, rtol=1e-4, atol=0)
        ours.step()
        theirs.step()
        pipe.save_checkpoint(folder / "checkpoint", ours)
    pipe.save_weights(folder / "weights")
    loaded = copy.deepcopy(start)
    if name in routed.FAMILIES:
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "weights")
        torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    pipe = shared_plan(loaded, inputs, **meshes[0]).pipeline(loaded, weights=folder / "weights")
    for key, weight in pipe.named_parameters(local=True):
        torch.testing.assert_close(whole(weight), reference.get_parameter(key), rtol=1e-4, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["mixtral", "numbers"])
def test_clipped_training_resumes_under_other_meshes_and_is_saved_whole(tmp_path, name):
    meshes = [SHARDED, ON_FOUR["pipeline"], SHARDED | {"expert_parallel": 1}, ON_FOUR["alone"]]
    on_ranks(4, _resume, tmp_path, name, meshes, timeout=300)


def _peak_errors(cases):
    errors = {}
    for name, mixed, options in cases:

        def built(name=name, mixed=mixed):
            model, _ = routed.build(name)
            ids = torch.randint(128, (8, 128), generator=torch.Generator().manual_seed(0))
            return model.bfloat16() if mixed else model, {"input_ids": ids, "labels": ids}

        options = options | {"device": "cpu", "optimizer": fxcost.Optimizer("adamw", master_weights=mixed)}
        model, inputs = built()
        pipe = shared_plan(model, inputs, **options).pipeline(model)
        pipe.step((), inputs)
        model, inputs = built()
        plan = shared_plan(model, inputs, **options, expert_imbalance=pipe.expert_imbalance)
        peak = torch.tensor(real_peak(plan, model, inputs, True))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        errors[name, mixed, str(options)] = round(max(plan.peak_memory) / int(peak) - 1, 3)
    return errors


@pytest.mark.sweep
@pytest.mark.parametrize(("processes", "meshes"), [(2, [ALONE, ALONE | {"shard": "full"}]), (4, [SHARDED])])
def test_the_fullest_peak_is_within_five_percent_at_the_measured_load(processes, meshes):
    models = ("mixtral", True), ("deepseek_v3", False), ("gpt_oss", False), ("llama4_text", False), ("numbers", False)
    errors = on_ranks(processes, _peak_errors, [(*model, mesh) for model in models for mesh in meshes], timeout=400)[0]
    print(list(errors.values()))
    assert not {key: error for key, error in errors.items() if abs(error) > 0.05}
