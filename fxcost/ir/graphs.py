"""Steps to a runnable `fx.GraphModule`: a whole tape, a stage of it, or any other run of its steps."""

import functools
import itertools
import keyword
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxcost.ir import graph_ops, settings, trees, wrapping
from fxcost.ir.call_types import Args, Func, Tree
from fxcost.ir.provenance import follow_replacements, provenance_of
from fxcost.ir.settings import Checkpoint, Settings
from fxcost.ir.signatures import ArgumentBuilder, LiveNumber
from fxcost.ir.tape import STATE_KINDS, Argument, Region, Regions, Step, Tape, Value
from fxcost.torch_compat import internals

_OPERATORS = {torch.Tensor.__getitem__: operator.getitem, torch.Tensor.__setitem__: operator.setitem}
_SAFE_NAME = re.compile(r"[\w\-]+")


Labels = Mapping[str, Mapping[str, Any]]  # by the name of a node of the tape's graph, entries for `node.meta`
_ONCE_A_NODE = ("val", "forward", "backward", "recompute", "memory", "time")  # not true of each of a node's steps


def whole_graph(tape: Tape, regions: Regions | None = None, labels: Labels | None = None) -> fx.GraphModule:
    """Takes what the model takes, returns what it returns, and holds all its state. Names the steps after its nodes."""
    builder = GraphBuilder(tape, regions, labels, flat=True)
    for name in tape.state:
        builder.attach(name)
    builder.take(tape.arguments)
    builder.emit(tape.steps, tape.outputs)
    graph_module = builder.finish(tape.template, tape.outputs, tape.name)
    if not regions:
        tape.results = builder.results()
        for step, name in builder.names.items():
            step.node = step.name = name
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
    A `flat` graph is for passes to read and change. Any other is only to run, and has its settings in its targets.
    """

    def __init__(
        self, tape: Tape, regions: Regions | None = None, labels: Labels | None = None, flat: bool = False
    ) -> None:
        self.graph = fx.Graph()
        self.root = wrapping.FlatModule.empty()
        self.nodes: dict[Value, fx.Node] = {}
        self.names: dict[Step, str] = {}
        self._tape = tape
        self._regions = regions or {}
        self._flat = flat
        self._checkpoints: tuple[Checkpoint, ...] = ()  # that are open
        self._numbers = itertools.count()
        self._labels = labels or {}
        self._attributes: dict[Any, fx.Node] = {}
        self._targets: dict[Any, Any] = {}
        self._meta: dict[str, Any] = {}
        self._multiple: dict[str, Any] = {}
        self._arguments = _NodeArguments((), self)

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
        self._emit(steps, {*needed, *(value for step in steps for value in step.inputs)})

    def finish(self, template: Tree, outputs: Sequence[Value], name: str = "GraphModule") -> fx.GraphModule:
        self._meta = {}
        nodes = [self.node(value) for value in outputs]
        if self._labels:
            self._label()
        self.graph.output(trees.fill(template, nodes) if _is_literal(template) else self._build(template, nodes))
        for node in filter(settings.is_call, self.graph.nodes):
            node.meta.setdefault(settings.KEY, settings.PLAIN)
        if not self._flat and not settings.are_plain(self.graph.nodes):
            self.graph, copies = wrapping.wrapped(self.graph)
            self.nodes = {value: copies[node] for value, node in self.nodes.items() if node in copies}
        type(self.root).__name__ = name
        self.root.set_graph(self.graph)
        if self._flat:
            follow_replacements(self.root)
        else:
            self.root.recompile()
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
        """`hold` one of the tape's parameters or buffers."""
        value = self._tape.state[name]
        assert value.tensor is not None
        return hold(self.root, name, value.tensor, value.storage.kind == "param", name in self._tape.transient)

    def results(self) -> dict[str, Any]:
        """The values that each node gives."""
        found: dict[str, object] = {}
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

    def _emit(self, steps: Sequence[Step], later: Collection[Value]) -> None:
        depth = len(self._checkpoints)
        for regions, run in itertools.groupby(steps, lambda step: self._regions.get(step, step.regions)[depth:][:1]):
            if regions:
                self._region(regions[0], list(run), later)
            else:
                for step in run:
                    self._step(step, later)

    def _step(self, step: Step, later: Collection[Value]) -> None:
        effect = step.effect
        inputs = [self.node(value) for value in step.inputs]
        own = self._settings(step)
        # The nodes around a call only pass its tensors on. They need its settings for new nodes to inherit.
        around = own if self._flat else Settings(checkpoints=self._checkpoints)
        self._meta = provenance_of(step.scope, step.source)
        self._meta[settings.KEY] = around
        self._arguments.tensors = inputs
        args, kwargs = self._arguments(effect.signature.arguments)
        op, target, name = self._target(step)
        node = self.graph.create_node(op, target, name=name)
        node.args = args  # `create_node` would search them for symbolic sizes, which takes as long as all the rest
        if kwargs:
            node.kwargs = kwargs
        node.meta.update(self._meta)
        node.meta[settings.KEY] = own
        self.names[step] = node.name
        if type(effect.template) is trees.Slot:
            self.nodes[step.outputs[0]] = node
        elif effect.returned:
            flat = _is_sequence(effect.template) and all(type(part) is trees.Slot for part in effect.template)
            tensors = node if flat else self._call(graph_ops.tensors_of, (node,))
            self._multiple[tensors.name] = step.outputs[: effect.returned]
            for index, value in enumerate(step.outputs[: effect.returned]):
                if value in later:
                    self.nodes[value] = self._call(operator.getitem, (tensors, index))
        for at in range(effect.returned, len(effect.results)):
            self.nodes[step.outputs[at]] = inputs[effect.results[at].block]
        if effect.writes or not effect.results:
            is_read = any(value in later for value in step.outputs[: effect.returned])
            if not (is_read or node.is_impure()):
                self._call(graph_ops.keep, (node,))

    def _region(self, region: Region, steps: list[Step], later: Collection[Value]) -> None:
        outer = self._checkpoints
        self._meta = {settings.KEY: Settings(checkpoints=outer)}
        made = {value for step in steps for value in step.outputs}
        inputs = {value: self.node(value) for step in steps for value in step.inputs if value not in made}
        changed = {value.storage for step in steps for value in step.writes}
        checkpoint = Checkpoint(
            next(self._numbers),
            # A reentrant checkpoint none of whose inputs needs a gradient would drop those of its parameters.
            reentrant=region.reentrant and any(value.requires_grad for value in inputs),
            writes_once=region.writes_once,
            buffers=frozenset(node.name for value, node in inputs.items() if value.storage.kind == "buffer"),
            written=frozenset(node.name for value, node in inputs.items() if value.storage in changed),
        )
        self._checkpoints = (*outer, checkpoint)
        self._emit(steps, later)
        # A buffer that the region writes to stays the same tensor, and a reentrant checkpoint must not return it.
        state = {value.name: node for value, node in inputs.items() if value.tensor is not None}
        for value in (value for step in steps for value in step.outputs if value.name in state and value in self.nodes):
            if self._flat and self.nodes[value] is not state[value.name]:
                self._meta = {settings.KEY: Settings(checkpoints=self._checkpoints)}
                self._call(graph_ops.keep, (self.nodes[value],))
            self.nodes[value] = state[value.name]
        self._checkpoints = outer

    def _settings(self, step: Step) -> Settings:
        mode = step.mode
        if not self._flat and step.is_guard:
            return Settings(checkpoints=self._checkpoints)
        if not (step.sets_autocast or mode.attention or self._checkpoints) and mode.grad:
            return settings.PLAIN
        casts = step.sets_autocast and (self._flat or any(value.spec.dtype.is_floating_point for value in step.inputs))
        return Settings(mode.grad, (mode.autocast or False) if casts else None, mode.attention, self._checkpoints)

    def _target(self, step: Step) -> tuple[str, fx.node.Target, str]:
        """Its node's op, target and name."""
        func = step.func
        if func not in self._targets:
            name = re.sub(r"\W", "_", step.op)
            if func in _OPERATORS:
                self._targets[func] = "call_function", _OPERATORS[func], name
            elif getattr(torch.Tensor, getattr(func, "__name__", ""), None) is func:
                self._targets[func] = "call_method", func.__name__, name
            else:
                printable = internals.fx_can_print(func)
                self._targets[func] = "call_function", func if printable else graph_ops.Target(func, name), name
        return self._targets[func]

    def _call(self, func: Func, args: Args) -> fx.Node:
        node = self.graph.create_node("call_function", func, args)
        node.meta.update(self._meta)
        return node

    def _constant(self, item: object) -> fx.Node:
        if id(item) not in self._attributes:
            self._attributes[id(item)] = self.graph.create_node("get_attr", _store(self.root, "_constant", item))
        return self._attributes[id(item)]

    def _build(self, template: Tree, nodes: Sequence[fx.Node]) -> fx.Node:
        return self._call(graph_ops.build, (self._constant(template), *nodes))

    def _home(self) -> Any:
        """The device as the graph finds it when it runs, so that the graph can move with its tensors."""
        if "@device" not in self._attributes:
            anchor = next((node for value, node in self.nodes.items() if value.device is self._tape.home), None)
            if anchor is None:
                return self._tape.home
            device = self._attributes["@device"] = self._call(getattr, (anchor, "device"))
            if self._checkpoints:  # asked in there, it would make the anchor one more tensor to keep
                device.meta[settings.KEY] = Settings(checkpoints=settings.settings_of(anchor).checkpoints)
                later = next(node for node in self.graph.nodes if node > anchor and node.op != "placeholder")
                if later is not device:
                    later.prepend(device)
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
        node = self._builder.graph.call_method("in_graph", (self._builder._constant(number),))
        node.meta.update(self._builder._meta)
        return node

    def held(self, item: object) -> fx.Node:
        return self._builder._constant(item)

    def tree(self, template: Tree, tensors: list[Any]) -> fx.Node:
        return self._builder._build(template, tensors)


