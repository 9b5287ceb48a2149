"""Where passes leave their results: on the graph, stamped, so that a missing result differs from a stale one.

A pass writes one record on each node, and keeps its figures for each step of the tape behind them. The nodes have
the last word: `edits` finds the records that someone has changed since, and each pass's reader applies them.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from fxcost.errors import PassOrderError, UsageError
from fxcost.ir import settings
from fxcost.ir.tape import Step

_KEY = "fxcost"
_REBUILT = ("val", "nn_module_stack", "stack_trace", settings.KEY)  # a new graph has its own
OUTLASTING = ("recipe", "changes")  # true of the graph whatever is done to it


class _Stamp(NamedTuple):
    """What results depend on. It holds no identities, so that a copy of the graph has the same one."""

    nodes: int
    state: int


@dataclasses.dataclass(frozen=True)
class _Results:
    stamp: _Stamp
    names: frozenset[str] = frozenset()  # of the nodes
    by_pass: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    written: Mapping[str, Mapping[str, object]] = dataclasses.field(default_factory=dict)  # by key, then by node

    def __deepcopy__(self, memo: object) -> "_Results":
        return self  # nothing in it changes, and a copy of the graph has the same node names

    def __reduce__(self) -> tuple[type, tuple[_Stamp]]:
        return _Results, (_Stamp(0, 0),)


def _stamp(graph_module: fx.GraphModule) -> _Stamp:
    return _Stamp(_nodes_stamp(graph_module), _state_stamp(graph_module))


def _nodes_stamp(graph_module: fx.GraphModule) -> int:
    def target(node: fx.Node) -> object:
        if node.op == "call_module":
            return node.target, *map(_module_form, graph_module.get_submodule(str(node.target)).modules())
        return node.target if isinstance(node.target, str) else id(node.target)

    nodes = [
        (node.name, target(node), repr(node.args), repr(node.kwargs or None), settings.settings_of(node))
        for node in graph_module.graph.nodes
    ]
    bodies = [_nodes_stamp(child) for child in graph_module.children() if isinstance(child, fx.GraphModule)]
    return hash((*nodes, *bodies))


def _module_form(module: torch.nn.Module) -> object:
    """Its class and its settings, such as a stride or the training flag."""
    if isinstance(module, fx.GraphModule):
        return _nodes_stamp(module)
    options = vars(module).items()
    return type(module), repr([pair for pair in options if isinstance(pair[1], int | float | str | tuple | None)])


def _state_stamp(graph_module: fx.GraphModule) -> int:
    return hash(tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in sorted(state_of(graph_module).items())))


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def start(graph_module: fx.GraphModule, results: dict[str, object]) -> None:
    """Drop what earlier passes left, and stamp the graph as it is now. What someone else wrote on a node stays."""
    old: _Results = graph_module.meta.get(_KEY) or _Results(_Stamp(0, 0))
    for key in old.written:
        edited = edits(graph_module, key)
        if not (key == "stage" and edited):  # cuts that were moved by hand only make sense with the others
            for node in graph_module.graph.nodes:
                if node.name not in edited:
                    node.meta.pop(key, None)
    lasting = {name: old.by_pass[name] for name in OUTLASTING if name in old.by_pass}
    names = frozenset(node.name for node in graph_module.graph.nodes)
    graph_module.meta[_KEY] = _Results(_stamp(graph_module), names, lasting | results)


def hand_over(old: fx.GraphModule, new: fx.GraphModule) -> None:
    """A graph that was made from `old` gets its example. The other results hold only if it is a plain copy."""
    if _KEY in old.meta:
        new.meta.setdefault(_KEY, old.meta[_KEY])


def put(graph_module: fx.GraphModule, pass_name: str, result: object) -> None:
    old = graph_module.meta[_KEY]
    graph_module.meta[_KEY] = dataclasses.replace(old, by_pass={**old.by_pass, pass_name: result})


def peek(graph_module: fx.GraphModule, pass_name: str) -> Any:
    """A pass's result, stale or not; None if it has not run."""
    results = graph_module.meta.get(_KEY)
    return results and results.by_pass.get(pass_name)


