"""A model to a graph that carries its tape, and any graph to a tape."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxcost.capture.model_tapes import as_arguments, record
from fxcost.errors import PassOrderError
from fxcost.ir import annotations
from fxcost.ir.graphs import whole_graph
from fxcost.ir.signatures import Backend
from fxcost.ir.tape import Regions, Tape
from fxcost.ir.trees import fill


def graph_of(tape: Tape, regions: Regions | None = None) -> fx.GraphModule:
    """The tape's graph. With `regions` it is a rewrite, which `ShapeProp` will record anew."""
    graph_module = whole_graph(tape, regions)
    annotations.start(graph_module, {"example": tape} | ({} if regions else {"trace": tape}))
    return graph_module


def tape_of(
    graph_module: fx.GraphModule,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: Backend | None = None,
    grad: bool | None = None,
) -> Tape:
    """What is not given is as it was when the graph was last recorded. A graph's own trace is reused while it holds."""
    example: Tape | None = annotations.peek(graph_module, "example")
    if example is not None:
        backend, grad = backend or example.backend, example.grad if grad is None else grad
    if args is None and not kwargs:
        own: Tape | None = annotations.peek(graph_module, "trace")
        if own and (own.backend, own.grad) == (backend, grad) and _holds(own, graph_module):
            return own
        args, kwargs = _example_of(example) if example else (_placeholder_values(graph_module), {})
    args, kwargs = as_arguments(args, kwargs)
    tape = record(graph_module, args, kwargs, backend=backend, grad=grad is None or grad)
    if example is not None:
        tape.name = example.name
        tape.modules[""] = tape.modules[""]._replace(type=example.modules[""].type)
    return tape


def _holds(tape: Tape, graph_module: fx.GraphModule) -> bool:
    held = dict(graph_module.named_parameters(remove_duplicate=False))
    for name, value in tape.state.items():
        now = held.get(name, value.tensor)
        if now is None or (now.shape, now.dtype, now.requires_grad) != (
            value.spec.shape,
            value.spec.dtype,
            value.requires_grad,
        ):
            return False
    return annotations.is_fresh(graph_module)


def _example_of(tape: Tape) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given = [(each, fill(each.template, [value.tensor for value in each.values])) for each in tape.arguments]
    return tuple(item for each, item in given if not each.keyword), {
        each.name: item for each, item in given if each.keyword
    }


def _placeholder_values(graph_module: fx.GraphModule) -> tuple[Any, ...]:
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
