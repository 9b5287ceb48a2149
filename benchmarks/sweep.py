"""Counts, replay and memory against real CPU runs, over whole model zoos.

python -m benchmarks.sweep [--check counts memory] [--source timm torchvision transformers] [--only TEXT] [--log FILE]
"""

import contextlib
import json
import logging
import statistics
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fxcost
from benchmarks import models
from benchmarks.options import parser_of
from tests import oracle

_MOST_OPTIMIZER_PARAMS = 1e8
# MemTracker takes far longer than the real runs, and its time grows with the square of the ops.
_PEER_EVERY, _PEER_MOST_OPS = 3, 400


class WideProducts(TorchDispatchMode):
    """A CPU without bf16 units emulates them a hundred times slower. This gives the same tensors, by way of fp32."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        heavy = op.overloadpacket.__name__ in ("convolution", "convolution_backward", "mm", "addmm", "bmm")
        if not heavy or args[0].dtype != torch.bfloat16:
            return op(*args, **(kwargs or {}))
        wide = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, wide)


def check_counts(model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    report = fxcost.analyze(model, args, kwargs, device="cpu")
    on_gpu = fxcost.analyze(model, args, kwargs, device="h100", autocast=torch.bfloat16)
    ours, real = (
        (report.forward.macs, report.backward.macs + report.recompute.macs),
        oracle.real_macs(model, args, kwargs),
    )
    problems = [f"unknown ops {list(each.unknown_ops)}" for each in (report, on_gpu) if each.unknown_ops]
    if ours != real or (on_gpu.forward.macs, on_gpu.backward.macs + on_gpu.recompute.macs) != real:
        problems.append(f"MACs {ours}, for an H100 {on_gpu.forward.macs, on_gpu.backward.macs}, real {real}")
    buffers = [buffer.clone() for buffer in model.buffers()]
    expected = oracle.gradients(model, model, args, kwargs)
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
    torch.testing.assert_close(oracle.gradients(report.graph_module, model, args, kwargs), expected, equal_nan=True)
    return {"problems": problems}


def tracked_peak(model: Any, args: Any, kwargs: Any) -> int:
    """The peer: torch's MemTracker on fake tensors."""
    import copy

    from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        with FakeCopyMode(mode):
            model, args, kwargs = copy.deepcopy((model, args, kwargs))
        tracker = MemTracker()
        tracker.track_external(model, *oracle.tensors_in((args, kwargs)))
        with tracker:
            oracle.run_backward(model(*args, **kwargs))
    return sum(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())


def check_memory(model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Relative errors of `saved` and `peak`, by variant."""
    errors: dict[str, Any] = {}

    def compare(variant: str, optimizer: bool, autocast: torch.dtype | None) -> Any:
        report = fxcost.analyze(
            model, args, kwargs, device="cpu", optimizer="adamw" if optimizer else None, autocast=autocast
        )
        real = oracle.real_memory(
            model, args, kwargs, torch.optim.AdamW(model.parameters(), 0.0) if optimizer else None, autocast
        )
        errors[variant] = [report.memory.saved / real.saved - 1, report.memory.peak / real.peak - 1]
        return report, real

    report, real = compare("fp32", False, None)
    peer: dict[str, float | None] = {}
    if zlib.crc32(str(report.params).encode()) % _PEER_EVERY == 0 and len(report.ops) <= _PEER_MOST_OPS:
        peer["peer"] = None
        with contextlib.suppress(Exception):
            peer["peer"] = tracked_peak(model, args, kwargs) / real.peak - 1
    with WideProducts():
        compare("bf16 autocast", False, torch.bfloat16)
    with contextlib.suppress(AssertionError, ValueError, AttributeError):  # not every model can checkpoint
        (getattr(model, "gradient_checkpointing_enable", None) or model.set_grad_checkpointing)()
    if report.params < _MOST_OPTIMIZER_PARAMS:
        compare("AdamW and checkpoints", True, None)
    return {"errors": errors, **peer}


def summarise(results: dict[tuple[str, str], dict[str, Any]]) -> None:
    counts = {name: result for (check, name), result in results.items() if check == "counts"}
    for source in sorted({name.partition("/")[0] for name in counts}):
        own = [result for name, result in counts.items() if name.startswith(source)]
        print(f"{source}: {sum(not result['problems'] for result in own)} of {len(own)} exact")
    for (check, name), result in results.items():
        for problem in result.get("problems", ()):
            print(f"  {name} ({check}): {problem}")
    memory = {name: result for (check, name), result in results.items() if check == "memory" and "errors" in result}
    for variant in dict.fromkeys(variant for result in memory.values() for variant in result["errors"]):
        for index, (figure, bound) in enumerate((("saved", 0.01), ("peak", 0.03))):
            errors = {
                name: each["errors"][variant][index] for name, each in memory.items() if variant in each["errors"]
            }
            _spread(f"{variant}, {figure}", errors, bound)
    if peers := {name: each["peer"] for name, each in memory.items() if each.get("peer") is not None}:
        failed = sum("peer" in each for each in memory.values()) - len(peers)
        _spread(f"MemTracker, fp32, peak (failed on {failed} more)", peers, 0.03)


def _spread(label: str, errors: dict[str, float], bound: float) -> None:
    sizes = [abs(error) for error in errors.values()]
    worst = sorted(errors, key=lambda name: -abs(errors[name]))[:3]
    print(
        f"{label}: {sum(size <= bound for size in sizes)} of {len(sizes)} within {bound:.0%}, "
        f"median {statistics.median(sizes):.2%}, worst " + ", ".join(f"{name} {errors[name]:+.1%}" for name in worst)
    )


def main() -> None:
    checks = {"counts": check_counts, "memory": check_memory}
    sources = ["transformers", "timm", "torchvision"]
    parser = parser_of(__doc__)
    parser.add_argument("--check", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--source", nargs="+", choices=sources, default=sources)
    parser.add_argument("--only", nargs="+", default=[""], help="only models whose name holds one of these")
    parser.add_argument("--log", type=Path, help="append each result here, and skip those that it holds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)  # the gradients of untrained deep models underflow, which is slow
    logging.disable(logging.ERROR)  # fake tensors log each failure of the peer
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {(row["check"], row["model"]): row for row in map(json.loads, lines)}
    chosen = {
        name: build
        for name, build in models.catalogue(options.source).items()
        if any(part in name for part in options.only)
    }
    for name, build in track(list(chosen.items())[: 1 if options.quick else None], "Sweeping"):
        example = None
        for check in (check for check in checks if check in options.check and (check, name) not in results):
            try:
                torch.manual_seed(0)
                example = example or build()
                result = checks[check](*example)
            except Exception as error:
                result = {"problems": [f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"]}
            results[check, name] = result
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps({"check": check, "model": name, **result}), file=log)
    summarise(results)


if __name__ == "__main__":
    main()
