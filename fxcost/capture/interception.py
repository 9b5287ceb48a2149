"""How the model's calls reach the recorder: two modes, and patches for what no mode sees."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, noop_context_fn

from fxcost.capture import graph_ops, replay, stand_ins, torch_internals
from fxcost.capture.recorder import Recorder
from fxcost.capture.signatures import Lengths
from fxcost.capture.tape import Scope, op_label
from fxcost.errors import TraceError

Tensor = torch.Tensor
_LAYOUT_QUESTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, Tensor.__len__, Tensor.is_contiguous, Tensor.__hash__),
    *(Tensor.is_floating_point, Tensor.storage_offset, Tensor.untyped_storage, Tensor.element_size),
    *(Tensor.shape.__get__, Tensor.ndim.__get__, torch.is_floating_point),  # type: ignore[attr-defined]
    *(torch_internals.set_grad_enabled, torch.device, torch._C._nn._parse_to),
}
_SCALAR_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_TENSOR_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_COMPOSITES = {F.multi_head_attention_forward}  # worth cutting inside
_DIFFERENTIATIONS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under vmap the tensors here are wrappers. The dispatch mode gets the ones inside.
        if func in _LAYOUT_QUESTIONS or torch_internals.inside_functorch():
            return func(*args, **kwargs)
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "__set__":
            return self._assign(func, *args)
        if func in _SCALAR_READS:
            return recorder.read(func, args[0])
        if func in _SPECIAL:
            return _SPECIAL[func](recorder, func, *args, **kwargs)
        if func in _COMPOSITES:
            with self:
                return torch_internals.body_of(func)(*args, **kwargs)
        if isinstance(func, torch_internals.HigherOrderOperator):
            with self:
                return replay.higher_order(recorder, func, args, kwargs)
        if str(getattr(func, "__module__", "")).endswith(".profiler"):
            with recorder.aside():
                return func(*args, **kwargs)
        if func in stand_ins.READ_ARGUMENTS:
            args = [
                self._pinned(func, arg) if at in stand_ins.READ_ARGUMENTS[func] and _is_index(arg) else arg
                for at, arg in enumerate(args)
            ]
        return recorder.call(func, args, kwargs)

    def _pinned(self, func: Any, tensor: Tensor) -> Any:
        """Integers that a kernel reads straight from memory become part of the signature."""
        values = self._recorder.read(Tensor.tolist, tensor)
        return Lengths(values) if func in stand_ins.STAND_INS else values

    def _attribute(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in _TENSOR_ATTRIBUTES:
            return self._recorder.call(getattr, (tensor, name), {})
        if name not in ("dtype", "device", "requires_grad", "is_leaf", "is_cuda", "is_cpu", "is_meta"):
            return getter(tensor)
        value = self._recorder.peek(tensor)
        if name == "dtype":
            return value.spec.dtype
        if name == "device":
            return value.device
        if name == "requires_grad":
            return value.requires_grad
        if name == "is_leaf":
            return value.producer is None or not value.requires_grad
        return name == f"is_{value.device.type}"

    def _assign(self, setter: Any, tensor: Tensor, item: Any) -> None:
        recorder, name = self._recorder, getattr(setter.__self__, "__name__", "")
        if name == "requires_grad":
            recorder.call(Tensor.requires_grad_, (tensor, item), {})
        elif name == "data" and (tensor.shape, tensor.dtype) == (item.shape, item.dtype):
            with torch.no_grad():
                recorder.call(Tensor.copy_, (recorder.call(getattr, (tensor, "data"), {}), item), {})
        else:
            raise TraceError(
                f"{recorder.where()} sets a tensor's `{name}`, which a graph cannot hold. Do that outside forward."
            )


def _is_index(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_floating_point()


def _as_numpy(recorder: Recorder, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    recorder.read(Tensor.tolist, tensor)
    data = recorder.data(tensor, "numpy")
    with recorder.aside():
        return func(data.cpu().clone(), *args, **kwargs)


def _differentiate(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    raise TraceError(
        f"{recorder.where()} calls {op_label(func)} inside forward, which fxcost cannot trace. "
        "Trace the forward alone, and pass the loss as `loss_fn=`."
    )


def _describe(recorder: Recorder, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
    return f"tensor({recorder.peek(tensor).spec}, no data)"


_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _as_numpy),
    **dict.fromkeys(_DIFFERENTIATIONS, _differentiate),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _describe),
    Tensor.data_ptr: lambda recorder, func, tensor: id(recorder.peek(tensor).storage) // 16 * 16,
    Tensor.__deepcopy__: lambda recorder, func, tensor, memo: recorder.call(
        Tensor.clone, (recorder.call(Tensor.detach, (tensor,), {}),), {}
    ),
    Tensor.retain_grad: lambda *_: None,
    torch._cudnn_rnn_flatten_weight: lambda *_: None,
}


class _Ops(torch_internals.DispatchMode):
    """Records what bypasses torch functions: TorchScript, C++ extensions, vmap and the legacy constructors."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if op is torch.ops.aten.lift_fresh.default:
                self._recorder.peek(args[0]).varies = False
                op = torch.clone
            return self._recorder.call(op, args, kwargs or {})


