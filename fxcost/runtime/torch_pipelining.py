"""The one home of our use of torch.distributed.pipelining, private parts included.

torch's runtime walks the planned list of actions, and its stages run forward and backward. Our stage
takes over the message buffers. torch keeps one for every micro-batch in each direction for the whole
step, which for a large model outweighs the activations, and in 2.11 it sends only tensors that
have a gradient. Here a buffer lives from its receive to its last use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _Action, _PipelineScheduleRuntime

from fxcost.errors import FxcostError
from fxcost.planner.events import Events
from fxcost.stages.dataflow import Crossing, StageContents, wire_blank
from fxcost.stages.deferral import Deferral

Tensors = Sequence[torch.Tensor]
Compute = Callable[[int, Tensors], tuple[torch.Tensor, ...]]  # from a micro-batch's number and what was received


class Stage(PipelineStage):
    def __init__(
        self,
        module: torch.nn.Module,
        contents: StageContents,
        index: int,
        homes: Sequence[int],
        device: torch.device,
        group: dist.ProcessGroup | None,
        deferral: Deferral,
    ) -> None:
        """`homes` is the global rank of each stage. Static, empty examples keep torch from inferring or allocating."""
        examples = tuple(torch.empty(0) for _ in contents.received)
        super().__init__(module, index, len(homes), device, examples, (), group=group, dw_builder=deferral.take)
        self._runtime_validate = False
        self.contents, self._homes, self._deferral = contents, homes, deferral
        self.compute: Compute | None = None
        self._microbatch = 0
        self._inbox: dict[tuple[str, int], tuple[list[torch.Tensor], list[Any]]] = {}
        self._outbox: dict[tuple[str, int], list[Any]] = {}

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._microbatch = fwd_chunk_id
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if not self.has_backward and (self.is_last or self._homes[self.stage_index + 1] == dist.get_rank()):
            del self.fwd_cache[fwd_chunk_id]
        return output

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        assert self.compute is not None
        return self.compute(self._microbatch, args)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        self._delivered("F", bwd_chunk_id)
        self._deferral.active = not full_backward
        super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive("F", fwd_chunk_id, self.contents.received, self.stage_index - 1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._receive(
            "B", bwd_chunk_id, [each for each in self.contents.sent if each.grad], self.stage_index + 1
        )

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        outputs = self.fwd_cache[fwd_chunk_id][0]
        if not self.has_backward:
            del self.fwd_cache[fwd_chunk_id]
            self._delivered("F", fwd_chunk_id - 1)
        return self._send("F", fwd_chunk_id, outputs, self.stage_index + 1)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        self._delivered("B", bwd_chunk_id - 1)
        return self._send("B", bwd_chunk_id, self.get_local_bwd_output(bwd_chunk_id), self.stage_index - 1)

    def get_local_bwd_output(self, mb_index: int) -> tuple[torch.Tensor, ...]:
        grads = zip(self.contents.received, self.bwd_cache.pop(mb_index), strict=True)
        return tuple(
            wire_blank(value, self.device).zero_() if grad is None else grad.to_dense().contiguous()
            for (value, expected), grad in grads
            if expected
        )

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        self._inbox["F", mb_index] = [output.detach() for output in prev_stage_outputs], []

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._inbox["B", mb_index] = list(next_stage_bwd_outputs), []

    def drain(self) -> None:
        """Wait for the last sends, and let go of the step's tensors."""
        for key in list(self._outbox):
            self._delivered(*key)
        self.compute = None
        self.bwd_cache.clear()

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[torch.Tensor, ...]:
        pairs = zip(self._arrived("F", fwd_chunk_id), self.contents.received, strict=True)
        return tuple(tensor.requires_grad_(each.grad) for tensor, each in pairs)

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> tuple[torch.Tensor | None, ...]:
        grads = iter(self._arrived("B", bwd_chunk_id))
        return tuple(next(grads) if each.grad else None for each in self.contents.sent)

    def _validate_fwd_outputs(self, outputs: Any) -> None:
        """torch 2.11 would compare them with the empty examples."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.11 would greet a neighbour on the same rank, which gloo refuses. Our messages need no greeting."""
        return []

    def _receive(self, kind: str, microbatch: int, values: Sequence[Crossing], peer: int) -> list[dist.P2POp]:
        buffers = [wire_blank(value, self.device) for value, _ in values]
        works = [dist.irecv(buffer, self._homes[peer], self.group) for buffer in buffers if buffer.numel()]
        self._inbox[kind, microbatch] = buffers, works
        return []

    def _send(self, kind: str, microbatch: int, tensors: Tensors, peer: int) -> list[dist.P2POp]:
        home = self._homes[peer]
        self._outbox[kind, microbatch] = [dist.isend(t.detach(), home, self.group) for t in tensors if t.numel()]
        return []

    def _arrived(self, kind: str, microbatch: int) -> list[torch.Tensor]:
        buffers, works = self._inbox.pop((kind, microbatch))
        for work in works:
            work.wait()
        return buffers

    def _delivered(self, kind: str, microbatch: int) -> None:
        for work in self._outbox.pop((kind, microbatch), ()):
            work.wait()


class Schedule:
    """One rank's part of a step. Gradients are never scaled: the loss already is."""

    def __init__(self, stages: list[Stage], events: Events, rank: int, backward: bool) -> None:
        self._stages, self._microbatches = stages, events.microbatches
        loss = (lambda outputs, _: outputs[0]) if backward else None
        self._runtime = _PipelineScheduleRuntime(list(stages), events.microbatches, loss_fn=loss, scale_grads=False)
        holders: list[Any] = [self._runtime, *stages]
        for holder in holders:
            holder.stage_index_to_group_rank = dict(enumerate(events.placement.tolist()))
        program = [step for step in events.program(rank) if backward or step[1].endswith("F")]
        actions: Any = [_Action.from_str(f"{stage}{verb}{microbatch}") for stage, verb, microbatch in program]
        self._runtime.pipeline_order_with_comms = {rank: actions}

    def run(self, compute: Sequence[Compute]) -> None:
        """`compute` has an entry for each of this rank's stages."""
        for stage, function in zip(self._stages, compute, strict=True):
            stage.compute = function
        try:
            self._runtime.step(target=torch.empty(self._microbatches, 0), return_outputs=False)
        except RuntimeError as error:  # torch wraps what a stage raises
            if isinstance(error.__cause__, FxcostError):
                raise error.__cause__ from None
            raise
        for stage in self._stages:
            stage.drain()
