import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_manager import PassManager
from torch.utils.checkpoint import checkpoint

import fxcost
from fxcost.passes import CountFlops, FuseContractions, ShapeProp
from fxcost.torch_compat.internals import DispatchMode


class Ops(DispatchMode):
    """The ops of a real run, and its largest tensor."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.names.append(op.overloadpacket.__name__)
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.element_size())
        return result

    @property
    def products(self):
        return sum(name in ("mm", "bmm", "mv") for name in self.names)


def fuse(function, *args):
    return FuseContractions()(fxcost.trace(function, args))


def assert_same(graph, function, args):
    found, expected = graph(*args), function(*args)
    torch.testing.assert_close(found, expected)
    if leaves := [arg for arg in args if arg.requires_grad]:
        seed = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(out, leaves, seed) for out in (found, expected)))


def leaves(*shapes, dtype=torch.float64):
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


MATMULS = {
    "plain": (lambda a, b: (a[:, :, None] * b[None]).sum(1), (5, 6), (6, 7)),
    "left-transposed": (lambda a, b: torch.sum(a.unsqueeze(2) * b.unsqueeze(1), dim=0), (6, 5), (6, 7)),
    "right-transposed": (lambda a, b: torch.mul(a[:, None], b).sum(-1, keepdim=True), (5, 6), (7, 6)),
    "batched": (lambda a, b: (a[..., None] * b[:, None]).sum(-2), (3, 5, 6), (3, 6, 7)),
    "swapped": (lambda a, b: (b[None] * a[:, :, None]).sum(1), (5, 6), (6, 7)),
    "expanded": (lambda a, b: (a[:, :, None].expand(5, 6, 7) * b.expand(5, 6, 7)).sum(1), (5, 6), (6, 7)),
}


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("name", MATMULS)
def test_one_matmul_forward_and_one_for_each_gradient(name, needs):
    function, *shapes = MATMULS[name]
    args = tuple(leaf.requires_grad_(need) for leaf, need in zip(leaves(*shapes), needs, strict=True))
    graph, modified = fuse(function, *args)
    with Ops() as forward:
        out = graph(*args)
    with Ops() as backward:
        out.backward(torch.ones_like(out))
    assert (modified, forward.products, backward.products) == (True, 1, sum(needs))
    assert max(forward.largest, backward.largest) == args[1].numel()
    assert_same(graph, function, args)


@settings(max_examples=30)
@given(st.permutations("bmnk" + "k1"), st.sets(st.sampled_from("bn")), st.booleans(), st.booleans())
def test_any_order_of_axes_keeps_values_and_layout(roles, absent, keepdim, transposed):
    sizes = [1 if role in absent or role == "1" else 2 + at for at, role in enumerate(roles)]
    shapes = [[1 if role == other else size for role, size in zip(roles, sizes, strict=True)] for other in "nm"]
    args = leaves(*shapes)
    if transposed:
        args = (args[0].detach().transpose(0, -1).contiguous().transpose(0, -1).requires_grad_(), args[1])

    def function(a, b):
        return (a * b).sum([at for at, role in enumerate(roles) if role == "k"], keepdim)

    graph, modified = fuse(function, *args)
    assert modified
    assert_same(graph, function, args)
    torch.testing.assert_close(*(torch.tensor(f(*args).squeeze().stride()) for f in (graph, function)))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (torch.float16, torch.float16, None),
        (torch.float32, torch.float64, None),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float64, torch.float64, torch.float32),
        (torch.int32, torch.int32, None),
        (torch.int64, torch.float32, None),
    ],
)
def test_dtypes_are_kept(left, right, result):
    def function(a, b):
        return (a[:, :, None] * b).sum(1, dtype=result)

    args = torch.randint(-4, 4, (3, 4)).to(left), torch.randint(-4, 4, (4, 5)).to(right)
    graph, modified = fuse(function, *args)
    assert modified
    assert_same(graph, function, args)


def test_autocast_does_not_narrow_what_was_fp32():
    def function(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return (a[:, :, None] * b).sum(1)

    args = leaves((3, 4), (4, 5), dtype=torch.float32)
    graph, modified = fuse(function, *args)
    assert modified
    with torch.autocast("cpu", torch.bfloat16):
        found = graph(*args)
    torch.testing.assert_close(found, function(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).sum(),
        lambda x: torch.sum(x**2),
        lambda x: x.square().sum((0, 1), keepdim=True),
        lambda x: torch.pow(x, 2.0).sum(dtype=torch.float64),
        lambda x: x.norm() ** 2,
        lambda x: torch.linalg.vector_norm(x).square(),
    ],
)
def test_sums_of_squares(function):
    args = leaves((3, 4), dtype=torch.float32)
    graph, _ = fuse(function, *args)
    with Ops() as forward:
        graph(*args)
    assert [name for name in forward.names if name not in ("view", "_to_copy")] in (["reduce"], ["sum_of_squares"])
    torch.testing.assert_close(graph(*args), function(*args), rtol=1e-6, atol=0)
    torch.testing.assert_close(torch.autograd.grad(graph(*args).sum(), args)[0], 2 * args[0])
    assert not fxcost.analyze(graph, args).unknown_ops


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sum(1))
    backward = staticmethod(lambda ctx, grad: -grad[:, None].expand(-1, 4, -1))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (product := a[:, :, None] * b).sum(1) + product.amax(1),
        lambda a, b: ((product := a[:, :, None] * b).sum(1), product),
        lambda a, b: (a[:, :, None] * b).sum(0),  # an axis that only one of them has
        lambda a, b: (a * b.t()).sum(1),  # row by row, which forms nothing large
        lambda a, b: (a[:, :, None] + b).sum(1),
        lambda a, b: (a[:, :, None] * b).relu_().sum(1),
        lambda a, b: (a.to(torch.int8)[:, :, None] * b.to(torch.int8)).sum(1),
        lambda a, b: Reversed.apply(a[:, :, None] * b),
        lambda a, b: (a**3).sum() + (a * a).sum(1) + a.norm(1) ** 2,
    ],
)
def test_what_is_no_contraction_is_left(function):
    graph = fxcost.trace(function, leaves((4, 4), (4, 4)))
    assert FuseContractions()(graph) == (graph, False)


def test_an_operand_written_before_the_sum_and_a_checkpoint():
    def inner(a, b):
        return (a[:, :, None] * b).sum(1)

    def function(a, b):
        scratch = a.detach().clone()
        product = scratch[:, :, None] * b.detach()
        scratch.zero_()
        return product.sum(1) + checkpoint(inner, a, b, use_reentrant=False)

    args = leaves((3, 4), (4, 5))
    graph, _ = fuse(function, *args)
    with Ops() as forward:
        graph(*args)
    assert forward.products == 2
    assert_same(graph, function, args)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, 6))

    def forward(self, x):
        return (x.unsqueeze(1) * self.weight).sum(-1)


@pytest.mark.parametrize(
    "front_end",
    [lambda m, x: fx.symbolic_trace(m), lambda m, x: make_fx(m)(x), lambda m, x: torch.export.export(m, (x,)).module()],
    ids=["symbolic", "make_fx", "export"],
)
def test_in_a_pass_manager_on_other_front_ends(front_end):
    model, x = Layer(), torch.randn(5, 6)
    graph = PassManager([ShapeProp(x), FuseContractions(), CountFlops()])(front_end(model, x)).graph_module
    assert sum(node.meta["forward"].macs for node in graph.graph.nodes) == 5 * 6 * 7
    torch.testing.assert_close(graph(x), model(x))
    assert next(graph.parameters()).data_ptr() == model.weight.data_ptr()
