"""Real steps of a GPT with a large vocabulary, on two CPU processes of one thread each.

python -m benchmarks.pipeline_step [--rounds N]

It needs two idle cores. The contenders take turns. A time is the median over the rounds, and a ratio is the median of
those within each round, since shared cores change their pace. All run 1F1B with eight micro-batches and step SGD, but
for the free plan, whose schedule is searched too.
"""

import copy
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import fxcost
from benchmarks.options import parser_of
from fxcost.passes import MeasureHotOps
from fxcost.runtime.processes.launch import run_locally

VOCABULARY, WIDTH, LAYERS, LENGTH, MICROBATCHES = 16_384, 256, 8, 256, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def build() -> tuple[nn.Sequential, torch.Tensor]:
    torch.manual_seed(0)
    layers = [nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(LAYERS))]
    model = nn.Sequential(*layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
    return model, torch.randint(VOCABULARY, (MICROBATCHES, LENGTH))


def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_plans(folder: str) -> dict[str, fxcost.Plan]:
    model, ids = build()
    options = {
        "device": "cpu",
        "optimizer": "sgd",
        "loss_fn": loss_fn,
        "measurements": os.path.join(folder, "ops.json"),
    }
    graph = fxcost.analyze(model, ids[:1], target=ids[:1], **options | {"measurements": None}).graph_module
    MeasureHotOps("cpu", share=1, measurements=options["measurements"])(graph)
    options |= {"ranks": 2, "target": ids, "microbatches": MICROBATCHES}
    splits = {"equal blocks": "blocks", "planned cuts": "auto", "whole blocks": "whole-blocks"}
    plans = {name: fxcost.plan(model, ids, **options, schedule="1f1b", split=split) for name, split in splits.items()}
    return plans | {"free plan": fxcost.plan(model, ids, **options)}


def by_hand(model: nn.Sequential, ids: torch.Tensor, cut: int) -> tuple[Callable[[], object], nn.Module]:
    first = dist.get_rank() == 0
    part = model[:cut] if first else model[cut:]
    schedule = Schedule1F1B(PipelineStage(part, dist.get_rank(), 2, torch.device("cpu")), MICROBATCHES, loss_fn)
    return (lambda: schedule.step(ids)) if first else (lambda: schedule.step(target=ids, return_outputs=False)), part


def one_rank(folder: str, names: list[str], rounds: int) -> dict[str, list[float]]:
    model, ids = build()
    plans = {name: fxcost.load(os.path.join(folder, f"{name}.json")) for name in names}
    contenders = {"by hand": by_hand(copy.deepcopy(model), ids, int(plans["whole blocks"].stages[1].cut))}
    for name, plan in plans.items():
        pipe = plan.pipeline(copy.deepcopy(model), loss_fn=loss_fn)
        contenders[name] = (lambda pipe=pipe: pipe.step(ids, target=ids)), pipe
    times: dict[str, list[float]] = {name: [] for name in contenders}
    optimizers = {name: torch.optim.SGD(owner.parameters(), 1e-3) for name, (_, owner) in contenders.items()}
    for _ in range(rounds + 1):
        for name, (step, _) in contenders.items():
            optimizer = optimizers[name]
            dist.barrier()
            start = time.perf_counter()
            step()
            optimizer.step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            optimizer.zero_grad()
    return {name: each[1:] for name, each in times.items()}


def slowdown() -> float:
    """How much longer a rank takes for the same work while the other works too. Virtual cores may share a real one."""
    model, ids = build()
    times: dict[bool, list[float]] = {False: [], True: []}
    for together in (False, True) * 8:
        dist.barrier()
        start = time.perf_counter()
        if together or dist.get_rank() == 0:
            loss_fn(model(ids[:1]), ids[:1]).backward()
        times[together].append(time.perf_counter() - start)
    return statistics.median(times[True]) / statistics.median(times[False])


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rounds = 1 if args.quick else args.rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        plans = make_plans(folder)
        for name, plan in plans.items():
            plan.save(os.path.join(folder, f"{name}.json"))
        times = run_locally(one_rank, 2, folder, list(plans), rounds)[0]
        shared = None if args.quick else run_locally(slowdown, 2)[0]
    real = {name: statistics.median(each) for name, each in times.items()}

    def ratio(name: str, other: str) -> float:
        return statistics.median(map(operator.truediv, times[name], times[other]))

    print(f"{'':<14}{'measured':>10}{'predicted':>11}{'error':>8}{'against equal blocks':>22}")
    for name, plan in plans.items():
        print(
            f"{name:<14}{real[name]:>9.3f}s{plan.step_time:>10.3f}s{plan.step_time / real[name] - 1:>+8.1%}"
            f"{ratio('equal blocks', name):>21.2f}x  {plan.schedule}: {[stage.cut for stage in plan.stages[1:]]}"
        )
    ours = ratio("whole blocks", "by hand")
    print(f"Hand-written stages at the whole-block cut: {real['by hand']:.3f}s. Ours take {ours:.3f} times as long.")
    if shared:
        print(f"A rank's work takes {shared:.2f} times as long while the other works too. Predictions assume 1.")


if __name__ == "__main__":
    main()
