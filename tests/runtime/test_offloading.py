"""Offloaded training on the second device: against an eager run, and its real peaks against the plan's."""

import copy
import gc
import traceback

import pytest
import torch
import torch.distributed as dist
import transformers

import fxcost
from fxcost.runtime import real_memory
from fxcost.runtime.real_memory import peak_of
from tests.oracle import tensors_in
from tests.runtime.ranks import check_training, make_plan, on_ranks, shared_plan, whole
from tests.second_device import device, waits

OPTIMIZER, WEIGHTS, ACTIVATIONS = ("optimizer",), ("optimizer", "weights"), ("activations",)
KINDS = [OPTIMIZER, WEIGHTS, ACTIVATIONS, WEIGHTS + ACTIVATIONS]
ALONE = {"microbatches": 2}
MESHES = [
    {"ranks": 2, "microbatches": 4, "schedule": "1f1b", "split": "blocks"},
    {"data_parallel": 2, "microbatches": 2},
    {"data_parallel": 2, "shard": "none", "microbatches": 2},
    {"tensor_parallel": 2, "microbatches": 1},
    {"context_parallel": 2, "microbatches": 1},
]
EXPERTS = {"data_parallel": 2, "expert_parallel": 2, "microbatches": 1}


def llama(length=32, width=32, layers=4, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 128}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False, **settings)
    ids = torch.randint(128, (4, length))
    return transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def options_for(model, inputs, kinds, options):
    """Activations go only where they must, so the limit is set below what the plan needs without that."""
    options = {"recompute": "none", **options, "offload": kinds}
    if "activations" in kinds:
        ranks = shared_plan(model, inputs, **options)._record.ranks
        fullest = max((rank.memory for rank in ranks), key=lambda memory: memory.peak)
        options["memory_limit"] = fullest.peak - fullest.saved // 10
    return options


def _training(cases, build=llama):
    for kinds, mesh in cases:
        model, inputs = build()
        try:
            plan, pipe, _ = check_training(model, inputs, steps=2, **options_for(model, inputs, kinds, mesh))
        except Exception as error:
            error.add_note(f"with {kinds} and {mesh}")
            raise
        assert plan.offload == kinds and plan.host_memory > 0
        assert {each.is_cpu for each in pipe.parameters(local=True)} == {"optimizer" in kinds}


