"""RNN, GRU and LSTM layers and cells, from their weights, so that the sequence length costs nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work, contraction
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.torch_compat import packed

# Beyond the products and the bias adds, in units of the hidden size. The activations count as part of these.
_GATE_FLOPS = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 7, "lstm": 10}
_GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


def _pointwise(cell: str, weights: Sequence[TensorSpec]) -> int:
    biases = sum(weight.numel for weight in weights if len(weight.shape) == 1)
    return biases + _GATE_FLOPS[cell] * weights[0].shape[0] // _GATES[cell]


def _split(params: Sequence[TensorSpec], parts: int) -> Iterator[range]:
    """The positions of the weights of each layer and direction."""
    size = len(params) // parts
    return (range(start, start + size) for start in range(0, len(params), size))


def _forward(cell: str, x: TensorSpec, params: Sequence[TensorSpec], parts: int) -> Work:
    rows = math.prod(x.shape[:-1])
    macs = sum(weight.numel for weight in params if len(weight.shape) == 2)
    other = sum(_pointwise(cell, params[span.start : span.stop]) for span in _split(params, parts))
    return contraction(rows * macs, rows * other)


@rule(*_GATES)
def layers(call: OpCall) -> Work:
    parts = call.arg("num_layers") * (1 + call.arg("bidirectional"))
    return _forward(call.op.overloadpacket.__name__, call.args[0], call.arg("params"), parts)


@rule(*(f"{cell}_cell" for cell in _GATES))
def cell_step(call: OpCall) -> Work:
    weights = [weight for weight in call.args[2:] if weight]
    return _forward(call.op.overloadpacket.__name__.removesuffix("_cell"), call.args[0], weights, 1)


def _unpacked(argument: Any) -> list[TensorSpec]:
    return [TensorSpec.of(tensor) for tensor in packed.tensors_in(argument.script_object)]


@rule("quantized_lstm quantized_gru")
def quantised_layers(call: OpCall) -> Work:
    parts = [sorted(_unpacked(part), key=lambda spec: -len(spec.shape)) for part in call.arg("params")]
    cell = call.op.overloadpacket.__name__.removeprefix("quantized_")
    return _forward(cell, call.args[0], [spec for part in parts for spec in part], len(parts))


@rule(*(f"quantized::quantized_{cell}_cell_dynamic" for cell in _GATES))
def quantised_cell_step(call: OpCall) -> Work:
    cell = call.op.overloadpacket.__name__.removeprefix("quantized_").removesuffix("_cell_dynamic")
    return _forward(cell, call.args[0], _unpacked(call.args[2]) + _unpacked(call.args[3]), 1)


@rule("mkldnn_rnn_layer")
def onednn_layer(call: OpCall) -> Work:
    """What `make_fx` leaves of an LSTM on the CPU."""
    return _forward("lstm", call.args[0], call.args[1 : 5 if call.arg("has_biases") else 3], 1)


@rule("mkldnn_rnn_layer_backward")
def onednn_layer_backward(call: OpCall) -> Work:
    forward = onednn_layer(call)
    return Work(2 * forward.macs, 2 * forward.flops)


@rule("fxcost::recurrent_backward")
def backward(call: OpCall) -> Work:
    """The products that autograd would run on the unrolled steps."""
    cell, x, states, params, _, layer_count, bidirectional, first_rows, needs = call.args
    rows, directions = math.prod(x.shape[:-1]), 1 + bidirectional
    input_needs, state_needs, param_needs = needs[0], needs[1 : 1 + len(states)], needs[1 + len(states) :]
    macs = other = 0
    flowing = False
    for part, span in enumerate(_split(params, layer_count * directions)):
        if part % directions == 0:
            input_needs, flowing = input_needs or flowing, False
        if not (input_needs or any(state_needs) or any(param_needs[at] for at in span)):
            continue
        flowing = True
        (from_input, wanted_input), (from_state, wanted_state), *projection = (
            (params[at].numel, param_needs[at]) for at in span if len(params[at].shape) == 2
        )
        state_rows = rows if state_needs[0] else rows - first_rows[part % directions]
        macs += from_input * rows * (input_needs + wanted_input) + from_state * (state_rows + rows * wanted_state)
        macs += sum(size * rows * (1 + wanted) for size, wanted in projection)
        other += 2 * rows * _pointwise(cell, params[span.start : span.stop])
    return contraction(macs, other)
