"""These run ATen's fallback on a CPU and Triton on a GPU. `test_triton.py` runs them again under the interpreter."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fxcost import FxcostError
from fxcost.kernels import reduce

TRUTH = {"sum": torch.sum, "mean": torch.mean, "sumsq": lambda x, dims: (x * x).sum(dims), "max": torch.amax}
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])


def compare(x, op, dim):
    x = x.detach().requires_grad_()
    exact, dims = x.detach().double().cpu().requires_grad_(), () if dim is None else (dim,)
    found, expected = reduce(x, op, dim), TRUTH[op](exact, dims)
    assert (found.dtype, found.shape) == (x.dtype, expected.shape)
    eps = torch.finfo(x.dtype).eps
    # One rounding of the result, and a few of the terms' total size in the accumulator.
    summing = 0 if op == "max" else 8 * min(eps, 2**-23) * TRUTH[op](exact.abs(), dims)
    assert ((found.double().cpu() - expected).abs() <= eps * (expected.abs() + 1e-4) + summing).all()
    seed = torch.rand_like(found) + 1
    found.backward(seed)
    expected.backward(seed.double().cpu())
    torch.testing.assert_close(x.grad.double().cpu(), exact.grad, rtol=2 * eps, atol=eps * 1e-4)


@pytest.mark.parametrize("op", TRUTH)
def test_whole_tensors_match_float64(op, device):
    @settings(max_examples=5 if device == "cuda" else 15)
    @example(1, torch.float32, 1)
    @example(8193, torch.float16, 2)
    @example(65_536, torch.bfloat16, 1)
    @given(st.integers(1, 65_536), dtypes, st.sampled_from([1, 1, 3]))
    def check(size, dtype, step):
        compare((torch.randn(size * step) / 2).to(device, dtype)[::step], op, None)

    check()


@pytest.mark.parametrize("op", TRUTH)
def test_any_axis_and_layout_matches_float64(op, device):
    @settings(max_examples=5 if device == "cuda" else 15)
    @example([2, 20_000], 1, torch.float32, "plain")
    @example([700, 130], 0, torch.float16, "plain")
    @given(
        st.lists(st.sampled_from([1, 2, 7, 33]), max_size=3),
        st.none() | st.integers(-3, 2),
        dtypes,
        st.sampled_from(["plain", "permuted", "gapped", "broadcast"]),
    )
    def check(shape, dim, dtype, layout):
        x = torch.randn(shape).to(device, dtype)
        if shape:
            x = {"plain": x, "permuted": x.transpose(0, -1), "gapped": x[..., ::2], "broadcast": x[:1].expand(shape)}
            x = x[layout]
        compare(x, op, dim if dim is None or -x.dim() <= dim < x.dim() else 0)

    check()


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 2.0])
def test_maximum_treats_nan_and_ties_as_amax(special, dim, device):
    x = torch.randint(-3, 3, (3, 9000), device=device).float()
    x[0], x[1, -1] = -math.inf, special
    x.requires_grad_()
    found, expected = reduce(x, "max", dim), x.amax(() if dim is None else dim)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)
    gradients = [torch.autograd.grad(result.sum(), x) for result in (found, expected)]
    torch.testing.assert_close(*gradients, equal_nan=True)


def test_half_precision_accumulates_in_fp32(device):
    assert reduce(torch.full((65_536,), 300.0, dtype=torch.float16, device=device), "mean") == 300
    assert reduce([torch.full((4,), 300.0, dtype=torch.float16, device=device)], "sumsq") == 360_000


def test_integers_are_exact(device):
    x = torch.randint(-(2**20), -1, (9000,), dtype=torch.int32, device=device)
    assert reduce(x, "sum") == x.sum()
    assert reduce(x, "sumsq") == x.long().square().sum()
    torch.testing.assert_close(reduce(x, "max"), x.max())


def test_empty_tensors(device):
    x = torch.empty(0, 3, device=device)
    assert reduce(x, "sum") == reduce(x, "sumsq") == reduce([x], "sumsq") == 0
    assert reduce([], "sumsq") == 0
    assert reduce(x, "mean").isnan()
    assert reduce(x, "max", 1).shape == (0,)
    with pytest.raises(FxcostError, match="no elements"):
        reduce(x, "max", 0)


def test_lists_match_float64(device):
    @settings(max_examples=5 if device == "cuda" else 15)
    @given(st.lists(st.tuples(st.integers(0, 20_000), dtypes, st.integers(0, 1)), min_size=1, max_size=4))
    def check(items):
        tensors = [torch.randn(n).to(device, dtype)[skip :: skip + 1].requires_grad_() for n, dtype, skip in items]
        tensors.append(torch.randn(41, 100, device=device).flatten()[1:])  # no gradient, and not aligned
        found = reduce(tensors, "sumsq")
        assert found.dtype == (torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32)
        assert found.item() == pytest.approx(sum(x.double().square().sum().item() for x in tensors), rel=1e-6)
        found.backward()
        assert all(torch.equal(x.grad, 2 * x) for x in tensors[:-1])

    check()


def test_every_run_gives_the_same_bits(device):
    x = torch.randn(2**24 if device == "cuda" else 30_000, device=device)
    assert len({reduce(x, "sum").item() for _ in range(4)}) == 1


def test_they_are_well_formed_custom_ops():
    x, checks = torch.randn(3, 4, requires_grad=True), ("test_schema", "test_autograd_registration", "test_faketensor")
    for op, args in ((torch.ops.fxcost.reduce, (x, "max", 1)), (torch.ops.fxcost.sum_of_squares, ([x, x],))):
        assert set(torch.library.opcheck(op.default, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((torch.ones(2), "summ"), "Did you mean sum"),
        ((torch.ones(2), "max", 1), "no axis 1"),
        ((torch.ones(2), "max", (0,)), "one axis"),
        ((torch.ones(2).int(), "mean"), "Cast it"),
        (([torch.ones(2)], "sum"), "takes a list"),
        ((3.0, "sum"), "a tensor or a list"),
    ],
)
def test_bad_arguments_are_named(args, words):
    with pytest.raises(FxcostError, match=words):
        reduce(*args)
