"""Everything that needs a GPU, in one command that downloads nothing and ends within eight minutes.

python -m benchmarks.gpu

It times our Triton kernels beside cuBLAS and ATen, and a fused step beside eager and `torch.compile`. Then it runs
the tests marked `gpu`, among them training over NCCL, and the comparison of predicted with real step times.
It exits with 1 if a test fails, or if an H100 or H200 misses a target.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import fusing
from benchmarks.options import parser_of
from fxcost import kernels
from fxcost.kernels.stopwatch import Stopwatch

LIMIT = 470  # seconds
REPEATS = 20


class Ratio(NamedTuple):
    name: str
    found: float
    target: float | None  # on an H100


def medians(stopwatch: Stopwatch, nbytes: int, *functions: Callable[[], object]) -> list[float]:
    """Of calls back to back, so that each launch overlaps the kernel before it."""

    def repeated(function: Callable[[], object]) -> None:
        for _ in range(REPEATS):
            function()

    found = stopwatch.time([functools.partial(repeated, each) for each in functions], 2.0, nbytes, fewest=15)
    return [times.median / REPEATS for times in found]


def matmul_ratios(stopwatch: Stopwatch, size: int) -> list[Ratio]:
    a, b = (torch.randn(size, size, device=stopwatch.device, dtype=torch.bfloat16) for _ in range(2))
    ratios = []
    for name, right, target in (("", b, 0.9), (", right operand transposed", b.T, None)):
        torch.testing.assert_close(kernels.matmul(a, right), a @ right, rtol=2e-2, atol=size**0.5 / 50)
        ours, vendor = medians(stopwatch, 3 * a.nbytes, lambda b=right: kernels.matmul(a, b), lambda b=right: a @ b)
        speeds = f"{2 * size**3 / ours / 1e12:.0f} against {2 * size**3 / vendor / 1e12:.0f} TFLOP/s"
        ratios.append(Ratio(f"bf16 matmul {size}³{name} / cuBLAS ({speeds})", vendor / ours, target))
    return ratios


def reduction_ratios(stopwatch: Stopwatch, nbytes: int) -> list[Ratio]:
    x = torch.randn(nbytes // 4, device=stopwatch.device)
    copy, parts = torch.empty_like(x), list(x.chunk(200))
    torch.testing.assert_close(kernels.reduce(x, "sumsq"), (x * x).sum(), rtol=1e-4, atol=0)
    ours, listed, copying, naive = medians(
        stopwatch,
        nbytes,
        lambda: kernels.reduce(x, "sumsq"),
        lambda: kernels.reduce(parts, "sumsq"),
        lambda: copy.copy_(x),
        lambda: (x * x).sum(),
    )
    return [  # a copy reads and writes each byte
        Ratio(f"sum of squares / copy bandwidth ({nbytes / ours / 1e9:.0f} GB/s)", copying / 2 / ours, 0.85),
        Ratio("sum of squares / (x * x).sum()", naive / ours, 2.0),
        Ratio(f"sum of squares of {len(parts)} tensors / copy bandwidth", copying / 2 / listed, None),
    ]


def quick() -> int:
    """On the CPU, where the kernels fall back to torch's."""
    stopwatch = Stopwatch(torch.device("cpu"))
    for name, found, _ in matmul_ratios(stopwatch, 64) + reduction_ratios(stopwatch, 2**16):
        print(f"{name}: {found:.2f}×")
    return 0


def main() -> int:
    start = time.monotonic()
    if kernels.backend("cuda") != "triton":
        sys.exit("This needs a CUDA device of compute capability 8.0 or more, and Triton without TRITON_INTERPRET.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    stopwatch, judged, missed = Stopwatch(torch.device("cuda")), torch.cuda.get_device_capability() == (9, 0), False
    for name, found, target in matmul_ratios(stopwatch, 4096) + reduction_ratios(stopwatch, 2**30):
        verdict = f", target {target}: {'met' if found >= target else 'MISSED'}" if target and judged else ""
        missed |= "MISSED" in verdict
        print(f"{name}: {found:.2f}×{verdict}", flush=True)
    fusing.one_device("cuda")
    torch.cuda.empty_cache()

    # These spend their time on the host, compiling or starting processes, so they share the GPU. Timed ones do not.
    sharing = ["tests/kernels", "tests/runtime/test_on_gpus.py"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--durations=5"]
    runs = (
        [*pytest, "-n", str(min(os.cpu_count() or 1, 8)), *sharing],
        [*pytest, "-rP", *(f"--ignore={path}" for path in sharing)],
    )
    for command in runs:
        try:
            run = subprocess.run(
                command,
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                timeout=LIMIT - (time.monotonic() - start),
            )
        except subprocess.TimeoutExpired:
            sys.exit(f"The tests did not end within {LIMIT} s.")
        missed |= run.returncode != 0
    print(f"Took {time.monotonic() - start:.0f} s.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(quick() if parser_of(__doc__).parse_args().quick else main())
