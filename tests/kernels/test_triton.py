"""The Triton code itself, with no GPU: run under the interpreter, and compiled for Ampere and Hopper."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxcost.kernels import backend

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
compiled = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
targets = pytest.mark.parametrize("capability", [80, 90])


def test_backend_says_what_runs(monkeypatch):
    from fxcost.kernels import matmul, reduce, triton_matmul, triton_reduce

    launches = []
    monkeypatch.setattr(triton_matmul, "launching_on", lambda x: launches.append("matmul") or torch.no_grad())
    monkeypatch.setattr(triton_reduce, "launching_on", lambda x: launches.append("reduce") or torch.no_grad())
    assert reduce(matmul(torch.ones(2, 3), torch.ones(3, 4)), "sum") == 24
    assert (backend("cpu"), launches) == (("interpreter", ["matmul", "reduce"]) if INTERPRETED else ("aten", []))


@pytest.mark.gpu
@compiled
def test_a_gpu_runs_triton():
    assert backend("cuda") == "triton"


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tf32_operands_are_rounded_to_the_nearest(where, request):
    """Between 1 and 2, TF32 has the numbers that fp16 has."""
    from fxcost.kernels import matmul

    if backend(where) == "aten":
        pytest.skip("Triton does not run here")
    flags = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    x, unit = (torch.rand(32, 32, device=where) + 1) * torch.randn(32, 32, device=where).sign(), torch.eye(32).to(where)
    assert torch.equal(matmul(x, unit), x.half().float())
    assert torch.equal(matmul(unit, x), x.half().float())
    x.view(torch.int32)[0, 0] = 2**31 - 1  # a NaN, which rounding would carry into the sign
    assert matmul(x, unit)[0].isnan().all()


@compiled
def test_counts_of_tokens_share_their_tuning():
    from fxcost.kernels.triton_matmul import tuned_kernel

    def tuners(tokens):
        x, weight, grad = (torch.empty(shape, device="meta") for shape in ((tokens, 64), (96, 64), (tokens, 96)))
        return tuned_kernel("half", x, weight.T), tuned_kernel("half", grad.T, x)

    assert len({tuner for tokens in range(513, 2049) for tuner in tuners(tokens)}) == 4


@compiled
@pytest.mark.sweep
def test_under_the_interpreter():
    # Triton reads the variable as it is imported, so the interpreter needs a process of its own.
    here = Path(__file__)
    tests = [here.with_name("test_products.py"), here.with_name("test_reductions.py")]
    tests += [f"{here}::test_backend_says_what_runs", f"{here}::test_tf32_operands_are_rounded_to_the_nearest"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-m",
        "not gpu",
        *map(str, tests),
    ]
    run = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, timeout=280
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-2000:]


def build(kernel, pointers, constants, capability, **options):
    """Compile as a launch on aligned tensors would, whose sizes are multiples of 16."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = kernel.arg_names
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in names if name not in constants}
    source = ASTSource(kernel, signature, constants, hints)
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert binary.asm["cubin"]
    return binary


def build_matmul(dtype, precision, config, capability, unit_strides=("a_depth", "b_column"), whole=True):
    from fxcost.kernels.triton_matmul import matmul_kernel

    constants = dict.fromkeys((*unit_strides, "inner_batch"), 1) | {"PRECISION": precision, "WHOLE_DEPTH": whole}
    pointers = dict.fromkeys(("a", "b", "out"), f"*{dtype}")
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return build(matmul_kernel, pointers, constants | config.kwargs, capability, **options)


@compiled
@targets
@pytest.mark.parametrize(("dtype", "unit_strides"), [("bf16", ("a_depth", "b_column")), ("fp16", ("a_row", "b_depth"))])
def test_half_matmul_uses_tensor_cores_and_asynchronous_loads(dtype, unit_strides, capability):
    from fxcost.kernels.triton_matmul import CONFIGS

    ptx = build_matmul(dtype, "ieee", CONFIGS["half"][0], capability, unit_strides, whole=dtype == "bf16").asm["ptx"]
    assert ("wgmma.mma_async" if capability == 90 else "mma.sync.aligned") in ptx
    assert "cp.async" in ptx


@compiled
@targets
@pytest.mark.parametrize(
    ("dtype", "precision"), [("fp32", "ieee"), ("fp32", "tf32"), ("fp64", "plain"), ("i32", "plain")]
)
def test_wide_matmul_uses_tensor_cores_only_for_tf32(dtype, precision, capability):
    from fxcost.kernels.triton_matmul import CONFIGS

    config = CONFIGS["plain" if precision == "plain" else "single"][-1]
    assert ("mma." in build_matmul(dtype, precision, config, capability).asm["ptx"]) == (precision == "tf32")


@pytest.mark.sweep
@compiled
@targets
def test_every_tuning_choice_compiles_and_fits(capability):
    from fxcost.kernels.triton_matmul import CONFIGS

    for family, dtype, precision in (("half", "bf16", "ieee"), ("single", "fp32", "tf32"), ("plain", "fp64", "plain")):
        for config in CONFIGS[family]:
            shared = build_matmul(dtype, precision, config, capability).metadata.shared
            assert shared <= {80: 163, 90: 227}[capability] * 1024


@compiled
@targets
@pytest.mark.parametrize(
    ("op", "dtype", "lanes"),
    [("sumsq", "fp32", 1), ("sum", "bf16", 1), ("mean", "fp16", 1), ("max", "fp32", 128), ("max", "i32", 1)],
)
def test_reductions_compile_with_wide_loads_and_no_atomics(op, dtype, lanes, capability):
    from fxcost.kernels.triton_reduce import TILE, WARPS, reduce_kernel

    accumulator, lowest = (triton.language.int64, -(2**63)) if dtype == "i32" else (triton.language.float32, -1e999)
    constants = {"OP": op, "ACCUMULATOR": accumulator, "START": lowest if op == "max" else 0}
    constants |= {"LANES": lanes, "STEPS": TILE // lanes}
    constants |= {"lanes": 1, "inner": 1, "step": 1} if lanes == 1 else {}
    pointers = dict.fromkeys(("x", "out"), f"*{dtype}")
    ptx = build(reduce_kernel, pointers, constants, capability, num_warps=WARPS).asm["ptx"]
    assert "ld.global.v4" in ptx
    assert "atom." not in ptx


@compiled
@targets
def test_a_reduction_of_one_element_compiles(capability):
    """A launch turns each argument that equals 1 into a constant, which has fewer methods than a value."""
    from fxcost.kernels.triton_matmul import CONFIGS
    from fxcost.kernels.triton_reduce import reduce_kernel

    constants = dict.fromkeys(reduce_kernel.arg_names[2:], 1)
    constants |= {"OP": "mean", "ACCUMULATOR": triton.language.float64, "START": 0, "STEPS": 16}
    build(reduce_kernel, {"x": "*fp64", "out": "*fp64"}, constants, capability)
    ones = ("m", "n", "k", "a_outer", "a_inner", "a_row", "a_depth", "b_outer", "b_inner", "b_depth", "b_column")
    build_matmul("fp16", "ieee", CONFIGS["half"][-1], capability, ones, whole=False)


@compiled
@targets
def test_the_list_kernel_compiles_with_wide_loads(capability):
    from fxcost.kernels.triton_reduce import TILE, WARPS, squares_kernel

    constants = {"DTYPE": triton.language.bfloat16, "ALIGNED": True, "STEPS": TILE}
    binary = build(squares_kernel, {"table": "*i64", "out": "*fp32"}, constants, capability, num_warps=WARPS)
    assert "ld.global.v4" in binary.asm["ptx"]
