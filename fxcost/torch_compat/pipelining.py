"""The one home of our use of torch.distributed.pipelining, private parts included.

torch's runtime walks the planned actions. Its stages call the module, run backward, and
make, post and check the messages. `Stage` adds these things:

- a message lives from its receive to its last use, where the runtime would hold it until the step ends;
- messages travel as bytes, since NCCL lacks dtypes such as int16;
- each micro-batch may have a graph and messages of its own;
- after an error it goes on sending, zeros, so that no other rank is left waiting;
- each action runs inside a context, in which the replicas of a stage exchange weights and gradients.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, _utils, schedules
from torch.distributed.pipelining import stage as stages

Tensors = tuple[torch.Tensor, ...]
Graph = Callable[..., Tensors]
_HAS_STAGE_META = hasattr(stages, "_StageMeta")  # torch 2.11 describes a message by an example tensor instead
MESSAGE_MISMATCH = getattr(_utils, "PipeliningMetadataError" if _HAS_STAGE_META else "PipeliningShapeError")


class Message(NamedTuple):
    """A contiguous tensor that passes between two stages."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    grad: bool  # whether a gradient comes back for it
    device: torch.device | None = None  # where the graphs have it, if that is not where messages travel

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(max(size, 1) for size in self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def zeros(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=device)


class WeightGradients(Protocol):
    """Those that a graph's backward puts off while `active` is set. `take` returns the function that forms them."""

    active: bool

    def put_off(self, work: Callable[[], None]) -> None: ...

    def take(self) -> Callable[[], None]: ...

    def backward(self, outputs: Tensors, received: Tensors) -> contextlib.ExitStack: ...


Around = Callable[[str, WeightGradients], contextlib.AbstractContextManager[None]]  # from the kind of an action


class Task(NamedTuple):
    """One stage's work on one micro-batch. In training, the last stage's graph returns the loss alone."""

    graph: Graph | None  # from what is received to what is sent; None where only other replicas have work
    received: tuple[Message, ...]
    sent: tuple[Message, ...]
    deferral: WeightGradients
    activate: Callable[[], None] = lambda: None  # before each of its actions, since other tasks may share its module


class Failure(NamedTuple):
    error: BaseException
    stage: int
    kind: str  # of the action: F, B, I or W
    microbatch: int


_told = contextvars.ContextVar[Callable[[Failure], None] | None]("told", default=None)


@contextlib.contextmanager
def on_failure(tell: Callable[[Failure], None]) -> Iterator[None]:
    """Meanwhile, a stage that raises calls `tell` at once, before it exchanges anything more."""
    token = _told.set(tell)
    try:
        yield
    finally:
        _told.reset(token)


class _StageModule(torch.nn.Module):
    """What a stage calls for each micro-batch."""

    def forward(self, *received: torch.Tensor, graph: Graph) -> Tensors:
        return graph(*received)


class _Buffers(dict[int, tuple[Any, ...]]):
    """torch's table of receive buffers by micro-batch, filled when torch first looks one up."""

    def __init__(self, messages: Sequence[Sequence[Message]], source: int, device: torch.device | None) -> None:
        """There is no `device` where the source is on this rank, and hands its own tensors over."""
        self._messages, self._source, self._device = messages, source, device

    def __missing__(self, microbatch: int) -> tuple[object, ...]:
        self[microbatch] = tuple(map(self._entry, self._messages[microbatch]))
        return self[microbatch]

    def _entry(self, message: Message) -> Any:
        buffer: Any = None
        if self._device is not None:
            buffer = torch.empty(message.shape, dtype=message.dtype, device=self._device, requires_grad=message.grad)
        described = _described((message,)) if _HAS_STAGE_META else ()
        return stages._RecvInfo("message", self._source, buffer, *described)


class Stage(PipelineStage):
    """It serves one step, and making it sends nothing. `placement` is the rank, in `group`, of each stage."""

    def __init__(
        self,
        around: Around | None,
        tasks: Sequence[Task],
        index: int,
        placement: Sequence[int],
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(_StageModule(), index, len(placement), device, group=group)
        self._around: Around = around or (lambda *_: contextlib.nullcontext())
        self.failure: Failure | None = None
        self._tasks, self.chunks, self._runtime_validate = tasks, len(tasks), True
        self._sending: dict[tuple[str, int], list[dist.Work]] = {}
        self._sends_forward = not self.is_last and placement[index + 1] != placement[index]
        self._sends_backward = not self.is_first and placement[index - 1] != placement[index]
        received, returning = [task.received for task in tasks], [_gradients(task.sent) for task in tasks]
        self.args_recv_info = _Buffers(received, index - 1, device if self._sends_backward else None)
        self.grad_recv_info = _Buffers(returning, index + 1, device if self._sends_forward else None)

    def forward_one_chunk(self, fwd_chunk_id: int, args: Any, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        task = self._tasks[fwd_chunk_id]
        with self._around("F", task.deferral):
            if self.failure is None and task.graph:
                task.activate()
                self._expect(task.received, task.sent)
                graph = functools.partial(_over_the_wire, task, None if self.is_last else self.device)
                try:
                    super().forward_one_chunk(fwd_chunk_id, (), {"graph": graph}, *rest, **options)
                except Exception as error:
                    self._fail(error, "F", fwd_chunk_id)
        if self.failure is not None or not task.graph:
            zeros = (torch.zeros(()),) if self.is_last else tuple(each.zeros(self.device) for each in task.sent)
            self.fwd_cache[fwd_chunk_id] = zeros, []
        self.args_recv_info.pop(fwd_chunk_id, None)
        needed_later = self.has_backward or self._sends_forward
        return (self.fwd_cache[fwd_chunk_id] if needed_later else self.fwd_cache.pop(fwd_chunk_id))[0]

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: object = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        task = self._tasks[bwd_chunk_id]
        self._wait("F", bwd_chunk_id)
        kind = "B" if full_backward else "I"
        with self._around(kind, task.deferral):
            if self.failure is None and task.graph:
                task.activate()
                self._keep_differentiable(bwd_chunk_id)
                task.deferral.active, self.dw_builder = not full_backward, task.deferral.take
                try:
                    with task.deferral.backward(*map(tuple, self.fwd_cache[bwd_chunk_id])):
                        super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)
                except Exception as error:
                    self._fail(error, kind, bwd_chunk_id)
                    task.deferral.take()
        if self.failure is not None or not task.graph:
            self.fwd_cache.pop(bwd_chunk_id, None)
            self.bwd_cache[bwd_chunk_id] = tuple(each.zeros(self.device) for each in _gradients(task.received))
        self.grad_recv_info.pop(bwd_chunk_id, None)

    def backward_maybe_with_nosync(self, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False) -> Any:
        """The stage before expects a dense gradient for each message, where autograd may give none or a sparse one."""
        grads, groups = super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        pairs = zip(bwd_kwargs["input_values"], grads, strict=True)
        return tuple(torch.zeros_like(x) if grad is None else _packed(grad.to_dense()) for x, grad in pairs), groups

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        task = self._tasks[bwd_chunk_id]
        with self._around("W", task.deferral):
            if self.failure is None and task.graph:
                task.activate()
                try:
                    super().backward_weight_one_chunk(bwd_chunk_id, last_backward)
                except Exception as error:
                    self._fail(error, "W", bwd_chunk_id)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return _as_bytes(super().get_fwd_recv_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return _as_bytes(super().get_bwd_recv_ops(bwd_chunk_id))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        self.act_send_info = {at: [self.stage_index + 1] for at in range(len(self._tasks[fwd_chunk_id].sent))}
        ops = super().get_fwd_send_ops(fwd_chunk_id)
        if not self.has_backward:
            del self.fwd_cache[fwd_chunk_id]
            self._wait("F", fwd_chunk_id - 1)
        return self._post("F", fwd_chunk_id, ops)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        for earlier in [key for key in self._sending if key[0] == "B"]:
            self._wait(*earlier)
        received = _gradients(self._tasks[bwd_chunk_id].received)
        self._expect(received, ())
        self.grad_send_info = [self.stage_index - 1] * len(received)
        return self._post("B", bwd_chunk_id, super().get_bwd_send_ops(bwd_chunk_id))

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        """torch 2.11 would ask for the gradient of every tensor, which one of integers cannot have."""
        messages = self._tasks[mb_index].received
        for entry, output, message in zip(self.args_recv_info[mb_index], prev_stage_outputs, messages, strict=True):
            entry.buffer = output.detach().requires_grad_(message.grad)

    if not _HAS_STAGE_META:

        def _validate_fwd_outputs(self, outputs: Tensors) -> None:
            """torch 2.11 would check the last stage's too, which are no messages."""
            if not self.is_last:
                super()._validate_fwd_outputs(outputs)  # type: ignore[misc]

    def wait_for_sends(self) -> None:
        for key in list(self._sending):
            self._wait(*key)

    def _post(self, kind: str, microbatch: int, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        """Post them as the runtime would, and leave it none: it keeps each handle, and so its tensor, to the end."""
        self._sending[kind, microbatch] = schedules._batch_p2p(_as_bytes(ops))
        return []

    def _wait(self, kind: str, microbatch: int) -> None:
        schedules._wait_batch_p2p(self._sending.pop((kind, microbatch), []))

    def _expect(self, received: tuple[Message, ...], sent: tuple[Message, ...]) -> None:
        """Say what torch is to check the tensors of the next action against."""
        if _HAS_STAGE_META:
            inputs, outputs = _described(received), _described(sent)
            self._stage_meta = stages._StageMeta(inputs, outputs, input_grads=inputs, output_grads=outputs)
        else:
            self._outputs_meta = _described(sent)

    def _keep_differentiable(self, microbatch: int) -> None:
        """Backward sees only the tensors that have a gradient, since torch 2.11 would send one for each."""
        task, (outputs, inputs) = self._tasks[microbatch], self.fwd_cache[microbatch]
        if not self.is_last:
            outputs = tuple(output for output, each in zip(outputs, task.sent, strict=True) if each.grad)
        self.fwd_cache[microbatch] = outputs, [x for x, each in zip(inputs, task.received, strict=False) if each.grad]
        self._expect(_gradients(task.received), _gradients(task.sent))

    def _fail(self, error: Exception, kind: str, microbatch: int) -> None:
        wrapped = type(error) is RuntimeError and "failed to run" in str(error).lower()
        self.failure = Failure((wrapped and error.__cause__) or error, self.stage_index, kind, microbatch)
        if tell := _told.get():
            tell(self.failure)


class Schedule:
    """One rank's part of a step, from its (stage, verb, micro-batch). Gradients are never scaled: the loss is."""

    def __init__(self, program: Iterable[tuple[int, str, int]], placement: Sequence[int], backward: bool) -> None:
        self._placement, self._backward = dict(enumerate(placement)), backward
        self._actions: list[Any] = [
            schedules._Action.from_str(f"{stage}{verb}{microbatch}")
            for stage, verb, microbatch in program
            if backward or verb.endswith("F")
        ]
        self._microbatches = 1 + max(action.microbatch_index for action in self._actions)

    def run(self, own: Sequence[Stage]) -> list[Failure]:
        """Run this rank's stages. What they raise is returned, and then all that the step computed is void."""
        loss = (lambda outputs, _: outputs[0]) if self._backward else None
        runtime = schedules._PipelineScheduleRuntime(list(own), self._microbatches, loss_fn=loss, scale_grads=False)
        holders: list[Any] = [runtime, *own]
        for holder in holders:
            holder.stage_index_to_group_rank = self._placement
        runtime.pipeline_order_with_comms = {runtime.rank: self._actions}
        # The tasks describe every message. Left to find that out, torch would allocate all the buffers at once.
        runtime._stages_forward_initialized, runtime._stages_backward_initialized = True, self._backward
        runtime.step(target=torch.empty(self._microbatches, 0), return_outputs=False)
        for stage in own:
            stage.wait_for_sends()
        return [stage.failure for stage in own if stage.failure]


def _over_the_wire(task: Task, wire: torch.device | None, *received: torch.Tensor) -> Tensors:
    """NCCL carries only what is on the GPU, so a CPU tensor is moved for the journey. The last stage has no `wire`."""
    assert task.graph is not None
    pairs = zip(received, task.received, strict=True)
    outputs = task.graph(*(tensor.to(message.device) if message.device else tensor for tensor, message in pairs))
    return outputs if wire is None else tuple(_packed(output.to(wire)) for output in outputs)


def _as_bytes(ops: list[dist.P2POp]) -> list[dist.P2POp]:
    """NCCL lacks some dtypes, such as int16."""
    for op in ops:
        op.tensor = op.tensor.detach().flatten().view(torch.uint8)
    return ops


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """With the strides of a new tensor. torch's check compares even those that no element depends on."""
    if not (tensor.numel() and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.squeeze().view(tensor.shape) if 1 in tensor.shape else tensor


@functools.lru_cache(maxsize=1024)
def _gradients(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return tuple(Message(each.shape, each.dtype, grad=False) for each in messages if each.grad)


@functools.lru_cache(maxsize=1024)
def _described(messages: tuple[Message, ...]) -> tuple[Any, ...]:
    if _HAS_STAGE_META:
        return tuple(stages._TensorMeta(torch.Size(m.shape), m.stride, m.dtype, m.grad) for m in messages)
    return tuple(torch.empty(each.shape, dtype=each.dtype, device="meta") for each in messages)
