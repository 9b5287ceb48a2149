"""Where passes leave their results: on the graph, stamped, so that a missing result differs from a stale one."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import fx

from fxcost.errors import PassOrderError, UsageError
from fxcost.ir.tape import Step

_KEY = "fxcost"


@dataclasses.dataclass(frozen=True)
class _Results:
    stamp: int
    by_pass: dict[str, Any]

    def __deepcopy__(self, memo: Any) -> "_Results":
        return self  # nothing in it changes, and a copy of the graph has the same node names

    def __reduce__(self) -> Any:
        return _Results, (0, {})


def _stamp(graph_module: fx.GraphModule) -> int:
    nodes = graph_module.graph.nodes
    return hash(tuple([(node.name, _identity(node.target), repr(node.args), repr(node.kwargs)) for node in nodes]))


def _identity(target: Any) -> Any:
    return target if isinstance(target, str) else id(target)


def start(graph_module: fx.GraphModule, results: dict[str, Any]) -> None:
    """Drop what earlier passes left, and stamp the graph as it is now."""
    graph_module.meta[_KEY] = _Results(_stamp(graph_module), results)


def put(graph_module: fx.GraphModule, pass_name: str, result: Any) -> None:
    old = graph_module.meta[_KEY]
    graph_module.meta[_KEY] = _Results(old.stamp, old.by_pass | {pass_name: result})


def peek(graph_module: fx.GraphModule, pass_name: str) -> Any:
    """A pass's result, stale or not; None if it has not run."""
    results = graph_module.meta.get(_KEY)
    return results and results.by_pass.get(pass_name)


def is_fresh(graph_module: fx.GraphModule) -> bool:
    return _KEY in graph_module.meta and graph_module.meta[_KEY].stamp == _stamp(graph_module)


def check_graph(graph_module: Any, asker: object) -> None:
    if not isinstance(graph_module, fx.GraphModule):
        raise UsageError(
            f"{type(asker).__name__} takes an fx.GraphModule, not a {type(graph_module).__name__}. "
            "Make one with fxcost.trace, or with `.module()` for an ExportedProgram."
        )


def require(graph_module: fx.GraphModule, asker: object, *pass_names: str) -> None:
    """For `PassBase.requires`: raise unless these passes have run on the graph as it is now."""
    check_graph(graph_module, asker)
    name = type(asker).__name__
    if peek(graph_module, "ShapeProp") and not is_fresh(graph_module):
        raise PassOrderError(
            f"The graph changed after it was annotated. Run {', '.join(pass_names)} again before {name}."
        )
    if missing := [each for each in pass_names if peek(graph_module, each) is None]:
        raise PassOrderError(
            f"{name} needs the results of {', '.join(missing)}. Run those passes first, in that order."
        )


def label_nodes(graph_module: fx.GraphModule, key: str, items: Iterable[tuple[Step, Any]], nothing: Any) -> None:
    """Set `node.meta[key]` on every node, to what its steps come to."""
    totals: dict[str, Any] = {}
    for step, item in items:
        totals[step.node] = totals[step.node] + item if step.node in totals else item
    for node in graph_module.graph.nodes:
        node.meta[key] = totals.get(node.name, nothing)
