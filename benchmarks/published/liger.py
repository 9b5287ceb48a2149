"""Plain-torch layers of language models, timed and weighed as Liger-Kernel's baselines (LinkedIn)."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.published.rows import (
    MemoryRow,
    Row,
    TracedStep,
    addition,
    analyze,
    cached,
    read_table,
    sample_of,
    traced_step,
)
from fxcost.costs.counts.backward import seeds_of
from fxcost.costs.counts.counting import Counted
from fxcost.costs.memory.liveness import Liveness
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.device import Device
from fxcost.ir import annotations
from fxcost.ir.specs import OpCall, TensorSpec

_WEIGHT = 2.0
_FAMILIES = {"fused_linear_cross_entropy": "cross_entropy", "fused_add_rms_norm": "rms_norm"}
_FAMILIES |= {"megatron_rms_norm": "layer_norm"} | dict.fromkeys(("geglu", "tiled_geglu", "tiled_swiglu"), "swiglu")


class Case(nn.Module):
    """A function whose inputs are held as parameters, so that they keep a gradient as the benchmark's do."""

    def __init__(
        self, function: Callable[..., Any], inputs: list[Tensor], weights: list[Tensor], *data: Tensor
    ) -> None:
        super().__init__()
        self.function, self.data = function, data
        self.inputs, self.weights = nn.ParameterList(inputs), nn.ParameterList(weights)
        self.unused_bytes = 0  # of other tensors that the benchmark keeps alive
        self.clears_input_gradients = True  # between timed calls; never between weighed ones
        self.loss: Callable[[Tensor, None], Tensor] | None = None
        self.draws_gradient = False
        self.retains_graph = True

    def forward(self, *data: Tensor) -> Any:
        return self.function(*self.inputs, *self.weights, *data)


class _RetainingGraph(Liveness):
    """Backward with `retain_graph=True`, which frees nothing that forward saved."""

    def backward(self) -> None:
        for saved in self._kept.values():
            for live in saved.values():
                self.ledger.hold(live)
        super().backward()


class Costed(NamedTuple):
    step: TracedStep
    forward_peak: int
    peak: int


def rows(folder: Path, cache: Path | None) -> Iterator[Row]:
    for row, device, costed in _costed(folder, cache, "ms"):
        step, mode = costed.step, row["mode"]
        backward = [*step.backward, *step.accumulation]
        directions = {"forward": [step.forward], "backward": [backward], "full": [step.forward, backward]}[mode]
        sample = sample_of(directions, device, float(row["median"]) / 1e3, _WEIGHT, training=mode != "forward")
        name = f"{row['op']} {mode} {device.name} {row['shape']}"
        yield Row("liger", device, _FAMILIES.get(row["op"], row["op"]), name, sample)


def memory_rows(folder: Path, cache: Path | None) -> Iterator[MemoryRow]:
    for row, device, costed in _costed(folder, cache, "MiB"):
        ours = costed.forward_peak if row["mode"] == "forward" else costed.peak
        name = f"{row['mode']} {device.name} {row['shape']}"
        yield MemoryRow("liger", row["op"], name, float(row["median"]) * 2**20, ours)


def cublas_workspace(device: Device) -> int:
    """What torch's allocator hands to cuBLAS, for forward's thread and for backward's. It is in a device's overhead."""
    return 2 * (32 * 2**20 if device.capability == (9, 0) else 8 * 2**20 + 2**17)


def _costed(folder: Path, cache: Path | None, unit: str) -> Iterator[tuple[dict[str, str], Device, Costed]]:
    for row in read_table(folder / "liger-eager-ops.csv"):
        if row["unit"] == unit:
            device, shape = resolve_device(row["gpu"]), dict(pair.split("=") for pair in row["shape"].split())
            name = "-".join(["liger", row["op"], device.name, *(shape[key] for key in sorted(shape))])
            yield row, device, cached(cache, name, functools.partial(_cost, row["op"], shape, device))


def _cost(op: str, shape: dict[str, str], device: Device) -> Costed:
    case = _case(op, {key: int(value) for key, value in shape.items() if value.isdigit()}, shape)
    report = analyze(case, case.data, device=device, optimizer=None, loss_fn=case.loss)
    step = traced_step(report, device)
    summed = [*case.weights, *([] if case.clears_input_gradients else case.inputs)]
    step = step._replace(accumulation=[addition(TensorSpec.of(each)) for each in summed])
    tape = annotations.peek(report.graph_module, "CountFlops").tape
    if case.draws_gradient:
        spec = tape.outputs[0].spec
        draw = (Counted(OpCall(torch.ops.aten.randn_like.default, (), (), (spec,)), None),)
        step = step._replace(backward=[draw, *step.backward])

    def liveness(grads_exist: bool) -> Liveness:
        kind = _RetainingGraph if case.retains_graph else Liveness
        return kind(tape, tape.steps, tape.inputs, tape.outputs, seeds_of(tape), eager=True, grads_exist=grads_exist)

    forward = liveness(grads_exist=False)
    forward.forward()
    others = case.unused_bytes + (cublas_workspace(device) if report.forward.macs else 0)
    return Costed(step, forward.ledger.peak + others, liveness(grads_exist=True).run().ledger.peak + others)


