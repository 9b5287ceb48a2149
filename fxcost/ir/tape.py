"""A forward pass as a flat list of steps. Every pass reads this, whichever front end made the graph."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from fxcost.ir import graph_ops, trees
from fxcost.ir.call_types import Args, Func, Kwargs, Tree
from fxcost.ir.effects import Effect
from fxcost.ir.quantised import Quantised
from fxcost.ir.signatures import ArgumentBuilder, Backend, LiveNumber, Mode
from fxcost.ir.specs import TensorSpec

STATE_KINDS = ("param", "buffer")
METRICS = "fxcost.metrics"  # the entry of a template for what a loss function returns beside the loss
# Functions that take only a layout from their tensor argument.
SHAPE_ONLY = {torch.zeros_like, torch.ones_like, torch.Tensor.new_zeros, torch.Tensor.new_ones}


@dataclasses.dataclass(eq=False, slots=True)
class Storage:
    nbytes: int
    kind: str  # "param", "buffer" (any other tensor that the model holds), "input" or "activation"
    written: list["Value"] = dataclasses.field(default_factory=list)  # the outcome of each write to it, in order
    quantised: Quantised | None = None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor at one point in time: a write in place makes a new value on the same storage."""

    spec: TensorSpec
    requires_grad: bool
    storage: Storage
    offset: int
    device: torch.device
    varies: bool  # False where it follows from constants and shapes alone
    family: object  # shared by the views between which autograd carries a write
    writes_seen: int = 0
    producer: "Step | None" = None
    name: str = ""  # of a parameter, buffer or input; kept across writes
    tensor: torch.Tensor | None = None  # that parameter, buffer or example input
    known: torch.Tensor | None = None
    released: int | None = None  # how many steps had run when the model's own code let go of it
    dynamic: bool = False  # its shape may depend on data
    ragged: bool = False  # it has the rows that other devices have sent, so that its length is only assumed
    stored: bool = False  # the model keeps it in an attribute after forward
    replaced: bool = False  # a buffer that forward assigns anew, so the graph reads a copy

    @property
    def elements(self) -> int:
        """Of a parameter: how many numbers it stands for, even if it is packed."""
        return self.storage.quantised.elements if self.storage.quantised else self.spec.numel

    def __repr__(self) -> str:
        return f"Value({self.name or (self.producer and self.producer.name)}: {self.spec})"


class Scope(NamedTuple):
    """One call of a module."""

    path: str
    type: Any  # a class, or its name in a graph made elsewhere
    parent: "Scope | None"
    call: int = 0  # how many calls of this module came before


def lineage(path: str) -> Iterator[str]:
    """The module and those above it, outermost first, the model itself left out: "a.b" gives "a" and "a.b"."""
    return itertools.accumulate(path.split(".") if path else (), "{}.{}".format)


