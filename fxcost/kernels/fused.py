"""A chain of memory-bound ops, compiled by Inductor, as one custom op.

The op saves its inputs alone. Its backward is a second kernel that forms the chain's intermediates again on its
way, which costs less than reading them from memory, and makes what the op holds known without running it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import make_fx

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work
from fxcost.errors import GuardError, UsageError
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.torch_compat.internals import inductor_compile


@dataclasses.dataclass(eq=False)
class Chain:
    function: Callable[..., Sequence[Tensor]]
    inputs: tuple[TensorSpec, ...]
    needs: tuple[bool, ...]  # which inputs get a gradient
    outputs: tuple[TensorSpec, ...]
    differentiable: tuple[bool, ...]  # which outputs have one
    forward_flops: int
    backward_flops: int
    _compiled: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    @property
    def gradients(self) -> list[TensorSpec]:
        """Each is laid out as its input, where that is dense."""
        wanted = (spec for spec, need in zip(self.inputs, self.needs, strict=True) if need)
        return [spec if spec.dense else TensorSpec.contiguous(spec.shape, spec.dtype) for spec in wanted]

    def run(self, tensors: list[Tensor], *, backward: bool) -> list[Tensor]:
        """A kernel is compiled for the strides that it first meets, since a gradient's are not known before."""
        key = (backward, tensors[0].device, *((x.shape, x.stride(), x.dtype) for x in tensors))
        if key not in self._compiled:
            self.check(tensors)
            examples = [_empty(TensorSpec.of(tensor), tensor.device) for tensor in tensors]
            # A thread of its own has autograd on and no modes, whatever state the op is called in.
            with ThreadPoolExecutor(1) as pool:
                compiling = pool.submit(_compile, self._backward if backward else self._forward, examples)
                self._compiled[key] = compiling.result()
        taken = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        return [_own(result, taken) for result in self._compiled[key](*tensors)]

    def check(self, tensors: Sequence[Tensor]) -> None:
        for tensor, spec in zip(tensors, self.inputs, strict=False):
            if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
                found = TensorSpec.of(tensor)
                raise GuardError(f"A kernel was compiled for {spec}, not {found}. Run SelectKernels again.")

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        return [*map(_laid_out, self.function(*inputs), self.outputs)]

    def _backward(self, *tensors: Tensor) -> list[Tensor]:
        inputs = [tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, self.needs, strict=False)]
        outputs = [out for out, has in zip(self.function(*inputs), self.differentiable, strict=True) if has]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        grads = torch.autograd.grad(outputs, wanted, tensors[len(inputs) :], materialize_grads=True)
        return [*map(_laid_out, grads, self.gradients)]


_chains: dict[str, Chain] = {}


def register_chain(key: str, chain: Chain) -> None:
    """Make `fused(key, *inputs)` run `chain` in this process."""
    _chains.setdefault(key, chain)


def chain_of(key: str) -> Chain:
    if key not in _chains:
        raise UsageError(f"The kernel {key!r} was compiled in another process. Run SelectKernels in this one.")
    return _chains[key]


def _compile(function: Callable[..., list[Tensor]], examples: list[Tensor]) -> Callable[..., Any]:
    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    with torch.no_grad():
        return inductor_compile(graph, examples)


def _empty(spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)


def _laid_out(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if tensor.stride() == spec.stride:
        return tensor
    return _empty(spec, tensor.device).copy_(tensor)


def _own(tensor: Tensor, taken: set[int]) -> Tensor:
    """An op's results must share no memory with its inputs or each other."""
    if tensor.untyped_storage().data_ptr() in taken:
        tensor = tensor.clone()
    taken.add(tensor.untyped_storage().data_ptr())
    return tensor


def _forward_shapes(key: str, inputs: list[Tensor]) -> list[Tensor]:
    chain_of(key).check(inputs)
    return [_empty(spec, inputs[0].device) for spec in chain_of(key).outputs]


def _backward_shapes(key: str, inputs: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    return [_empty(spec, inputs[0].device) for spec in chain_of(key).gradients]


# `torch.library.custom_op` would add a tenth of a millisecond to each call.
_library, _ANY = torch.library.Library("fxcost", "FRAGMENT"), "CompositeExplicitAutograd"
_library.define("fused(str key, Tensor[] inputs) -> Tensor[]")
_library.define("fused_backward(str key, Tensor[] inputs, Tensor[] grads) -> Tensor[]")
_library.impl("fused", lambda key, inputs: chain_of(key).run(inputs, backward=False), _ANY)
_library.impl("fused_backward", lambda key, inputs, grads: chain_of(key).run(inputs + grads, backward=True), _ANY)
torch.library.register_fake("fxcost::fused", _forward_shapes, lib=_library)
torch.library.register_fake("fxcost::fused_backward", _backward_shapes, lib=_library)


@rule("fxcost::fused fxcost::fused_backward")
def _work(call: OpCall) -> Work:
    """Those of the ops that it replaces. What backward forms again is inside its kernel, and is not counted."""
    chain = chain_of(call.args[0])
    return Work(0, chain.backward_flops if call.arg("grads") else chain.forward_flops)


class Fused(torch.autograd.Function):
    """`Fused.apply(key, *inputs)` runs a registered chain."""

    @staticmethod
    def forward(ctx: Any, key: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.key, chain = key, chain_of(key)
        outputs = torch.ops.fxcost.fused.default(key, list(inputs))
        ctx.mark_non_differentiable(*(out for out, has in zip(outputs, chain.differentiable, strict=True) if not has))
        ctx.save_for_backward(*inputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        chain = chain_of(ctx.key)
        seeds = [grad for grad, has in zip(grads, chain.differentiable, strict=True) if has]
        found = iter(torch.ops.fxcost.fused_backward.default(ctx.key, list(ctx.saved_tensors), seeds))
        return None, *(next(found) if need else None for need in chain.needs)


def fused(key: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    """What a graph calls."""
    needs = chain_of(key).needs
    if torch.is_grad_enabled() and any(x.requires_grad and not need for x, need in zip(inputs, needs, strict=True)):
        raise GuardError(f"An input of the kernel {key!r} now needs a gradient. Run SelectKernels again.")
    return Fused.apply(key, *inputs)
