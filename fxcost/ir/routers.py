"""A router's choice of experts, and made-up choices with which a loop over experts can be traced without weights."""

import contextlib
import contextvars
import dataclasses
import math

import torch

from fxcost.ir.contexts import set_meanwhile
from fxcost.ir.tape import Value

_CHOOSING = ("topk", "argmax", "max")


def is_choice(value: Value) -> bool:
    """The places of the largest scores along the last axis, for each of many rows."""
    step = value.producer
    if step is None or step.op not in _CHOOSING or value.spec.dtype != torch.int64 or len(step.inputs) > 1:
        return False
    scores = step.inputs[0].spec
    return value.varies and len(scores.shape) > 1 and value.spec.shape[: len(scores.shape) - 1] == scores.shape[:-1]


def tokens_of(choice: Value) -> int:
    assert choice.producer is not None
    return math.prod(choice.producer.inputs[0].spec.shape[:-1])


@dataclasses.dataclass
class MadeUpRouting:
    """Every expert gets some tokens, and not all as many; or if it is `lopsided`, the first few get them all."""

    lopsided: bool = False
    was_used: bool = False

    def choice(self, value: Value) -> torch.Tensor:
        assert value.producer is not None
        self.was_used = True
        experts, tokens = value.producer.inputs[0].spec.shape[-1], tokens_of(value)
        slots = value.spec.numel // max(tokens, 1)
        ranking = torch.arange(experts, 0, -1.0, device="cpu").repeat(tokens, 1)
        if not self.lopsided:
            ranking = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0), device="cpu")
            for slot in range(slots):  # the first tokens see to it that each slot has every expert
                first = torch.arange(min(tokens, experts), device="cpu")
                ranking[first, (first * (1 if tokens >= experts else slots) + slot) % experts] = 1 + slots - slot
        return ranking.topk(slots).indices.reshape(value.spec.shape).to(value.device)


_routing: contextvars.ContextVar[MadeUpRouting | None] = contextvars.ContextVar("routing", default=None)
made_up_routing = _routing.get


def making_up(routing: MadeUpRouting) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, a recording that needs the values of a choice gets these."""
    return set_meanwhile(_routing, routing)
