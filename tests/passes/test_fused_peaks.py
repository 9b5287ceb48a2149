"""Predicted peaks against the allocator's, which also sees what Inductor's kernels take for themselves."""

import pytest
import torch

import fxcost
from benchmarks.fusing import allocator_peak
from tests.oracle import gradients

pytestmark = pytest.mark.sweep


@pytest.mark.timeout(900)
@pytest.mark.parametrize("vocabulary", [256, 16384])
def test_gemma2_with_inductor(vocabulary):
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Gemma2ForCausalLM(Gemma2Config(vocab_size=vocabulary, use_cache=False, **sizes, **heads))
    ids = torch.randint(vocabulary, (8, 128))
    report = fxcost.analyze(model, (), {"input_ids": ids, "labels": ids}, device="cpu", optimizer=None, fuse=True)

    def loss_of(function):
        return lambda: function(input_ids=ids, labels=ids).loss

    fused = loss_of(report.graph_module)
    torch.testing.assert_close(gradients(fused, model), gradients(loss_of(model), model))
    real = sum(tensor.nbytes for tensor in model.parameters()) + allocator_peak(lambda: fused().backward(), "cpu")
    print(f"predicted {report.memory.peak:,}, real {real:,}")
    assert report.memory.peak == pytest.approx(real, rel=0.05)
