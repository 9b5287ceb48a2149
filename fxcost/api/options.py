"""The options that `analyze` and `plan` share, checked before any work starts."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxcost.costs.counts.registry import user_rules
from fxcost.costs.memory.optimizers import Optimizer, as_optimizer
from fxcost.errors import UsageError
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.device import Device
from fxcost.ir.dtypes import parse_dtype


def as_opaque(opaque: Any) -> tuple[Any, ...]:
    return tuple(opaque) if isinstance(opaque, list | tuple | set | frozenset) else (opaque,)


@dataclasses.dataclass(frozen=True)
class Options:
    device: Device
    backward: bool
    autocast: torch.dtype | None
    optimizer: Optimizer | None
    loss_fn: Callable[..., Any] | None
    measurements: Any
    rules: Mapping[Any, Callable[..., Any]] | None
    opaque: tuple[Any, ...]
    discount_masked: bool

    @classmethod
    def checked(
        cls,
        *,
        device: Any = None,
        backward: bool = True,
        autocast: Any = None,
        optimizer: Any = "adamw",
        loss_fn: Callable[..., Any] | None = None,
        target: Any = None,
        measurements: Any = "auto",
        rules: Mapping[Any, Callable[..., Any]] | None = None,
        opaque: Any = (),
        discount_masked: bool = False,
    ) -> "Options":
        """`target` is checked and not kept: it is part of the batch."""
        dtype = None if autocast is None else parse_dtype(autocast)
        if dtype not in (None, torch.float16, torch.bfloat16):
            raise UsageError(f"autocast is {autocast!r}. Give torch.bfloat16, torch.float16 or None.")
        if loss_fn is not None and not callable(loss_fn):
            raise UsageError(f"loss_fn is {loss_fn!r}. Give a function of the output and the target.")
        if loss_fn is None and target is not None:
            raise UsageError("A target was given without a loss_fn. Give both, or pass the labels to the model.")
        chosen = as_optimizer(optimizer)
        costed = [key for key in user_rules(rules) if isinstance(key, type) and issubclass(key, torch.nn.Module)]
        return cls(
            resolve_device(device),
            bool(backward),
            dtype,
            chosen if backward else None,
            loss_fn,
            measurements,
            rules,
            (*as_opaque(opaque), *costed),
            bool(discount_masked),
        )
