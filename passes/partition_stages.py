"""`PartitionStages`: the cuts with the shortest simulated step that fit each rank's memory."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.errors import PlanError
from fxcost.hardware.device import Device
from fxcost.ir import annotations
from fxcost.ir.tape import Tape
from fxcost.passes.estimate_memory import memory_estimate
from fxcost.passes.estimate_time import TimeEstimate, time_estimate
from fxcost.passes.own_rewrite import splits_on
from fxcost.passes.shape_prop import shapes
from fxcost.planner.choices import Choices
from fxcost.planner.fitting import Candidate
from fxcost.planner.forms import Forms
from fxcost.planner.making import with_best_schedule
from fxcost.planner.refusals import last_resort, more_ranks
from fxcost.planner.search import Search
from fxcost.planner.trials import BatchSharing
from fxcost.records.limits import MAX_RANKS, whole_number
from fxcost.records.mesh import EXPERT
from fxcost.records.schedule import Schedule
from fxcost.sharding.experts.layers import expert_weights
from fxcost.stages.assignment import checked_stages, cuts_of
from fxcost.stages.cluster import cluster_of
from fxcost.stages.costing import CostedOps, DeviceTimes
from fxcost.stages.units import Experts


class Partition(NamedTuple):
    costed: CostedOps
    candidates: Sequence[Candidate]  # the chosen one, then the runners-up
    devices: Sequence[Device]  # of each rank
    choices: Choices


class PartitionStages(PassBase):
    """Sets `node.meta["stage"]`, from each node's `time`. The graph's example is one micro-batch.

    The options are those of `fxcost.plan`; `microbatches` is by default four for each rank. A cheap node
    that several stages make again is marked with the stage among whose ops it stands.
    """

    def __init__(
        self,
        ranks: int,
        *,
        microbatches: int | None = None,
        schedule: str | Schedule = "1f1b",
        stages_per_rank: int | str = "auto",
        split: str | Sequence[str] = "auto",
        recompute: str | bool = "auto",
        memory_limit: int | float | str | None = None,
    ) -> None:
        self._ranks = whole_number("ranks", ranks, MAX_RANKS)
        count = "auto" if microbatches is None else whole_number("microbatches", microbatches)
        choices = Choices.checked(count, schedule, stages_per_rank, split, recompute, memory_limit)
        choices.depth(self._ranks)
        self._choices = choices._replace(microbatches=choices.microbatches or 4 * self._ranks)

    def requires(self, graph_module: fx.GraphModule) -> None:
        require_costs(graph_module, self)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        costed = costed_ops(graph_module, self)
        candidates = candidates_on_one_device(costed, self._choices, self._ranks)
        label_stages(graph_module, Partition(costed, candidates, costed.devices * self._ranks, self._choices))
        return PassResult(graph_module, False)


def require_costs(graph_module: fx.GraphModule, asker: object) -> None:
    """Times that someone set on the nodes stand in for the passes that would estimate them."""
    annotations.check_graph(graph_module, asker)
    if annotations.edits(graph_module, "time") and not annotations.peek(graph_module, "EstimateTime"):
        return annotations.require(graph_module, asker, "ShapeProp", "EstimateMemory")
    annotations.require(
        graph_module, asker, "ShapeProp", "CountFlops", "BackwardCost", "EstimateMemory", "EstimateTime"
    )


def costed_ops(
    graph_module: fx.GraphModule, asker: object, kinds: Sequence[TimeEstimate | None] = (None,), *, whole: bool = False
) -> CostedOps:
    """The graph's ops with an estimate of their times for each kind of device. None is the graph's own."""
    estimates = [time_estimate(graph_module, asker, own) for own in kinds]
    times = [DeviceTimes(each.device, each.timings, each.host_exposure, each.launching) for each in estimates]
    return CostedOps(estimates[0].tape, times, memory_estimate(graph_module).optimizer, _experts(graph_module), whole)


def _experts(graph_module: fx.GraphModule) -> Experts:
    """Where they are not split, their size still bounds what splitting them would gain."""
    split = splits_on(graph_module).get(EXPERT)
    return Experts(split.weights.divided, split.degree) if split else Experts(expert_weights(shapes(graph_module)))


def candidates_on_one_device(costed: CostedOps, choices: Choices, ranks: int) -> list[Candidate]:
    """The best candidate on ranks that are all of one kind, for the given number of micro-batches."""
    count = choices.microbatches or 1

    def sharings(ranks: int) -> list[BatchSharing]:
        cluster = cluster_of(costed.devices * ranks, costed.input_bytes * count, choices.memory_limit)
        return [BatchSharing(cluster, count, 1)]

    forms = Forms(lambda form: costed)
    search = Search(forms, choices, sharings(ranks))
    best = search.best(settled=True) or last_resort(search, lambda near: more_ranks(forms, choices, near, sharings))
    return with_best_schedule([best], choices)[:1]


def label_stages(graph_module: fx.GraphModule, partition: Partition) -> None:
    tape = partition.costed.tape
    first = {step.node: stage for step, stage in reversed(list(zip(tape.steps, step_stages(partition), strict=True)))}
    stages, stage = {}, 0
    for node in graph_module.graph.nodes:
        stages[node.name] = stage = first.get(node.name, stage)
    for node in graph_module.graph.find_nodes(op="get_attr"):
        stages[node.name] = min((stages[user.name] for user in node.users), default=0)
    annotations.put(graph_module, "PartitionStages", partition)
    annotations.write(graph_module, "stage", stages)


def step_stages(partition: Partition) -> list[int]:
    """The stage of each step. A node that runs several, such as a `call_module`, can be cut inside."""
    costed = partition.costed
    starts = [costed.flow.ops[cut].index for cut in partition.candidates[0].cuts[1:-1]]
    return [bisect.bisect_right(starts, step.index) for step in costed.tape.steps]


def has_stages(graph_module: fx.GraphModule) -> bool:
    return bool(annotations.peek(graph_module, "PartitionStages") or annotations.edits(graph_module, "stage"))


def stage_labels(graph_module: fx.GraphModule, tape: Tape) -> list[object]:
    """For each step of `tape`, the stage that its node names, whoever set it; None where it names none."""
    partition: Partition | None = annotations.peek(graph_module, "PartitionStages")
    edited = annotations.edits(graph_module, "stage")
    planned: list[int | None] = [*step_stages(partition)] if partition else [None] * len(tape.steps)
    return [edited.get(step.node, stage) for step, stage in zip(tape.steps, planned, strict=True)]


def follow_stages(graph_module: fx.GraphModule, costed: CostedOps) -> tuple[str, ...]:
    """Have the planner cut where the nodes' own stages say. Returns the names of the cuts."""
    cuts = cuts_of(costed.flow, checked_stages(costed.flow, stage_labels(graph_module, costed.tape)))
    for stage, (start, stop) in enumerate(itertools.pairwise(cuts)):
        if start == stop:
            raise PlanError(f"Stage {stage} has only cheap ops, which the other stages make again. Give it a layer.")
    costed.assigned = cuts[1:-1]
    return tuple(map(costed.outline.cut_name, costed.assigned))
