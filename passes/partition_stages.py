"""`PartitionStages`: the cuts with the shortest simulated step that fit each rank's memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.errors import PlanError
from fxcost.ir import annotations
from fxcost.passes._chain import CostedFlow, cluster_of
from fxcost.planner.chain import Chain
from fxcost.planner.choices import Choices
from fxcost.planner.events import check_size
from fxcost.planner.fitting import Layout
from fxcost.planner.schedules import LOOPED, V_SHAPED, allows
from fxcost.planner.search import Request, SearchResult, Shape, search
from fxcost.records.limits import MAX_RANKS, whole_number
from fxcost.records.units import format_bytes


class Partition(NamedTuple):
    costed: CostedFlow
    layout: Layout


class PartitionStages(PassBase):
    """Sets `node.meta["stage"]`. The graph's example is one micro-batch, and the device is `EstimateTime`'s.

    The options are those of `fxcost.plan`; `microbatches` is by default four for each rank. A cheap node
    that several stages make again is marked with the stage among whose ops it stands.
    """

    def __init__(
        self,
        ranks: int,
        *,
        microbatches: int | None = None,
        schedule: str = "1f1b",
        stages_per_rank: int | str = "auto",
        split: str | Sequence[str] = "auto",
        recompute: str | bool = "auto",
        memory_limit: int | float | str | None = None,
    ) -> None:
        self._ranks = whole_number("ranks", ranks, MAX_RANKS)
        self._count = whole_number("microbatches", 4 * self._ranks if microbatches is None else microbatches)
        self._choices = Choices.checked(self._count, schedule, stages_per_rank, split, recompute, memory_limit)

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(
            graph_module, self, "ShapeProp", "CountFlops", "BackwardCost", "EstimateMemory", "EstimateTime"
        )

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        costed, device = CostedFlow.of(graph_module), annotations.peek(graph_module, "EstimateTime").device

        def shapes(ranks: int) -> list[Shape]:
            cluster = cluster_of([device] * ranks, 1, costed.input_bytes * self._count, self._choices.memory_limit)
            return [Shape(cluster, self._count, 1)]

        layout = best_layouts(self._choices, shapes(self._ranks), shapes, lambda size: costed, runners_up=0)[0]
        annotations.put(graph_module, "PartitionStages", Partition(costed, layout))
        starts = [costed.flow.ops[cut].index for cut in layout.cuts[1:-1]]
        stages = {
            step.node: int(np.searchsorted(starts, step.index, side="right")) for step in reversed(costed.tape.steps)
        }
        stage = 0
        for node in graph_module.graph.nodes:
            node.meta["stage"] = stage = stages.get(node.name, stage)
        for node in graph_module.graph.find_nodes(op="get_attr"):
            node.meta["stage"] = min((user.meta["stage"] for user in node.users), default=0)
        return PassResult(graph_module, False)


def best_layouts(
    choices: Choices,
    shapes: Sequence[Shape],
    deeper: Callable[[int], Sequence[Shape]],
    costed: Callable[[int], CostedFlow | None],
    **options: Any,
) -> list[Layout]:
    """The best first, or a `PlanError`. `deeper` gives the shapes for another number of ranks."""
    flows: dict[Chain, CostedFlow] = {}
    fewest = min(shapes, key=lambda shape: len(shape.cluster.kinds) * shape.microbatches)
    per_rank = choices.stages_per_rank or (2 if choices.schedule in V_SHAPED + LOOPED else 1)
    check_size(len(fewest.cluster.kinds) * per_rank, fewest.microbatches)

    def chain(size: int) -> Chain | None:
        if (found := costed(size)) is None:
            return None
        flows[found.chain] = found
        return found.chain

    def run(choices: Choices, shapes: Sequence[Shape], **options: Any) -> SearchResult:
        names = choices.split
        split = names if isinstance(names, str) else lambda chain: flows[chain].outline.positions(names)
        return search(
            Request(shapes, chain, choices.schedule, choices.stages_per_rank, split, choices.recompute, **options)
        )

    outcome = run(choices, shapes, **options)
    if outcome.layouts:
        return outcome.layouts
    ranks = max(len(shape.cluster.kinds) for shape in shapes)
    if outcome.nearest is None:
        raise _uncuttable(choices, len(fewest.cluster.kinds), per_rank, next(iter(flows.values()), None))
    relaxed = choices._replace(split="auto", schedule=choices.schedule or ("1f1b" if per_rank == 1 else "interleaved"))
    most = min((len(outcome.nearest.pricing.chain.valid) + 1) // per_rank, MAX_RANKS)
    enough = _fewest(lambda count: bool(run(relaxed, deeper(count), any_will_do=True).layouts), ranks, most)
    raise _too_large(outcome.nearest, choices, enough)


def _fewest(fits: Callable[[int], bool], low: int, most: int) -> int | None:
    """The fewest ranks above `low` that fit, by doubling and then halving."""
    high = low
    while True:
        if high >= most:
            return None
        low, high = high, min(2 * high, most)
        if fits(high):
            break
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _too_large(nearest: Layout, choices: Choices, enough: int | None) -> PlanError:
    limits = nearest.pricing.cluster.limits
    rank = int(np.argmax(np.subtract(nearest.peaks, limits)))
    remedies = ["a higher memory_limit", "shorter inputs", "a lighter optimizer or dtype"]
    remedies += ["recomputation"] * (choices.recompute == "none") + ["more micro-batches"] * bool(choices.microbatches)
    ranks = f"The fewest that would fit is {enough} ranks. Or try" if enough else "No number of ranks would fit. Try"
    return PlanError(
        f"No plan fits in memory. In the nearest, rank {rank} of {len(limits)} "
        f"needs {format_bytes(nearest.peaks[rank])} and has {format_bytes(limits[rank])}: "
        f"{format_bytes(nearest.shortfall)} short. {ranks} {', '.join(remedies)}."
    )


def _uncuttable(choices: Choices, ranks: int, per_rank: int, costed: CostedFlow | None) -> PlanError:
    stages, split = ranks * per_rank, choices.split
    if costed is None:
        return PlanError("The model takes no micro-batch of these inputs. Check batch_dims.")
    if not isinstance(split, str):
        given = len(costed.outline.positions(split)) + 1
        fixed = choices.stages_per_rank or (choices.schedule and not allows(choices.schedule, 3))
        needed = f"{stages} stages" if fixed else f"a multiple of {ranks} stages"
        return PlanError(f"split makes {given} stages, and {ranks} ranks need {needed}. Name more or fewer modules.")
    if split == "auto":
        most = len(costed.chain.valid) + 1
        return PlanError(
            f"The graph can be cut into at most {most} stages, and {ranks} ranks need {stages}. Use fewer ranks."
        )
    return PlanError(
        f"split={split!r} cannot make {stages} stages of {costed.tape.name}, which has {len(costed.outline.blocks)} "
        "repeated blocks. Use fewer ranks, or split='auto'."
    )
