"""What could run in place of a hot op or chain, and whether it is faster and gives the same numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxcost.costs.counts.counting import Calls, Counted
from fxcost.costs.time.contractions import matmul_precision
from fxcost.costs.time.op_time import op_time
from fxcost.hardware.device import Device
from fxcost.ir.tape import Step, Tape
from fxcost.kernels import products, reductions
from fxcost.kernels.chains import Site, equal_sites, find_chains
from fxcost.kernels.dispatch import backend
from fxcost.kernels.fusing import fused_steps, register
from fxcost.kernels.operands import random_tensor
from fxcost.probing.rewriting import Draft

aten = torch.ops.aten
_SMALLEST_SHARE = 0.002


class Effort(NamedTuple):
    """The least that any kernel must do in one direction."""

    flops: int
    nbytes: int
    roofline: float  # seconds


class SiteGroup(NamedTuple):
    """Sites that do the same thing, such as one in each layer."""

    label: str
    sites: list[Site]
    seconds: float  # estimated, for all sites and both directions
    forward: Effort
    backward: Effort
    contracts: bool


class Candidate(NamedTuple):
    name: str  # "aten", "triton" or "inductor"
    draft: Callable[[Site], list[Step]]  # the steps that replace a site's
    key: str = ""  # of a compiled chain


def groups_of(tape: Tape, forward: Sequence[Calls], backward: Sequence[Calls], device: Device) -> list[SiteGroup]:
    """Every chain and every contraction, the longest in all first."""

    def contracts(step: Step) -> bool:
        return any(work is None or work.macs for _, work in forward[step.index])

    alone = [
        Site((step,), step.inputs, step.outputs, (step,)) for step in tape.steps if contracts(step) and _timeable(step)
    ]
    groups = []
    for sites in equal_sites(find_chains(tape, lambda step: not contracts(step)) + alone):
        site = sites[0]
        forward_calls = [each for step in site.steps for each in forward[step.index]]
        backward_calls = [each for step in site.steps for each in backward[step.index]]
        estimate = sum(op_time(*each, device).seconds for each in forward_calls + backward_calls)
        moved = sum(value.spec.nbytes for value in site.inputs + site.outputs)
        gradients = sum(value.spec.nbytes for value in site.inputs if value.requires_grad)
        is_contraction = contracts(site.steps[0])
        precision = matmul_precision(site.outputs[0].spec.dtype, device) if is_contraction else "fp32"
        group = SiteGroup(
            label=_label(site),
            sites=sites,
            seconds=estimate * len(sites),
            forward=_effort(forward_calls, moved, precision, device),
            backward=_effort(backward_calls, moved + gradients if backward_calls else 0, precision, device),
            contracts=is_contraction,
        )
        groups.append(group)
    return sorted(groups, key=lambda group: -group.seconds)


def _effort(calls: Sequence[Counted], nbytes: int, precision: object, device: Device) -> Effort:
    flops = sum(work.flops for _, work in calls if work)
    return Effort(flops, nbytes, roofline=max(flops / device.peak_flops(precision), nbytes / device.bandwidth))


def hottest(groups: Sequence[SiteGroup], share: float) -> list[SiteGroup]:
    """The first of `groups` that make up `share` of the contractions' time, and of the chains'."""
    total = {kind: sum(group.seconds for group in groups if group.contracts == kind) for kind in (False, True)}
    covered, hot = dict.fromkeys(total, 0.0), []
    for group in groups:
        worth_compiling = group.seconds >= _SMALLEST_SHARE * sum(total.values())
        if worth_compiling and covered[group.contracts] < share * total[group.contracts]:
            covered[group.contracts] += group.seconds
            hot.append(group)
    return hot


def candidates_for(tape: Tape, group: SiteGroup, kind: str) -> list[Candidate]:
    """ATen's own comes first. Triton is offered only where it runs compiled: never under its interpreter."""
    site = group.sites[0]
    found = [Candidate("aten", lambda site: list(site.steps))]
    if backend(kind) == "triton" and _triton_steps(site):
        found.append(Candidate("triton", _triton_steps))
    if not group.contracts:
        key = register(tape, site)
        found.append(Candidate("inductor", functools.partial(fused_steps, key), key))
    return found


def data_for(site: Site, device: torch.device, *, positive: bool) -> list[Tensor]:
    """Integers are zero, which is a valid index or label whatever they are for."""
    tensors = []
    for at, value in enumerate(site.inputs):
        dtype = value.spec.dtype
        ranged = (0.1, 0.9) if positive and dtype.is_floating_point else ()
        bounds = ranged if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool else (0, 1)
        tensors.append(random_tensor(value.spec, device, *bounds, seed=at).requires_grad_(value.requires_grad))
    return tensors


def _timeable(step: Step) -> bool:
    own_kernels = all(call.op.namespace == "aten" for call in step.effect.calls) and not step.has_own_backward
    return own_kernels and bool(step.outputs) and all(value.spec.dtype.is_floating_point for value in step.inputs)


def _label(site: Site) -> str:
    names = [step.op for step in site.steps if not all(call.op.is_view for call in step.effect.calls)]
    shapes = [value.spec for value in site.inputs]
    shown = shapes[:2] if len(site.steps) == 1 else [max(shapes, key=lambda spec: spec.numel)]
    listed = names if len(names) <= 6 else [*names[:6], "…"]
    return " ".join([", ".join(listed), *map(str, shown)])


def _triton_steps(site: Site) -> list[Step]:
    """The site in terms of our kernels, or nothing if they cannot stand for it."""
    step, result = site.steps[-1], site.outputs[0].spec
    if len(site.steps) > 1 or len(site.outputs) > 1 or result != result.contiguous(result.shape, result.dtype):
        return []
    (args, kwargs), call, draft = step.arguments(), step.effect.calls[-1], Draft(step, autocast=True)
    product = torch.ops.fxcost.matmul.default
    if step.op in ("linear", "matmul", "mm", "bmm", "addmm") and not kwargs and result.dtype in products.DTYPES:
        a, b, *rest = (*args[1:], args[0]) if step.op == "addmm" else args
        bias = rest[0] if rest else None
        transposed = step.op == "linear" and len(b.spec.shape) == 2
        out = draft.call(product, a, draft.call(torch.t, b) if transposed else b)
        if bias is not None:
            draft.call(torch.add, out, draft.call(torch.Tensor.to, bias, result.dtype))
        return draft.giving(site.outputs)
    op = {aten.sum: "sum", aten.mean: "mean", aten.amax: "max"}.get(call.op.overloadpacket)
    x, dims = site.inputs[0], call.arg("dim") or (None,)
    if op and len(step.effect.calls) == len(dims) == 1 and x.spec.dtype == result.dtype in reductions.FLOATS:
        draft.call(torch.reshape, draft.call(torch.ops.fxcost.reduce.default, x, op, dims[0]), result.shape)
        return draft.giving(site.outputs)
    return []
