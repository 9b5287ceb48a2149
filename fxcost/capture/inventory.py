"""The modules, parameters and buffers that a trace meets, under the model's own names."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fxcost.capture import quantised
from fxcost.capture.handles import Handle
from fxcost.capture.restoring import Snapshot
from fxcost.errors import TraceError
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Argument, ModuleInfo, Scope, Storage, Value
from fxcost.records.limits import MAX_NESTING
from fxcost.torch_compat import internals
from fxcost.torch_compat.internals import size_hint

_UNSHARDED = "fxcost traces a model as one device holds it whole. Give it the model before it is sharded."
_staying = WeakIdKeyDictionary()  # also in later traces of a graph, which holds them as buffers


class Inventory:
    def __init__(self, home: torch.device) -> None:
        self.snapshot = Snapshot()
        self.state: dict[str, Value] = {}
        self.transient: set[str] = set()
        self.modules: dict[str, ModuleInfo] = {"": ModuleInfo("function", (), ())}
        self.current: dict[int, Value] = {}  # by a real tensor's id, the value that it has now
        self.instances: list[torch.nn.Module] = []
        self.classes: set[type] = set()  # of those modules
        self.has_quantised = False
        self.tokens: dict[int, torch.Tensor] = {}  # what stands for each object of packed weights, by its id
        self._paths: dict[int, list[str]] = {}
        self._buffers: list[tuple[torch.nn.Module, str, Value]] = []
        self._storages: dict[tuple[int, int], Storage] = {}
        self._kept: list[Any] = []  # so that no id is used twice
        self._home = home

    def adopt(self, root: torch.nn.Module, prefix: str) -> None:
        for path, module in walk_modules(root, prefix):
            if type(module) not in self.classes:
                self.classes.add(type(module))
                if _is_a(module, "torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel"):
                    raise TraceError(f"{path or 'The model'} is sharded by fully_shard or FSDP. {_UNSHARDED}")
            self._paths.setdefault(id(module), []).append(path)
            self.instances.append(module)
            for item in vars(module).values() if self._home.type != "cpu" else ():
                if type(item) is torch.Tensor:
                    keep_in_place(item)
            dot = f"{path}." if path else ""
            params = [self._named(dot + name, tensor, "param") for name, tensor in _own(module._parameters)]
            for name, token in quantised.packed_weights(module) if not isinstance(module, torch.fx.GraphModule) else ():
                params.append(self._named(dot + name, token, "param"))
                self.transient.add(dot + name)
            buffers = []
            for name, tensor in _own(module._buffers):
                buffers.append(self._named(dot + name, tensor, "buffer"))
                self._buffers.append((module, name, buffers[-1]))
                if name in module._non_persistent_buffers_set:
                    self.transient.add(dot + name)
            self.modules[path] = ModuleInfo(type(module).__name__, tuple(params), tuple(buffers))
        self.snapshot.add(root)

    def path_of(self, module: torch.nn.Module, caller: str) -> str | None:
        """A module with several names has that under its caller. None for one made on the fly, with no state."""
        if id(module) not in self._paths:
            if not any(type(tensor) is not Handle for tensor in (*module.parameters(), *module.buffers())):
                self.snapshot.add(module)
                return None
            self.adopt(module, self._unused(type(module).__name__))
        paths = self._paths[id(module)]
        return next((path for path in paths if path.startswith(f"{caller}.")), paths[0]) if paths[1:] else paths[0]

    def mention(self, scope: Scope) -> None:
        """Note a module that a graph names and no longer holds."""
        path, kind = scope.path, getattr(scope.type, "__name__", str(scope.type).rpartition(".")[2])
        known = self.modules.get(path, ModuleInfo("Module", (), ()))
        if known.type == "Module":
            self.modules[path] = known._replace(type=kind)
        while (path := path.rpartition(".")[0]) not in self.modules:
            self.modules[path] = ModuleInfo("Module", (), ())

    def value_of(self, tensor: torch.Tensor) -> Value:
        """A tensor that is no parameter or buffer of a known module becomes one of the graph's own."""
        if id(tensor) not in self.current:
            is_param = isinstance(tensor, torch.nn.Parameter)
            name = self._unused("_param" if is_param else "_tensor")
            value = self._named(name, tensor, "param" if is_param else "buffer")
            root = self.modules[""]
            if is_param:
                self.modules[""] = root._replace(params=(*root.params, value))
            else:
                self.modules[""] = root._replace(buffers=(*root.buffers, value))
                self.transient.add(name)
        return self.current[id(tensor)]

    def external(self, name: str, tensor: torch.Tensor, kind: str) -> Value:
        if torch.nn.parameter.is_lazy(tensor):
            raise TraceError(f"{name} belongs to a lazy module and has no shape yet. Run the model once first.")
        if type(tensor) is not torch.nn.Parameter and _is_a(tensor, "torch.distributed.tensor", "DTensor"):
            raise TraceError(f"{name} is a DTensor. {_UNSHARDED}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TraceError(f"{name} is a sparse or nested tensor, which fxcost cannot trace. Make it dense.")
        spec = TensorSpec(tuple(map(size_hint, tensor.shape)), tuple(map(size_hint, tensor.stride())), tensor.dtype)
        # A slice of a large tensor, such as a batch of a data set, is charged for its own span.
        key = (internals.storage_key(tensor), size_hint(tensor.storage_offset()))
        storage = self._storages.setdefault(key, Storage(0, kind))
        with internals.without_function_modes():
            storage.quantised = form = quantised.form_of(tensor)
        storage.nbytes = form.nbytes if form else max(storage.nbytes, spec.span)
        if form:
            self.has_quantised = True
            if (packed := quantised.packed_object(tensor)) is not None:
                self.tokens[id(packed)] = tensor
        self._kept.append(tensor)
        return Value(
            spec,
            tensor.requires_grad,
            storage,
            offset=0,
            device=self._device_of(tensor, kind),
            varies=True,
            family=object(),
            name=name,
            tensor=tensor,
        )

    def adopt_arguments(self, graph: torch.fx.Graph, arguments: list[Argument]) -> None:
        """A graph from `torch.compile` takes the model's parameters and buffers as arguments."""
        pairs = zip(graph.find_nodes(op="placeholder"), arguments, strict=False)
        named = [(node.name, value) for node, argument in pairs for value in argument.values]
        params = [value for _, value in named if isinstance(value.tensor, torch.nn.Parameter)]
        buffers = [value for name, value in named if "_buffers_" in name]
        for kind, group in (("param", params), ("buffer", buffers)):
            for value in group:
                value.storage.kind = kind
        root = self.modules[""]
        self.modules[""] = root._replace(params=(*root.params, *params), buffers=(*root.buffers, *buffers))

    def mark_stored(self) -> None:
        """Note the tensors that forward has left in attributes, as `weight_norm`'s hook leaves the weight."""
        replacing = {id(handle) for _, handle in self.reassigned_buffers()}
        for item in self.snapshot.new_items():
            if type(item) is Handle and id(item) not in replacing:
                item._value.stored = True

    def reassigned_buffers(self) -> Iterator[tuple[Value, Handle]]:
        """Buffers that forward replaced with a tensor of the same shape that it computed."""
        for module, name, value in self._buffers:
            now = module._buffers[name] if name in module._buffers else None  # noqa: SIM401  (a script module's has no `get`)
            if type(now) is Handle and now._value.varies and now._value.spec.shape == value.spec.shape:
                yield value, now

    def _device_of(self, tensor: torch.Tensor, kind: str) -> torch.device:
        """A rank moves only the weights that it holds to its GPU. The others are traced as their own rank has them."""
        with internals.without_function_modes():  # which would answer with the absent GPU
            is_to_move = tensor.is_cpu and kind != "input" and tensor not in _staying
            return self._home if is_to_move or tensor.is_meta or tensor.device == self._home else tensor.device

    def _named(self, name: str, tensor: torch.Tensor, kind: str) -> Value:
        if id(tensor) not in self.current:
            self.current[id(tensor)] = self.external(name, tensor, kind)
        self.state[name] = self.current[id(tensor)]
        return self.state[name]

    def _unused(self, stem: str) -> str:
        name, number = stem, len(self.state) if stem.startswith("_") else 0
        while name in self.modules or name in self.state:
            number += 1
            name = f"{stem}_{number}"
        return name


def keep_in_place(tensor: torch.Tensor) -> None:
    """`model.to(device)` would not move it: it is in a plain attribute, or forward has made it from NumPy's data."""
    _staying[tensor] = True


def _is_a(item: object, package: str, *classes: str) -> bool:
    """Without importing the package, which is slow."""
    return package in sys.modules and isinstance(item, tuple(getattr(sys.modules[package], name) for name in classes))


def _own(tensors: Any) -> list[tuple[str, torch.Tensor]]:
    return [(name, tensor) for name, tensor in tensors.items() if tensor is not None and type(tensor) is not Handle]


def walk_modules(
    module: torch.nn.Module, path: str, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each name of each module, parents first."""
    if len(above) > MAX_NESTING:
        raise TraceError(f"Modules are nested more than {MAX_NESTING} deep. Flatten the model.")
    yield path, module
    above = (*above, id(module))
    for name, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from walk_modules(child, f"{path}.{name}" if path else name, above)
