"""Putting off the weight gradients of linear layers and convolutions, for the zero-bubble schedules.

torch splits backward by walking the autograd graph twice. That keeps every activation until the
second walk, recomputes a checkpoint once for each weight, and drops the gradient of a parameter whose
path meets no stage input. Here the first half is an ordinary backward, in which these layers note
their input and their output's gradient; the second half multiplies the two.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from fxcost.errors import UsageError
from fxcost.ir.graph_ops import Target
from fxcost.ir.tape import Step, Value
from fxcost.stages import shared_gradients
from fxcost.stages.in_place import adding_rows, plain_total
from fxcost.torch_compat import leaves

GradientFormula = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor
]  # (input, weight, output's gradient)
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_PRODUCTS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
# The position of the input among the arguments. The weight is the next.
_INPUT_AT: dict[Any, int] = {functional.linear: 0, torch.addmm: 1} | dict.fromkeys(_CONVOLUTIONS + _PRODUCTS, 0)


def deferrable(step: Step) -> tuple[Value, Value] | None:
    """The input and the weight of a step whose weight gradient can wait."""
    if step.func not in _INPUT_AT or not step.outputs[0].requires_grad:
        return None
    if any(region.reentrant for region in step.regions):  # it takes the gradient from a copy of the weight, at once
        return None
    (args, kwargs), at = step.arguments(), _INPUT_AT[step.func]
    if kwargs or len(args) < at + 2:
        return None
    source, weight = args[at : at + 2]
    if weight.producer or weight.storage.kind != "param" or not weight.requires_grad:
        return None
    if source.storage.kind == "param":  # a sharded one would be freed by then
        return None
    if step.func in _CONVOLUTIONS:
        plain = len(source.spec.shape) == len(weight.spec.shape) and not any(isinstance(arg, str) for arg in args)
    else:
        plain = len(weight.spec.shape) == 2
    return (source, weight) if plain and weight.spec.dtype.is_floating_point else None


class Deferral:
    """The weight gradients that one stage has put off."""

    def __init__(self) -> None:
        self.active = False
        self.pending: list[Callable[[], None]] = []

    def rewrite(self, step: Step) -> Step:
        if not deferrable(step):
            return adding_rows(step, lambda: self.active)
        func, at = step.func, _INPUT_AT[step.func]

        def run(*args: Any) -> torch.Tensor:
            source, weight = args[at : at + 2]
            kind = source.device.type
            if torch.is_autocast_enabled(kind) and source.dtype != torch.float64:
                source = source.to(torch.get_autocast_dtype(kind))
            output = func(*args[:at], source, weight.detach(), *args[at + 2 :])
            return _Tap.apply(output, source.detach(), weight, _gradient(func, args), self)

        signature = step.effect.signature._replace(func=Target(run, step.op))
        return dataclasses.replace(step, effect=dataclasses.replace(step.effect, signature=signature))

    def backward(self, outputs: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> contextlib.ExitStack:
        """To surround each backward, split or not."""
        return shared_gradients.kept_apart(outputs, received)

    def put_off(self, work: Callable[[], None]) -> None:
        self.pending.append(work)

    def take(self) -> Callable[[], None]:
        """The second half of the backward that has just run."""
        pending, self.pending = self.pending[::-1], []

        def finish() -> None:
            while pending:
                pending.pop()()

        return finish


class _Tap(torch.autograd.Function):
    """Passes a layer's output through. In backward it computes the weight's gradient, or puts that off."""

    @staticmethod
    def forward(ctx: Any, output: Any, source: Any, weight: Any, gradient: GradientFormula, deferral: Deferral) -> Any:
        ctx.save_for_backward(source)
        ctx.weight, ctx.gradient, ctx.deferral = weight, gradient, deferral
        return output.detach()  # autograd would take `output` itself for a view, and refuse a write to it

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        (source,) = ctx.saved_tensors
        if not ctx.deferral.active:
            return grad, None, ctx.gradient(source, ctx.weight, grad), None, None
        shared_gradients.read_later(grad)
        ctx.deferral.put_off(
            functools.partial(_add_gradient, ctx.gradient, ctx.weight, [source, grad], leaves.version(grad))
        )
        return grad, None, None, None, None


def _add_gradient(gradient: GradientFormula, weight: torch.Tensor, operands: list[torch.Tensor], version: int) -> None:
    if leaves.version(operands[1]) != version:
        raise UsageError(
            "Backward wrote to a gradient in place, as a hook may, and this schedule needs that gradient later for a "
            'weight\'s. Have the hook return a new tensor, or plan with schedule="1f1b".'
        )
    with torch.no_grad():
        if isinstance(gradient, _Product) and (total := plain_total(weight, operands)) is not None:
            total.addmm_(*gradient.factors(*operands))
            return
        result = gradient(operands[0], weight, operands[1])
    operands.clear()
    weight.backward(result)


@dataclasses.dataclass(frozen=True)
class _Product:
    """The gradient of a matrix that the input is multiplied by."""

    is_transposed: bool  # as a linear layer's is

    def __call__(self, source: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        return torch.mm(*self.factors(source, grad)).to(weight.dtype)

    def factors(self, source: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, grads = (each.reshape(each.shape[:-1].numel(), each.shape[-1]) for each in (source, grad))
        return (grads.T, rows) if self.is_transposed else (rows.T, grads)


def _gradient(func: object, args: tuple[object, ...]) -> GradientFormula:
    if func not in _CONVOLUTIONS:
        return _Product(is_transposed=func is functional.linear)
    defaults = 1, 0, 1, 1  # of a convolution's stride, padding, dilation and groups
    options = (*args[3:], *defaults[len(args[3:]) :])

    def convolution(source: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        axes, like_weight = weight.dim() - 2, grad.new_empty(1).expand(weight.shape)  # a sharded one has no data now
        stride, padding, dilation = ([each] * axes if isinstance(each, int) else each for each in options[:3])
        _, of_weight, _ = torch.ops.aten.convolution_backward(
            grad,
            source,
            like_weight,
            bias_sizes=None,
            stride=stride,
            padding=padding,
            dilation=dilation,
            transposed=False,
            output_padding=[0] * axes,
            groups=options[3],
            output_mask=[False, True, False],
        )
        return of_weight.to(weight.dtype)

    return convolution
