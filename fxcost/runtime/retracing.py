"""Tracing a planned model again, for the device, the inputs and the mode at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxcost.capture.inputs import example_from
from fxcost.capture.model_tapes import as_callable, record
from fxcost.errors import PlanError
from fxcost.ir.tape import Tape
from fxcost.records.plan import PlanRecord
from fxcost.runtime.state import state_of
from fxcost.stages.dataflow import Dataflow
from fxcost.stages.modules import chained_modules
from fxcost.stages.placement import Placement, check_model, place


class Retracer:
    """`example` is the planned micro-batch and `opaque` the planned option, where the plan did not come from a file."""

    def __init__(self, plan: PlanRecord, model: Any, example: Any, opaque: Sequence[Any]) -> None:
        self.plan, self.model, self._example = plan, as_callable(model), example
        self._opaque = (*plan.opaque, *(each for each in opaque if isinstance(each, type)))

    def trace(self, inputs: Any, loss_fn: Callable[..., Any] | None = None, grad: bool = True) -> Tape:
        args, kwargs, target = inputs
        if self.plan.autocast not in (None, "float16", "bfloat16"):
            raise PlanError(f"The plan's autocast, {self.plan.autocast!r}, is no 16-bit dtype. Plan again.")
        autocast = self.plan.autocast and getattr(torch, self.plan.autocast)
        options: Any = {"autocast": autocast, "loss_fn": loss_fn, "target": target, "opaque": self._opaque}
        return record(self.model, args, kwargs, grad=grad, **options)

    def trace_example(self) -> Tape:
        return self.trace(self._example or example_from(self.plan.inputs))

    def checked_state(self) -> dict[str, torch.Tensor]:
        state = state_of(self.model, self.trace_example)
        check_model(self.plan, state)
        return state

    def place(self, flow: Dataflow) -> Placement:
        return place([(op.module, op.op) for op in self.plan.report.ops], self.plan.stages, flow)

    def chained(self) -> list[fx.GraphModule]:
        self.checked_state()
        tape = self.trace_example()
        flow = Dataflow(tape, tape.outputs)
        return chained_modules(flow, *self.place(flow), [stage.state for stage in self.plan.stages])
