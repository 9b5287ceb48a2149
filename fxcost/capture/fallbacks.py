"""Where transformers runs its reference code in place of a fused kernel, as in a state-space layer's scan."""

import collections
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Collection, Sequence

import torch

from fxcost.errors import TraceError
from fxcost.ir.tape import Step
from fxcost.records import limits

CHECK_EVERY = 1024  # steps
_MARKED = re.compile(r'^@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)".*?^def (\w+)', re.M | re.S)
_FOR_THE_CPU = re.compile(r"^def (\w+_cpu)\(", re.M)  # as RWKV's scan, beside a kernel from the Hub
_SLOW_METHODS = ("slow_forward", "torch_forward")  # as earlier releases name a mixer's reference code
_SAFETY = 0.9  # for the calls outside the loop


def _is_from_transformers(cls: object) -> bool:
    return isinstance(cls, type) and cls.__module__.startswith("transformers.models.")


@functools.cache
def _references(file: str) -> dict[str, str]:
    """The reference functions in a model's file, each with the source of the kernel that would replace it.

    The source is read, since what the decorator leaves behind depends on which packages are installed.
    """
    source = "".join(linecache.getlines(file))
    marked = {name: package for package, name in _MARKED.findall(source)}
    return dict.fromkeys(_SLOW_METHODS, "mamba_ssm") | dict.fromkeys(_FOR_THE_CPU.findall(source), "the Hub") | marked


def notes(steps: Sequence[Step], classes: Collection[type]) -> list[str]:
    files = {sys.modules[cls.__module__].__file__ for cls in classes if _is_from_transformers(cls)}
    sources = {step.source for step in steps if step.source.file in files} if files else set()
    ran = {each.function: package for each in sources if (package := _references(each.file).get(each.function))}
    if not ran:
        return []
    return [
        f"transformers falls back to its reference code for {', '.join(sorted(ran))}, and the figures are the "
        f"fallback's. With the kernels of {' and '.join(sorted(set(ran.values())))}, a step takes less time and memory."
    ]


def refuse_long_loop(steps: Sequence[Step], modules: Sequence[torch.nn.Module]) -> None:
    """Stop in the first layer, if its loop has made so many calls that the layers of its class would pass the limit."""
    last = steps[-1]
    if not _is_from_transformers(kind := last.scope.type):
        return
    own = list(itertools.takewhile(lambda step: step.scope is last.scope, reversed(steps)))
    layers = len({id(module) for module in modules if type(module) is kind})
    if len(own) >= CHECK_EVERY and len(own) * layers > limits.MAX_NODES:
        repeats = collections.Counter((step.source, step.op) for step in own).values()
        turns = min(count for count in repeats if 8 * count > max(repeats))
        fitting = int(_SAFETY * turns * limits.MAX_NODES / (len(own) * layers))
        raise TraceError(
            f"transformers runs a Python loop in {last.source.function}, with which {layers} layers of "
            f"{kind.__name__} would pass the limit of {limits.MAX_NODES:,} calls. About {fitting:,} turns of that "
            "loop fit. Give a shorter sequence (--seq), or pass that class in `opaque=` with its cost in `rules=`."
        )
