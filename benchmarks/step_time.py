"""Predicted beside real step time on this machine, after `calibrate` alone and after `measure`.

python -m benchmarks.step_time [--device cpu|cuda|FILE] [MODEL ...]

A step is forward, backward and AdamW. Unless a device file is given, the machine is calibrated first. The user's
cache is neither read nor written.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import fxcost
from benchmarks.options import parser_of
from benchmarks.step_models import MODELS, Case
from fxcost.api.calibration import calibrate
from fxcost.hardware.catalogue import device_at_hand
from fxcost.passes import MeasureHotOps

GPU_SCALE = 32  # so that a GPU's step is not all launches


class Comparison(NamedTuple):
    real: float
    calibrated: float
    measured: float
    share: float

    def errors(self) -> tuple[float, float]:
        return self.calibrated / self.real - 1, self.measured / self.real - 1


def build(name: str, kind: str) -> Case:
    torch.manual_seed(0)
    model, inputs = MODELS[name](GPU_SCALE if kind == "cuda" else 1)
    return Case(model.to(kind), {key: tensor.to(kind) for key, tensor in inputs.items()})


def stepper(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Callable[[], float]:
    """A function that trains for one step and returns its seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(**inputs)
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    return step


def compare(case: Case, device: fxcost.Device) -> Comparison:
    step = stepper(*case)
    before = [step() for _ in range(5)][2:]
    report = fxcost.analyze(case.model, (), case.inputs, device=device, measurements=None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "measurements.json"
        MeasureHotOps(device, measurements=path)(report.graph_module)
        measured = fxcost.analyze(case.model, (), case.inputs, device=device, measurements=path)
    after = [step() for _ in range(4)][1:]
    return Comparison(statistics.median(before + after), report.step_time, measured.step_time, measured.measured_share)


def run(names: list[str], device: fxcost.Device) -> None:
    print(f"{device.hardware}, torch {torch.__version__}")
    print(f"{'model':<18}{'real ms':>9}{'calibrate':>11}{'measure':>9}{'measured share':>16}")
    errors = []
    for name in names:
        found = compare(build(name, device.kind), device)
        errors.append(found.errors())
        print(
            f"{name:<18}{found.real * 1e3:>9.1f}{errors[-1][0]:>+11.1%}{errors[-1][1]:>+9.1%}{found.share:>16.0%}",
            flush=True,
        )
    calibrated, measured = (statistics.median(map(abs, column)) for column in zip(*errors, strict=True))
    print(f"{'median error':<27}{calibrated:>11.1%}{measured:>9.1%}")


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device")
    args = parser.parse_args()
    device = device_at_hand(args.device)
    if args.quick:
        return run(["gpt2"], device)
    run(args.models or list(MODELS), device if str(args.device).endswith(".toml") else calibrate(device.kind)[0])


if __name__ == "__main__":
    main()
