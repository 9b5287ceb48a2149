"""Steps to a runnable `fx.GraphModule`: a whole tape, a stage of it, or the body of a checkpoint region."""

import itertools
import keyword
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxcost.ir import graph_ops, trees
from fxcost.ir.provenance import common_scope, provenance_of
from fxcost.ir.signatures import ArgumentBuilder, LiveNumber
from fxcost.ir.tape import STATE_KINDS, Argument, Region, Regions, Step, Tape, Value
from fxcost.torch_compat import internals

_OPERATORS = {torch.Tensor.__getitem__: operator.getitem, torch.Tensor.__setitem__: operator.setitem}
_SAFE_NAME = re.compile(r"[\w\-]+")


Labels = Mapping[str, Mapping[str, Any]]  # by the name of a node of the tape's graph, entries for `node.meta`
_ONCE_A_NODE = ("val", "forward", "backward", "recompute", "memory", "time")  # not true of each of a node's steps


def whole_graph(tape: Tape, regions: Regions | None = None, labels: Labels | None = None) -> fx.GraphModule:
    """Takes what the model takes, returns what it returns, and holds all its state. Names the steps after its nodes."""
    builder = GraphBuilder(tape, regions, labels)
    for name in tape.state:
        builder.attach(name)
    builder.take(tape.arguments)
    builder.emit(tape.steps, tape.outputs)
    graph_module = builder.finish(tape.template, tape.outputs, tape.name)
    if not regions:
        tape.results = builder.results()
        for step, name in builder.names.items():
            step.node, step.name = name.partition(".")[0], name
    return graph_module


def partial_graph(
    tape: Tape,
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    regions: Regions | None = None,
) -> fx.GraphModule:
    """From `inputs` to a tuple of `outputs`. It holds the parameters and buffers that `steps` read."""
    builder = GraphBuilder(tape, regions)
    builder.take_values(inputs)
    builder.emit(steps, outputs)
    return builder.finish(tuple(map(trees.Slot, range(len(outputs)))), outputs)


