"""Answers in tokens, padded and packed batches, and plans at several sizes and at the largest."""

import argparse
import json
import re

import pytest
import torch

import fxcost
from fxcost.cli import numbers
from fxcost.cli.main import main
from fxcost.cli.plan_sizes import largest_plan
from fxcost.errors import PlanError

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 64}
ONE_GPU = "--ranks 1 --device h100 --microbatches 1 --recompute none"


@pytest.fixture
def cli(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **SIZES}))

    def run(command, flags):
        assert main([command, str(tmp_path), *flags.split()]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else " ".join(out.split())

    return run


@pytest.mark.parametrize("text", ["8,192", "16,384", "32,768", "65,536", "131,072", "1,536", "2,500", "1,048,576"])
def test_thousands_are_not_taken_for_a_list(text):
    with pytest.raises(argparse.ArgumentTypeError, match=f"write {text.replace(',', '')}"):
        numbers.sizes(text)


@pytest.mark.parametrize("text", ["64,128", "100,200", "1,256", "128,256,512", "8, 192"])
def test_lists_that_look_like_thousands(text):
    assert numbers.sizes(text) == json.loads(f"[{text}]")


@pytest.mark.parametrize("text", ["0", "-5B", "many", "1e99", "1,5B", "nan"])
def test_what_is_no_number_of_tokens(text):
    with pytest.raises(argparse.ArgumentTypeError, match="300B"):
        numbers.token_count(text)


def test_tokens_a_second_and_hours(cli, tmp_path):
    path = tmp_path / "plan.json"
    out = cli("plan", f"--ranks 1 --data-parallel 2 --device h100 --batch 8 --seq 32 --tokens 1.5T -o {path}")
    plan = fxcost.load(path)
    hours = 1.5e12 / (8 * 32) * plan.step_time / 3600
    assert plan.tokens_per_second == pytest.approx(8 * 32 / plan.step_time)
    assert plan.hours_for(1.5e12) == pytest.approx(hours)
    assert f"Whole run {hours:,.0f} h" in out and "no padding" in out


def test_a_model_without_tokens_has_no_rate():
    report = fxcost.analyze(torch.nn.Linear(4, 4), torch.randn(2, 4))
    assert report.tokens_per_second is None
    with pytest.raises(fxcost.FxcostError, match="no tokens"):
        report.hours_for(1e9)


def test_padded_and_packed_batches_cost_what_a_collators_do(cli):
    with fxcost.MetaTensorMode():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False)).bfloat16()
    ids, positions = torch.zeros(2, 512, dtype=torch.long), torch.arange(512)
    collated = {
        "padded": {"attention_mask": (positions < torch.tensor([[512], [100]])).long()},
        "packed": {"position_ids": (positions % 200).repeat(2, 1)},
        "unpadded": {"attention_mask": torch.ones_like(ids)},
    }
    saved = {}
    for filling, inputs in collated.items():
        report = fxcost.analyze(model, (), {"input_ids": ids, "labels": ids, **inputs}, device="h100")
        flag = "" if filling == "unpadded" else f"--{filling}"
        ours = cli("analyze", f"--device h100 --batch 2 --seq 512 --json {flag}")
        assert ours["tokens"]["filling"] == report._record.tokens.filling == filling
        assert ours["memory"]["saved"] == report.memory.saved
        saved[filling] = report.memory.saved
    assert min(saved["padded"], saved["packed"]) - saved["unpadded"] >= 2 * 512 * 512 * 2  # the bias, in bf16


@pytest.mark.parametrize(("command", "flags"), [("analyze", "--device h100"), ("plan", ONE_GPU)])
def test_a_result_says_when_padding_would_not_fit(cli, command, flags):
    """The mask of 256k tokens has 2³⁶ elements, and that of 32k has 2³⁰."""
    out = cli(command, f"{flags} --batch 1 --seq 256k")
    assert float(re.search(r"Padded batches would not fit: .*? (\d+) GiB", out)[1]) > 128 and "fits in" in out
    assert "Padded" not in cli(command, f"{flags} --batch 1 --seq 32k")


@pytest.mark.parametrize("start", [1, 4096, 10**6])
@pytest.mark.parametrize("limit", [128, 1000, 50_000, 10**9])
def test_the_largest_size_is_found_to_within_3_percent(start, limit):
    def plan_at(size):
        if size > limit:
            raise PlanError("No plan fits.")
        return f"plan of {size}"

    size, plan = largest_plan(plan_at, start, 128, 2**24)
    best = min(limit, 2**24) // 128 * 128
    assert plan == f"plan of {size}" and best / (1 + 1 / 32) <= size <= best and size % 128 == 0


def test_where_no_size_fits_three_tries_show_it():
    tried = []

    def plan_at(size):
        tried.append(size)
        raise PlanError("No plan fits.")

    with pytest.raises(PlanError):
        largest_plan(plan_at, 8192, 128, 2**24)
    assert tried == [8192, 4096, 128]


def test_the_longest_sequence_of_a_plan_fits_and_the_next_does_not(cli, tmp_path):
    flags = f"{ONE_GPU} --batch 1 --memory-limit 2MB"
    seq = int(
        re.search(r"Longest sequence .*?: ([\d,]+)", cli("plan", f"{flags} --seq 512 --max-seq"))[1].replace(",", "")
    )
    assert main(["plan", str(tmp_path), *flags.split(), "--seq", str(seq)]) == 0
    assert main(["plan", str(tmp_path), *flags.split(), "--seq", str(seq + 128)]) == 1


@pytest.mark.sweep
def test_the_largest_batch_of_a_cluster_is_that_of_its_replicas(cli):
    flags = "--seq 128 --max-batch --memory-limit 4MB"
    alone, together = (
        int(re.search(r"Largest batch .*?: (\d+)", cli("plan", f"{flags} --recompute none {mesh}"))[1])
        for mesh in ("--ranks 1 --device h100", "--cluster 4xh100 --data-parallel 4 --shard none")
    )
    assert alone > 1 and together == pytest.approx(4 * alone, abs=4)


def test_several_sizes_of_a_cluster_give_the_plan_of_each(cli):
    flags = "--ranks 1 --tensor-parallel 1 --shard none --microbatches 1 --recompute none --batch 2 --memory-limit 9MB"
    out = cli("plan", f"{flags} --cluster 1xh100,2xh100 --seq 32,1M")
    alone = re.search(r"Step time (\S+ \S+)", cli("plan", f"{flags} --cluster 2xh100 --seq 32"))[1]
    assert re.search(rf"2xh100 32 1×2×1 {alone}", out) and "2xh100 1,048,576 no plan" in out
