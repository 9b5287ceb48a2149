"""`EstimateMemory`: a simulation of one step's memory on a device."""

import dataclasses
from typing import Any, NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.costs.counts.backward import seeds_of
from fxcost.costs.memory.liveness import Liveness
from fxcost.costs.memory.optimizers import Optimizer, as_optimizer
from fxcost.hardware.catalogue import resolve_device
from fxcost.ir import annotations
from fxcost.ir.tape import Tape
from fxcost.passes.shape_prop import tape_for
from fxcost.records.report import Memory, NodeMemory


class MemoryEstimate(NamedTuple):
    tape: Tape
    optimizer: Optimizer | None
    liveness: Liveness
    memory: Memory


class EstimateMemory(PassBase):
    """Sets `node.meta["memory"]` (`output`, `saved`, `temporary`, `gradient`), and totals in the graph's `meta`."""

    def __init__(self, device: Any = None, *, optimizer: str | Optimizer | None = "adamw") -> None:
        self._device, self._optimizer = resolve_device(device), as_optimizer(optimizer)

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape = tape_for(graph_module, self._device)
        liveness = simulate_memory(tape, self._optimizer)
        memory = dataclasses.replace(liveness.memory(), overhead=self._device.overhead)
        annotations.put(graph_module, "EstimateMemory", MemoryEstimate(tape, self._optimizer, liveness, memory))
        by_step = ((step, figures.record()) for step, figures in liveness.by_step.items())
        annotations.label_nodes(graph_module, "memory", by_step, NodeMemory())
        graph_module.meta["memory"] = memory
        return PassResult(graph_module, False)


def simulate_memory(tape: Tape, optimizer: Optimizer | None) -> Liveness:
    return Liveness(
        tape,
        tape.steps,
        tape.inputs,
        tape.outputs,
        seeds_of(tape),
        state=tape.state.values(),
        optimizer=optimizer,
        eager=tape.eager,
    ).run()
