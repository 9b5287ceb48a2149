"""torch's own fused head and loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcost
from tests.oracle import gradients

pytestmark = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has none")
TOKENS, WIDTH, CLASSES = 64, 8, 512


class Head(nn.Module):
    def __init__(self, chunked, reduction):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, CLASSES)
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=16, chunking_method=None) if chunked else None
        self.settings = {"options": options, "reduction": reduction}

    def forward(self, x, y):
        head = self.head
        return F.linear_cross_entropy(self.body(x), head.weight, y, linear_bias=head.bias, **self.settings).sum()


@pytest.mark.parametrize("chunked, reduction, products", [(False, "mean", 3), (True, "mean", 3), (True, "none", 4)])
def test_its_products_are_counted_and_its_graph_trains(chunked, reduction, products):
    model, args = Head(chunked, reduction), (torch.randn(TOKENS, WIDTH), torch.randint(CLASSES, (TOKENS,)))
    report = fxcost.analyze(model, args, device="h100", optimizer=None)
    assert report.forward.macs + report.backward.macs == TOKENS * WIDTH * (products * CLASSES + 2 * WIDTH)
    assert not report.unknown_ops
    assert (report.memory.peak < TOKENS * CLASSES * 4) == chunked
    torch.testing.assert_close(gradients(report.graph_module, model, args), gradients(model, model, args))