def is_fresh(graph_module: fx.GraphModule) -> bool:
    return _KEY in graph_module.meta and graph_module.meta[_KEY].stamp == _stamp(graph_module)


def was_rewritten(graph_module: fx.GraphModule) -> bool:
    """Whether its nodes have changed since it was stamped."""
    return graph_module.meta[_KEY].stamp.nodes != _nodes_stamp(graph_module)


def stamp_of(graph_module: fx.GraphModule) -> object:
    """Equal for two graphs that had the same nodes and state when they were stamped."""
    return graph_module.meta[_KEY].stamp


def stamped_names(graph_module: fx.GraphModule) -> frozenset[str]:
    """Those of the nodes that it had when it was stamped."""
    return graph_module.meta[_KEY].names


def check_graph(graph_module: object, asker: object) -> None:
    """`asker` is a pass, or the name of a function."""
    if not isinstance(graph_module, fx.GraphModule):
        raise UsageError(
            f"{_name(asker)} takes an fx.GraphModule, not a {type(graph_module).__name__}. "
            "Make one with fxcost.trace, or with `.module()` for an ExportedProgram."
        )


def require(graph_module: fx.GraphModule, asker: object, *pass_names: str) -> None:
    """For `PassBase.requires`: raise unless these passes have run on the graph as it is now."""
    check_graph(graph_module, asker)
    name = _name(asker)
    if peek(graph_module, "ShapeProp") and not is_fresh(graph_module):
        raise PassOrderError(
            "The graph changed after it was annotated, in a node, a submodule or a parameter. Run "
            f"{', '.join(pass_names)} again before {name}."
        )
    if missing := [each for each in pass_names if peek(graph_module, each) is None]:
        raise PassOrderError(
            f"{name} needs the results of {', '.join(missing)}. Run those passes first, in that order."
        )


def _name(asker: object) -> str:
    return asker if isinstance(asker, str) else type(asker).__name__


def label_nodes(graph_module: fx.GraphModule, key: str, items: Iterable[tuple[Step, object]], nothing: object) -> None:
    """Set `node.meta[key]` on every node, to what its steps come to."""
    totals: dict[str, Any] = {}
    for step, item in items:
        totals[step.node] = totals[step.node] + item if step.node in totals else item
    write(graph_module, key, {node.name: totals.get(node.name, nothing) for node in graph_module.graph.nodes})


def write(graph_module: fx.GraphModule, key: str, by_node: Mapping[str, object]) -> None:
    for node in graph_module.graph.nodes:
        node.meta[key] = by_node[node.name]
    old = graph_module.meta[_KEY]
    graph_module.meta[_KEY] = dataclasses.replace(old, written={**old.written, key: by_node})


def edits(graph_module: fx.GraphModule, key: str) -> dict[str, Any]:
    """By node, each `node.meta[key]` that no pass of ours wrote."""
    results = graph_module.meta.get(_KEY)
    written = results.written.get(key, {}) if results else {}
    found = {
        node.name: node.meta[key]
        for node in graph_module.graph.nodes
        if key in node.meta and node.meta[key] is not written.get(node.name)
    }
    # A rewrite may copy our record onto a new node, and has then said nothing of its own.
    ours = {id(record) for record in written.values() if not isinstance(record, int)} if found else set()
    return {
        name: record
        for name, record in found.items()
        if record != written.get(name) and (name in written or id(record) not in ours)
    }


def foreign_keys(graph_module: fx.GraphModule) -> dict[str, dict[str, object]]:
    """By node, the entries of `node.meta` that a rewrite should carry over: those that are someone else's."""
    written = graph_module.meta[_KEY].written
    edited = {key: edits(graph_module, key) for key in written}
    return {
        node.name: {
            key: item
            for key, item in node.meta.items()
            if key not in _REBUILT and (key not in written or node.name in edited[key])
        }
        for node in graph_module.graph.nodes
    }
