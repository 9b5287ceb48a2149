"""A head in pieces against the same head whole."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcost
from fxcost.chunked_loss import loss_rows
from fxcost.kernels import compiling
from fxcost.passes import ChunkLoss
from tests.oracle import gradients, real_memory

CLASSES, WIDTH = 40, 8
WEIGHTS = torch.linspace(0.1, 2, CLASSES)


class Model(nn.Module):
    def __init__(self, loss, bias=False, tied=False):
        super().__init__()
        self.embed, self.body = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, CLASSES, bias=bias), loss
        self.offset = nn.Parameter(torch.randn(CLASSES))
        self.register_buffer("weights", WEIGHTS.clone())
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        return self.loss(self, self.body(self.embed(ids)).tanh(), labels)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def plain(m, h, y):
    return flat(m.head(h), y)


CHUNKED = {
    "plain": plain,
    "sum": lambda m, h, y: 0.3 * flat(m.head(h), y, reduction="sum"),
    "soft cap": lambda m, h, y: flat(torch.tanh(m.head(h) / 0.7) * 0.7, y),
    "in place": lambda m, h, y: flat(m.head(h).mul_(3), y),
    "other ignore_index": lambda m, h, y: flat(m.head(h), y.clamp(min=3), ignore_index=3),
    "weights": lambda m, h, y: flat(m.head(h), y, weight=m.weights),
    "smoothing": lambda m, h, y: flat(m.head(h), y, label_smoothing=0.2),
    "weights and smoothing": lambda m, h, y: flat(m.head(h) * 2, y, weight=m.weights, label_smoothing=0.2),
    "shifted": lambda m, h, y: flat(m.head(h)[..., :-1, :].contiguous().float(), y[:, 1:]),
    "last token": lambda m, h, y: F.cross_entropy(m.head(h)[:, -1], y[:, -1]),
    "classes on axis 1": lambda m, h, y: F.cross_entropy(m.head(h).transpose(1, 2), y),
    "nll_loss": lambda m, h, y: F.nll_loss(m.head(h).log_softmax(-1).view(-1, CLASSES), y.view(-1)),
    "matmul and bias": lambda m, h, y: flat(h @ m.embed.weight.T + m.offset, y),
    "computed weight": lambda m, h, y: flat(F.linear(h, F.normalize(m.head.weight)), y),
    "two heads": lambda m, h, y: plain(m, h, y) + 0.5 * plain(m, h.flip(1), y),
    "nothing counted": lambda m, h, y: flat(m.head(h), torch.full_like(y, -100)),
}
LEFT = {
    "z-loss": lambda m, h, y: flat(z := m.head(h), y) + z.logsumexp(-1).mean(),
    "returned without a named loss": lambda m, h, y: (flat(z := m.head(h), y), z),
    "a weight for each token": lambda m, h, y: (flat(m.head(h), y, reduction="none") * y.flatten()).sum(),
    "soft labels": lambda m, h, y: F.cross_entropy(m.head(h)[0], h[0, :, :1].expand(-1, CLASSES).detach()),
    "some classes": lambda m, h, y: flat(m.head(h)[..., :30], y.clamp(max=29)),
    "tokens as classes": lambda m, h, y: F.cross_entropy(m.head(h), y[:, :1].clamp(0, 4).expand(-1, CLASSES)),
    "learnt scale": lambda m, h, y: flat(m.head(h) * m.offset[0], y),
    "dropout": lambda m, h, y: flat(F.dropout(m.head(h)), y),
    "nll_loss of raw scores": lambda m, h, y: F.nll_loss(m.head(h).flatten(0, 1), y.flatten()),
    "scaled after log_softmax": lambda m, h, y: F.nll_loss(2 * m.head(h).log_softmax(-1).flatten(0, 1), y.flatten()),
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(loss_rows, "_losses", {})
    monkeypatch.setattr(compiling, "inductor_compile", lambda graph, _: graph)


def batch():
    ids, labels = torch.randint(CLASSES, (2, 3, 7))
    labels[0, 1:6] = -100
    return ids, labels


def chunked(model, args, **options):
    return ChunkLoss(**options)(fxcost.trace(model, args))


@pytest.mark.parametrize("name", CHUNKED)
def test_the_loss_and_gradients_are_those_of_the_whole_head(name):
    model, args = Model(CHUNKED[name], bias=name != "plain", tied=name in ("sum", "shifted")), batch()
    graph, modified = chunked(model, args)
    assert modified
    torch.testing.assert_close(gradients(graph, model, args), gradients(model, model, args), equal_nan=True)


@pytest.mark.parametrize("name", LEFT)
def test_it_stands_aside(name):
    assert not chunked(Model(LEFT[name]), batch()).modified


@pytest.mark.parametrize("frozen", [("head",), ("embed", "body"), ("embed", "body", "head")])
def test_frozen_parts_cost_no_products(frozen):
    model, args = Model(plain), batch()
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    whole, pieces = (fxcost.analyze(model, args, device="cpu", passes=each) for each in ((), ChunkLoss()))
    assert pieces.forward.macs + pieces.backward.macs == whole.forward.macs + whole.backward.macs
    torch.testing.assert_close(gradients(pieces.graph_module, model, args), gradients(model, model, args))
    if "head" in frozen:
        model.requires_grad_()
        with pytest.raises(fxcost.FxcostError, match="frozen"):
            pieces.graph_module(*args)


def test_under_autocast_the_weight_is_cast_once():
    def mixed(m, h, y):
        with torch.autocast("cpu", torch.bfloat16):
            return plain(m, h, y)

    model, args = Model(mixed, bias=True), batch()
    graph = chunked(model, args).graph_module
    assert [str(node.target) for node in graph.graph.nodes].count("CastWeight") == 1
    torch.testing.assert_close(gradients(graph, model, args), gradients(model, model, args), atol=5e-3, rtol=2e-2)


def test_many_pieces_add_up_a_bf16_gradient_in_fp32():
    class Head(torch.nn.Linear):
        def forward(self, hidden, labels):
            return torch.nn.functional.cross_entropy(super().forward(hidden).float(), labels)

    model = Head(4, 64, bias=False).bfloat16()
    hidden, labels = torch.ones(128, 4).bfloat16(), torch.zeros(128, dtype=torch.long)
    reference = copy.deepcopy(model).float()
    reference(hidden.float(), labels).backward()
    graph = fxcost.analyze(model, (hidden, labels), device="cpu", passes=[ChunkLoss(pieces=128)]).graph_module
    graph(hidden, labels).backward()
    assert model.weight.grad.dtype == torch.bfloat16
    torch.testing.assert_close(model.weight.grad.float(), reference.weight.grad, rtol=0.015, atol=0)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_that_is_no_class_is_refused(label):
    ids, labels = batch()
    graph = chunked(Model(plain), (ids, labels)).graph_module
    labels[1, 1] = label
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        graph(ids, labels)


def test_a_piece_that_is_recomputed_adds_its_gradient_once():
    model, args = Model(plain), batch()
    graph = chunked(model, args).graph_module
    expected = gradients(model, model, args)

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(graph, *args, use_reentrant=False)

    torch.testing.assert_close(gradients(checkpointed, model, args), expected)


def test_a_second_backward_is_refused():
    args = batch()
    loss = chunked(Model(plain), args).graph_module(*args)
    loss.backward(retain_graph=True)
    with pytest.raises(fxcost.FxcostError, match="one backward"):
        loss.backward()


def test_the_logits_never_exist_whole():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4096))
    x, y = torch.randn(512, 8), torch.randint(4096, (512,))
    options = {"loss_fn": F.cross_entropy, "target": y, "optimizer": None}
    report = fxcost.analyze(model, x, device="cpu", passes=ChunkLoss(pieces=8), **options)
    assert report.graph_module(x, y)["output"] is None
    assert report.memory.peak == pytest.approx(real_memory(report.graph_module, (x, y)).peak, rel=0.05)
    assert report.memory.peak < 512 * 4096 * 4 / 2
    assert not report.unknown_ops


def test_pieces_that_add_up_in_fp32_still_multiply_in_bf16():
    """Their fp32 sum is larger than a piece's logits here. On an H100, fp32 products are over ten times as slow."""
    with torch.device("meta"):
        model = Model(plain)
        model.embed, model.body, model.head = nn.Embedding(8, 1024), nn.Identity(), nn.Linear(1024, 2**17, bias=False)
        ids = torch.zeros(4, 4096, dtype=torch.long)
    few, many = (
        fxcost.analyze(model.bfloat16(), (ids, ids), device="h100", passes=ChunkLoss(count), measurements=None)
        for count in (8, 16)
    )
    assert few.step_time < many.step_time < 1.5 * few.step_time
