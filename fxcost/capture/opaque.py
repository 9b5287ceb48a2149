"""Code that cannot run without data: one real run shows what it returns, and nothing of what it costs."""

import dataclasses

import torch

from fxcost.capture.evaluation import Evaluator
from fxcost.ir import trees
from fxcost.ir.effects import Effect, NeedsValues, op_label
from fxcost.ir.signatures import Signature
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Value
from fxcost.probing import stand_ins
from fxcost.probing.forward import evaluate
from fxcost.probing.sandbox import Sandbox
from fxcost.records.units import format_bytes

_MOST_INVENTED_BYTES = 4 * 2**30


def evaluate_for_real(signature: Signature, inputs: list[Value], evaluator: Evaluator, invent_data: bool) -> Effect:
    """`invent_data` is for what the user marked as opaque: its output shapes do not depend on values."""
    try:
        tensors = [evaluator.data(value).clone() for value in inputs]
    except NeedsValues:
        if not invent_data:
            raise
        tensors = _invented(inputs)
    template, results, _ = trees.flatten(evaluator.run(signature, tensors))
    specs = [TensorSpec.of(result) for result in results]

    def stand_in(sandbox: Sandbox, /, *args: object, **kwargs: object) -> object:
        given = trees.flatten((args, kwargs)).tensors
        return trees.fill(template, stand_ins.opaque(sandbox, op_label(signature.func), given, specs))

    return dataclasses.replace(evaluate(signature, stand_in=stand_in), from_real_run=True)


def _invented(inputs: list[Value]) -> list[torch.Tensor]:
    nbytes = sum(value.spec.nbytes for value in inputs)
    if nbytes > _MOST_INVENTED_BYTES:
        raise NeedsValues(f"running it once on made-up data, to see its shapes, would take {format_bytes(nbytes)}")
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for value in inputs:
        shape, dtype = value.spec.shape, value.spec.dtype
        data = torch.rand(shape, generator=generator) if dtype.is_floating_point else torch.zeros(shape)
        tensors.append(data.to(value.device, dtype))
    return tensors
