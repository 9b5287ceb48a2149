"""Inputs that a library drops once it has looked at them, which lets attention take its fastest kernel."""

import torch

from fxcost.capture.evaluation import Evaluator
from fxcost.ir.effects import NeedsValues
from fxcost.ir.tape import Value

_MOST_ELEMENTS = 2**27


def changes_nothing(value: Value, evaluator: Evaluator) -> bool:
    """Whether it is a padding mask of all ones, or positions that count up from zero."""
    is_mask = "mask" in value.name
    if not (is_mask or "position" in value.name) or len(value.spec.shape) != 2 or value.spec.numel > _MOST_ELEMENTS:
        return False
    try:
        data = evaluator.data(value)
    except NeedsValues:
        return False
    return bool((data == (1 if is_mask else torch.arange(data.shape[1], device=data.device))).all())
