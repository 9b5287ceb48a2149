"""A function of tensors, compiled by Inductor when it first runs."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from fxcost.errors import FxcostWarning
from fxcost.ir.specs import TensorSpec
from fxcost.torch_compat.internals import inductor_compile

Function = Callable[..., Sequence[Tensor]]


class NotCompiled(FxcostWarning):
    """A kernel runs op by op, with the right results."""


class Compiled:
    """There is a kernel for each device and layout that it meets, since a gradient's strides are not known before."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._kernels: dict[Hashable, Function] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key = (tensors[0].device, *((x.shape, x.stride(), x.dtype) for x in tensors))
        if key not in self._kernels:
            examples = [TensorSpec.of(tensor).empty(tensor.device) for tensor in tensors]
            pool = _compiling_thread(os.getpid())
            graph = pool.submit(self._traced, examples).result()
            try:
                self._kernels[key] = pool.submit(_compiled, graph, examples).result()
            except Exception as error:  # compilers fail in many ways, and one may be missing
                cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
                cost = "A fused kernel runs op by op, so it takes more time and memory than predicted."
                warnings.warn(f"Inductor failed ({cause}). {cost}", NotCompiled, stacklevel=2)
                self._kernels[key] = graph
            del examples
        taken = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            return [_own(result, taken) for result in self._kernels[key](*tensors)]

    def _traced(self, examples: list[Tensor]) -> torch.fx.GraphModule:
        graph = make_fx(self._function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph


@functools.cache
def _compiling_thread(process: int) -> ThreadPoolExecutor:
    """A thread of its own has autograd on and no modes, whatever state the op is called in.

    It lasts as long as the process: torch 2.11 keeps a pointer into the first thread that makes fake tensors.
    """
    return ThreadPoolExecutor(1, "fxcost-compile")


def laid_out(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if (tensor.stride(), tensor.dtype) == (spec.stride, spec.dtype):
        return tensor
    return spec.empty(tensor.device).copy_(tensor)


def _compiled(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Function:
    with torch.no_grad():
        return inductor_compile(graph, examples)


def _own(tensor: Tensor, taken: set[int]) -> Tensor:
    """An op's results must share no memory with its inputs or each other."""
    if tensor.untyped_storage().data_ptr() in taken:
        tensor = tensor.clone()
    taken.add(tensor.untyped_storage().data_ptr())
    return tensor
