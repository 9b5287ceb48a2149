"""`trace`, `analyze` and `flop_count`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fxcost.api.assembly import report_record
from fxcost.api.batch_search import largest_batch
from fxcost.api.options import Options, as_opaque
from fxcost.api.report import Report
from fxcost.capture.graph_tapes import graph_of
from fxcost.capture.model_tapes import record
from fxcost.costs.memory.optimizers import Optimizer
from fxcost.errors import FxcostWarning, UsageError
from fxcost.ir import collector
from fxcost.ir.tape import Tape
from fxcost.passes.backward_cost import BackwardCost
from fxcost.passes.count_flops import CountFlops
from fxcost.passes.estimate_memory import EstimateMemory
from fxcost.passes.estimate_time import EstimateTime
from fxcost.passes.shape_prop import ShapeProp, backend_of


@collector.paused()
def trace(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, opaque: Any = ()) -> fx.GraphModule:
    """Record one forward pass as a runnable graph that shares the model's parameters. No kernel runs.

    `args` is a tensor or a tuple of arguments, real or meta. The graph holds for inputs of these shapes.
    `opaque` lists modules (names, classes or instances) to keep as one node.
    """
    tape = record(model, args, kwargs, opaque=as_opaque(opaque))
    _warn(tape)
    return graph_of(tape)


@collector.paused()
def analyze(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: Any = None,
    backward: bool = True,
    autocast: torch.dtype | str | None = None,
    optimizer: str | Optimizer | None = "adamw",
    loss_fn: Callable[[Any, Any], Any] | None = None,
    target: Any = None,
    measurements: Any = "auto",
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    opaque: Any = (),
    discount_masked: bool = False,
) -> Report:
    """The FLOPs, memory and time of one training step on `device`, or of inference if `backward` is False.

    `device` is a catalogue name, a `Device` or a device file, and need not be present. Backward starts from
    `loss_fn(output, target)`, else from the output's `loss`, else from every output that needs a gradient.
    `opaque` lists modules (names, classes or instances) to keep as one node, and `rules` gives costs for them
    or for ops. The model is left as it was.
    """
    options = Options.checked(
        device=device,
        backward=backward,
        autocast=autocast,
        optimizer=optimizer,
        loss_fn=loss_fn,
        target=target,
        measurements=measurements,
        rules=rules,
        opaque=opaque,
        discount_masked=discount_masked,
    )
    graph_module = annotate(record_with(options, model, args, kwargs, target), options)
    batch = (args, kwargs, target)
    search = functools.partial(largest_batch, functools.partial(record_with, options, model), batch, options)
    return Report(report_record(graph_module), graph_module, search)


@collector.paused()
def flop_count(model: Any, /, *args: Any, verbose: bool = False, **kwargs: Any) -> tuple[int, int]:
    """The forward and backward FLOPs of `model(*args, **kwargs)`. `verbose` prints them by module."""
    options = Options.checked(device="cpu", optimizer=None, measurements=None)
    found = report_record(annotate(record_with(options, model, args, kwargs, None), options))
    if verbose:
        from fxcost.render.terminal import print_flops

        print_flops(found)
    return found.forward.flops, found.backward.flops


def record_with(options: Options, model: Any, args: Any, kwargs: Mapping[str, Any] | None, target: Any) -> Tape:
    tape = record(
        model,
        args,
        kwargs,
        backend=backend_of(options.device),
        grad=options.backward,
        autocast=options.autocast,
        loss_fn=options.loss_fn,
        target=target,
        opaque=options.opaque,
    )
    if empty := [value for value in tape.inputs[:1] if value.spec.shape[:1] == (0,)]:
        raise UsageError(f"The batch is empty: {empty[0].name} is {empty[0].spec}. Give at least one sample.")
    if not any(step.effect.calls for step in tape.steps):
        raise UsageError(f"{tape.name} ran no op on these inputs, so there is nothing to cost. Check its forward.")
    return tape


def annotate(tape: Tape, options: Options) -> fx.GraphModule:
    graph_module = graph_of(tape)
    for each in (
        ShapeProp(),
        CountFlops(rules=options.rules, discount_masked=options.discount_masked),
        BackwardCost(),
        EstimateMemory(options.device, optimizer=options.optimizer),
        EstimateTime(options.device, measurements=options.measurements),
    ):
        each(graph_module)
    _warn(tape)
    return graph_module


def _warn(tape: Tape) -> None:
    for message in tape.warnings:
        warnings.warn(message, FxcostWarning, stacklevel=4)
