"""One step's backward, from autograd itself: run on tensors without data, once for each layout of gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxcost.ir.call_types import FunctionContext
from fxcost.ir.effects import FOREIGN, Effect, Event, op_label
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.probing import stand_ins
from fxcost.probing.forward import make_inputs, run_forward
from fxcost.probing.sandbox import Sandbox, SandboxTensor
from fxcost.torch_compat import internals

Incoming = tuple[tuple[int, TensorSpec], ...]  # which results get a gradient, and its layout


class GradientBlock(NamedTuple):
    spec: TensorSpec
    block: int


class BackwardEffect(NamedTuple):
    """Blocks are numbered as in the forward effect, and the new ones follow."""

    calls: tuple[OpCall, ...]
    events: tuple[Event, ...]
    seeds: tuple[int, ...]  # the block of each incoming gradient
    grads: tuple[GradientBlock | None, ...]  # one for each input


class _Seed(torch.autograd.Function):
    """Hands over the incoming gradients without holding them, as the node after this one would."""

    @staticmethod
    def forward(
        ctx: FunctionContext, make: Callable[[], tuple[SandboxTensor, ...]], root: torch.Tensor, *results: Any
    ) -> torch.Tensor:
        ctx.make = make
        return root.detach()

    @staticmethod
    def backward(ctx: FunctionContext, _: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.make()


def seeded(make: Callable[[], tuple[SandboxTensor, ...]], results: Sequence[torch.Tensor]) -> torch.Tensor:
    """A scalar whose backward gives `results` the gradients that `make` returns."""
    return _Seed.apply(make, torch.zeros(()), *results)


def probe_backward(effect: Effect, incoming: Incoming) -> BackwardEffect:
    key = ("backward", incoming)
    if (found := effect.cache.get(key)) is None:
        with internals.clean_slate():
            try:
                found = _run(effect, incoming)
            except Exception:  # a custom backward that needs data or a device: its cost is reported as unknown
                found = _unknown(effect, incoming)
        effect.cache[key] = found
    return found


def _run(effect: Effect, incoming: Incoming) -> BackwardEffect:
    signature = effect.signature
    sandbox = Sandbox(signature.backend.kind, effect.answers)
    grads: dict[int, Any] = {}
    seeds: list[int] = []

    def make() -> tuple[SandboxTensor, ...]:
        tensors = tuple(sandbox.new(spec) for _, spec in incoming)
        seeds.extend(tensor.block.number for tensor in tensors)
        sandbox.events.clear()
        sandbox.calls.clear()
        return tensors

    results = run_forward(sandbox, signature, make_inputs(sandbox, signature, grads), effect.stand_in)[1]
    root = seeded(make, [results[index] for index, _ in incoming])
    del results
    sandbox.sizes += [0] * (len(effect.sizes) - len(sandbox.sizes))
    sandbox.guess = lambda call: _selected(call, signature.inputs[-1][0])
    with sandbox.without_leaf_gradients():
        internals.run_backward(root, sandbox)
    found = [_gradient(sandbox, grads.get(index)) for index in range(len(signature.inputs))]
    return BackwardEffect(tuple(sandbox.calls), tuple(sandbox.events), tuple(seeds), tuple(found))


def _gradient(sandbox: Sandbox, grad: torch.Tensor | None) -> GradientBlock | None:
    if grad is None:
        return None
    if type(grad) is not SandboxTensor or grad.block.number == FOREIGN:
        spec = TensorSpec.contiguous(tuple(grad.shape), grad.dtype)
        sandbox.sizes.append(spec.nbytes)
        sandbox.events.append(Event(len(sandbox.sizes) - 1, spec.nbytes))
        return GradientBlock(spec, len(sandbox.sizes) - 1)
    return GradientBlock(grad.spec, grad.block.number)


def _selected(call: OpCall, source: TensorSpec) -> int:
    """The gradient of a masked write selects as many elements as the write's source has."""
    if call.op is torch.ops.aten.masked_select.default:
        return source.numel
    kept_axes = len(call.args[0].shape) - sum(len(index.shape) for index in call.args[1] if index)
    return source.shape[0] if len(source.shape) > kept_axes else 1


def _unknown(effect: Effect, incoming: Incoming) -> BackwardEffect:
    specs: Sequence[TensorSpec | None] = [
        TensorSpec.contiguous(spec.shape, spec.dtype) if wanted else None for spec, wanted in effect.signature.inputs
    ]
    first = len(effect.sizes) + len(incoming)
    grads = tuple(spec and GradientBlock(spec, first + index) for index, spec in enumerate(specs))
    arguments = (op_label(effect.signature.func), tuple(spec for spec, _ in effect.signature.inputs))
    call = OpCall(stand_ins.own.opaque_backward.default, arguments, (), tuple(specs))
    events = tuple(Event(grad.block, grad.spec.nbytes) for grad in grads if grad)
    return BackwardEffect((call,), events, tuple(range(len(effect.sizes), first)), grads)
