"""What the search found, gathered into a `PlanRecord`."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import fx

from fxcost.api.assembly import device_summary, report_record
from fxcost.capture.inputs import Inputs
from fxcost.costs.memory.optimizers import as_stepped, summing_warnings
from fxcost.ir import annotations, graph_ops
from fxcost.passes.count_flops import forward_counts
from fxcost.planner.fitting import Layout
from fxcost.planner.occupancy import FORWARD, HELD, SIZES
from fxcost.planner.schedules import B, F, W
from fxcost.planner.search import baselines
from fxcost.recipe.options import Recipe
from fxcost.recipe.rewrites import records_of
from fxcost.records.plan import Alternative, PlanRecord, RankRecord, StageRecord
from fxcost.records.report import DeviceSummary, Memory
from fxcost.records.units import format_bytes, format_seconds
from fxcost.stages.costing import CostedOps
from fxcost.stages.placement import fingerprint, planned_stages


def plan_record(
    graph_module: fx.GraphModule, state: Mapping[str, torch.Tensor], example: Inputs, notes: Sequence[str]
) -> PlanRecord:
    """For a graph that has been partitioned. `state` is the model's own, and `example` is one micro-batch."""
    costed, layouts, devices, _ = annotations.peek(graph_module, "PartitionStages")
    layout, tape, report = layouts[0], costed.tape, report_record(graph_module)
    recipe: Recipe = annotations.peek(graph_module, "recipe") or Recipe()
    events, replicas = layout.pricing.events, layout.pricing.cluster.mesh.data_parallel
    counts = forward_counts(graph_module, tape)
    summaries = {device: device_summary(device, counts) for device in dict.fromkeys(devices)}
    stages = _stages(layout, costed)
    ranks = _ranks(layout, costed, [(summaries[device], device.overhead) for device in devices[: events.ranks]])
    busy = events.microbatches * sum(stage.time for stage in stages) + sum(rank.optimizer_time for rank in ranks)
    step_time = max(layout.step_time, 1e-9)
    bubble = max(1 - busy / events.ranks / step_time, 0.0)
    flops = (report.forward.flops + report.backward.flops) * events.microbatches
    limited_by, explanation = _limit(layout, costed, bubble)
    if len({device.kind for device in devices}) > 1:
        notes = [
            *notes,
            f"The ranks mix CPUs and GPUs. Memory follows the kernels of {devices[0].name} on all of them.",
        ]
    trained = costed.homes.trained([(0, len(costed.flow.ops))])
    notes = [*notes, *summing_warnings(costed.optimizer, trained, events.microbatches)]
    return PlanRecord(
        report=report,
        schedule=events.name,
        microbatches=events.microbatches,
        microbatch_size=example.size,
        data_parallel=replicas,
        per_machine=devices[0].per_machine,
        master_weights=costed.optimizer is not None and costed.optimizer.master_weights,
        stages=stages,
        ranks=ranks,
        step_time=step_time,
        bubble=bubble,
        mfu=flops / step_time / sum(rank.device.peak_flops for rank in ranks),
        measured_share=report.measured_share,
        limited_by=limited_by,
        explanation=explanation,
        baselines=tuple(map(_alternative, baselines(layout))),
        runners_up=tuple(map(_alternative, layouts[1:])),
        blocks=tuple(costed.outline.blocks),
        inputs=example.describe(),
        fingerprint=fingerprint(state),
        passes=records_of(recipe.passes),
        needs_loss_fn=recipe.loss_fn is not None,
        autocast=None if recipe.autocast is None else str(recipe.autocast).removeprefix("torch."),
        opaque=tuple(dict.fromkeys(step.module for step in tape.steps if isinstance(step.func, graph_ops.Opaque))),
        warnings=tuple(notes),
    )


def _stages(layout: Layout, costed: CostedOps) -> tuple[StageRecord, ...]:
    stages = []
    costs, transfers = layout.prices.costs[:, 0], [*layout.prices.transfers[:, 0], 0.0]
    for at, (planned, (start, stop)) in enumerate(
        zip(planned_stages(costed, layout), itertools.pairwise(layout.cuts), strict=True)
    ):
        forward, backward, weight = map(float, layout.durations[at, [F, B, W]])
        stages.append(
            StageRecord(
                **planned._asdict(),
                modules=costed.outline.modules(start, stop),
                params=round(costs.params[at]),
                forward=max(forward, 0.0),
                backward=max(backward, 0.0),
                weight=max(weight, 0.0) if layout.pricing.split else 0.0,
                recompute=max(min(float(costs.replay[at]) + layout.options[at].time, backward), 0.0),
                saved=max(int(layout.sizes[at].held), 0),
                sent=int(costed.chain.crossing[stop]) if stop < len(costed.chain) else 0,
                transfer=float(transfers[at]),
            )
        )
    return tuple(stages)


