"""From a batch as the user gives it to the work on it, which all ranks have agreed on."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxcost.capture.inputs import Inputs, has_target
from fxcost.errors import UsageError
from fxcost.ir.batches import tensors_of
from fxcost.recipe.options import LossFn
from fxcost.runtime.processes.agreement import is_equal_on_all, together
from fxcost.runtime.processes.process_groups import ProcessGroups
from fxcost.runtime.tracing.computations import Computation, Forward
from fxcost.runtime.tracing.local_batches import AS_MANY, pooled, pooled_unevenly, repeated, size_of
from fxcost.runtime.tracing.microbatch import ThisProcess
from fxcost.runtime.tracing.programs import Programs
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.training.loss_scaling import UNSCALED_FP16, scale_of
from fxcost.runtime.training.work import BatchWork
from fxcost.runtime.weights import masters
from fxcost.runtime.weights.holdings import Holdings
from fxcost.sharding.collectives import running_on

_SAMPLED = 256  # elements of each input that the ranks compare


class GivenBatch(NamedTuple):
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    target: Any = None


class Preparer:
    def __init__(
        self,
        retracer: Retracer,
        holdings: Holdings,
        loss_fn: LossFn | None,
        process: ThisProcess,
        groups: ProcessGroups,
    ) -> None:
        self._retracer = retracer
        self._holdings = holdings
        self._loss_fn = loss_fn
        self._process = process
        self._groups = groups
        self._device = process.device
        self._shards = holdings.shards
        self._programs = Programs(retracer, process)
        self._pooled_programs = Programs(retracer, process._replace(pools_batches=True))
        self._uneven_programs = Programs(retracer, process._replace(local_batches=False))
        self._reads_samples = False  # whether Python has read from a replica's own batch

    def work_on(
        self,
        batch: GivenBatch,
        forward: Forward | None,
        backward: bool,
        scaler: torch.amp.GradScaler | None = None,
        wants_output: bool = False,
    ) -> BatchWork:
        def inputs() -> tuple[Inputs, Computation]:
            return self._inputs(batch), self._computation(batch.target, forward, backward, wants_output)

        if not self._process.local_batches:
            return self._agreed(self._programs, inputs, backward, scaler)

        def sized() -> tuple[Inputs, Computation, int]:
            own, computation = inputs()
            return own, computation, size_of(own)

        own, computation, size = together(sized)
        if not is_equal_on_all(size):
            whole = pooled_unevenly(own, self._groups.replicas)
            work = self._agreed(self._uneven_programs, lambda: (whole, computation), backward, scaler)
            if not work.has_a_loss:
                raise UsageError(f"Each replica is to get the outputs of its own samples. {AS_MANY}")
            return work
        if not self._reads_samples:
            work = self._agreed(self._programs, lambda: (own, computation), backward, scaler)
            self._reads_samples = work.readings is not None
            if not self._reads_samples:
                return work
        if not is_equal_on_all([(each.shape, each.dtype) for each, _ in tensors_of(own.tree)]):
            return self._agreed(self._programs, lambda: (own, computation), backward, scaler)
        whole = pooled(own, self._groups.replicas)
        return self._agreed(self._pooled_programs, lambda: (whole, computation), backward, scaler)

    def _agreed(
        self,
        programs: Programs,
        given: Callable[[], tuple[Inputs, Computation]],
        backward: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> BatchWork:
        """The first local work that has readings only serves to tell that, and is not to be run."""
        local = programs.process.sees_only_its_own
        facts: dict[str, Any] = {}
        of_batch = {} if local else facts  # what the ranks that share a batch must agree on

        def prepare() -> BatchWork:
            self._holdings.follow_the_state()
            self._holdings.take_over()
            masters.refresh(each.tensor for each in self._holdings.held)
            inputs, computation = given()
            standing_in = self._shards.standing_in() if self._shards else contextlib.nullcontext()
            with running_on(self._groups.in_graphs.groups), self._holdings.as_planned(), standing_in:
                work, mode = programs.work(
                    repeated(inputs, self._retracer.plan.data_parallel) if local else inputs, computation, backward
                )
            if local and not self._reads_samples:
                facts["differ in whether Python reads their batch. Give them the same model."] = not work.readings
                if work.readings:
                    return work
            if work.readings:
                facts.update(work.readings.facts())
            if work.trained - self._holdings.known:
                raise UsageError(
                    "The loss or a pass trains a parameter that is not the model's. Register it on the model."
                )
            scale = scale_of(scaler, self._device)
            if backward:
                self._check_precision(work, is_scaled=scale is not None)
            tensors = [tensor for tensor, _ in tensors_of(inputs.tree)]
            samples = _samples(tensors if scale is None else [*tensors, scale])
            facts["scale the loss differently. Give them equal scalers."] = samples[len(tensors) :]
            batch = "the ranks of a replica the same batch" if local else "every rank the same batch"
            whole = batch if local else "every rank the whole batch"
            of_batch[f"got batches of different shapes. Pass {whole}."] = [tensor.shape for tensor in tensors]
            of_batch[f"got different data. Pass {batch}."] = samples[: len(tensors)]
            of_batch["traced different graphs. Give them the same model and mode."] = work.boundaries, mode
            facts["traced graphs with different collectives. Give them the same model and mode."] = sorted(work.axes)
            if local:
                facts["are in different modes. Give them the same model and mode."] = mode
                facts.update(work.facts_of_local_batches())
            return work

        work = together(prepare, lambda _: facts)
        if work.readings and not self._reads_samples:
            return work
        if local and self._groups.one_replica and len(self._groups.one_replica.ranks) > 1:
            # The ranks of each replica compare their batches, and all replicas hear if one of them finds a difference.
            replica = self._groups.one_replica.group
            together(lambda: together(lambda: None, lambda _: of_batch, replica))
        if local:
            work.pool(list(map(id, self._holdings.state.values())), self._groups.replicas, self._device)
        return work

    def _check_precision(self, work: BatchWork, is_scaled: bool) -> None:
        if self._retracer.exact:
            if work.has_fp16_gradients and not is_scaled:
                raise UsageError(UNSCALED_FP16.format(device=self._device.type))
            self._holdings.check_masters(work.trained)

    def _computation(self, target: object, forward: Forward | None, backward: bool, wants_output: bool) -> Computation:
        if forward is not None and not callable(forward):
            raise UsageError(f"forward is {forward!r}. Give a function of the model and the inputs.")
        if forward is not None or wants_output:
            if target is not None:
                raise UsageError("No loss_fn runs with `forward` or `output=True`, so leave out `target`.")
            return Computation(None, forward, True) if wants_output or forward is None else Computation.of(forward)
        records, loss_fn = self._retracer.plan.inputs, self._loss_fn
        if loss_fn is None and target is not None:
            raise UsageError("A target was given without a loss_fn. Give that to `pipeline`, or labels to the model.")
        if target is None and (has_target(records) or not self._retracer.plan.needs_loss_fn):
            if backward and has_target(records):
                raise UsageError("The plan's loss_fn takes a target. Pass it as `target=`.")
            loss_fn = loss_fn if backward else None
        return Computation(loss_fn)

    def _inputs(self, batch: GivenBatch) -> Inputs:
        inputs = Inputs.like(self._retracer.plan.inputs, *batch)
        if any(tensor.is_meta for tensor, _ in tensors_of(inputs.tree)):
            raise UsageError("An input is on the meta device, and has no data to train on. Pass real tensors.")
        return inputs.to(self._device)


def _samples(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Evenly spaced elements of each, by which the ranks tell whether they were given the same data.

    This is where a step waits for its device. So the caller's batch has been copied by then, and may be written to.
    """
    picked = []
    for tensor in tensors:
        odd_step = tensor.numel() // _SAMPLED | 1
        places = torch.arange(0, tensor.numel(), odd_step, device=tensor.device)
        picked.append(torch.take(tensor.detach(), places).view(torch.uint8))
    parts = torch.cat(picked).cpu().split([len(each) for each in picked]) if picked else ()
    return [part.numpy().tobytes() for part in parts]
