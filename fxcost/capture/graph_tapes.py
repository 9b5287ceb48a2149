"""A model to a graph that carries its tape, and any graph to a tape."""

from collections.abc import Mapping

import torch
from torch import fx

from fxcost.capture.model_tapes import as_arguments, record
from fxcost.errors import PassOrderError
from fxcost.ir import annotations
from fxcost.ir.call_types import Args, Kwargs, Tree
from fxcost.ir.graphs import whole_graph
from fxcost.ir.provenance import adopt_inserted
from fxcost.ir.signatures import Backend
from fxcost.ir.tape import Tape
from fxcost.ir.trees import fill


def graph_of(tape: Tape) -> fx.GraphModule:
    """The tape's own graph."""
    graph_module = whole_graph(tape)
    annotations.start(graph_module, {"example": tape, "trace": tape})
    return graph_module


def tape_of(
    graph_module: fx.GraphModule,
    args: Tree = None,
    kwargs: Mapping[str, object] | None = None,
    backend: Backend | None = None,
    grad: bool | None = None,
) -> Tape:
    """What is not given is as it was when the graph was last recorded. A graph's own trace is reused while it holds."""
    example: Tape | None = annotations.peek(graph_module, "example")
    if example is not None:
        backend, grad = backend or example.backend, example.grad if grad is None else grad
    if args is None and not kwargs:
        own: Tape | None = annotations.peek(graph_module, "trace")
        same_run = own and (own.backend, own.grad) == (backend, grad)
        if own and same_run and is_current(own, graph_module):
            return own
        args, kwargs = example_of(example) if example else (_placeholder_values(graph_module), {})
    args, kwargs = as_arguments(args, kwargs)
    rewritten = example is not None and annotations.was_rewritten(graph_module)
    if example is not None and rewritten:
        adopt_inserted(graph_module, example, annotations.stamped_names(graph_module))
    tape = record(graph_module, args, kwargs, backend=backend, grad=grad is None or grad)
    if example is not None:
        tape.name, tape.rewritten = example.name, rewritten or example.rewritten
        tape.assignments, tape.failure = example.assignments, example.failure
        tape.departures = tuple(dict.fromkeys([*example.departures, *tape.departures]))
        tape.warnings = list(dict.fromkeys([*example.warnings, *tape.warnings]))
        tape.modules = {path: tape.modules[path] for path in example.modules if path in tape.modules} | tape.modules
        for path, info in tape.modules.items():  # the graph holds plain containers in their place
            if path in example.modules and (not path or info.type == "Module"):
                tape.modules[path] = info._replace(type=example.modules[path].type)
    return tape


def is_current(tape: Tape, graph_module: fx.GraphModule) -> bool:
    """Whether the tape, which is among the graph's results, is still a true record of it."""
    return annotations.is_fresh(graph_module) and holds_its_tensors(tape, graph_module)


def current_tape(graph_module: fx.GraphModule, tape: Tape) -> Tape:
    """`tape`, or a new one if the graph now holds other tensors of the same shapes, as a deep copy does."""
    return tape if holds_its_tensors(tape, graph_module) else tape_of(graph_module, backend=tape.backend)


def holds_its_tensors(tape: Tape, graph_module: fx.GraphModule) -> bool:
    held = annotations.state_of(graph_module)
    return all(held.get(name, value.tensor) is value.tensor for name, value in tape.state.items())


def example_of(tape: Tape) -> tuple[Args, Kwargs]:
    given = [(each, fill(each.template, [value.tensor for value in each.values])) for each in tape.arguments]
    args = tuple(item for each, item in given if not each.keyword)
    kwargs = {each.name: item for each, item in given if each.keyword}
    return args, kwargs


def _placeholder_values(graph_module: fx.GraphModule) -> tuple[object, ...]:
    values = []
    for node in graph_module.graph.find_nodes(op="placeholder"):
        known = [node.meta[key] for key in ("val", "example_value") if key in node.meta] or node.args
        if not known and (layout := node.meta.get("tensor_meta")):
            meta = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
            known = [meta.requires_grad_(layout.requires_grad)]
        if not known:
            raise PassOrderError(f"The graph has no example for its input {node.name!r}. Give it: ShapeProp(args).")
        values.append(known[0])
    return tuple(values)
