"""What `ShardExperts` and `ShardSequence` find, cost and refuse. Training with them is in tests/runtime."""

import pytest
import torch
from torch import nn

import fxcost
from fxcost.errors import UsageError
from fxcost.passes import CastToFloat8, ShardSequence
from tests import routed, sequences, zoo


def planned(model, inputs, **options):
    options = {"device": "h100", "measurements": None, "ranks": 1, "microbatches": 1, "recompute": "none"} | options
    return fxcost.plan(model, kwargs=inputs, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data_parallel": 8, "expert_parallel": 8}, "4 experts of .*Choose from 1, 2, 4"),
        ({"data_parallel": 2, "expert_parallel": 4}, "must divide.*Choose from 1, 2,"),
        ({"data_parallel": 2, "expert_parallel": 2, "expert_imbalance": 0.5}, "1 or more"),
        ({"context_parallel": 2}, "no sequence axis"),
    ],
)
def test_a_degree_that_does_not_suit_is_refused_with_those_that_do(options, words):
    with pytest.raises(UsageError, match=words):
        planned(*routed.build("numbers"), **options)


def test_a_model_without_experts_is_refused():
    with pytest.raises(UsageError, match=r"no experts.*only degree that would do is 1"):
        planned(*sequences.build("llama")[:2], data_parallel=2, expert_parallel=2)


def test_a_loop_that_drops_tokens_is_not_split():
    class WithCapacity(routed.Routed):
        def _by_numbers(self, rows, choice, gates):
            result = torch.zeros_like(rows)
            for number, expert in enumerate(self.experts):
                tokens = torch.where(choice == number)[0][:20]
                result.index_add_(0, tokens, expert(rows[tokens]))
            return result

    model, inputs = routed.build("numbers")
    model.layers = nn.Sequential(WithCapacity("numbers"))
    with pytest.raises(fxcost.FxcostError, match="loop"):
        planned(model, inputs, data_parallel=2, expert_parallel=2)


def test_uneven_routing_costs_time_and_memory_and_the_plan_keeps_what_it_assumed(tmp_path):
    model, inputs = routed.build("qwen3_moe")
    even, uneven = (planned(model, inputs, data_parallel=4, expert_parallel=4, expert_imbalance=x) for x in (1, 3))
    assert uneven.peak_memory[0] > even.peak_memory[0]
    uneven.save(tmp_path / "plan.json")
    loaded = fxcost.load(tmp_path / "plan.json")
    assert (loaded.expert_parallel, loaded.expert_imbalance, loaded.world_size) == (4, 3, 4)
    assert "imbalance of 3" in str(loaded)


def test_only_what_mixes_along_the_sequence_is_gathered():
    for name in ("llama", "qwen3_moe", "gpt_oss"):
        assert not planned(*sequences.build(name)[:2], context_parallel=2)._record.whole_layers
    model, inputs, loss = sequences.build("diffusion")
    assert not [
        each for each in planned(model, inputs, **loss, context_parallel=2)._record.whole_layers if "blocks" in each
    ]
    model, (images,), _ = zoo.build("vit")
    model.head = nn.Sequential(nn.Conv1d(17, 1, 3), nn.Flatten())
    model.pool = lambda tokens: tokens
    notes = planned(model, {"x": images}, context_parallel=2)._record.whole_layers
    assert any(note.startswith("conv1d in head.* needs the whole sequence") for note in notes)


class Attention(nn.Module):
    """Eight heads of queries share one of keys, so gathering keys moves the fewest bytes."""

    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out = nn.Linear(1024, 1024), nn.Linear(1024, 128), nn.Linear(1024, 1024)

    def forward(self, x):
        q, kv = (layer(x).unflatten(2, (-1, 128)).transpose(1, 2) for layer in (self.q, self.kv))
        mixed = nn.functional.scaled_dot_product_attention(q, kv, kv, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2)).square().mean()


def attention_after(passes, device="h100"):
    with torch.device("meta"):
        model, x = Attention().bfloat16(), torch.empty(1, 65536, 1024, dtype=torch.bfloat16)
    return fxcost.analyze(model, x, device=device, passes=passes, measurements=None)


@pytest.mark.parametrize("device", ["a100", "h100"])
def test_attention_is_split_in_the_faster_way(device):
    auto, *ways = (attention_after(ShardSequence(2, attention=way), device) for way in ("auto", "keys", "heads"))
    assert auto.step_time == min(each.step_time for each in ways)


def test_a_split_that_is_given_after_a_kernel_still_halves_its_layers():
    pytest.importorskip("torchao")
    report = attention_after([CastToFloat8(modules=""), ShardSequence(2)])
    assert [op.forward.macs for op in report.ops if op.op == "Float8Linear"] == [
        32768 * 1024 * width for width in (1024, 128, 1024)
    ]
