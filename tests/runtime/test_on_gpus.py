"""Every way of splitting, on real GPUs and over NCCL, against eager training. One GPU is enough."""

import copy
import warnings

import pytest
import torch

import fxcost
from fxcost.kernels.compiling import NotCompiled
from fxcost.runtime.processes.devices import process_device
from tests.runtime import (
    layouts,
    test_experts,
    test_float8,
    test_lone_failures,
    test_losses,
    test_offloading,
    test_pipeline,
    test_second_device,
    test_sequences,
)
from tests.runtime.ranks import (
    assert_same_gradients,
    check_cases,
    example,
    make_plan,
    on_gpus,
    shared_plan,
    unsplit,
    whole,
)
from tests.runtime.test_offloading import ACTIVATIONS, KINDS, OPTIMIZER, WEIGHTS
from tests.runtime.test_sharding import FULL, HYBRID, RECOMPUTE, REPLICAS, STATE, TENSOR
from tests.schedules import SCHEDULES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("half", [0, 1])
def test_every_schedule(half):
    names = ["gpt2", "resnet", "llama", "unet", "t5", "vit", "bert", "mixtral"]
    cases = [(name, SCHEDULES[at], at, RECOMPUTE if at % 3 == 0 else {}) for at, name in enumerate(names)]
    on_gpus(2, check_cases, cases[half::2])


def test_replicas_shards_and_split_tensors():
    meshes = REPLICAS, FULL | RECOMPUTE, STATE, TENSOR
    on_gpus(2, check_cases, [("llama", "1f1b", None, mesh) for mesh in meshes])


def test_two_axes_at_once():
    cases = [("gpt2", "zbv", 1, FULL), ("tiny-tied", "1f1b", None, STATE | HYBRID)]
    on_gpus(4, check_cases, [*cases, ("gpt2", "1f1b", None, TENSOR | FULL), ("llama", "1f1b", None, TENSOR)])


def test_split_experts():
    alone = test_experts.ALONE
    cases = [("mixtral", {}, alone), ("skipping", {"one_expert": True}, alone | {"shard": "full"})]
    on_gpus(2, test_experts._train, [*cases, ("deepseek_v3", {}, alone)])


def test_split_sequences():
    alone = test_sequences.ALONE
    cases = [("packed", 16, alone), ("diffusion", 6, alone), ("llama", 13, alone | {"shard": "full"})]
    on_gpus(2, test_sequences._train, cases)


def _sequences_in_16_bits():
    """Only then do the fused kernels run. The truth is fp32, and the yardstick is the eager model's own rounding."""
    for method in ("keys", "heads"):
        model, inputs = test_offloading.llama(length=250, width=128, layers=2)
        inputs = {name: each.to(process_device()) for name, each in inputs.items()}
        true, rounded = (
            copy.deepcopy(model).bfloat16().float().to(process_device()),
            copy.deepcopy(model).bfloat16().to(process_device()),
        )
        for each in (true, rounded):
            each(**inputs).loss.backward()
        passes = [fxcost.passes.ShardSequence(2, attention=method)]
        pipe = shared_plan(model.bfloat16(), inputs, ranks=1, microbatches=1, passes=passes).pipeline(model)
        pipe.step((), inputs)
        for ours, theirs, truth in zip(pipe.parameters(), rounded.parameters(), true.parameters(), strict=True):
            assert (whole(ours.grad) - truth.grad).norm() < 2 * (theirs.grad - truth.grad).norm(), method


def test_sequences_in_16_bits():
    on_gpus(2, _sequences_in_16_bits)


def test_offloading_alone():
    cases = [(kinds, {"microbatches": 2}) for kinds in KINDS]
    on_gpus(1, test_offloading._training, [*cases, (ACTIVATIONS, {"microbatches": 2, "schedule": "zb-h1"})])


def test_offloading_with_an_axis():
    pipeline, sharded, _, split, _ = test_offloading.MESHES
    cases = [(WEIGHTS + ACTIVATIONS, pipeline), (OPTIMIZER, sharded), (WEIGHTS, split)]
    on_gpus(2, test_offloading._training, cases)


def _long_copies():
    """Copies that take milliseconds would show a missing wait between streams."""
    for kinds in KINDS:
        model, inputs = test_offloading.llama(length=2048, width=512)
        reference = copy.deepcopy(model).to(process_device())
        reference(**{name: each.to(process_device()) for name, each in inputs.items()}).loss.backward()
        reference.cpu()
        options = test_offloading.options_for(model, inputs, kinds, {"microbatches": 2})
        pipe = make_plan(model, (), inputs, **options).pipeline(model)
        for times in (1, 2, 3):
            pipe.step((), inputs)
            assert_same_gradients(pipe, reference, times)


def test_offloading_waits_for_its_copies():
    on_gpus(1, _long_copies)


def test_checkpoints_and_weights(tmp_path):
    on_gpus(2, test_second_device._files, tmp_path, layouts.TWO)


def _devices():
    test_second_device._models_built_on_the_cpu()
    test_pipeline._permutation()
    test_second_device._meetings_and_passes()


def test_models_that_ask_for_their_device():
    on_gpus(2, _devices)


def test_a_failure_on_one_rank_is_raised_on_all():
    on_gpus(2, test_lone_failures._on_two)


def test_losses_over_stages():
    on_gpus(2, test_losses._losses, 1)


def test_autocast_with_a_scaler():
    on_gpus(2, test_second_device._autocast, False)


def _fp8():
    for scaling in ("tensorwise", "rowwise"):
        model, inputs = test_float8.llama()
        model, inputs = (
            model.bfloat16().to(process_device()),
            {name: each.to(process_device()) for name, each in inputs.items()},
        )
        reference = test_float8.in_fp8(model, scaling)
        expected = reference(**inputs).loss
        expected.backward()
        passes = [fxcost.passes.CastToFloat8(scaling, modules="")]
        pipe = make_plan(model, (), inputs, microbatches=1, passes=passes).pipeline(model)
        torch.testing.assert_close(pipe.step((), inputs), expected)
        assert_same_gradients(pipe, reference.cpu(), tolerance=1e-2)


def test_fp8_equals_torchaos():
    pytest.importorskip("torchao")
    on_gpus(1, _fp8)


def _fused():
    for mesh in ({"schedule": "zb-h1"}, TENSOR):
        model, args, kwargs, _ = example("llama")
        reference, expected = unsplit(model, args, kwargs)
        pipe = make_plan(model, args, kwargs, microbatches=2, fuse=True, **mesh).pipeline(model)
        with warnings.catch_warnings(action="error", category=NotCompiled):
            torch.testing.assert_close(pipe.step(args, kwargs).cpu(), expected)
        assert_same_gradients(pipe, reference)


def test_compiled_kernels_in_a_pipeline_and_with_a_split_head():
    on_gpus(2, _fused)