class _Patches:
    """Replacements that act for the recording thread alone."""

    def __init__(self, recorder: Recorder, opaque: Collection[Any]) -> None:
        self._recorder, self._opaque = recorder, opaque
        self._thread = threading.get_ident()
        self._calls: dict[str, int] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        places = torch_internals
        with (
            self._patch(places.MODULE_CALL, self._module_call),
            self._patch(places.MODULE_BACKWARD_HOOKS, functools.partial(self._backward_hooks, ([], []))),
            self._patch(places.MODULE_BACKWARD_PRE_HOOKS, functools.partial(self._backward_hooks, [])),
            self._patch(places.CHECKPOINT_GENERATOR, self._checkpoint),
            self._patch(places.FUNCTION_APPLY, self._function_apply, inherited=places.apply_function),
        ):
            yield

    @contextlib.contextmanager
    def _patch(self, place: tuple[Any, str], replacement: Any, inherited: Any = None) -> Iterator[None]:
        owner, name = place
        before = vars(owner).get(name)
        original = inherited or before

        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._recorder.busy or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        try:
            setattr(owner, name, classmethod(patched) if inherited else patched)
            yield
        finally:
            if before is None:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def _module_call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        outer = recorder.scope
        path = recorder.inventory.path_of(module, outer.path)
        if path:
            self._calls[path] = self._calls.get(path, -1) + 1
            recorder.scope = Scope(path, type(module), outer, self._calls[path])
        try:
            if self._opaque and self._is_opaque(module, path):
                state = dict(module.named_parameters()) | dict(module.named_buffers())
                return recorder.call(graph_ops.Opaque(module, list(state)), (list(state.values()), *args), kwargs)
            if isinstance(module, torch.fx.GraphModule):
                with replay.node_by_node(recorder, module, path):
                    return original(module, *args, **kwargs)
            return original(module, *args, **kwargs)
        except Exception as error:
            vars(error).setdefault("_fxcost_scope", recorder.scope)
            raise
        finally:
            recorder.scope = outer

    def _is_opaque(self, module: torch.nn.Module, path: str | None) -> bool:
        return any(
            each is module or each == path if not isinstance(each, type) else isinstance(module, each)
            for each in self._opaque
        )

    def _backward_hooks(self, nothing: Any, original: Any, module: torch.nn.Module) -> Any:
        if original(module) != nothing:
            self._recorder.warn(f"The graph leaves out the backward hooks of {type(module).__name__}.")
        return nothing

    def _checkpoint(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        options = (*args[:4], kwargs.get("context_fn"))
        if kwargs.get("context_fn", options[1] if isinstance(options[0], bool) else None) not in (
            None,
            noop_context_fn,
        ):
            self._recorder.warn("A selective checkpoint is traced and costed as one that recomputes everything.")
        with self._recorder.region(False, (args, kwargs)) if torch.is_grad_enabled() else contextlib.nullcontext():
            yield

    def _function_apply(self, original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if torch_internals.inside_functorch():
            return original(cls, *args, **kwargs)
        if cls is not CheckpointFunction:
            with torch._C.DisableTorchFunction():
                return recorder.call(graph_ops.apply_of(cls), args, kwargs)
        function, _, *inputs = args
        needs_grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        with recorder.region(True, inputs) if needs_grad else torch.no_grad():
            return function(*inputs)


@contextlib.contextmanager
def intercepting(recorder: Recorder, opaque: Collection[Any]) -> Iterator[None]:
    with (
        _Patches(recorder, opaque).installed(),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext(),
        torch.jit.optimized_execution(False),
        _Functions(recorder),
        _Ops(recorder),
    ):
        yield
