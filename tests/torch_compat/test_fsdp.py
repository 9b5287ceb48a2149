"""The private parts of FSDP2 and DTensor that the runtime calls."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from fxcost.torch_compat import fsdp
from tests.runtime.alone import one_rank


def test_a_module_that_is_never_called_is_gathered_and_reduced():
    with one_rank():
        mesh, root = init_device_mesh("cpu", (1,)), nn.Sequential(nn.Linear(3, 2, bias=False))
        unit = fully_shard(root[0], mesh=mesh)
        fsdp.start(fully_shard(root, mesh=mesh))
        shard = unit.weight
        unit.unshard()
        (3 * unit.weight).sum().backward()
        fsdp.after_backward(unit)
        fsdp.finish(root)
        assert unit.weight is shard and torch.equal(fsdp.local(shard.grad), torch.full((2, 3), 3.0))
        assert torch.equal(fsdp.placed_like(torch.ones(2, 3), shard).full_tensor(), torch.ones(2, 3))


def test_a_hook_before_backward_survives_a_write_to_a_view():
    weight, seen = torch.ones(4, requires_grad=True), []
    view = (2 * weight).view(2, 2)
    fsdp.before_backward_of(view, lambda _: seen.append(weight.grad))
    view.relu_().sum().backward()
    assert seen == [None]


def test_a_piece_inside_a_buffer_can_be_copied_and_reading_a_number_is_seen():
    seen = []
    with one_rank():
        other = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        placed = fsdp.placed_like(torch.arange(4.0)[2:], other)
        assert fsdp.local(copy.deepcopy(placed)).tolist() == [2, 3]
        fsdp.before_reading_a_number(seen.append)
        assert placed.sum().item() == 5 and len(seen) == 1


def test_an_op_can_be_answered_before_it_is_placed():
    with one_rank():
        marked = distribute_tensor(torch.zeros(7, 1, 7), init_device_mesh("cpu", (1,)), [Shard(0)])
        fsdp.before_placing_an_op(lambda op, args, kwargs: torch.ones(()) if args[0] is marked else NotImplemented)
        assert marked.neg().tolist() == marked.neg().tolist() == 1
