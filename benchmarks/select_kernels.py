"""A training step after `SelectKernels` and under `torch.compile`, each as a speed-up over the eager step.

python -m benchmarks.select_kernels [--device cpu|cuda] [--budget SECONDS] [MODEL ...]

It also times a matmul written as multiply-and-sum, before and after `FuseContractions`.
"""

import statistics
import time

import torch

import fxcost
from benchmarks.options import parser_of
from benchmarks.step_models import MODELS
from benchmarks.step_time import build, stepper
from fxcost.hardware.catalogue import device_at_hand
from fxcost.kernels.stopwatch import Stopwatch
from fxcost.passes import FuseContractions, SelectKernels, ShapeProp

DEFAULT_MODELS = ("regnetz_evos", "resnet18", "vit_tiny", "gpt2", "llama")
ROUNDS = 15


def contraction(kind: str) -> None:
    def written_out(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a[:, :, None] * b[None]).sum(1)

    a, b = torch.randn(200, 500, device=kind), torch.randn(500, 800, device=kind)
    fused = FuseContractions()(fxcost.trace(written_out, (a, b))).graph_module
    functions = [lambda: written_out(a, b), lambda: fused(a, b)]
    before, after = (times.median for times in Stopwatch(a.device).time(functions, 2.0, a.nbytes + b.nbytes))
    print(f"(200,500)×(500,800): written out {before * 1e3:.2f} ms, fused {after * 1e3:.2f} ms, {before / after:.0f}×")


def run(names: list[str], device: fxcost.Device, budget: float, peer: str = "inductor") -> None:
    print(f"{'model':<16}{'eager ms':>10}{'SelectKernels':>15}{'took s':>8}{'torch.compile':>15}{'took s':>8}")
    for name in names:
        model, inputs = build(name, device.kind)
        start = time.perf_counter()
        graph = ShapeProp()(fxcost.trace(model, (), inputs)).graph_module
        graph = SelectKernels(device, budget=budget, measurements=None)(graph).graph_module
        selecting = time.perf_counter() - start
        steps = [stepper(each, inputs) for each in (model, graph, torch.compile(model, backend=peer))]
        compiling = [step() + step() for step in steps][-1]
        # Each round runs all three, so that a slow spell of the machine cancels in the ratios.
        rounds = [[step() for step in steps] for _ in range(ROUNDS)]
        eager = statistics.median(times[0] for times in rounds)
        ours, theirs = (statistics.median(times[0] / times[at] for times in rounds) for at in (1, 2))
        print(
            f"{name:<16}{eager * 1e3:>10.1f}{ours:>14.2f}×{selecting:>8.0f}{theirs:>14.2f}×{compiling:>8.0f}",
            flush=True,
        )
        torch.compiler.reset()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device")
    parser.add_argument("--budget", type=float, default=300.0, help="for SelectKernels, on each model")
    args = parser.parse_args()
    device = device_at_hand(args.device)
    print(f"{device.hardware}, torch {torch.__version__}")
    contraction(device.kind)
    if args.quick:
        return run(["gpt2"], device, budget=5.0, peer="eager")
    run(args.models or list(DEFAULT_MODELS), device, args.budget)


if __name__ == "__main__":
    main()
