"""The adaptor to torch's pipeline runtime."""

import copy
import functools
import inspect
import re

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, schedules
from torch.distributed.tensor import DTensor

from fxcost.planner.events import Events
from fxcost.runtime.stages import Timetable
from fxcost.stages.deferral import Deferral
from fxcost.torch_compat import pipelining
from fxcost.torch_compat.pipelining import Message, Stage, StageModule, Task
from tests.runtime.ranks import on_ranks

CPU = torch.device("cpu")
OUR_METHODS = {"wait_for_sends", "_post", "_wait", "_expect", "_keep_differentiable", "_fail"}


def test_every_overridden_method_is_in_the_installed_torch():
    for name, method in vars(Stage).items():
        if inspect.isfunction(method):
            assert hasattr(PipelineStage, name) == (name not in OUR_METHODS), name


def test_every_attribute_that_is_set_is_one_that_the_installed_torch_reads():
    checks = ["_stage_meta", "_runtime_validate"] if pipelining._HAS_STAGE_META else ["_outputs_meta"]
    tables = ["args_recv_info", "grad_recv_info", "act_send_info", "grad_send_info", "fwd_cache", "bwd_cache"]
    runtime = ["pipeline_order_with_comms", "_stages_forward_initialized", "_stages_backward_initialized"]
    for module, names in [
        (pipelining.stages, [*checks, *tables, "chunks", "dw_builder", "stage_index_to_group_rank"]),
        (schedules, runtime),
    ]:
        for name in names:
            assert re.search(rf"self\.{name}\b", inspect.getsource(module)), name


class Layer(StageModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)


def _layer(module, x, last, *received):
    """The positions cross too: integers, which have no gradient."""
    x, positions = received or (x, torch.arange(len(x)))
    assert not isinstance(module.linear.weight, DTensor)
    y = module.linear(x).tanh()
    return ((y * positions[:, None]).sum(),) if last else (y, positions)


def _sharded_stages_with_micro_batches_of_their_own_shapes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "shard"))
    rank, shard = mesh.get_coordinate()
    for schedule, per_rank in [("1f1b", 1), ("zbv", 2), ("looped-bfs", 4)]:
        events = Events(schedule, 2, per_rank, 3)
        layers = [Layer() for _ in range(events.stages)]
        data = [[torch.randn(rows, 4) for rows in (2, 5, 1)] for _ in range(2)]
        reference = copy.deepcopy(layers)
        for x in (*data[0], *data[1]):
            passed = ()
            for layer in reference:
                passed = _layer(layer, x, layer is reference[-1], *passed)
            passed[0].backward()

        modules, tasks = {}, {}
        for at in events.stages_of[rank].tolist():
            modules[at], last, tasks[at] = fully_shard(layers[at], mesh=mesh["shard"]), at == events.stages - 1, []
            for x in data[shard]:
                messages = Message((len(x), 4), torch.float32, True), Message((len(x),), torch.int64, False)
                graph = functools.partial(_layer, layers[at], x, last)
                tasks[at].append(Task(graph, messages if at else (), () if last else messages, Deferral()))
        timetable = Timetable(events, rank, True, CPU, mesh.get_group("pipeline"))
        for steps in (1, 2):
            timetable.run(tasks, modules)
            for at, module in modules.items():
                for parameter, expected in zip(module.parameters(), reference[at].parameters(), strict=True):
                    assert parameter.to_local().numel() * 2 == expected.numel()
                    torch.testing.assert_close(parameter.grad.full_tensor(), steps * expected.grad / 2)
    return dist.get_rank()


def test_sharded_stages_with_micro_batches_of_their_own_shapes():
    assert on_ranks(4, _sharded_stages_with_micro_batches_of_their_own_shapes) == [0, 1, 2, 3]


def test_a_tensor_of_another_device_is_moved_for_the_wire_and_back():
    """The meta device stands for the one that the tensor is not on."""
    meta, seen = torch.device("meta"), []

    def graph(*received):
        seen.extend(tensor.device for tensor in received)
        return (torch.arange(3),)

    received = Message((3,), torch.int64, False, meta), Message((3,), torch.int64, False)
    (sent,) = pipelining._over_the_wire(Task(graph, received, (), Deferral()), meta, torch.arange(3), torch.arange(3))
    assert seen == [meta, CPU] and sent.device == meta
