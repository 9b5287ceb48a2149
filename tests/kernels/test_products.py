"""These run ATen's fallback on a CPU and Triton on a GPU. `test_triton.py` runs them again under the interpreter."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fxcost import FxcostError
from fxcost.kernels import matmul

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32]
sizes = st.sampled_from([17, 33, 1, 0, 2, 32, 64])
batches = st.sampled_from(
    [((), ()), ((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 1, 2), (2, 1)), ((0,), (1,))]
) | st.sampled_from([(None, None), (None, (2,)), ((2,), None), ((), None)])
layouts = st.sampled_from(["plain", "transposed", "gapped"])


def operand(shape, layout, dtype, device):
    def draw(*shape):
        values = torch.randn(shape) if dtype.is_floating_point else torch.randint(-999, 999, shape)
        return values.to(device, dtype)

    if layout == "transposed" and len(shape) > 1:
        x = draw(*shape[:-2], shape[-1], shape[-2]).mT
    else:
        x = draw(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2] if layout == "gapped" else draw(*shape)
    return x.requires_grad_(dtype.is_floating_point)


def assert_rounded(found, exact, magnitude):
    """Within a few roundings of the sum of the terms' sizes, which holds whatever order they are added in."""
    assert found.shape == exact.shape
    eps = torch.finfo(found.dtype).eps * (1 if found.dtype.itemsize == 2 else 8) if found.is_floating_point() else 0
    assert ((found.double().cpu() - exact).abs() <= eps * (magnitude + 1e-4)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_and_gradients_match_float64(dtype, device):
    # Each new shape is tuned afresh on a GPU, which takes seconds.
    @settings(max_examples=2 if device == "cuda" else 15)
    @example(290, 40, 3, ((), ()), "transposed", "plain")  # more than one band of tile rows
    @given(sizes, sizes, sizes, batches, layouts, layouts)
    def check(m, n, k, batch, a_layout, b_layout):
        a = operand((k,) if batch[0] is None else (*batch[0], m, k), a_layout, dtype, device)
        b = operand((k,) if batch[1] is None else (*batch[1], k, n), b_layout, dtype, device)
        exact = [x.detach().double().cpu().requires_grad_() for x in (a, b)]
        sized = [x.detach().abs().requires_grad_() for x in exact]
        found = matmul(a, b)
        assert found.dtype == dtype
        assert_rounded(found, torch.matmul(*exact), torch.matmul(*sized))
        if dtype.is_floating_point:
            seed = torch.randn_like(found)
            found.backward(seed)
            torch.matmul(*exact).backward(seed.double().cpu())
            torch.matmul(*sized).backward(seed.double().cpu().abs())
            for ours, truth, size in zip((a, b), exact, sized, strict=True):
                assert_rounded(ours.grad, truth.grad, size.grad)

    check()


def test_it_is_a_well_formed_custom_op():
    a, b = torch.randn(2, 1, 3, 4, requires_grad=True), torch.randn(3, 4, 5, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.fxcost.matmul.default, (a, b), test_utils=checks).values()) == {
        "SUCCESS"
    }


def test_it_follows_autocast(device):
    a = torch.randn(32, 32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        found, expected = matmul(a, a), a @ a
    torch.testing.assert_close(found, expected)
    assert torch.autograd.grad(found.sum(), a)[0].dtype == torch.float32


def test_a_frozen_weight_does_not_keep_the_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        matmul(torch.randn(2, 3, requires_grad=True), torch.randn(3, 4))
    assert saved == [(3, 4)]


@pytest.mark.gpu
def test_fp32_follows_the_precision_setting():
    a = torch.randn(256, 256, device="cuda")
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (matmul(a, a) - a.double() @ a.double()).abs().max()
    assert errors["highest"] < 2e-4 < errors["high"]


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (torch.ones(2, 3), torch.ones(4, 2), "cannot multiply"),
        (torch.ones(()), torch.ones(1), "cannot multiply"),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 2), "cannot broadcast"),
        (torch.ones(2), torch.ones(2).half(), "Cast both"),
        (torch.ones(2), [1, 2], "two tensors"),
    ],
)
def test_bad_operands_are_named(a, b, words):
    with pytest.raises(FxcostError, match=words):
        matmul(a, b)