class GraphBuilder:
    """Call `take` or `take_values`, then `emit`, then `finish`.

    `regions` replaces the steps' own, where given. `labels` go on the nodes that stand for those that they name.
    """

    def __init__(
        self, tape: Tape, regions: Regions | None = None, labels: Labels | None = None, depth: int = 0
    ) -> None:
        self.graph = fx.Graph()
        self.root = fx.GraphModule(torch.nn.Module(), fx.Graph())
        self.nodes: dict[Value, fx.Node] = {}
        self.names: dict[Step, str] = {}
        self._tape, self._regions, self._depth = tape, regions or {}, depth
        self._labels = labels or {}
        self._attributes: dict[Any, fx.Node] = {}
        self._targets: dict[Any, Any] = {}
        self._meta: dict[str, Any] = {}
        self._multiple: dict[str, Any] = {}

    def take(self, arguments: Sequence[Argument]) -> None:
        """Placeholders for the model's own arguments, with guards on their shapes and on what is no tensor."""
        placeholders = [self.graph.placeholder(argument.name) for argument in arguments]
        for (name, template, values, _), placeholder in zip(arguments, placeholders, strict=True):
            if type(template) is trees.Slot:
                self.nodes[values[0]] = placeholder
                self._call(graph_ops.check_input, (placeholder, values[0].spec.shape, name))
                continue
            shapes = [graph_ops.TensorShape(value.spec.shape) for value in values]
            leaves = trees.leaves(template).items()
            expected = {path: shapes[leaf.index] if type(leaf) is trees.Slot else leaf for path, leaf in leaves}
            tensors = self._call(graph_ops.unpack, (placeholder, self._constant(expected), name))
            for index, value in enumerate(values):
                self.nodes[value] = self._call(operator.getitem, (tensors, index))

    def take_values(self, values: Sequence[Value]) -> None:
        for index, value in enumerate(values):
            self.nodes[value] = self.graph.placeholder(f"input{index}")

    def emit(self, steps: Sequence[Step], needed: Collection[Value]) -> None:
        """`needed` are the values that are read after these steps."""
        last_read = {value: at for at, step in enumerate(steps) for value in step.inputs}
        last_read |= dict.fromkeys(needed, len(steps))
        position = 0
        for region, group in itertools.groupby(steps, self._region_of):
            run = list(group)
            position += len(run)
            if region is None:
                for step in run:
                    self._step(step, last_read)
            else:
                outputs = [value for step in run for value in step.outputs if last_read.get(value, -1) >= position]
                self._region(region, run, outputs)

    def finish(self, template: Any, outputs: Sequence[Value], name: str = "GraphModule") -> fx.GraphModule:
        self._meta = {}
        nodes = [self.node(value) for value in outputs]
        if self._labels:
            self._label()
        self.graph.output(trees.fill(template, nodes) if _is_literal(template) else self._build(template, nodes))
        internals.set_graph(self.root, self.graph)
        type(self.root).__name__ = name
        return self.root

    def node(self, value: Value) -> fx.Node:
        if value not in self.nodes:
            if value.tensor is None or value.storage.kind not in STATE_KINDS:
                raise KeyError(f"{value} is neither an input of this graph nor made in it")
            if value.name not in self._attributes:
                self._attributes[value.name] = self.graph.create_node("get_attr", self.attach(value.name))
            node = self._attributes[value.name]
            self.nodes[value] = self._call(torch.clone, (node,)) if value.replaced else node
        return self.nodes[value]

    def attach(self, name: str) -> str:
        """Share a parameter or buffer under the model's own name, and return a name for it that fx can print."""
        value = self._tape.state[name]
        *parents, leaf = name.split(".")
        owner: Any = self.root
        for part in parents:
            if part not in owner._modules:
                owner._modules[part] = torch.nn.Module()
            owner = owner._modules[part]
        (owner._parameters if value.storage.kind == "param" else owner._buffers)[leaf] = value.tensor
        if name in self._tape.transient:
            owner._non_persistent_buffers_set.add(leaf)
        parts = (*parents, leaf)
        shadowed = parts[0] in vars(self.root) or hasattr(fx.GraphModule, parts[0])
        if not shadowed and all(map(_is_printable, parts)):
            return name
        return self._store("_state", value.tensor)

    def results(self) -> dict[str, Any]:
        """The values that each node gives."""
        found: dict[str, Any] = {}
        for value, node in self.nodes.items():
            found.setdefault(node.name, value)
        return found | self._multiple

    def _label(self) -> None:
        nodes, last = {node.name: node for node in self.graph.nodes}, {step.node: step for step in self._tape.steps}
        for step, name in self.names.items():
            if name in nodes:
                own, is_last = self._labels.get(step.node, {}), last[step.node].index == step.index
                meta = {key: item for key, item in own.items() if is_last or key not in _ONCE_A_NODE}
                nodes[name].meta = meta | nodes[name].meta
        for name, value in self._tape.results.items():  # the nodes that run no step, such as parameters
            if name not in last and isinstance(value, Value) and value in self.nodes:
                node = self.nodes[value]
                if node.op == "get_attr" or node.target is operator.getitem:
                    node.meta = {**self._labels.get(name, {}), **node.meta}

    def _region_of(self, step: Step) -> Region | None:
        regions = self._regions.get(step, step.regions)
        return regions[self._depth] if len(regions) > self._depth else None

    def _step(self, step: Step, last_read: Mapping[Value, int]) -> None:
        effect = step.effect
        inputs = [self.node(value) for value in step.inputs]
        self._meta = provenance_of(step.scope, step.source)
        args, kwargs = _NodeArguments(inputs, self)(effect.signature.arguments)
        op, target = self._target(step)
        node = self.graph.create_node(op, target, args, kwargs, name=_node_name(step))
        node.meta.update(self._meta)
        self.names[step] = node.name
        if type(effect.template) is trees.Slot:
            self.nodes[step.outputs[0]] = node
        elif effect.returned:
            flat = _is_sequence(effect.template) and all(type(part) is trees.Slot for part in effect.template)
            tensors = node if flat else self._call(graph_ops.tensors_of, (node,))
            self._multiple[tensors.name] = step.outputs[: effect.returned]
            for index, value in enumerate(step.outputs[: effect.returned]):
                if value in last_read:
                    self.nodes[value] = self._call(operator.getitem, (tensors, index))
        for result, value in zip(effect.results[effect.returned :], step.outputs[effect.returned :], strict=True):
            self.nodes[value] = inputs[result.block]
        read = any(value in last_read for value in step.outputs[: effect.returned])
        if not read and (effect.writes or not effect.results) and not node.is_impure():
            self._call(graph_ops.keep, (node,))

    def _region(self, region: Region, steps: list[Step], outputs: list[Value]) -> None:
        made = {value for step in steps for value in step.outputs}
        inputs = list(dict.fromkeys(value for step in steps for value in step.inputs if value not in made))
        # A buffer that the region writes to stays the same tensor, and a reentrant checkpoint must not return it.
        state = {value.name: value for value in inputs if value.tensor is not None}
        self.nodes |= {value: self.node(state[value.name]) for value in outputs if value.name in state}
        outputs = [value for value in outputs if value.name not in state]
        body = GraphBuilder(self._tape, self._regions, self._labels, self._depth + 1)
        body.take_values(inputs)
        body.emit(steps, outputs)
        name = f"_region{len(self.root._modules)}"
        self.root._modules[name] = body.finish(tuple(map(trees.Slot, range(len(outputs)))), outputs, "Region")
        changed = {value.storage for step in steps for value in step.writes}
        written = tuple(at for at, value in enumerate(inputs) if value.storage in changed)
        unsaved = tuple(at for at, value in enumerate(inputs) if at in written or value.storage.kind == "buffer")
        options = (unsaved, written if region.writes_once else ())
        nodes = [self.node(value) for value in inputs]
        self._meta = provenance_of(common_scope(steps), steps[0].source)
        # A reentrant checkpoint none of whose inputs needs a gradient would drop those of its parameters.
        reentrant = region.reentrant and any(value.requires_grad for value in inputs)
        body_node = self.graph.create_node("get_attr", name)
        node = self._call(graph_ops.checkpointed, (body_node, reentrant, *options, *nodes))
        self._multiple[node.name] = tuple(outputs)
        self.names |= {step: f"{node.name}.{inner}" for step, inner in body.names.items()}
        for index, value in enumerate(outputs):
            self.nodes[value] = self._call(operator.getitem, (node, index))
        if written or not outputs:
            self._call(graph_ops.keep, (node,))

    def _target(self, step: Step) -> tuple[str, Any]:
        func, mode = step.func, step.mode
        sets_autocast = step.sets_autocast and any(value.spec.dtype.is_floating_point for value in step.inputs)
        key = (func, mode, sets_autocast)
        if key not in self._targets:
            if (not mode.grad or sets_autocast or mode.attention is not None) and not step.is_guard:
                self._targets[key] = "call_function", graph_ops.Scoped(func, _node_name(step), mode, sets_autocast)
            elif func in _OPERATORS:
                self._targets[key] = "call_function", _OPERATORS[func]
            elif getattr(torch.Tensor, getattr(func, "__name__", ""), None) is func:
                self._targets[key] = "call_method", func.__name__
            else:
                printable = internals.fx_can_print(func)
                self._targets[key] = "call_function", func if printable else graph_ops.Target(func, _node_name(step))
        return self._targets[key]

    def _call(self, func: Callable[..., Any], args: tuple[Any, ...]) -> fx.Node:
        node = self.graph.create_node("call_function", func, args)
        node.meta.update(self._meta)
        return node

    def _store(self, stem: str, item: Any) -> str:
        name = f"{stem}{len(vars(self.root))}"
        vars(self.root)[name] = item
        return name

    def _constant(self, item: Any) -> fx.Node:
        if id(item) not in self._attributes:
            self._attributes[id(item)] = self.graph.create_node("get_attr", self._store("_constant", item))
        return self._attributes[id(item)]

    def _build(self, template: Any, nodes: Sequence[fx.Node]) -> fx.Node:
        return self._call(graph_ops.build, (self._constant(template), *nodes))

    def _home(self) -> Any:
        """The device as the graph finds it when it runs, so that the graph can move with its tensors."""
        if "@device" not in self._attributes:
            anchor = next((node for value, node in self.nodes.items() if value.device is self._tape.home), None)
            if anchor is None:
                return self._tape.home
            self._attributes["@device"] = self._call(getattr, (anchor, "device"))
        return self._attributes["@device"]