def _case(op: str, size: dict[str, int], shape: dict[str, str]) -> Case:
    def tensor(*sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(sizes, dtype=dtype or getattr(torch, shape.get("dtype", "float32")), device="meta")

    if op == "cross_entropy":
        tokens = size["B"] * size["T"]
        case = Case(F.cross_entropy, [tensor(tokens, size["V"])], [], tensor(tokens, dtype=torch.int64))
        case.clears_input_gradients = case.retains_graph = False
    elif op == "fused_linear_cross_entropy":
        x, weight = tensor(size["BT"], size["H"]), tensor(size["V"], size["H"])
        case = Case(_linear_loss, [x], [weight], tensor(size["BT"], dtype=torch.int64))
        case.unused_bytes, case.retains_graph = weight.nbytes, False
    elif op == "embedding":
        table = tensor(size["V"], size["D"])
        case = Case(
            lambda table, ids: F.embedding(ids, table), [], [table], tensor(size["B"], size["T"], dtype=torch.int64)
        )
        case.unused_bytes, case.draws_gradient = table.nbytes, True
    elif op == "layer_norm":
        vectors = [tensor(size["N"]), tensor(size["N"])]
        case = Case(lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine), [tensor(size["M"], size["N"])], vectors)
    elif op == "rms_norm":
        case = Case(_llama_norm, [tensor(size["M"], size["H"])], [tensor(size["H"], dtype=torch.float32)])
        case.unused_bytes = case.inputs[0].nbytes  # the gradient is given in 16 bits, and widened
    elif op == "fused_add_rms_norm":
        case = Case(_add_and_norm, [tensor(size["M"], size["H"]) for _ in range(2)], [tensor(size["H"])])
        case.retains_graph = False
    elif op == "megatron_rms_norm":
        x, weight = tensor(size["S"], size["B"], size["H"]).bfloat16(), tensor(size["H"]).bfloat16()
        case = Case(_fused_norm, [x], [weight])
        case.clears_input_gradients = case.retains_graph = False
        case.loss = lambda output, _: output.sum()
    elif op.endswith("glu"):
        hidden, inner = size["hidden_size"], size["intermediate_size"]
        gate = F.silu if shape["hidden_act"] == "silu" else functools.partial(F.gelu, approximate="tanh")
        weights = [tensor(inner, hidden), tensor(inner, hidden), tensor(hidden, inner)]
        case = Case(functools.partial(_mlp, gate), [tensor(size.get("B") or size["bsz"], size["T"], hidden)], weights)
        case.draws_gradient = True
    elif op == "fused_moe":
        tokens, experts, hidden, inner = size["T"], size["E"], size["H"], size["intermediate_dim"]
        weights = [tensor(experts, 2 * inner, hidden), tensor(experts, hidden, inner)]
        routes = torch.arange(tokens * size["K"]).remainder(experts).view(tokens, -1)  # as even as random ones
        case = Case(_experts, [tensor(tokens, hidden), tensor(*routes.shape)], weights, routes)
        case.unused_bytes = sum(each.nbytes for each in weights)  # they are scaled copies of the leaves
    else:
        raise SystemExit(f"liger-eager-ops.csv has the op {op}, which this benchmark cannot build.")
    return case


def _linear_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def _llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * wide.to(x.dtype)


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _llama_norm(total, weight), total


def _fused_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight)


def _mlp(activation: Callable[[Tensor], Tensor], x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(activation(F.linear(x, gate)) * F.linear(x, up), down)


def _experts(x: Tensor, shares: Tensor, first: Tensor, second: Tensor, routes: Tensor) -> Tensor:
    """Each expert finds its tokens, as in transformers. Indexing by a tensor's value makes the host wait."""
    result = torch.zeros_like(x)
    chosen = F.one_hot(routes, len(first)).permute(2, 1, 0)
    for found in chosen.sum((1, 2)).nonzero():
        expert = found[0]
        slots, tokens = torch.where(chosen[expert])
        gate, up = F.linear(x[tokens], first[expert]).chunk(2, -1)
        output = F.linear(F.silu(gate) * up, second[expert])
        result.index_add_(0, tokens, output * shares[tokens, slots, None])
    return result
