"""Inferred layouts against those of torch's real kernels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxcost
from fxcost.errors import TraceError
from fxcost.ir.specs import TensorSpec
from fxcost.probing.inference import infer
from fxcost.probing.sandbox import specs_of

aten = torch.ops.aten
shapes = st.lists(st.sampled_from([1, 2, 3, 5]), min_size=1, max_size=5)
dtypes = st.sampled_from([torch.float32, torch.bfloat16])


@st.composite
def laid_out(draw, shape, dtype):
    last = [0, *range(2, len(shape)), 1] if len(shape) > 1 else [0]
    order = draw(st.sampled_from([sorted(last), last]) | st.permutations(last))
    wide = torch.empty_permuted([*shape[:-1], 2 * shape[-1]], order, dtype=dtype).zero_()
    return draw(st.sampled_from([wide[..., ::2], torch.empty_permuted(shape, order, dtype=dtype).zero_()]))


def assert_as_real(op, *args):
    def layout(spec):  # the stride of an axis with one element means nothing
        return spec.shape, spec.dtype, [step for step, size in zip(spec.stride, spec.shape, strict=True) if size > 1]

    real = op(*args)
    inferred = infer(op, specs_of(args, []), (), "cpu", tuple(map(type, args))).call.outputs
    expected = map(TensorSpec.of, real if isinstance(real, tuple) else [real])
    assert list(map(layout, inferred)) == list(map(layout, expected))


@settings(max_examples=100)
@given(st.data(), shapes, dtypes)
def test_softmax_and_cat(data, shape, dtype):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = data.draw(laid_out(shape, dtype))
    assert_as_real(aten._softmax.default, x, axis, False)
    assert_as_real(aten._log_softmax.default, x, axis, False)
    shape[axis] = data.draw(st.integers(0, 3))
    assert_as_real(aten.cat.default, [x, data.draw(laid_out(shape, dtype))], axis)


@settings(max_examples=100)
@given(st.data(), shapes, dtypes, dtypes)
def test_pointwise(data, shape, first, second):
    assert_as_real(aten.mul.Tensor, data.draw(laid_out(shape, first)), data.draw(laid_out(shape[-2:], second)))


def test_equal_scalars_promote_by_their_type():
    for length, scalar in enumerate([True, 1, 1.0], 2):
        assert_as_real(aten.mul.Scalar, torch.ones(length, dtype=torch.bool), scalar)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("weight", [None, torch.ones(3)])
def test_nll_loss(reduction, weight):
    target = torch.zeros(4, dtype=torch.long)
    assert_as_real(aten.nll_loss_forward.default, torch.ones(3, 4).T, target, weight, reduction, -100)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, x.T]),
        lambda x: torch.cat([x, x[None]], -1),
        lambda x: torch.cat([x, x], 2),
        lambda x: x.softmax(2),
        lambda x: F.nll_loss(x, x.long()),
    ],
)
def test_what_the_kernel_refuses_is_refused(function):
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.zeros(2, 3))
    with pytest.raises((TraceError, IndexError)):
        fxcost.trace(function, torch.zeros(2, 3))