def hold(root: fx.GraphModule, name: str, tensor: torch.Tensor, is_param: bool, is_transient: bool = False) -> str:
    """Share a parameter or buffer under the model's own name, and return a name for it that fx can print."""
    *parents, leaf = parts = name.split(".")
    owner: Any = root
    for part in parents:
        if part not in owner._modules:
            owner._modules[part] = torch.nn.Module()
        owner = owner._modules[part]
    (owner._parameters if is_param else owner._buffers)[leaf] = tensor
    if is_transient:
        owner._non_persistent_buffers_set.add(leaf)
    shadowed = parts[0] in vars(root) or hasattr(fx.GraphModule, parts[0])
    return name if not shadowed and all(map(_is_printable, parts)) else _store(root, "_state", tensor)


def _store(root: fx.GraphModule, stem: str, item: object) -> str:
    name = f"{stem}{len(vars(root))}"
    vars(root)[name] = item
    return name


@functools.lru_cache(maxsize=1024)
def _is_printable(part: str) -> bool:
    return bool(_SAFE_NAME.fullmatch(part)) and not keyword.iskeyword(part) and not hasattr(torch.nn.Module, part)


def _is_sequence(template: Tree) -> bool:
    return isinstance(template, tuple | list)


def _is_literal(template: Tree) -> bool:
    if type(template) in (tuple, list):
        return all(map(_is_literal, template))
    if type(template) is dict:
        return all(type(key) in (str, int) for key in template) and all(map(_is_literal, template.values()))
    return type(template) in (trees.Slot, int, bool, str, type(None))
