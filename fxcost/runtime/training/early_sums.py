"""Summing the gradients of plain replicas while the last backward still runs."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fxcost.records.plan import PlanRecord
from fxcost.runtime.training.wide_sums import zero_gradient
from fxcost.runtime.weights.state import HeldTensor
from fxcost.torch_compat.pipelining import Around, WeightGradients

# DDP's buckets have 1 to 25 MiB. Filling one makes a copy that no plan counts, so it stays small beside the weights.
_LARGEST_BUCKET = 4 * 2**20
_WEIGHTS_PER_BUCKET = 16


class EarlyGradient(NamedTuple):
    """The gradient of a parameter that one stage alone reads, so that its sum can start before the step ends."""

    held: HeldTensor
    stage: int
    leaf: torch.Tensor  # that autograd gives it to
    total: Callable[[], torch.Tensor | None]  # of the micro-batches so far, dense and contiguous
    start: Callable[[], torch.Tensor]  # makes that total zeros
    replace: Callable[[torch.Tensor], None]  # gives that total another place


class EarlySums:
    """Of one step. All replicas start the sums in one order, that of backward, each as soon as its gradient is whole.

    Under a split backward, a stage's sums start when its last weight gradients are done. Small gradients wait for each
    other, and become views of one bucket. `weight_bytes` is the size of this rank's weights, as all replicas know it.
    """

    def __init__(self, gradients: Sequence[EarlyGradient], microbatches: int, weight_bytes: int) -> None:
        self.numbers = {each.held.number for each in gradients}
        self.missing: set[int] = set()  # those of which this replica had none
        self._queue = collections.deque(sorted(gradients, key=lambda each: (-each.stage, -each.held.number)))
        self._left = {each.stage: microbatches for each in gradients}
        self._whole: set[int] = set()
        self._pending: list[dist.Work] = []
        self._bucket_bytes = min(_LARGEST_BUCKET, weight_bytes // _WEIGHTS_PER_BUCKET)
        self._buckets: dict[Hashable, _Bucket] = {}  # by their processes and dtype

    @contextlib.contextmanager
    def running(self) -> Iterator[Mapping[int, Around]]:
        yield {stage: functools.partial(self._action, stage) for stage in self._left}
        self._start(list(self._queue))
        while self._pending:
            self._pending.pop().wait()

    @contextlib.contextmanager
    def _action(self, stage: int, kind: str, _: WeightGradients) -> Iterator[None]:
        if kind in "BW":
            self._left[stage] -= 1
        own = [each for each in self._queue if each.stage == stage] if kind in "BW" and not self._left[stage] else []
        with contextlib.ExitStack() as hooks:
            for each in own if kind == "B" else ():
                start = functools.partial(self._start, [each])
                hooks.enter_context(each.leaf.register_post_accumulate_grad_hook(start))
            yield
        self._start(own)

    def _start(self, whole: Sequence[EarlyGradient], _leaf: object = None) -> None:
        self._whole.update(each.held.number for each in whole)
        while self._queue and self._queue[0].held.number in self._whole:
            each = self._queue.popleft()
            if (total := each.total()) is None:
                self.missing.add(each.held.number)
                total = each.start()
            self._add(each, total)
            if not self._queue or self._queue[0].stage != each.stage:
                for key in list(self._buckets):
                    self._pending.append(self._buckets.pop(key).start())

    def _add(self, gradient: EarlyGradient, total: torch.Tensor) -> None:
        peers = gradient.held.contributors
        if 2 * total.nbytes > self._bucket_bytes:
            self._pending.append(dist.all_reduce(total, group=peers.group, async_op=True))
            return
        key = peers.ranks, total.dtype, total.device
        if key in self._buckets and self._buckets[key].nbytes + total.nbytes > self._bucket_bytes:
            self._pending.append(self._buckets.pop(key).start())
        self._buckets.setdefault(key, _Bucket(peers.group)).add(gradient, total)


class _Bucket:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.nbytes = 0
        self._group = group
        self._members: list[tuple[EarlyGradient, torch.Tensor]] = []

    def add(self, gradient: EarlyGradient, total: torch.Tensor) -> None:
        self._members.append((gradient, total))
        self.nbytes += total.nbytes

    def start(self) -> dist.Work:
        flat = torch.cat([total.view(-1) for _, total in self._members])
        places = flat.split([total.numel() for _, total in self._members])
        for (gradient, total), place in zip(self._members, places, strict=True):
            gradient.replace(place.view(total.shape).detach())
        work: dist.Work = dist.all_reduce(flat, group=self._group, async_op=True)
        return work


def sole_stages(plan: PlanRecord, held: Sequence[HeldTensor]) -> dict[str, int]:
    """The stage of each tensor whose sum can start early. A tie between stages waits for the step's end."""
    if plan.layout.dense_mesh.replicas == 1 or plan.layout.sharding.divides:
        return {}
    states, found = [set(stage.state) for stage in plan.stages], {}
    for each in held:
        stages = [index for index, names in enumerate(states) if not names.isdisjoint(each.names)]
        if len(stages) == 1 and each.tensor.is_contiguous() and len(each.contributors.ranks) > 1:
            found[each.names[0]] = stages[0]
    return found


def of_parameter(held: HeldTensor, stage: int, is_wide: bool) -> EarlyGradient:
    """Where the total is the `.grad` of the held tensor."""
    tensor = held.tensor

    def total() -> torch.Tensor | None:
        if tensor.grad is not None:
            tensor.grad = tensor.grad.to_dense().contiguous()
        return tensor.grad

    def start() -> torch.Tensor:
        tensor.grad = zero_gradient(tensor, is_wide)
        return tensor.grad

    return EarlyGradient(held, stage, tensor, total, start, functools.partial(setattr, tensor, "grad"))
