"""Calls that the sandbox logs as one op, since running their parts would be slow, wrong or impossible."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxcost.capture import graph_ops
from fxcost.capture.sandbox import Hollow, Sandbox, specs_of
from fxcost.capture.specs import OpCall, TensorSpec

aten, own = torch.ops.aten, torch.ops.fxcost

# Names for work that no ATen op stands for. They have no kernel, and appear only in an `OpCall`.
_library = torch.library.Library("fxcost", "FRAGMENT")
_library.define(
    "recurrent_backward(str cell, Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers,"
    " bool bidirectional, int[] first_rows, bool[] needs) -> Tensor[]"
)
_library.define("flex_attention(Tensor query, Tensor key, Tensor value) -> Tensor[]")
_library.define("flex_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value) -> Tensor[]")
_library.define("opaque(str name, Tensor[] inputs) -> Tensor[]")
_library.define("opaque_backward(str name, Tensor[] inputs) -> Tensor[]")


class Summary(NamedTuple):
    forward: OpCall
    backward: OpCall  # its outputs are filled in when it is known which gradients are needed
    saves_inputs: bool = True
    saves_outputs: tuple[int, ...] = ()
    workspace: int = 0  # further bytes kept for backward


class _Summarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sandbox: Sandbox, summary: Summary, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sandbox.calls.append(summary.forward)
        outputs = tuple(sandbox.new(spec) for spec in summary.forward.results)
        workspace = sandbox.new(TensorSpec((summary.workspace,), (1,), torch.uint8))
        kept = [outputs[index] for index in summary.saves_outputs]
        ctx.save_for_backward(*(inputs if summary.saves_inputs else ()), *kept, workspace)
        ctx.set_materialize_grads(False)
        ctx.sandbox, ctx.call = sandbox, summary.backward
        ctx.specs = [TensorSpec.contiguous(tuple(tensor.shape), tensor.dtype) for tensor in inputs]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        specs = [spec if need else None for spec, need in zip(ctx.specs, ctx.needs_input_grad[2:], strict=True)]
        ctx.sandbox.calls.append(ctx.call._replace(outputs=tuple(specs)))
        return (None, None, *(spec and ctx.sandbox.new(spec) for spec in specs))


def summarise(sandbox: Sandbox, summary: Summary, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return _Summarised.apply(sandbox, summary, *inputs)


def op_call(op: Any, args: Sequence[Any], outputs: Sequence[TensorSpec] = ()) -> OpCall:
    return OpCall(op, specs_of(args, []), (), tuple(outputs))


def opaque(sandbox: Sandbox, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[TensorSpec]) -> Any:
    """Code that we cannot see into is taken to save its inputs."""
    forward = op_call(own.opaque.default, (name, inputs), outputs)
    return summarise(sandbox, Summary(forward, op_call(own.opaque_backward.default, (name, inputs))), inputs)


# Elements kept for backward, in units of the hidden size, for one row of one layer and direction.
_KEPT = {"lstm": 7, "gru": 7, "rnn_tanh": 1, "rnn_relu": 1}


def _recurrent(cell: str) -> Callable[..., Any]:
    def run(sandbox: Sandbox, x: torch.Tensor, *args: Any) -> Any:
        packed = not isinstance(args[2], bool)
        sizes, hx, params, biases, layers, _, _, both = args if packed else (None, *args[:-1])
        states = list(hx) if cell == "lstm" else [hx]
        if x.shape[-1] != params[0].shape[1] or (x.dtype != params[0].dtype and not _autocast(sandbox)):
            raise RuntimeError(f"a recurrent layer with weight {specs_of(params[0], [])} was given {specs_of(x, [])}")
        dtype = _autocast(sandbox) or x.dtype
        swap = not packed and args[-1]
        rows = x.shape[1::-1] if swap else x.shape[:-1]
        specs = [(*rows, states[0].shape[-1] * (1 + both)), *(tuple(state.shape) for state in states)]
        op = getattr(getattr(aten, cell), "data" if packed else "input")
        forward = op_call(op, (x, *args), [TensorSpec.contiguous(shape, dtype) for shape in specs])
        first_rows = (sizes[0], sizes[-1]) if sizes else (states[0].shape[1],) * 2
        inputs = [x, *states, *params]
        needs = [tensor.requires_grad for tensor in inputs]
        backward = op_call(
            own.recurrent_backward.default, (cell, x, states, params, biases, layers, both, first_rows, needs)
        )
        kept = _KEPT[cell] * math.prod(rows) * states[-1].shape[-1] * layers * (1 + both) * dtype.itemsize
        output, *last = summarise(sandbox, Summary(forward, backward, workspace=kept), inputs)
        return (output.transpose(0, 1) if swap else output, *last)

    return run


def _cell(cell: str) -> Callable[..., Any]:
    def run(sandbox: Sandbox, x: torch.Tensor, hx: Any, *weights: torch.Tensor | None) -> Any:
        states = list(hx) if cell == "lstm" else [hx]
        params = [weight for weight in weights if weight is not None]
        if x.shape[-1] != params[0].shape[1] or x.shape[0] != states[0].shape[0]:
            raise RuntimeError(f"a recurrent cell with weight {specs_of(params[0], [])} was given {specs_of(x, [])}")
        specs = [TensorSpec.contiguous(tuple(state.shape), _autocast(sandbox) or x.dtype) for state in states]
        forward = op_call(getattr(aten, f"{cell}_cell").default, (x, hx, *weights), specs)
        inputs = [x, *states, *params]
        needs = [tensor.requires_grad for tensor in inputs]
        backward = op_call(
            own.recurrent_backward.default, (cell, x, states, params, len(params) > 2, 1, False, x.shape[:1], needs)
        )
        kept = (_KEPT[cell] - len(states)) * specs[0].nbytes
        outputs = summarise(sandbox, Summary(forward, backward, saves_outputs=(0,), workspace=kept), inputs)
        return outputs if cell == "lstm" else outputs[0]

    return run


def _autocast(sandbox: Sandbox) -> torch.dtype | None:
    return torch.get_autocast_dtype(sandbox.kind) if torch.is_autocast_enabled(sandbox.kind) else None


def _rearranged(sandbox: Sandbox, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A copy of some of the elements of `x`, which saves nothing."""
    forward = op_call(aten.clone.default, (x,), [TensorSpec.contiguous(tuple(shape), x.dtype)])
    return summarise(sandbox, Summary(forward, forward, saves_inputs=False), [x])[0]


