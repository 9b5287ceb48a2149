"""A recipe: how to trace a model, which passes rewrite it, and how to cost the result. Checked before any work."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch

from fxcost.costs.counts.registry import user_rules
from fxcost.costs.memory.optimizers import Optimizer, as_optimizer
from fxcost.errors import UsageError
from fxcost.hardware.catalogue import DeviceSpec, resolve_device
from fxcost.hardware.device import Device
from fxcost.ir.dtypes import parse_dtype
from fxcost.passes import FuseKernels
from fxcost.passes.shard_experts import USUAL_IMBALANCE, checked_imbalance
from fxcost.recipe.float8 import with_float8
from fxcost.recipe.fusing import compiled_modules, compiled_note, with_fusing
from fxcost.recipe.rewrites import Pass, Passes, as_passes, with_splitters_first
from fxcost.records.files import PathLike

Model = Callable[..., Any]  # an nn.Module, a function, a GraphModule or an ExportedProgram
Arguments = Any  # a tuple of positional arguments, or else the only one
BatchDims = Any  # an axis, or axes in the structure of the inputs
LossFn = Callable[[Any, Any], Any]  # of the output and the target
Rules = Mapping[Any, Callable[..., Any]]
Opaque = str | type | torch.nn.Module
OpaqueModules = Opaque | Collection[Opaque]


def as_opaque(opaque: OpaqueModules) -> tuple[Opaque, ...]:
    return tuple(opaque) if isinstance(opaque, list | tuple | set | frozenset) else (cast(Opaque, opaque),)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costing:
    device: Device
    optimizer: Optimizer | None
    measurements: PathLike | None
    rules: Rules | None
    discount_masked: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    backward: bool = True
    autocast: torch.dtype | None = None
    loss_fn: LossFn | None = None
    opaque: tuple[Opaque, ...] = ()
    passes: tuple[Pass, ...] = ()
    costing: Costing | None = None  # None for a graph that is to run, on the device that the model is on
    notes: tuple[str, ...] = ()  # to warn of with the result
    joins_chunks: bool = False  # whether a loop over chunks of tokens is traced as one turn
    groups_experts: bool = False  # whether a loop over experts is made one call. It is, if a pass is to split them
    expert_imbalance: float = USUAL_IMBALANCE

    def assuming(self, expert_imbalance: object) -> "Recipe":
        return dataclasses.replace(self, expert_imbalance=checked_imbalance(expert_imbalance))

    def as_compiled(self, model: object) -> "Recipe":
        """With the modules that the user has compiled fused, unless the recipe says itself what to fuse."""
        if any(isinstance(each, FuseKernels) for each in self.passes) or not (modules := compiled_modules(model)):
            return self
        notes = (*self.notes, compiled_note(modules))
        passes: tuple[Pass, ...] = (*self.passes, FuseKernels(modules))
        passes = with_float8(passes, None, self.costing.device) if self.costing else passes
        return dataclasses.replace(self, passes=passes, notes=notes)

    @classmethod
    def checked(
        cls,
        *,
        device: DeviceSpec = None,
        backward: bool = True,
        autocast: torch.dtype | str | None = None,
        optimizer: str | Optimizer | None = "adamw",
        loss_fn: LossFn | None = None,
        target: object = None,
        measurements: PathLike | None = "auto",
        rules: Rules | None = None,
        opaque: OpaqueModules = (),
        discount_masked: bool = False,
        passes: Passes = (),
        fuse: bool = False,
        fp8: str | None = None,
    ) -> "Recipe":
        """`target` is checked and not kept: it is part of the batch."""
        dtype = None if autocast is None else parse_dtype(autocast)
        if dtype not in (None, torch.float16, torch.bfloat16):
            raise UsageError(f"autocast is {autocast!r}. Give torch.bfloat16, torch.float16 or None.")
        if loss_fn is not None and not callable(loss_fn):
            raise UsageError(f"loss_fn is {loss_fn!r}. Give a function of the output and the target.")
        if loss_fn is None and target is not None:
            raise UsageError("A target was given without a loss_fn. Give both, or pass the labels to the model.")
        chosen, resolved = as_optimizer(optimizer), resolve_device(device)
        costed = [key for key in user_rules(rules) if isinstance(key, type) and issubclass(key, torch.nn.Module)]
        given = with_splitters_first(as_passes(passes))
        return cls(
            backward=bool(backward),
            autocast=dtype,
            loss_fn=loss_fn,
            opaque=(*as_opaque(opaque), *costed),
            passes=with_float8(with_fusing(given) if fuse else given, fp8, resolved),
            costing=Costing(
                device=resolved,
                optimizer=chosen if backward else None,
                measurements=measurements,
                rules=rules,
                discount_masked=bool(discount_masked),
            ),
        )
