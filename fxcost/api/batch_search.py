"""The largest batch whose step fits in memory."""

import functools
from typing import Any

import torch

from fxcost.errors import UsageError
from fxcost.ir import trees
from fxcost.passes.estimate_memory import simulate_memory
from fxcost.recipe.options import Recipe
from fxcost.recipe.road import Example, tape_by
from fxcost.torch_compat import internals

_MOST = 2**31


def largest_batch(model: Any, batch: Example, recipe: Recipe, limit: int) -> int:
    """0 if one sample does not fit. The batch axis is the first, of each tensor that has the first one's size there."""
    template, tensors, _ = trees.flatten(batch)
    given = next((tensor.shape[0] for tensor in tensors if tensor.dim()), None)
    if given is None:
        raise UsageError("The inputs hold no tensor with a batch axis, so there is no batch size to search.")

    @functools.cache
    def peak(size: int) -> int:
        with internals.clean_slate():
            resized = {id(t): _resized(t, size) if t.dim() and t.shape[0] == given else t for t in tensors}
        tape = tape_by(model, trees.fill(template, [resized[id(tensor)] for tensor in tensors]), recipe)
        return simulate_memory(tape, recipe.costing.optimizer if recipe.costing else None).ledger.peak

    # The peak is a maximum of nearly linear functions of the batch, so a line through two points aims well.
    fits, too_large, size = 0, _MOST, given
    for attempt in range(128):
        fits, too_large = (size, too_large) if peak(size) <= limit else (fits, size)
        if too_large - fits == 1:
            break
        other = too_large if fits and too_large < _MOST else size * 2
        start = fits or size
        slope = (peak(other) - peak(start)) / (other - start)
        aim = start + int((limit - peak(start)) / slope) if slope > 0 else 16 * fits or too_large // 2
        if attempt % 3 == 2 and too_large < _MOST:
            aim = (fits + too_large) // 2
        size = min(max(aim, fits + 1), too_large - 1)
    return fits


def _resized(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Integers are repeated, since control flow may read them; the rest becomes meta."""
    if not tensor.is_floating_point() and not tensor.is_meta and size * tensor[0].numel() < 2**24:
        return tensor[torch.arange(size, device=tensor.device) % len(tensor)]
    order = sorted(range(tensor.dim()), key=lambda axis: (axis > 0, -tensor.stride()[axis]))
    meta = torch.empty_permuted((size, *tensor.shape[1:]), order, dtype=tensor.dtype, device="meta")
    return meta.requires_grad_(tensor.requires_grad)
