"""Exports of models that are not laid out as the other trainer's are."""

import pytest
import torch

import fxcost
from fxcost.errors import FxcostWarning, PlanError

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "use_cache": False}


def planned(model, schedule="1f1b"):
    ids = torch.zeros(4, 8, dtype=torch.long)
    options = {"ranks": 2, "microbatches": 2, "schedule": schedule, "split": "blocks", "device": "h100"}
    return fxcost.plan(model, (), {"input_ids": ids, "labels": ids}, **options)


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_gets_torchtitans_names(tied):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=64, tie_word_embeddings=tied)
    plan = planned(transformers.LlamaForCausalLM(config), "gpipe")
    assert plan.export("torchtitan") == [
        ["tok_embeddings", "layers.0", "layers.1"],
        ["layers.2", "layers.3", "norm", "lm_head"],
    ]
    with pytest.warns(FxcostWarning, match="no gpipe schedule"):
        assert plan.export("megatron") == "Et*2|t*2L"


def test_torchtitan_has_no_place_for_learned_positions():
    with pytest.raises(PlanError, match="wpe"):
        planned(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))).export("torchtitan")


@pytest.mark.parametrize("trainer", ["megatron", "torchtitan"])
def test_an_encoder_and_a_decoder_are_refused(trainer):
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    with pytest.raises(PlanError, match="one stack"):
        planned(transformers.T5ForConditionalGeneration(config)).export(trainer)