def _ranks(layout: Layout, costed: CostedOps, devices: Sequence[tuple[DeviceSummary, int]]) -> tuple[RankRecord, ...]:
    pricing, prices, events = layout.pricing, layout.prices, layout.pricing.events
    ends = events.ends(layout.durations[..., None], prices.transfers)[:, 0]
    lengths = layout.durations[events.stage, events.kind]
    ranks = []
    for rank, (summary, overhead) in enumerate(devices):
        own, stages = events.of(rank), events.stages_of[rank]
        ranges = [(layout.cuts[stage], layout.cuts[stage + 1]) for stage in stages]
        state, trained = costed.homes.held(ranges), costed.homes.trained(ranges)
        moments = pricing.moments[rank].reshape(-1, len(stages), SIZES)
        memory = Memory(
            params=sum(value.storage.nbytes for value in state if value.storage.kind == "param"),
            buffers=sum(value.storage.nbytes for value in state if value.storage.kind != "param"),
            grads=sum(as_stepped(costed.optimizer, spec).nbytes for spec in trained),
            optimizer=sum(costed.update(trained).state),
            saved=int(((moments[..., HELD] + moments[..., FORWARD]) @ [layout.sizes[s].held for s in stages]).max()),
            peak=layout.peaks[rank],
            overhead=overhead,
        )
        idle = np.maximum.accumulate(np.rint((ends[own] - lengths[own].cumsum()) * 1e9).clip(0))
        ranks.append(
            RankRecord(
                device=summary,
                limit=pricing.cluster.limits[rank],
                memory=memory,
                reduce_time=float(prices.replica_sum[rank, 0] + prices.tie_sum[0]),
                optimizer_time=float(prices.rank_costs.optimizer[rank, 0]),
                order=tuple(events.code[own].tolist()),
                waits=tuple(map(int, np.diff(idle, prepend=0).tolist())),
            )
        )
    return tuple(ranks)


def _alternative(layout: Layout) -> Alternative:
    events, cluster = layout.pricing.events, layout.pricing.cluster
    return Alternative(
        split=layout.split,
        schedule=events.name,
        ranks=events.ranks,
        data_parallel=cluster.mesh.data_parallel,
        microbatches=events.microbatches,
        step_time=layout.step_time,
        peak=max(layout.peaks),
        fits=layout.shortfall <= 0,
        stage_times=tuple(layout.durations[:, [F, B]].sum(axis=1).tolist()),
    )


def _limit(layout: Layout, costed: CostedOps, bubble: float) -> tuple[str, str]:
    """Whichever cause costs the largest share of the step, each found by taking it away."""
    pricing, prices, chain, step_time = layout.pricing, layout.prices, costed.chain, layout.step_time or 1.0
    events = pricing.events
    free = prices._replace(
        transfers=0 * prices.transfers, replica_sum=0 * prices.replica_sum, tie_sum=0 * prices.tie_sum
    )
    links = 1 - float(pricing.step_times(free, layout.replay)[0]) / step_time
    memory = 1 - float(pricing.step_times(prices, 0 * layout.replay)[0]) / step_time
    times = chain.costs.time[0]
    heaviest, fair = int(times.argmax()), float(times.sum()) / events.stages
    excess = float(times[heaviest]) - fair
    op = min(excess * events.microbatches / step_time, bubble) if events.stages > 1 else 0.0
    step = costed.flow.ops[heaviest]
    fullest = int(np.argmax(np.divide(layout.peaks, pricing.cluster.limits)))
    causes = {
        "op": (
            op,
            f"One op, {step.op} in {step.module or 'the model'}, takes {format_seconds(times[heaviest])}, above a "
            f"stage's fair share of {format_seconds(fair)}. More stages would not help; splitting that op would.",
        ),
        "memory": (
            memory,
            f"Recomputation costs {memory:.0%} of the step. Rank {fullest} is the fullest, at "
            f"{format_bytes(layout.peaks[fullest])} of {format_bytes(pricing.cluster.limits[fullest])}.",
        ),
        "link": (links, f"Transfers and the summing of gradients cost {links:.0%} of the step."),
        "bubble": (
            bubble - max(op, 0) - links,
            f"Ranks idle for {bubble:.0%} of the step, as the pipeline fills and drains or waits for its slowest "
            "stage. More micro-batches, or fewer ranks, would shrink that.",
        ),
        "compute": (0.05, f"Ranks compute for {1 - bubble:.0%} of the step, so only faster kernels would gain much."),
    }
    cause = max(causes, key=lambda name: causes[name][0])
    return cause, causes[cause][1]
