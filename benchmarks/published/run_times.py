"""A published run's step as `fxcost.plan` predicts it, with one trace for all the runs that can share it."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import track

import fxcost
from benchmarks.published.rows import TracedStep, cached, sample_of, seconds_by_family, traced_step
from benchmarks.published.runs import Run, Work
from fxcost.costs.time.fit import Sample, Samples
from fxcost.costs.time.load import Load
from fxcost.hardware.device import factors_of
from fxcost.passes.partition_stages import costed_ops
from fxcost.planner.chain import Chain
from fxcost.planner.events import Events
from fxcost.planner.partition import edges, equal_blocks
from fxcost.planner.patterns import pattern_of
from fxcost.planner.pricing import Pricing
from fxcost.planner.recomputation import Recomputation
from fxcost.probing.known_effects import sharing_effects
from fxcost.records.layout import fields_of
from fxcost.stages.cluster import cluster_of

_NUDGE = 0.01


class Timed(NamedTuple):
    run: Run
    step: Sample  # which gives the step under any factors
    seconds_by_family: Mapping[str, float]  # of a micro-batch, as `step_kind` takes them


class Trace(NamedTuple):
    chains: tuple[Chain, Chain]  # with sums of gradients in their own dtype, and in fp32
    step: TracedStep
    factors: Mapping[str, float]  # that the chains were timed with


def _trace_of(work: Work, device: fxcost.Device, cache: Path | None) -> Trace:
    def make() -> Trace:
        report = work.analyzed(device)
        chain = costed_ops(report.graph_module, "plan").chain
        without_memory = dict.fromkeys(("measure", "rank_state", "host_state"))
        without_memory["alive"] = functools.partial(np.zeros, len(chain))
        chains = [dataclasses.replace(each, widen=None, **without_memory) for each in (chain, chain.with_wide_sums)]
        return Trace(tuple(chains), traced_step(report, device), dict(factors_of(device)))

    key = repr((work[1:], device.name)).encode()
    return cached(cache, f"{work.build.__name__} {hashlib.sha256(key).hexdigest()[:16]}", make)


@sharing_effects()
def timed(runs: Sequence[Run], cache: Path | None) -> list[Timed]:
    sharing = collections.defaultdict(list)
    for run in runs:
        sharing[run.work, run.device].append(run)
    found = []
    for (work, device), own in track(sharing.items(), "Costing the runs' models"):
        trace = _trace_of(work, device, cache)
        directions = trace.step.forward, [*trace.step.backward, *trace.step.accumulation]
        microbatch = sample_of(directions, device, 1.0, 1.0)
        seconds = float(Samples([microbatch], "cuda").predict({"contention": 0.0, **trace.factors})[0])
        families = seconds_by_family(microbatch, device)
        found += [Timed(run, _sample(run, trace, microbatch, seconds), families) for run in own]
    return found


def planned(run: Run) -> fxcost.Plan:
    """The same through the public interface, which traces and searches for this run alone."""
    work, layout = run.work, fields_of(run.layout)
    example = work.build(*work.arguments, work.size * run.microbatches * run.replicas)
    pinned = {"ranks": run.ranks, "microbatches": run.microbatches, "split": "blocks", **layout}
    pinned |= {"schedule": run.schedule, "stages_per_rank": run.stages_per_rank}
    unlimited = {"memory_limit": "100TB", "recompute": "none", "measurements": None}
    options = {**example.options, **work.options(), **pinned, **unlimited}
    return fxcost.plan(example.model, (), example.kwargs, device=run.device, **options)


def _sample(run: Run, trace: Trace, microbatch: Sample, seconds: float) -> Sample:
    """The planner's step, with its slopes in the time of a micro-batch, which takes `seconds`, and in contention."""
    contention = factors_of(run.device)["contention"]
    step = _step_time(run, trace, contention)
    turns = (_step_time(run, trace, contention, pace=1 + _NUDGE) - step) / _NUDGE / seconds
    is_given = "contention" in dict(run.device.factors)  # and so no fit may change it
    hidden = 0.0 if is_given else (_step_time(run, trace, contention + _NUDGE) - step) / _NUDGE
    beside = Load({}, {}, 0, kernels=0, serial={"contention": hidden}, host={})
    return Sample(
        loads=[*((load, count * turns) for load, count in microbatch.loads), (beside, 1)],
        seconds=run.seconds,
        stretches=[*microbatch.stretches, max(microbatch.stretches) + 1],
        fixed=step - turns * seconds - hidden * contention,
    )


def _step_time(run: Run, trace: Trace, contention: float, pace: float = 1.0) -> float:
    """With `pace` times the time of each stage's own work."""
    device = dataclasses.replace(run.device, factors=dict(run.device.factors) | {"contention": contention})
    narrow, wide = trace.chains
    chain = dataclasses.replace(narrow, widen=lambda: wide)
    cluster = cluster_of([device] * run.ranks, 0, None, run.layout)
    events = _events(run.schedule, run.ranks, run.stages_per_rank, run.microbatches)
    pricing = Pricing(Recomputation(chain), cluster, events, "none")
    bounds = [*chain.blocks, min(at for at in (*chain.layers, len(chain)) if at > chain.blocks[-1])]
    starts = [bounds[at] for at in itertools.accumulate(run.blocks[:-1])]
    prices = pricing.prices(edges(chain, starts) if starts else equal_blocks(chain, run.ranks * run.stages_per_rank))
    for figure in (prices.costs.forward, prices.costs.backward, prices.costs.accumulate):
        figure *= pace
    return float(pricing.step_times(prices, np.zeros((1, 1)))[0])


@functools.cache
def _events(schedule: str, ranks: int, stages_per_rank: int, microbatches: int) -> Events:
    return pattern_of(schedule).events(ranks, stages_per_rank, microbatches)
