"""Real steps of an expert-parallel plan, beside transformers' own and one written by hand.

python -m benchmarks.expert_step [--rounds N]

It needs two idle cores. The one by hand keeps half of each stack of a Mixtral, exchanges rows by all-to-all, runs
grouped products on them, and sums the other gradients under DDP. The ways take turns. A ratio is the rounds' median.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers.distributed import DistributedConfig

import fxcost
from benchmarks.options import parser_of
from fxcost.runtime.processes.launch import run_locally

EXPERTS, PROCESSES = 8, 2
RATE = 1e-3
WARM_UP = 2  # rounds

Step = Callable[[], None]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, got: list[int], sent: list[int]) -> Tensor:
        ctx.back = sent, got
        arrived = rows.new_empty(sum(got), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), got, sent)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(grad, *ctx.back), None, None


class HandSplit(nn.Module):
    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.gate_up, self.down = (
            nn.Parameter(stack.detach().chunk(PROCESSES)[dist.get_rank()].clone())
            for stack in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, x: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        order = choices.flatten().argsort()
        counts = choices.flatten().bincount(minlength=EXPERTS)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, got = (each.view(PROCESSES, -1).sum(1).tolist() for each in (counts, arriving))
        rows = Exchange.apply(x[order // choices.shape[1]], got, sent)
        by_expert = (torch.arange(EXPERTS) % len(self.down)).repeat_interleave(arriving).argsort()
        ends = arriving.view(PROCESSES, -1).sum(0).cumsum(0).int()
        gate, up = torch._grouped_mm(rows[by_expert], self.gate_up.mT, ends).chunk(2, -1)
        results = torch._grouped_mm(nn.functional.silu(gate) * up, self.down.mT, ends)[by_expert.argsort()]
        results = Exchange.apply(results, sent, got)
        return (results[order.argsort()].view(*gates.shape, -1) * gates.unsqueeze(-1)).sum(1)


def by_hand(model: nn.Module, ids: Tensor) -> Step:
    for layer in model.model.layers:
        layer.mlp.experts = HandSplit(layer.mlp.experts)
    own = [name for name, _ in model.named_parameters() if ".experts." in name]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
    replicated, share = nn.parallel.DistributedDataParallel(model), ids.chunk(PROCESSES)[dist.get_rank()]
    experts, dense = ([each for name, each in model.named_parameters() if (name in own) == is_own] for is_own in (1, 0))
    groups = [{"params": dense}, {"params": experts, "lr": RATE / PROCESSES}]  # DDP averages, and all-to-all sums
    return with_sgd(groups, lambda: replicated(input_ids=share, labels=share).loss.backward())


def by_transformers(model: nn.Module, ids: Tensor) -> Step:
    """It always shards the dense weights."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(PROCESSES))  # as torchrun would
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        model.save_pretrained(folders[0])
        dist.barrier()
        config = DistributedConfig(fsdp_size=PROCESSES, ep_size=PROCESSES)
        split = type(model).from_pretrained(folders[0], distributed_config=config).train()
        dist.barrier()
    share = ids.chunk(PROCESSES)[dist.get_rank()]
    return with_sgd(split.parameters(), lambda: split(input_ids=share, labels=share).loss.backward())


def by_fxcost(model: nn.Module, ids: Tensor, shard: str) -> Step:
    inputs = {"input_ids": ids, "labels": ids}
    mesh = {"ranks": 1, "data_parallel": PROCESSES, "expert_parallel": PROCESSES, "microbatches": 1, "shard": shard}
    pipe = fxcost.plan(model, kwargs=inputs, device="cpu", recompute="none", optimizer="sgd", **mesh).pipeline(model)
    return with_sgd(pipe.parameters(), lambda: pipe.step(kwargs=inputs))


def with_sgd(parameters: Iterable[Any], backward: Callable[[], object]) -> Step:
    optimizer = torch.optim.SGD(parameters, RATE)

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mixtral() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=EXPERTS, use_cache=False)
    return transformers.MixtralForCausalLM(config), torch.randint(1024, (4, 256))


def one_rank(rounds: int) -> dict[str, Tensor]:
    """For each way and round, the seconds on the clock, and those of all processes' threads on a core."""
    steps = {
        "plain": by_fxcost(*mixtral(), "none"),
        "by hand": by_hand(*mixtral()),
        "sharded": by_fxcost(*mixtral(), "full"),
        "transformers": by_transformers(*mixtral()),
    }
    times = {name: torch.zeros(rounds + WARM_UP, 2, dtype=torch.float64) for name in steps}
    for at in range(rounds + WARM_UP):
        for name in reversed(steps) if at % 2 else steps:
            dist.barrier()
            clock, core = time.perf_counter(), time.process_time()
            steps[name]()
            dist.barrier()
            times[name][at] = torch.tensor([(time.perf_counter() - clock) / PROCESSES, time.process_time() - core])
    for own in times.values():
        dist.all_reduce(own)
    return {name: own[WARM_UP:] for name, own in times.items()}


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    times = run_locally(one_rank, PROCESSES, 1 if args.quick else args.rounds)[0]
    for ours, theirs in (("sharded", "transformers"), ("plain", "by hand")):
        clock, core = (times[ours] / times[theirs]).quantile(0.5, 0)
        print(
            f"{ours:8}{times[ours][:, 0].median():.3f} s   {theirs:13}{times[theirs][:, 0].median():.3f} s   "
            f"{clock:.2f}×, and {core:.2f}× in CPU time"
        )


if __name__ == "__main__":
    main()
