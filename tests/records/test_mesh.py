"""The mesh numbers processes as torch's own `DeviceMesh` lays them out."""

import pytest
import torch

from fxcost.records.mesh import AXES, Coordinates, Mesh


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 1, 4, 2), (1, 2, 2, 3)])
def test_groups_are_lines_of_the_grid(shape):
    mesh = Mesh(*shape, per_machine=4)
    grid = torch.arange(mesh.world_size).view(shape)
    for process in range(mesh.world_size):
        at = mesh.coordinates(process)
        assert grid[at] == mesh.process(at) == process and mesh.machine(process) == process // 4
        for axis in AXES:
            assert list(mesh.group(at, axis)) == grid[tuple(at._replace(**{axis: slice(None)}))].tolist()
    assert list(mesh.holders({shape[0] - 1})) == grid[-1].flatten().tolist()


def test_replicas_of_a_rank_are_neighbours():
    mesh = Mesh(pipeline=4, replicate=2)
    assert [mesh.process(Coordinates(rank, replica)) for rank in range(4) for replica in range(2)] == list(range(8))
