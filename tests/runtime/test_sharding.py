"""Sharded and tensor-parallel plans give the unsplit model's gradients."""

import pytest

from fxcost.records.plan import SCHEDULES
from tests import zoo
from tests.runtime.ranks import check_cases, on_ranks

FULL, STATE, REPLICAS = ({"data_parallel": 2, "shard": kind} for kind in ("full", "state", "none"))
HYBRID, OVER_FOUR = ({"data_parallel": 4, "shard_group": size} for size in (2, 4))
RECOMPUTE, TENSOR = {"recompute": "full"}, {"tensor_parallel": 2}
TRANSFORMERS = ["vit", "gpt2", "bert", "llama", "t5", "mixtral"]


def test_on_two_processes():
    sharded = [("llama", "1f1b", None, FULL | RECOMPUTE), ("unet", "zb-h1", None, FULL)]
    on_ranks(2, check_cases, [*sharded, ("llama", "1f1b", None, TENSOR)])


def test_in_pipelines_and_hybrid_groups():
    cases = [("gpt2", "zbv", 1, FULL), ("vit", "1f1b", None, STATE | HYBRID)]
    on_ranks(4, check_cases, [*cases, ("gpt2", "1f1b", None, TENSOR | FULL)])


def cases_for(name, meshes, turn):
    """Each mesh under the next of the schedules, by turns with recomputation and at random cuts."""
    for at, mesh in enumerate(meshes, turn):
        seed = at if at % 3 and "tensor_parallel" not in mesh else None
        yield name, SCHEDULES[at % 8], seed, mesh | (RECOMPUTE if at // 3 % 2 else {})


ALL_FOUR = [kind | groups for groups in (HYBRID, OVER_FOUR) for kind in (FULL, STATE)]
WITH_TENSOR = [*(TENSOR | each for each in (FULL, STATE, REPLICAS)), {"tensor_parallel": 4}]
SWEEPS = {
    "sharded on 2": (2, list(zoo.MODELS), [FULL, STATE] * 5 + [FULL]),
    "sharded on 4": (4, list(zoo.MODELS), [FULL, STATE] * 2 + ALL_FOUR),
    "tensor on 2": (2, TRANSFORMERS, [TENSOR] * 8),
    "tensor on 4": (4, TRANSFORMERS, [TENSOR] * 4 + WITH_TENSOR),
    "all on 8": (8, TRANSFORMERS, [TENSOR | FULL]),
}


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", SWEEPS)
def test_sweep(kind):
    """152 combinations with sharding, and 102 with tensor parallelism. What a mesh leaves over is its pipeline."""
    processes, names, meshes = SWEEPS[kind]
    cases = [case for turn, name in enumerate(names) for case in cases_for(name, meshes, 3 * turn)]
    on_ranks(processes, check_cases, cases, timeout=1700)