class Source(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@dataclasses.dataclass(eq=False, slots=True)
class Region:
    """Steps that run again during backward, in place of saving their activations."""

    reentrant: bool = False
    held: tuple[Value, ...] = ()  # the tensors that the checkpoint was given and saves, read or not
    writes_once: bool = False  # the second run leaves buffers alone, which torch's own checkpoint does not


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Step:
    """One torch-level call. `inputs` are its distinct tensors, and `outputs` match `effect.results`."""

    index: int
    name: str
    effect: Effect
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: Scope
    source: Source
    regions: tuple[Region, ...]  # outermost first
    sets_autocast: bool
    node: str  # the top-level fx node that runs it

    @property
    def func(self) -> Func:
        return self.effect.signature.func

    @property
    def mode(self) -> Mode:
        return self.effect.signature.mode

    @property
    def op(self) -> str:
        return self.effect.op

    @property
    def module(self) -> str:
        return self.scope.path

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(self.inputs[index] for index in self.effect.writes) if self.effect.writes else ()

    @property
    def is_guard(self) -> bool:
        return self.func in graph_ops.GUARDS

    @property
    def has_own_backward(self) -> bool:
        """Whether it calls a custom `autograd.Function`, or a module that is kept as one node."""
        return hasattr(self.func, "owner")

    @property
    def is_stage_local(self) -> bool:
        return isinstance(self.func, graph_ops.Apply) and issubclass(self.func.owner, graph_ops.StageLocal)

    def arguments(self) -> tuple[Args, Kwargs]:
        """Its args and kwargs, with a `Value` for each tensor, and a `LiveNumber` for a number that will change."""
        return _StepArguments(self.inputs)(self.effect.signature.arguments)

    def __repr__(self) -> str:
        return f"Step({self.index}, {self.name} in {self.module!r})"


class _StepArguments(ArgumentBuilder):
    def live(self, number: LiveNumber) -> LiveNumber:
        return number


Regions = Mapping[Step, tuple[Region, ...]]


class Argument(NamedTuple):
    """One argument of the traced call."""

    name: str
    template: Tree  # with slots that count from its own first tensor
    values: tuple[Value, ...]
    keyword: bool


class ModuleInfo(NamedTuple):
    type: str
    params: tuple[Value, ...]  # its own, not its children's
    buffers: tuple[Value, ...]


class Assignment(NamedTuple):
    """Of a number to an attribute of the model."""

    attributes: dict[str, Any]
    name: str
    value: float


class DataSource(Protocol):
    """Works out the real data of a tape's values."""

    def data(self, value: Value) -> torch.Tensor:
        """Raises `NeedsValues` where it depends on a tensor that has none."""

    def forget(self) -> None:
        """Let go of all that has been worked out."""


@dataclasses.dataclass(eq=False, repr=False)
class Tape:
    steps: list[Step]
    arguments: list[Argument]  # a loss function's target comes last
    template: Tree  # what the graph returns, with a slot for each of `outputs`; {"loss", "output"} with a loss function
    outputs: list[Value]
    loss: Value | None
    state: dict[str, Value]  # parameters and buffers as forward finds them, a tied one under each of its names
    transient: set[str]  # the names in `state` that a state dict leaves out
    modules: dict[str, ModuleInfo]
    name: str
    backend: Backend
    grad: bool
    eager: bool  # recorded from the model's own code, not from a graph
    home: torch.device  # the object that a value on the model's own device has as `device`
    evaluator: DataSource
    warnings: list[str]
    results: dict[str, Any]  # by the name of an fx node, what it gives, with a `Value` for each tensor
    reads_dynamic_shapes: bool = False  # Python has read the shape of a `dynamic` value
    assignments: tuple[Assignment, ...] = ()  # that forward made, and that were undone
    departures: tuple[str, ...] = ()  # how training the graph differs from training the model, each with its remedy
    failure: Exception | None = None  # that ended forward early. The outputs are then the values that no step reads
    rewritten: bool = False  # a pass that no recipe names has changed the graph since it was first recorded

    @property
    def inputs(self) -> list[Value]:
        return [value for argument in self.arguments for value in argument.values]

    @property
    def metrics(self) -> dict[str, Value | float]:
        named = self.template.get(METRICS) if isinstance(self.template, dict) else None  # fx returns a subclass
        return trees.fill(named, self.outputs) if named else {}

    def dismantle(self) -> None:
        """Unlink the steps, so that they are freed at once, and a value that is kept keeps no other alive."""
        for step in self.steps:
            for value in step.outputs:
                value.producer = None
            step.inputs = step.outputs = ()
        self.steps.clear()


def readers_among(steps: Iterable[Step]) -> dict[Value, list[Step]]:
    """The steps that read each value, in order. A value that none reads has an empty list."""
    readers: dict[Value, list[Step]] = defaultdict(list)
    for step in steps:
        for value in step.inputs:
            readers[value].append(step)
    return readers


def ancestors(steps: Iterable[Step | None]) -> list[Step]:
    """`steps` and all that they need, in order."""
    found: set[Step] = set()
    pending = list(steps)
    while pending:
        if (step := pending.pop()) is not None and step not in found:
            found.add(step)
            pending += [value.producer for value in step.inputs]
    return sorted(found, key=lambda step: step.index)
