"""Sharded and tensor-parallel plans give the unsplit model's gradients."""

from tests.runtime.ranks import check_cases, on_ranks

FULL, STATE = ({"data_parallel": 2, "shard": kind} for kind in ("full", "state"))
RECOMPUTE, TENSOR = {"recompute": "full"}, {"tensor_parallel": 2}


def test_sharded_alone():
    cases = [("llama", "1f1b", None, FULL | RECOMPUTE), ("unet", "zb-h1", None, FULL), ("bert", "gpipe", None, STATE)]
    on_ranks(2, check_cases, cases)


def test_sharded_in_a_pipeline_and_in_hybrid_groups():
    hybrid = FULL | {"data_parallel": 4, "shard_group": 2}
    on_ranks(4, check_cases, [("gpt2", "zbv", 1, FULL), ("gpt2", "1f1b", None, STATE), ("vit", "1f1b", None, hybrid)])


def test_tensor_parallel_alone():
    on_ranks(2, check_cases, [("llama", "1f1b", None, TENSOR), ("gpt2", "zb-h1", None, TENSOR | RECOMPUTE)])


def test_tensor_parallel_in_a_pipeline_with_replicas_and_with_sharding():
    cases = [("gpt2", "1f1b", None, TENSOR), ("vit", "1f1b", None, TENSOR | {"data_parallel": 2})]
    on_ranks(4, check_cases, [*cases, ("llama", "1f1b", None, TENSOR | FULL)])
