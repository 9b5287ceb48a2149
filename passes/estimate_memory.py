"""`EstimateMemory`: a simulation of one step's memory on a device."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.costs.counts.backward import Action, seeds_of
from fxcost.costs.memory.lifetimes import Lifetimes
from fxcost.costs.memory.liveness import Liveness
from fxcost.costs.memory.optimizers import Optimizer, as_optimizer
from fxcost.errors import FxcostWarning
from fxcost.hardware.catalogue import DeviceSpec, resolve_device
from fxcost.hardware.device import Device
from fxcost.ir import annotations
from fxcost.ir.tape import Tape
from fxcost.passes.shape_prop import shapes, tape_for
from fxcost.records.report import Memory, NodeMemory


class MemoryEstimate(NamedTuple):
    tape: Tape
    device: Device
    optimizer: Optimizer | None
    liveness: Liveness
    memory: Memory


class EstimateMemory(PassBase):
    """Sets `node.meta["memory"]` (`output`, `saved`, `temporary`, `gradient`).

    The graph's own `meta` gets the totals as "memory", and each storage's `StorageLifetime` in "liveness".
    """

    def __init__(self, device: DeviceSpec = None, *, optimizer: str | Optimizer | None = "adamw") -> None:
        self._device, self._optimizer = resolve_device(device), as_optimizer(optimizer)

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape = tape_for(graph_module, self._device)
        counted = annotations.peek(graph_module, "BackwardCost") if tape is shapes(graph_module) else None
        liveness = simulate_memory(tape, self._optimizer, counted and counted.actions)
        memory = dataclasses.replace(liveness.memory(), overhead=self._device.overhead)
        estimate = MemoryEstimate(tape, self._device, self._optimizer, liveness, memory)
        annotations.put(graph_module, "EstimateMemory", estimate)
        by_step = ((step, figures.record()) for step, figures in liveness.by_step.items())
        annotations.label_nodes(graph_module, "memory", by_step, NodeMemory())
        graph_module.meta["memory"], graph_module.meta["liveness"] = memory, Lifetimes(liveness.ledger, tape)
        return PassResult(graph_module, False)


def memory_estimate(graph_module: fx.GraphModule) -> MemoryEstimate:
    """This pass's result. A peak is no sum over nodes, so a change to one node's record cannot be followed."""
    if edited := annotations.edits(graph_module, "memory"):
        warnings.warn(
            f"node.meta['memory'] of {next(iter(edited))} was changed by hand, and is left out: memory is simulated "
            "from what the graph does. Rewrite the node, and run EstimateMemory again.",
            FxcostWarning,
            stacklevel=2,
        )
    return annotations.peek(graph_module, "EstimateMemory")


def simulate_memory(tape: Tape, optimizer: Optimizer | None, actions: Sequence[Action] | None = None) -> Liveness:
    return Liveness(
        tape,
        tape.steps,
        tape.inputs,
        tape.outputs,
        seeds_of(tape),
        state=tape.state.values(),
        optimizer=optimizer,
        eager=tape.eager,
        actions=actions,
    ).run()
