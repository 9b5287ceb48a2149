"""How the model's calls reach the recorder: a mode for torch functions, and one for the ops that bypass those."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fxcost.capture import chunking, devices, replay, tensor_hooks
from fxcost.capture.handles import Handle
from fxcost.capture.inventory import keep_in_place
from fxcost.capture.patches import Patches
from fxcost.capture.recorder import Recorder
from fxcost.errors import TraceError
from fxcost.ir import sources
from fxcost.ir.call_types import Func, Kwargs
from fxcost.ir.effects import op_label
from fxcost.ir.signatures import Lengths
from fxcost.probing import stand_ins
from fxcost.torch_compat import internals

Tensor = torch.Tensor
_LAYOUT_QUESTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, Tensor.__len__, Tensor.is_contiguous, Tensor.__hash__),
    *(Tensor.is_floating_point, Tensor.storage_offset, Tensor.untyped_storage, Tensor.element_size),
    *(Tensor.shape.__get__, Tensor.ndim.__get__, torch.is_floating_point),  # type: ignore[attr-defined]
    *(internals.set_grad_enabled, torch.device, internals.parse_to),
}
_SIZE_QUESTIONS = {Tensor.size, Tensor.shape.__get__, Tensor.numel, Tensor.__len__, Tensor.stride}  # type: ignore[attr-defined]
_SCALAR_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_TENSOR_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "data"}
# Worth cutting inside. Older releases of torch lack the second.
_COMPOSITES = {F.multi_head_attention_forward, getattr(F, "linear_cross_entropy", None)} - {None}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_DIFFERENTIATIONS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._ordinary: set[Func] = set()  # that have been found to need nothing but recording

    def __torch_function__(self, func: Func, types: object, args: Any = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs or func is Tensor.to:
            args, kwargs = devices.with_home(self._recorder, func, args, kwargs)
        # Under vmap the tensors here are wrappers. The dispatch mode gets the ones inside.
        if func in _LAYOUT_QUESTIONS or internals.inside_functorch():
            if self._recorder.has_dynamic_shapes and func in _SIZE_QUESTIONS and type(args[0]) is Handle:
                self._recorder.reads_dynamic_shapes |= args[0]._value.dynamic
            return func(*args, **kwargs)
        if func in self._ordinary:
            return self._recorder.call(func, args, kwargs)
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "__set__":
            return self._assign(func, *args)
        if func is torch.numel:
            return self.__torch_function__(Tensor.numel, types, args)
        if func in _SCALAR_READS:
            return recorder.read(func, args[0])
        if func in _SPECIAL:
            return _SPECIAL[func](recorder, func, *args, **kwargs)
        if func is F.l1_loss and "weight" not in kwargs:  # torch leaves it out of what it hands to a mode
            kwargs = kwargs | {"weight": sources.local_of(func, "weight")}
        if func is internals.traceable_assert and not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        if func in _FROM_DATA:
            given = (*args, *(kwargs[name] for name in ("data", "obj") if name in kwargs))
            if _holds_tensors(given[-1]):
                with self:
                    return _stacked(func, *given, **kwargs)
        if func in _COMPOSITES:
            with self:
                return internals.body_of(func)(*args, **kwargs)
        if isinstance(func, internals.HigherOrderOperator):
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
        elif func not in _FROM_DATA and func not in (F.l1_loss, internals.traceable_assert):
            self._ordinary.add(func)
        return recorder.call(func, args, kwargs)

    def _pinned(self, func: Func, tensor: Tensor) -> Any:
        """Integers that a kernel reads straight from memory become part of the signature."""
        values = self._recorder.read(Tensor.tolist, tensor)
        return Lengths(values) if func in stand_ins.STAND_INS else values

    def _attribute(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in _TENSOR_ATTRIBUTES:
            return self._recorder.call(getattr, (tensor, name), {})
        if name not in ("dtype", "device", "requires_grad", "is_leaf", "grad_fn", "is_cuda", "is_cpu", "is_meta"):
            return getter(tensor)
        value = self._recorder.peek(tensor)
        if name == "dtype":
            return value.spec.dtype
        device = devices.seen_device(self._recorder, value)
        if name == "device":
            return device
        if name == "requires_grad":
            return value.requires_grad
        is_leaf = value.tensor is not None or not value.requires_grad
        if name == "is_leaf":
            return is_leaf
        if name == "grad_fn":
            return None if is_leaf else object()
        return name == f"is_{device.type}"

    def _assign(self, setter: Any, tensor: Tensor, item: Any) -> None:
        recorder, name = self._recorder, getattr(setter.__self__, "__name__", "")
        if name == "requires_grad":
            recorder.call(Tensor.requires_grad_, (tensor, item), {})
        elif name == "data" and (tensor.shape, tensor.dtype) == (item.shape, item.dtype):
            recorder.assign_data(tensor, item)
        else:
            raise TraceError(
                f"{recorder.where()} sets a tensor's `{name}`, which a graph cannot hold. Do that outside forward."
            )


def _is_index(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_floating_point()


def _holds_tensors(data: Any) -> bool:
    return type(data) in (list, tuple) and any(isinstance(item, Tensor) or _holds_tensors(item) for item in data)


def _stacked(func: Any, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    """`torch.tensor([x.max(), 1])` reads its elements from memory. Stacking them gives the same, for any data."""
    like = {"dtype": args[0].dtype, "device": args[0].device} if func is Tensor.new_tensor else {"device": "cpu"}
    like |= {name: options[name] for name in ("dtype", "device") if options.get(name) is not None}

    def build(data: Any) -> Tensor:
        if isinstance(data, Tensor):
            return data.detach().reshape(()).to(**like)
        return torch.stack([build(item) for item in data]) if _holds_tensors(data) else torch.tensor(data, **like)

    return build(args[-1]).requires_grad_() if requires_grad else build(args[-1])


def _as_numpy(recorder: Recorder, func: Func, tensor: Tensor, *args: object, **kwargs: object) -> object:
    recorder.read(Tensor.tolist, tensor)
    data = recorder.data(tensor, "numpy")
    with recorder.aside():
        array = func(data.cpu().clone(), *args, **kwargs)
    array.flags.writeable = False  # a write would not reach the graph
    return array


def _differentiate(recorder: Recorder, func: Func, *args: object, **kwargs: object) -> object:
    raise TraceError(
        f"{recorder.where()} calls {op_label(func)} inside forward, which fxcost cannot trace. "
        "Trace the forward alone, and pass the loss as `loss_fn=`."
    )


def _histogram(recorder: Recorder, func: Func, *args: Any, **kwargs: object) -> object:
    """Only CUDA counts integers. A graph for an absent GPU must also run where its tensors are."""
    if not recorder.poses_as_gpu or not args or args[0].is_floating_point():
        return recorder.call(func, args, kwargs)
    counts = recorder.call(func, (recorder.call(Tensor.float, args[:1], {}), *args[1:]), kwargs)
    return recorder.call(Tensor.to, (counts, args[0].dtype), {})


def _deep_copy(recorder: Recorder, func: Func, tensor: Tensor, memo: object) -> Tensor:
    detached = recorder.call(Tensor.detach, (tensor,), {})
    return recorder.call(Tensor.clone, (detached,), {})


def _describe(recorder: Recorder, func: Func, tensor: Tensor, *args: object, **kwargs: object) -> str:
    return f"tensor({recorder.peek(tensor).spec}, no data)"


_SPECIAL: dict[Any, Func] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _as_numpy),
    **dict.fromkeys(_DIFFERENTIATIONS, _differentiate),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _describe),
    **dict.fromkeys((torch.histc, Tensor.histc), _histogram),
    **chunking.FUNCTIONS,
    Tensor.data_ptr: lambda recorder, func, tensor: id(recorder.peek(tensor).storage) // 16 * 16,
    Tensor.__deepcopy__: _deep_copy,
    **dict.fromkeys((Tensor.get_device, torch.get_device), devices.get_device),
    Tensor.cuda: devices.cuda,
    Tensor.type: devices.legacy_type,
    # TransformerEncoder asks this for its nested-tensor path. The padded one is right for any mask.
    internals.mask_is_left_aligned: lambda *_: False,
    Tensor.register_hook: tensor_hooks.record,
    Tensor.retain_grad: lambda *_: None,
    internals.flatten_cudnn_weights: lambda *_: None,
}


class _Ops(internals.DispatchMode):
    """Records what bypasses torch functions: TorchScript, C++ extensions, vmap and the legacy constructors."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        with internals.without_function_modes():
            if op is torch.ops.aten.lift_fresh.default:
                with self._recorder.aside():  # NumPy may write to the original later
                    op, args = torch.clone, (args[0].clone(),)
                keep_in_place(args[0])
                self._recorder.peek(args[0]).varies = False
                return self._recorder.call(op, args, {})
            return self._recorder.call(op, args, devices.with_home_in_op(self._recorder, op, args, kwargs or {}))


@contextlib.contextmanager
def intercepting(recorder: Recorder, opaque: Collection[object]) -> Iterator[None]:
    with (
        Patches(recorder, opaque).installed(),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext(),
        _Functions(recorder),
        _Ops(recorder),
    ):
        yield
