"""Sharded and tensor-parallel plans give the unsplit model's gradients."""

from tests.runtime.ranks import check_cases, on_ranks

FULL, STATE = ({"data_parallel": 2, "shard": kind} for kind in ("full", "state"))
RECOMPUTE = {"recompute": "full"}


def test_sharded_alone():
    cases = [("llama", "1f1b", None, FULL | RECOMPUTE), ("unet", "zb-h1", None, FULL), ("bert", "gpipe", None, STATE)]
    on_ranks(2, check_cases, cases)


def test_sharded_in_a_pipeline_and_in_hybrid_groups():
    hybrid = FULL | {"data_parallel": 4, "shard_group": 2}
    on_ranks(4, check_cases, [("gpt2", "zbv", 1, FULL), ("gpt2", "1f1b", None, STATE), ("vit", "1f1b", None, hybrid)])
