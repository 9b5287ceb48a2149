"""`ShapeProp`: the layout of every tensor in a graph, without running a kernel."""

import functools
from collections.abc import Mapping

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.capture.graph_tapes import graph_of, is_current, tape_of
from fxcost.hardware.catalogue import DeviceSpec, resolve_device
from fxcost.hardware.device import Device
from fxcost.ir import annotations
from fxcost.ir.call_types import Tree
from fxcost.ir.provenance import follow_replacements
from fxcost.ir.signatures import Backend
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Storage, Tape, Value
from fxcost.torch_compat import internals

_META = torch.device("meta")


class ShapeProp(PassBase):
    """Sets `node.meta["val"]` to meta tensors with the real shapes, strides, dtypes and aliasing.

    `args` and `kwargs` are an example input, real or meta. They may be left out for a graph that has one
    already: from `fxcost.trace`, `torch.export`, `make_fx`, `torch.compile`, or an earlier run of this pass.
    `device` decides which kernels the graph is taken to use. A `val` that another front end set stays,
    unless a new example is given.
    """

    def __init__(
        self, args: Tree = None, kwargs: Mapping[str, object] | None = None, *, device: DeviceSpec = None
    ) -> None:
        self._args, self._kwargs = args, kwargs
        self._backend = None if device is None else backend_of(resolve_device(device))

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.check_graph(graph_module, self)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        label_shapes(graph_module, tape_of(graph_module, self._args, self._kwargs, self._backend))
        return PassResult(graph_module, False)


def label_shapes(graph_module: fx.GraphModule, tape: Tape) -> None:
    annotations.start(graph_module, {"example": tape, "trace": tape, "ShapeProp": tape})
    follow_replacements(graph_module)
    _write_shapes(graph_module, tape)


def graph_with_shapes(tape: Tape) -> fx.GraphModule:
    """The tape's own graph, as this pass would leave it."""
    graph_module = graph_of(tape)
    annotations.put(graph_module, "ShapeProp", tape)
    _write_shapes(graph_module, tape)
    return graph_module


def _write_shapes(graph_module: fx.GraphModule, tape: Tape) -> None:
    storages: dict[Storage, torch.Tensor] = {}
    with internals.clean_slate():
        for node in graph_module.graph.nodes:
            result, old = tape.results.get(node.name), node.meta.get("val")
            if result is None or node.op == "output":
                continue
            new = _meta(result, storages) if isinstance(result, Value) else tuple(_meta(v, storages) for v in result)
            if old is None or not _is_foreign_twin(old, new):
                node.meta["val"] = new


def shapes(graph_module: fx.GraphModule) -> Tape:
    """The tape that `ShapeProp` recorded."""
    return annotations.peek(graph_module, "ShapeProp")


def with_shapes(graph_module: fx.GraphModule) -> Tape:
    """The tape of the graph as it is now, after running `ShapeProp` if need be."""
    tape = shapes(graph_module)
    if not (tape and is_current(tape, graph_module)):
        ShapeProp().call(graph_module)
    return shapes(graph_module)


def backend_of(device: Device) -> Backend:
    return Backend(device.kind, device.capability)


def tape_for(graph_module: fx.GraphModule, device: Device) -> Tape:
    """`ShapeProp`'s tape, or a new one where `device` would use other kernels."""
    backend = backend_of(device)
    if shapes(graph_module).backend == backend:
        return shapes(graph_module)
    if annotations.peek(graph_module, str(backend)) is None:
        annotations.put(graph_module, str(backend), tape_of(graph_module, backend=backend))
    return annotations.peek(graph_module, str(backend))


def _meta(value: Value, storages: dict[Storage, torch.Tensor]) -> torch.Tensor:
    """`storages` has a tensor on each storage so far."""
    storage, spec = value.storage, value.spec
    if storage in storages:
        tensor = internals.meta_view(storages[storage].untyped_storage(), value.offset, *spec)
    elif not value.offset and _fills(spec, storage.nbytes):
        tensor = storages[storage] = spec.empty(_META)
    else:
        tensor = storages[storage] = internals.meta_view(
            torch.UntypedStorage(storage.nbytes, device=_META), value.offset, *spec
        )
    return tensor.requires_grad_() if value.requires_grad else tensor


@functools.lru_cache(maxsize=1024)
def _fills(spec: TensorSpec, nbytes: int) -> bool:
    return spec.dtype.is_floating_point and spec.span == nbytes


def _is_foreign_twin(old: object, new: object) -> bool:
    """Other tools need their own fake tensors back, with their symbolic sizes."""
    if isinstance(old, tuple | list) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_is_foreign_twin, old, new))
    if not (isinstance(old, internals.FakeTensor) and isinstance(new, torch.Tensor)):
        return False
    return old.dtype == new.dtype and tuple(map(internals.size_hint, old.shape)) == new.shape
