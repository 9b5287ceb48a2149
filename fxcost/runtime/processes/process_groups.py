"""The groups that one process of a pipeline belongs to."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from fxcost.records.layout import Layout
from fxcost.records.mesh import BATCH_AXES, CONTEXT, GRAPH_AXES, PIPELINE
from fxcost.runtime.processes.graph_groups import GraphGroups
from fxcost.runtime.processes.groups import Peers, group_along, peers_along


class ProcessGroups(NamedTuple):
    """The processes that this one talks to."""

    pipeline: dist.ProcessGroup | None
    in_graphs: GraphGroups
    replicas: Peers
    one_replica: Peers | None  # on the host, where each replica has a batch of its own
    same_inputs: Peers  # that add up an input's gradient

    @classmethod
    def of(cls, layout: Layout, local_batches: bool, device: torch.device) -> "ProcessGroups":
        """Every process must ask."""
        mesh = layout.mesh
        pipeline = group_along(mesh, PIPELINE)
        dist.all_reduce(torch.zeros(1, device=device), group=pipeline)  # NCCL's first call needs all
        return cls(
            pipeline=pipeline,
            in_graphs=GraphGroups(layout, device),
            replicas=peers_along(mesh, *BATCH_AXES),
            one_replica=peers_along(mesh, PIPELINE, *GRAPH_AXES, on_host=True) if local_batches else None,
            same_inputs=peers_along(mesh, PIPELINE, CONTEXT, *(() if local_batches else BATCH_AXES)),
        )
