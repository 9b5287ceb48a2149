"""Losses that combine samples below their last reduction are warned of."""

import pytest
import torch
from torch import nn

from fxcost.capture.model_tapes import record
from fxcost.runtime.losses import read_loss


@pytest.mark.parametrize(
    ("loss_fn", "op"),
    [
        (lambda out, target: ((out - target) ** 2 / target.var()).mean(), "var"),
        (lambda out, target: (out * (target - target.mean(0))).mean(), "mean"),
        (lambda out, target: (out.softmax(0) * target).sum(), "softmax"),
        (lambda out, target: (out.softmax(1) * (target - target.mean(1, keepdim=True))).sum(1).mean(), None),
    ],
)
def test_mixing_samples(loss_fn, op):
    model = nn.Linear(3, 3)
    part, whole = (record(model, torch.ones(n, 3), loss_fn=loss_fn, target=torch.ones(n, 3)) for n in (2, 8))
    assert [message.split()[0] for message in read_loss(part, whole, 4).warnings()] == [op] * bool(op)