class _NodeArguments(ArgumentBuilder):
    def __init__(self, nodes: Sequence[fx.Node], builder: GraphBuilder) -> None:
        super().__init__(nodes)
        self._builder = builder

    def home(self) -> Any:
        return self._builder._home()

    def lengths(self, values: list[int]) -> fx.Node:
        return self._builder._call(torch.tensor, (values,))

    def live(self, number: LiveNumber) -> fx.Node:
        return self._builder.graph.call_method("in_graph", (self._builder._constant(number),))

    def held(self, item: Any) -> fx.Node:
        return self._builder._constant(item)

    def tree(self, template: Any, tensors: list[Any]) -> fx.Node:
        return self._builder._build(template, tensors)


def _node_name(step: Step) -> str:
    return re.sub(r"\W", "_", step.op)


def _is_printable(part: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(part)) and not keyword.iskeyword(part) and not hasattr(torch.nn.Module, part)


def _is_sequence(template: Any) -> bool:
    return isinstance(template, tuple | list)


def _is_literal(template: Any) -> bool:
    if type(template) in (tuple, list):
        return all(map(_is_literal, template))
    if type(template) is dict:
        return all(type(key) in (str, int) for key in template) and all(map(_is_literal, template.values()))
    return type(template) in (trees.Slot, int, bool, str, type(None))
