"""The name by which this package's rules know an ATen call."""

import functools

from fxcost.ir.specs import OpCall
from fxcost.torch_compat.internals import OpOverload, op_name


def name_of(call: OpCall) -> str:
    """Without `aten::`, and an in-place op under its plain name. A stand-in for `grouped_mm` has its name."""
    return _plain_name(call.op)


@functools.cache
def _plain_name(op: OpOverload) -> str:
    name = op_name(op).removeprefix("aten::")
    if name.partition("::")[2].startswith("grouped_mm"):
        return "_grouped_mm"
    return name if name.endswith("__") else name.removesuffix("_")
