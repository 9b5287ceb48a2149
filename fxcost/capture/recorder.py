"""The recorder: it appends a step for each torch call, and works out each distinct signature once."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from fxcost.capture import fallbacks, tracking
from fxcost.capture.evaluation import Evaluator
from fxcost.capture.handles import Handle
from fxcost.capture.inventory import Inventory
from fxcost.capture.opaque import evaluate_for_real
from fxcost.errors import FxcostError, TraceError
from fxcost.ir import graph_ops, sources, trees
from fxcost.ir.call_types import Args, Func, Kwargs
from fxcost.ir.effects import Effect, EffectResult, NeedsValues, op_label
from fxcost.ir.quantised import Quantised
from fxcost.ir.signatures import Backend, Mode, Signature, allowed_attention, freeze, has_live_numbers
from fxcost.ir.tape import SHAPE_ONLY, Region, Scope, Source, Step, Storage, Value
from fxcost.probing.forward import evaluate
from fxcost.probing.known_effects import known_effects
from fxcost.records import limits
from fxcost.torch_compat import internals

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_varies = operator.attrgetter("varies")
_CPU = torch.device("cpu")
_PLAIN_MODES = {False: Mode(grad=False), True: Mode()}
_SEEDED = (
    "The model seeds torch or has its own generator. The graph sets no seed. "
    "Draw from torch's default generator without seeding it, or pass the random values as an input."
)
_WAY_OUT = (
    "Give the model real weights and a real example (--real on the command line), so that the value can be computed "
    "and guarded; or pass the module in `opaque=`, with its cost in `rules=`."
)


def _quantised(inputs: list[Value]) -> tuple[tuple[int, Quantised], ...]:
    return tuple((at, form) for at, value in enumerate(inputs) if (form := value.storage.quantised))


class Recorder:
    def __init__(self, home: torch.device, backend: Backend, root: Scope) -> None:
        self.home, self.backend = home, backend
        self._kinds = home.type, backend.kind
        self.lacks_the_gpu = home.type == "cpu" and backend.kind != "cpu"
        self.steps: list[Step] = []
        self.inventory = Inventory(home)
        self.evaluator = Evaluator(home)
        self.warnings: list[str] = []
        self.departures: list[str] = []
        self.was_seeded = False  # the model has called `torch.manual_seed`
        self.scope = root
        self.scope_is_fixed = False  # while a module runs that a rewrite put in another's place
        self.regions: tuple[Region, ...] = ()
        self.node = ""  # while a graph is replayed: the node that is running,
        self.source: Source | None = None  # and the line that it came from
        self.opaque_types: tuple[type, ...] = ()
        self.outermost: FrameType | None = None
        self.busy = False  # our own code is running, not the model's
        self.autocast_depth = internals.autocast_depth()
        self.under_autocast = False
        self.poses_as_gpu = False  # the model is on the CPU, and its tensors say that they are on the target
        self.readable: set[Value] = set()  # inputs that libraries may look into, and what follows from those alone
        self.has_dynamic_shapes = self.reads_dynamic_shapes = False
        self.results: dict[str, Any] = {}
        self.created: set[Storage] = set()  # of parameters that forward itself made
        self._has_ragged = False
        self._tracks_numbers = tracking.is_tracking()
        self._effects = known_effects()
        self._names: dict[str, int] = {}
        self._assigned: dict[Storage, int] = {}  # how many writes it had when `.data` was last assigned

    def handle(self, value: Value) -> Handle:
        handle = Handle.of(value, self.steps, self.home if value.device is self.home else _CPU)
        if value in self.readable:
            handle._looks_real = True
        return handle

    def peek(self, tensor: torch.Tensor) -> Value:
        return tensor._value if type(tensor) is Handle else self.inventory.value_of(tensor)

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The tensor's value, brought up to date with any write through another view."""
        value = self.peek(tensor)
        if type(tensor) is Handle and tensor._steps is not self.steps:
            raise TraceError(f"{self.where()} uses a tensor kept from an earlier trace. Clear the cache that holds it.")
        if value.writes_seen == len(value.storage.written):
            return value
        if value.writes_seen < self._assigned.get(value.storage, 0):
            raise TraceError(
                f"{self.where()} uses a tensor's old data after assigning to its `.data`, which a graph cannot hold. "
                "Keep a `.clone()` of the old data, or compute with a new tensor."
            )
        written = value.storage.written[-1]
        assert written.producer is not None
        carries_grad = written.requires_grad and written.family is value.family and written.producer.mode.grad
        forms = ((value.spec, value.requires_grad), (written.spec, carries_grad))
        arguments = (tuple, (tuple, ("tensor", 0), ("tensor", 1)), (dict,))
        signature = Signature(graph_ops.after, arguments, forms, Mode(), self.backend)
        (fresh,) = self._append(self.effect(signature, [value, written]), [value, written]).outputs
        self._rebind(tensor, value, fresh)
        return fresh

    def call(self, func: Func, args: Any, kwargs: Kwargs) -> Any:
        """Record a call, and return handles in place of its results."""
        tensors: list[torch.Tensor] = []
        slots: dict[int, int] = {}

        def slot(tensor: torch.Tensor) -> int:
            index = slots.setdefault(id(tensor), len(tensors))
            if index == len(tensors):
                tensors.append(tensor)
            return index

        if self._tracks_numbers:
            args, kwargs = tracking.for_a_call(op_label(func), (tuple(args), dict(kwargs)))
        arguments = tuple, freeze(tuple(args), slot, self.home), freeze(kwargs, slot, self.home)
        if tokens := self.inventory.tokens:
            tensors += [tokens[id(item)] for item in trees.leaves(args).values() if id(item) in tokens]
        inputs = [self.value_of(tensor) for tensor in tensors]
        if _leaves_as_it_is(func, args, inputs):
            return tensors[0]
        forms = tuple([(value.spec, value.requires_grad) for value in inputs])
        quantised = _quantised(inputs) if self.inventory.has_quantised else ()
        effect = self.effect(Signature(func, arguments, forms, self._mode(func), self.backend, quantised), inputs)
        if not effect.results and effect.stand_in is None:
            if effect.answers:
                self._guard(func, effect.template, args, kwargs)
            if effect.answers or not effect.calls:  # a question, not an op
                return effect.template
        if self.created and torch.is_grad_enabled():
            self._refuse_created([value for at, value in enumerate(inputs) if at not in effect.writes])
        if effect.random:
            with self.aside():
                if kwargs.get("generator") or self.was_seeded or self.inventory.snapshot.torch_was_seeded():
                    self.depart(_SEEDED)
        step = self._append(effect, inputs, self._device(func, args, kwargs, inputs))
        if self.readable and not effect.random and all(v in self.readable or not v.varies for v in inputs):
            self.readable.update(step.outputs)
        results = []
        for result, value in zip(effect.results, step.outputs, strict=True):
            if result.same and self._changes(effect, result):
                results.append(self._rebind(tensors[result.block], inputs[result.block], value))
            elif result.grown >= 0:
                results.append(self._rebind(tensors[result.grown], inputs[result.grown], value))
            else:
                results.append(self.handle(value))
        if effect.answers or effect.from_real_run:
            for tensor, value in zip(results, step.outputs, strict=True):
                if value.varies and value.storage.kind == "activation":
                    self.call(graph_ops.check_shape, (tensor, value.spec.shape, self.where()), {})
        return trees.fill(effect.template, results)

    def repeat(self, step: Step, effect: Effect, inputs: list[Value], regions: tuple[Region, ...]) -> Step:
        """Record a step of another tape again, on other inputs."""
        self.scope, self.source, self.regions = step.scope, step.source, regions
        repeated = self._append(effect, inputs)
        repeated.sets_autocast = step.sets_autocast
        for value, original in zip(repeated.outputs, step.outputs, strict=True):
            value.device, value.varies = original.device, original.varies
        return repeated

    def data(self, tensor: torch.Tensor, reader: str) -> torch.Tensor:
        """Real data for a tensor whose values the model's code needs."""
        value = self.value_of(tensor)
        try:
            with self.aside():
                return self.evaluator.data(value)
        except NeedsValues as cause:
            raise self._no_values(reader, cause) from None

    def read(self, func: Func, tensor: torch.Tensor) -> Any:
        """`func` of the tensor's real data, guarded."""
        producer = self.peek(tensor).producer
        if func is torch.Tensor.__bool__ and producer and producer.op == "_is_all_true":
            result = True  # how torch checks arguments: the guard makes the check when the graph runs
        else:
            data = self.data(tensor, op_label(func))
            with self.aside():
                result = func(data)
        self._guard(func, result, (tensor,), {})
        return result

    def note_result(self, node: str, result: object) -> None:
        with internals.without_function_modes():
            if isinstance(result, torch.Tensor):
                self.results[node] = self.peek(result)
            elif isinstance(result, tuple | list) and result and all(isinstance(t, torch.Tensor) for t in result):
                self.results[node] = tuple(map(self.peek, result))

    def where(self) -> str:
        return sources.place(self.scope, self._source())

    def place(self) -> tuple[str, Source]:
        return self.scope.path, self._source()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def depart(self, message: str) -> None:
        """Note, with its remedy, a way in which training the graph would differ from training the model."""
        self.warn(message)
        if message not in self.departures:
            self.departures.append(message)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Meanwhile our own code runs, on real tensors, and nothing is recorded."""
        was, self.busy = self.busy, True
        try:
            with internals.clean_slate():
                yield
        finally:
            self.busy = was

    @contextlib.contextmanager
    def region(self, reentrant: bool, arguments: Sequence[object]) -> Iterator[None]:
        held = tuple(self.value_of(item) for item in arguments if isinstance(item, torch.Tensor))
        outer = self.regions
        self.regions = (*outer, Region(reentrant, held))
        try:
            yield
        finally:
            self.regions = outer

    def _guard(self, func: Func, expected: object, args: Args, kwargs: Kwargs) -> None:
        if any(self.peek(tensor).varies for tensor in trees.flatten((args, kwargs)).tensors):
            self.call(graph_ops.check_value, (graph_ops.Reading(func, expected, self.where()), *args), kwargs)

    def _refuse_created(self, read: list[Value]) -> None:
        if any(value.requires_grad and value.storage in self.created for value in read):
            raise TraceError(
                f"{self.where()} uses a parameter that forward creates, which a graph would create again at each "
                "step. Run the model once first, or create the parameter in `__init__`."
            )

    def _mode(self, func: Func) -> Mode:
        # A trace for CUDA on the CPU has two autocast flags. The model switches autocast by changing either.
        kinds = list(filter(torch.is_autocast_enabled, self._kinds))
        if not kinds and func is not _ATTENTION:
            return _PLAIN_MODES[torch.is_grad_enabled()]
        enabled = len(kinds) == 2 if self.under_autocast else bool(kinds)
        dtype = torch.get_autocast_dtype(kinds[0]) if enabled else None
        return Mode(torch.is_grad_enabled(), dtype, allowed_attention() if func is _ATTENTION else None)

    def effect(self, signature: Signature, inputs: list[Value]) -> Effect:
        effect = self._effects.get(signature)
        if effect is None:
            with self.aside():
                effect = self._evaluate(signature, inputs)
            if not (effect.answers or effect.from_real_run):
                self._effects[signature] = effect
        return effect

    def _evaluate(self, signature: Signature, inputs: list[Value]) -> Effect:
        func = signature.func
        marked = isinstance(func, graph_ops.Opaque) or getattr(func, "owner", None) in self.opaque_types
        try:
            try:
                try:
                    return evaluate(signature)
                except NeedsValues:
                    return evaluate(signature, [functools.partial(self.evaluator.data, value) for value in inputs])
            except Exception as error:
                if not isinstance(error, NeedsValues) and not isinstance(func, graph_ops.Target):
                    raise
                return evaluate_for_real(signature, inputs, self.evaluator, invent_data=marked)
        except NeedsValues as cause:
            raise self._no_values(op_label(func), cause) from None
        except (FxcostError, IndexError):  # Python's iteration protocol listens for an IndexError
            raise
        except Exception as error:
            given = ", ".join(str(value.spec) for value in inputs)
            raise TraceError(
                f"{op_label(func)}({given}) fails in {self.where()}: {str(error).rstrip('.')}. "
                "Check the shapes and dtypes of the inputs."
            ) from error

    def _no_values(self, reader: str, cause: NeedsValues) -> TraceError:
        return TraceError(f"{self.where()} needs a tensor's values for {reader}, but {cause}. {_WAY_OUT}")

    def _source(self) -> Source:
        return self.source or sources.nearest_caller(self.outermost)

    def _device(self, func: Func, args: Args, kwargs: Kwargs, inputs: list[Value]) -> torch.device:
        asked = kwargs.get("device")
        if func is torch.Tensor.to:
            asked = next((arg for arg in args[1:] if isinstance(arg, torch.device | str)), asked)
        if asked is None and (func is torch.Tensor.cpu or func is torch.Tensor.cuda):
            asked = "cpu" if func is torch.Tensor.cpu else "cuda"
        if asked is None:
            for value in inputs:
                if value.device is self.home:
                    return self.home
            if inputs:
                return inputs[0].device
            return self.home if self.home.type == "cpu" and not self.poses_as_gpu else _CPU
        with self.aside() if asked is not self.home else contextlib.nullcontext():
            device = asked if isinstance(asked, torch.device) else torch.device(asked)
        if self.poses_as_gpu and device.type == "cpu" and asked is not self.home:
            return _CPU
        return self.home if device.type in (self.home.type, "meta") else device

    def _append(self, effect: Effect, inputs: list[Value], device: torch.device | None = None) -> Step:
        if len(self.steps) >= limits.MAX_NODES:
            raise TraceError(
                f"The forward pass makes more than {limits.MAX_NODES:,} calls, the limit, in {self.where()}. "
                "Check for a loop that never ends, or pass that module in `opaque=`."
            )
        if len(self.steps) % fallbacks.CHECK_EVERY == fallbacks.CHECK_EVERY - 1:
            fallbacks.refuse_long_loop(self.steps, self.inventory.instances)
        name = self.node or effect.op
        count = self._names[name] = self._names.get(name, -1) + 1
        sets_autocast = effect.signature.mode.autocast is not None
        sets_autocast = sets_autocast or internals.autocast_depth() > self.autocast_depth
        step = Step(
            index=len(self.steps),
            name=f"{name}.{count}" if count else name,
            effect=effect,
            inputs=tuple(inputs),
            outputs=(),
            scope=self.scope,
            source=self._source(),
            regions=self.regions,
            sets_autocast=sets_autocast,
            node=self.node,
        )
        varies = effect.random or (any(map(_varies, inputs)) and effect.signature.func not in SHAPE_ONLY)
        varies = varies or (self._tracks_numbers and has_live_numbers(effect.signature.arguments))
        fresh: dict[int, Storage] = {}
        outputs = []
        for result in effect.results:
            if result.block < len(inputs):
                storage = inputs[result.block].storage
            else:
                storage = fresh.setdefault(result.block, Storage(effect.sizes[result.block], "activation"))
            value = Value(
                result.spec, result.requires_grad, storage, result.offset, device or self.home, varies, object()
            )
            value.producer = step
            if result.known is not None:
                value.known, value.varies = result.known, False
                if self.backend.kind == "cuda" and result.known.is_cpu:  # a packed sequence's batch sizes
                    value.device = _CPU
            if result.block < len(inputs):
                base = inputs[result.block]
                value.offset += base.offset
                value.family = base.family if result.view or result.same else value.family
                value.device = base.device if result.block in effect.writes else device or base.device
                if result.same and result.block in effect.writes:
                    storage.written.append(value)
            outputs.append(value)
        for value in outputs:
            value.writes_seen = len(value.storage.written)
        if effect.answers or (self.has_dynamic_shapes and any(value.dynamic for value in inputs)):
            self._mark_dynamic(effect, outputs)
        if self._has_ragged or type(effect.signature.func) is graph_ops.Apply:
            self._mark_ragged(effect, inputs, outputs)
        step.outputs = tuple(outputs)
        self.steps.append(step)
        return step

    def _mark_ragged(self, effect: Effect, inputs: list[Value], outputs: list[Value]) -> None:
        owner = getattr(effect.signature.func, "owner", None)
        if getattr(owner, "gives_ragged", any(value.ragged for value in inputs)):
            self._has_ragged = True
            for value in outputs:
                value.ragged = True

    def _mark_dynamic(self, effect: Effect, outputs: list[Value]) -> None:
        for value in outputs:
            value.dynamic = value.varies and bool(value.spec.shape)
        self.has_dynamic_shapes = True
        if any(result.view for result in effect.results) and isinstance(effect.template, tuple) and not effect.answers:
            self.reads_dynamic_shapes = True  # `unbind` and `split` give as many tensors as the shape says

    @staticmethod
    def _changes(effect: Effect, result: EffectResult) -> bool:
        """Whether the call changes the input that it returns, unlike `x.contiguous()` with nothing to do."""
        if result.block in effect.writes:
            return True
        return (result.spec, result.requires_grad) != effect.signature.inputs[result.block]

    def _rebind(self, tensor: torch.Tensor, old: Value, new: Value) -> torch.Tensor:
        if type(tensor) is Handle:
            old.released = len(self.steps)
            tensor._value = new
            if new.spec != old.spec:
                tensor.take_layout(new.spec, new.offset)
        elif new.spec != old.spec:
            raise TraceError(f"{self.where()} changes the shape of {old.name} in place. Use an op that returns a view.")
        else:
            new.name, new.tensor = old.name, old.tensor
            self.inventory.current[id(tensor)] = new
        return tensor

    def assign_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data` as a write, which is the same so long as no earlier view is read again."""
        with torch.no_grad():
            self.call(torch.Tensor.copy_, (self.call(getattr, (tensor, "data"), {}), data), {})
        value = self.value_of(tensor)
        self._assigned[value.storage] = value.writes_seen

    def assign_buffers(self) -> None:
        """Turn `self.buffer = result` into a write, so that the graph updates the buffer as the model does."""
        for value, result in list(self.inventory.reassigned_buffers()):
            if not value.replaced and value.tensor is not None and result._value.storage is not value.storage:
                seen = len(value.storage.written)
                self.inventory.current[id(value.tensor)] = dataclasses.replace(value, writes_seen=seen)
                value.replaced = True
                with torch.no_grad():
                    self.call(torch.Tensor.copy_, (value.tensor, result), {})


def _leaves_as_it_is(func: Func, args: Args, inputs: list[Value]) -> bool:
    """Registering a parametrization does both to a weight, and PEFT does that in each forward of stacked experts."""
    if func is torch.Tensor.set_:
        return len(args) == 2 and isinstance(args[1], torch.Tensor) and inputs[0] is inputs[-1]
    is_of_a_weight = func is torch.Tensor.requires_grad_ and inputs[0].storage.kind == "param"
    return is_of_a_weight and len(args) == 2 and args[1] is inputs[0].requires_grad
