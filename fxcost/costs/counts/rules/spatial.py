"""Pooling and resampling."""

import math
import re

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work
from fxcost.ir.specs import OpCall

_MAX_POOLS = "max_pool2d_with_indices max_pool3d_with_indices fractional_max_pool2d fractional_max_pool3d"
_RESAMPLERS = """upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa"""
NEAREST = " ".join(f"{stem}{axes}d" for stem in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3))


def _backward(names: str) -> list[str]:
    return [f"{name}_backward" for name in names.split()]


def _axes(call: OpCall) -> int:
    return int(re.findall(r"(\d)d", call.op.__name__)[0])


def _window(call: OpCall) -> int:
    kernel = call.arg("kernel_size")
    return math.prod(kernel) if len(kernel) > 1 else kernel[0] ** _axes(call)


@rule(_MAX_POOLS, "max_pool1d max_pool2d max_pool3d avg_pool2d avg_pool3d")
def pool(call: OpCall) -> Work:
    return Work(0, call.results[0].numel * _window(call))


@rule("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(call: OpCall) -> Work:
    return Work(0, call.args[0].numel * _window(call))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d")
@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_pool(call: OpCall) -> Work:
    return Work(0, max(call.args[0].numel, call.results[0].numel))


@rule(*_backward(f"{_MAX_POOLS} adaptive_max_pool2d adaptive_max_pool3d {NEAREST}"), "col2im unfold_backward")
@rule(*(f"{kind}_pad{axes}d_backward" for kind in ("reflection", "replication") for axes in (1, 2, 3)))
def add_into_place(call: OpCall) -> Work:
    return Work(0, call.args[0].numel)


@rule(_RESAMPLERS, *_backward(_RESAMPLERS))
def interpolate(call: OpCall) -> Work:
    """A multiply and an add for each tap."""
    name = call.op.__name__
    taps = (4 if "cubic" in name else 2) ** _axes(call)
    return Work(0, 2 * taps * (call.args[0] if "backward" in name else call.results[0]).numel)


@rule("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(call: OpCall) -> Work:
    taps = (2, 0, 4)[call.arg("interpolation_mode")] ** _axes(call)
    return Work(
        0, 4 * taps * call.args[0].numel if "backward" in call.op.__name__ else 2 * taps * call.results[0].numel
    )


@rule("affine_grid_generator")
def affine_grid(call: OpCall) -> Work:
    return Work(0, 2 * call.results[0].numel * call.args[0].shape[-1])


@rule("torchvision::roi_align torchvision::_roi_align_backward torchvision::roi_pool torchvision::_roi_pool_backward")
def region_pool(call: OpCall) -> Work:
    """Bilinear samples; an adaptive number of them is taken as two an axis."""
    bins = call.args[0] if "backward" in call.op.__name__ else call.results[0]
    ratio = call.arg("sampling_ratio", 0)
    return Work(0, 8 * bins.numel * (ratio if ratio > 0 else 2) ** 2)


@rule("torchvision::nms")
def non_maximum_suppression(call: OpCall) -> Work:
    """An overlap, of about ten operations, for each pair of boxes."""
    return Work(0, 10 * math.comb(call.args[0].shape[0], 2))
