"""Each process's real peak against the plan's, where weights are sharded or split."""

import itertools

import pytest
import torch
import torch.distributed as dist
import transformers

import fxcost
from fxcost.runtime.real_memory import steady_peak_of
from tests.oracle import tensors_in
from tests.runtime.ranks import make_plan, on_ranks

OPTIMIZERS = {"none": None, "adamw": "adamw", "mixed": fxcost.Optimizer("adamw", master_weights=True)}
OPTIMIZERS |= {"bf16": "adamw", "bf16 sums alone": None}


def llama(length, vocabulary, samples=8):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=vocabulary, use_cache=False))
    ids = torch.randint(vocabulary, (samples, length))
    return model, {"input_ids": ids, "labels": ids}


def real_peak(plan, model, inputs, has_optimizer):
    pipe = plan.pipeline(model)
    adamw = torch.optim.AdamW(pipe.parameters())

    def step():
        adamw.zero_grad()
        pipe.step((), inputs)
        if has_optimizer:
            adamw.step()

    step()  # the first traces, and makes the optimizer's state
    held = *pipe.parameters(local=True), *model.buffers(), *tensors_in(list(adamw.state.values())), *inputs.values()
    return steady_peak_of(step, held, torch.device("cpu"))


def _errors(cases):
    errors = {}
    for length, vocabulary, optimizer, options in cases:
        model, inputs = llama(length, vocabulary, max(8, options["microbatches"] * options.get("data_parallel", 1)))
        model = model.bfloat16() if optimizer == "mixed" or "bf16" in optimizer else model
        plan = make_plan(model, (), inputs, device="cpu", optimizer=OPTIMIZERS[optimizer], **options)
        predicted = plan.peak_memory[dist.get_rank() * plan.ranks // plan.world_size]
        errors[length, vocabulary, optimizer, str(options)] = (
            predicted / real_peak(plan, model, inputs, OPTIMIZERS[optimizer] is not None) - 1
        )
    return errors


def check(processes, cases):
    errors = on_ranks(processes, _errors, cases, timeout=500)
    print(f"{len(cases)} cases, the worst off by {max(abs(e) for own in errors for e in own.values()):.1%}")
    assert not {key: round(error, 3) for own in errors for key, error in own.items() if abs(error) > 0.05}


def sharded(shard, microbatches, **options):
    return {"ranks": 1, "data_parallel": 2, "shard": shard, "microbatches": microbatches} | options


def test_a_tensor_that_one_step_frees_late_is_no_part_of_the_steady_peak():
    late = iter([True, False, False])

    def step():
        lingering = torch.empty(1000)
        if not next(late):
            del lingering
        torch.empty(2000)

    assert steady_peak_of(step, [torch.empty(10)], torch.device("cpu")) == 4 * 2010


@pytest.mark.sweep
def test_real_peaks_are_within_five_percent():
    cases = [
        (8, 256, "none", sharded("full", 2)),
        (8, 2048, "none", sharded("full", 1)),  # the fullest moment is the root unit's reduce-scatter
        (64, 2048, "mixed", sharded("full", 1, recompute="full")),
        (8, 256, "mixed", sharded("state", 2)),
        (64, 256, "adamw", {"ranks": 1, "tensor_parallel": 2, "microbatches": 2}),
    ]
    check(2, cases)


@pytest.mark.sweep
def test_without_a_pipeline():
    grid = itertools.product((8, 96), (256, 2048), ("none", "mixed"), ("full", "state"), (1, 2))
    check(2, [(length, size, optimizer, sharded(shard, count)) for length, size, optimizer, shard, count in grid])


@pytest.mark.sweep
def test_with_a_pipeline_or_a_hybrid_group():
    grid = itertools.product((8, 96), ("full", "state"), ("1f1b", "gpipe", "zb-h1", "interleaved"))
    cases = [(length, 512, "mixed", sharded(shard, 4, ranks=2, schedule=name)) for length, shard, name in grid]
    check(
        4, cases + [(8, 512, "adamw", sharded(shard, 2, data_parallel=4, shard_group=2)) for shard in ("full", "state")]
    )


@pytest.mark.sweep
def test_with_fp32_sums_of_bf16_gradients():
    meshes = [sharded(shard, 9) for shard in ("none", "full", "state")] + [{"ranks": 1, "tensor_parallel": 2}]
    meshes += [{"ranks": 2, "schedule": name} for name in ("1f1b", "zb-h1")]
    grid = itertools.product(((8, 256, "bf16"), (8, 256, "bf16 sums alone"), (48, 2048, "bf16 sums alone")), meshes)
    check(2, [(*case, {"microbatches": 9} | mesh) for case, mesh in grid])


@pytest.mark.sweep
def test_with_tensor_parallelism():
    meshes = {"ranks": 2, "schedule": "1f1b"}, {"ranks": 2, "schedule": "zbv"}, sharded("full", 2), sharded("state", 2)
    grid = itertools.product((8, 96), ("adamw", "mixed"), meshes)
    check(4, [(length, 512, each, {"microbatches": 2, "tensor_parallel": 2} | mesh) for length, each, mesh in grid])
