"""torch's collectives. The additions that they make belong to the link's time, and are no FLOPs of the model."""

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import FREE, Work
from fxcost.hardware.collectives import Collective
from fxcost.ir.specs import OpCall


def _names(functional: str, blocking: str) -> list[str]:
    namespaces = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
    in_graphs = [f"{namespace}::{name}" for namespace in namespaces for name in functional.split()]
    return in_graphs + [f"c10d::{name}" for name in blocking.split()]


_OPS: dict[Collective, list[str]] = {
    "all-reduce": _names(
        "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_", "allreduce_ allreduce_coalesced_"
    ),
    # A broadcast goes once around the ring too.
    "all-gather": _names(
        "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced broadcast broadcast_",
        "allgather_ _allgather_base_ allgather_into_tensor_coalesced_ broadcast_",
    ),
    "reduce-scatter": _names(
        "reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced",
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    ),
    "all-to-all": [*_names("all_to_all_single", "alltoall_ alltoall_base_"), "_dtensor::shard_dim_alltoall"],
}
COLLECTIVE_OF = {name: collective for collective, names in _OPS.items() for name in names}
COLLECTIVE_OF |= {f"fxcost::{collective.replace('-', '_')}": collective for collective in _OPS}  # `ShardTensors`'s
WAITS = frozenset(_names("wait_tensor", ""))
WRAPPERS = frozenset(_names("_wrap_tensor_autograd", ""))


@rule(*COLLECTIVE_OF, *WAITS, *WRAPPERS)
def free(call: OpCall) -> Work:
    return FREE
