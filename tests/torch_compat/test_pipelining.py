"""The adaptor to torch's pipeline runtime."""

import inspect
import re

import torch
from torch.distributed.pipelining import PipelineStage, schedules

from fxcost.stages.deferral import Deferral
from fxcost.torch_compat import pipelining
from fxcost.torch_compat.pipelining import Message, Stage, Task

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


def test_a_tensor_of_another_device_is_moved_for_the_wire_and_back():
    """The meta device stands for the one that the tensor is not on."""
    meta, seen = torch.device("meta"), []

    def graph(*received):
        seen.extend(tensor.device for tensor in received)
        return (torch.arange(3),)

    received = Message((3,), torch.int64, False, meta), Message((3,), torch.int64, False)
    (sent,) = pipelining._over_the_wire(Task(graph, received, (), Deferral()), meta, torch.arange(3), torch.arange(3))
    assert seen == [meta, CPU] and sent.device == meta