def _counts_above(counts: Sequence[int]) -> torch.Tensor:
    """Lengths to batch sizes, and batch sizes to lengths."""
    with torch._C._DisableTorchDispatch():
        return torch.bincount(torch.tensor(counts)).flip(0).cumsum(0).flip(0)[1:].clone()


def _pack(sandbox: Sandbox, x: torch.Tensor, lengths: list[int], batch_first: bool) -> Any:
    if lengths != sorted(lengths, reverse=True) or lengths[-1] < 1:
        raise RuntimeError("lengths must be above zero and, unless enforce_sorted=False, in decreasing order")
    return _rearranged(sandbox, x, (sum(lengths), *x.shape[2:])), _counts_above(lengths)


def _pad(sandbox: Sandbox, data: torch.Tensor, sizes: list[int], batch_first: bool, _: float, total: int) -> Any:
    padded = _rearranged(sandbox, data, (max(total, len(sizes)), sizes[0], *data.shape[1:]))
    return padded.transpose(0, 1) if batch_first else padded, _counts_above(sizes)


def _flex_attention(sandbox: Sandbox, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> Any:
    """The output, and the log-sum-exp and maximum of each row of scores."""
    rows = TensorSpec.contiguous(tuple(q.shape[:-1]), torch.float32)
    out = TensorSpec.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype)
    forward = op_call(own.flex_attention.default, (q, k, v), (out, rows, rows))
    backward = OpCall(own.flex_attention_backward.default, (out, *forward.args), (), ())
    backward = backward._replace(needs=(False, q.requires_grad, k.requires_grad, v.requires_grad))
    return summarise(sandbox, Summary(forward, backward, saves_outputs=(0, 1)), [q, k, v])


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sandbox: Sandbox, tensor: Hollow, written: Hollow) -> torch.Tensor:
        ctx.sandbox, ctx.spec = sandbox, TensorSpec.contiguous(written.spec.shape, written.dtype)
        return Hollow.make(tensor.spec, tensor.block, tensor.offset)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, torch.Tensor]:
        return None, grad, ctx.sandbox.new(ctx.spec)


def _after(sandbox: Sandbox, tensor: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
    """The gradient of what is read reaches both what was there and what was written over part of it."""
    return _After.apply(sandbox, tensor, written) if written.requires_grad else tensor


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


STAND_INS: dict[Any, Callable[..., Any]] = {
    graph_ops.after: _after,
    graph_ops.flex_attention: _flex_attention,
    **dict.fromkeys((*graph_ops.GUARDS, torch.Tensor.register_hook), _nothing),
}
# Integer arguments that a kernel reads straight from memory, by position. They reach the sandbox as lists.
READ_ARGUMENTS: dict[Any, tuple[int, ...]] = {
    torch.nn.functional.ctc_loss: (2, 3),
    torch.ctc_loss: (2, 3),
    torch.tensor_split: (1,),
    torch.Tensor.tensor_split: (1,),
}


def _register(name: str, stand_in: Callable[..., Any], reads: tuple[int, ...] = ()) -> None:
    packet = getattr(aten, name)
    for func in (getattr(torch, name), packet, *(getattr(packet, overload) for overload in packet.overloads())):
        STAND_INS[func] = stand_in
        if reads:
            READ_ARGUMENTS[func] = reads


for _name in _KEPT:
    _register(_name, _recurrent(_name), reads=(1,))
    _register(f"{_name}_cell", _cell(_name))
_register("_pack_padded_sequence", _pack, reads=(1,))
_register("_pad_packed_sequence", _pad, reads=(1,))