def _peak_errors(cases):
    errors = {}
    for kinds, mesh, length, is_mixed in cases:
        # The second device has no fused attention, which a plan for a GPU counts on.
        model, inputs = llama(length, width=64, layers=4, attn_implementation="eager")
        model = model.bfloat16() if is_mixed else model
        options = mesh | {"optimizer": fxcost.Optimizer("adamw", master_weights=is_mixed)}
        plan = shared_plan(model, inputs, **options_for(model, inputs, kinds, options))
        rank = plan._record.ranks[dist.get_rank() * plan.ranks // plan.world_size]
        on_device, on_host = _real_peaks(plan, model, inputs, is_on_host="optimizer" in kinds)
        errors[kinds, str(mesh), length, is_mixed, "device"] = rank.memory.peak / on_device - 1
        if rank.host:
            errors[kinds, str(mesh), length, is_mixed, "host"] = rank.host.peak / on_host - 1
    return errors


def _real_peaks(plan, model, inputs, is_on_host):
    gc.collect()
    before = torch.second.memory_allocated()
    pipe = plan.pipeline(model)
    adamw = torch.optim.AdamW(pipe.parameters(), foreach=not is_on_host)  # as torch chooses on a CPU and on a GPU

    def step():
        pipe.step((), inputs)
        adamw.step()
        adamw.zero_grad()

    step()
    state = [*pipe.parameters(local=True), *tensors_in(list(adamw.state.values()))]
    return peak_of(step, (), device()) - before, _host_peak(step, state)


def _host_peak(step, state):
    """Without the bytes that stand for the device's, and without the copies that gloo makes in NCCL's place."""
    count = real_memory._Storages.count

    def count_the_hosts(storages, storage):
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        is_emulated = storage.device.type != "cpu" or hasattr(storage, "is_the_devices")
        if not (is_emulated or any(name.endswith("distributed_c10d.py") for name in callers)):
            count(storages, storage)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(real_memory._Storages, "count", count_the_hosts)
        return peak_of(step, state, torch.device("cpu"))


def check_peaks(processes, cases, errors_of=_peak_errors):
    errors = on_ranks(processes, errors_of, cases, second_device=True, timeout=300)
    for place in ("device", "host"):
        print(f"On the {place}: {max(abs(e) for own in errors for key, e in own.items() if place in key):.1%} at most")
    assert not {key: round(error, 3) for own in errors for key, error in own.items() if abs(error) > 0.05}


def _alone():
    _training([(WEIGHTS + ACTIVATIONS, ALONE)])
    return _peak_errors([(WEIGHTS + ACTIVATIONS, ALONE, 64, False)])


def test_on_one_device():
    (errors,) = on_ranks(1, _alone, second_device=True)
    assert len(errors) == 2 and max(map(abs, errors.values())) < 0.05, errors


@pytest.mark.sweep
def test_each_kind_alone():
    cases = [(kinds, {"microbatches": count}) for kinds in KINDS for count in (1, 2)]
    on_ranks(1, _training, [*cases, (ACTIVATIONS, ALONE | {"schedule": "zb-h1"})], second_device=True)


def _deep():
    return llama(length=64, layers=12)


def _beside_recomputation():
    _training([(ACTIVATIONS, {"microbatches": 1, "recompute": "full"})], _deep)
    model, inputs = _deep()
    model.gradient_checkpointing_enable()
    _training([(WEIGHTS + ACTIVATIONS, {"microbatches": 1})], lambda: (model, inputs))


@pytest.mark.sweep
def test_the_inputs_of_recomputed_regions_go_too():
    on_ranks(1, _beside_recomputation, second_device=True)


@pytest.mark.sweep
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_with_each_axis(kinds):
    on_ranks(2, _training, [(kinds, mesh) for mesh in MESHES], second_device=True)


def _mixtral(length=32, width=32, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 4, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, use_cache=False, **settings)
    return transformers.MixtralForCausalLM(config), llama(length)[1]


@pytest.mark.sweep
def test_with_split_experts():
    on_ranks(2, _training, [(kinds, EXPERTS) for kinds in KINDS], _mixtral, second_device=True)


def _peak_errors_with_experts(cases):
    """Of the fullest process, in a plan for the measured load."""
    errors = {}
    for kinds, mesh, length in cases:
        model, inputs = _mixtral(length, width=64, attn_implementation="eager")
        options = mesh | {"optimizer": "adamw"}
        pipe = shared_plan(model, inputs, **options).pipeline(copy.deepcopy(model))
        pipe.evaluate((), inputs)
        options["expert_imbalance"] = pipe.expert_imbalance
        del pipe
        plan = shared_plan(model, inputs, **options_for(model, inputs, kinds, options))
        peaks = [None] * plan.world_size
        dist.all_gather_object(peaks, _real_peaks(plan, model, inputs, is_on_host="optimizer" in kinds))
        (rank,), (on_device, on_host) = plan._record.ranks, map(max, zip(*peaks, strict=True))
        errors[kinds, str(mesh), length, "device"] = rank.memory.peak / on_device - 1
        if rank.host:
            errors[kinds, str(mesh), length, "host"] = rank.host.peak / on_host - 1
    return errors


@pytest.mark.sweep
@pytest.mark.parametrize("processes", [2, 4])
def test_peaks_with_split_experts(processes):
    mesh = EXPERTS | {"data_parallel": processes}
    cases = [(kinds, mesh, 128 if "activations" in kinds else 32) for kinds in KINDS]
    check_peaks(processes, cases, _peak_errors_with_experts)


def _tied():
    return llama(tie_word_embeddings=True)


@pytest.mark.sweep
def test_on_four_processes_with_tied_weights():
    meshes = MESHES[0] | {"data_parallel": 2, "microbatches": 2}, {"data_parallel": 4, "shard_group": 2}
    on_ranks(4, _training, [(kinds, mesh) for kinds in KINDS[:2] for mesh in meshes], _tied, second_device=True)


@pytest.mark.sweep
def test_peaks_alone():
    grid = [(kinds, count, length) for kinds in KINDS for count, length in ((1, 8), (2, 8), (1, 64), (2, 64))]
    cases = [(kinds, {"microbatches": count}, length, count == 2) for kinds, count, length in grid]
    check_peaks(1, [case for case in cases if case[2] > 8 or "activations" not in case[0]])


@pytest.mark.sweep
@pytest.mark.parametrize("kinds", KINDS[:3], ids="+".join)
def test_peaks_with_each_axis(kinds):
    check_peaks(2, [(kinds, mesh, 128 if "activations" in kinds else 32, False) for mesh in MESHES])


def _files_and_scaler(folder):
    """A checkpoint of an offloaded run resumes in one that is not, and the other way round."""
    model, inputs = llama(layers=2)
    plain = copy.deepcopy(model)
    expected = torch.optim.AdamW(plain.parameters(), eps=1e-3)
    for at, offload in enumerate(("weights", "none", "optimizer")):
        pipe = make_plan(model, (), inputs, data_parallel=2, offload=offload).pipeline(copy.deepcopy(model))
        optimizer, scaler = torch.optim.AdamW(pipe.parameters(), eps=1e-3), torch.amp.GradScaler(device().type, 64.0)
        if at:
            pipe.load_checkpoint(folder / "checkpoint", optimizer)
        pipe.step((), inputs, scaler=scaler)
        scaler.step(optimizer)
        expected.zero_grad()
        plain(**inputs).loss.backward()
        expected.step()
        torch.testing.assert_close([whole(each).cpu() for each in pipe.parameters()], list(plain.parameters()))
        pipe.save_checkpoint(folder / "checkpoint", optimizer)
    pipe.save_weights(folder / "weights")
    saved = transformers.LlamaForCausalLM.from_pretrained(folder / "weights")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict())
    torch.testing.assert_close(pipe.evaluate((), inputs).cpu(), plain(**inputs).loss)


@pytest.mark.sweep
def test_checkpoints_and_a_scaler(tmp_path):
    on_ranks(2, _files_and_scaler, tmp_path, second_device=True)


def _waits_for_activations():
    model, inputs = llama()
    pipe = make_plan(model, (), inputs, **options_for(model, inputs, ACTIVATIONS, ALONE)).pipeline(model)
    pipe.step((), inputs)
    with waits() as places:
        pipe.step((), inputs)
    return places


@pytest.mark.sweep
def test_the_host_waits_for_no_copy_of_an_activation():
    assert len(on_ranks(1, _waits_for_activations, second_device=True)[0]) == 1
