"""The private parts of FSDP2 and DTensor that the runtime calls."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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
