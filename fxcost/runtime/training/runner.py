"""A pass over a batch: the ranks agree on it, run their stages, and add up the results."""

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fxcost.capture.inputs import Inputs, has_target
from fxcost.errors import UsageError
from fxcost.hardware import heap
from fxcost.ir import generators
from fxcost.ir.batches import tensors_of
from fxcost.recipe.options import LossFn
from fxcost.records.layout import Layout
from fxcost.records.mesh import BATCH_AXES, CONTEXT, GRAPH_AXES, PIPELINE
from fxcost.records.summing import needs_wide_sums
from fxcost.runtime.processes.agreement import is_equal_on_all, together
from fxcost.runtime.processes.failures import StageFailed, first_error
from fxcost.runtime.processes.graph_groups import GraphGroups
from fxcost.runtime.processes.groups import Peers, group_along, hosts, peers_along
from fxcost.runtime.tracing.computations import Computation, Forward
from fxcost.runtime.tracing.local_batches import AS_MANY, pooled, pooled_unevenly, repeated, size_of
from fxcost.runtime.tracing.microbatch import ThisProcess
from fxcost.runtime.tracing.programs import Programs
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.training import expert_load, outputs
from fxcost.runtime.training.accumulation import JoinedWork
from fxcost.runtime.training.early_sums import EarlySums, of_parameter, sole_stages
from fxcost.runtime.training.gradients import BatchGradients, InputGradients, LostGradients
from fxcost.runtime.training.loss_scaling import UNSCALED_FP16, scale_of
from fxcost.runtime.training.work import BatchWork, Outcome, Seeds
from fxcost.runtime.weights import masters
from fxcost.runtime.weights.filling import draw_seed
from fxcost.runtime.weights.holdings import Holdings
from fxcost.runtime.weights.state import HeldTensor, copy_from_leader
from fxcost.sharding.collectives import running_on
from fxcost.sharding.experts.routing import Loads, tallying
from fxcost.torch_compat import leaves
from fxcost.torch_compat.pipelining import Around

_SAMPLED = 256  # elements of each input that the ranks compare

Work = BatchWork | JoinedWork


class GivenBatch(NamedTuple):
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    target: Any = None


class ProcessGroups(NamedTuple):
    """The processes that this one talks to."""

    pipeline: dist.ProcessGroup | None
    in_graphs: GraphGroups
    replicas: Peers
    one_replica: Peers | None  # on the host, where each replica has a batch of its own
    same_inputs: Peers  # that add up an input's gradient

    @classmethod
    def of(cls, layout: Layout, local_batches: bool, device: torch.device) -> "ProcessGroups":
        """Every process must ask."""
        mesh = layout.mesh
        pipeline = group_along(mesh, PIPELINE)
        dist.all_reduce(torch.zeros(1, device=device), group=pipeline)  # NCCL's first call needs all
        return cls(
            pipeline=pipeline,
            in_graphs=GraphGroups(layout, device),
            replicas=peers_along(mesh, *BATCH_AXES),
            one_replica=peers_along(mesh, PIPELINE, *GRAPH_AXES, on_host=True) if local_batches else None,
            same_inputs=peers_along(mesh, PIPELINE, CONTEXT, *(() if local_batches else BATCH_AXES)),
        )


class BatchRunner:
    def __init__(
        self,
        retracer: Retracer,
        holdings: Holdings,
        loss_fn: LossFn | None,
        process: ThisProcess,
        groups: ProcessGroups,
    ) -> None:
        self._retracer, self._holdings, self._loss_fn = retracer, holdings, loss_fn
        self._process, self._groups, self._device, self._shards = process, groups, process.device, holdings.shards
        self._programs = Programs(retracer, process)
        self._pooled_programs = Programs(retracer, process._replace(pools_batches=True))
        self._uneven_programs = Programs(retracer, process._replace(local_batches=False))
        self._reads_samples = False  # whether Python has read from a replica's own batch
        self._sole_stages = sole_stages(retracer.plan, holdings.held)
        self._lost: LostGradients | None = None
        self._raised = False
        self.out_of_step = False  # a pass was left between its messages
        self.draws = False  # whether a step has drawn random numbers
        self.metrics: dict[str, torch.Tensor] = {}
        self.expert_load: dict[str, torch.Tensor] = {}
        if self._device.type == "cpu":
            heap.keep_freed(2 * retracer.plan.ranks[process.rank].memory.peak)  # a heap has gaps between its blocks

    def accumulate(
        self, batches: Sequence[GivenBatch], forward: Forward | None, scaler: torch.amp.GradScaler | None
    ) -> list[dict[str, torch.Tensor]]:
        """Each batch's loss and metrics. Those that follow each other share a run, up to the plan's micro-batches."""
        self._get_ready()
        self.check_gradients()
        most_turns = self._retracer.plan.microbatches
        outcomes: list[Outcome] = []
        waiting: list[BatchWork] = []
        no_inputs = InputGradients((), len(self._holdings.known), self._groups.same_inputs)
        for batch in batches:
            given = InputGradients(batch, len(self._holdings.known), self._groups.same_inputs)
            with torch.enable_grad():
                work = self._prepare(GivenBatch(*given.inputs), forward, backward=True, scaler=scaler)
            if waiting and (given.held or not JoinedWork.can_take(waiting, work, most_turns)):
                outcomes += self._step(waiting, no_inputs, scaler)
                waiting = []
            if given.held or not work.is_independent:
                outcomes += self._step([work], given, scaler)
            else:
                waiting.append(work)
        if waiting:
            outcomes += self._step(waiting, no_inputs, scaler)
        return [outcome.with_the_loss for outcome in outcomes]

    def _step(
        self, works: Sequence[BatchWork], given: InputGradients, scaler: torch.amp.GradScaler | None
    ) -> list[Outcome]:
        work = JoinedWork(works) if len(works) > 1 else works[0]
        trained = [*(each for each in self._holdings.held if id(each.tensor) in work.trained), *given.held]
        tensors = [each.tensor for each in trained]
        tensor_count = len(self._holdings.known) + len(given.held)
        many_terms = needs_wide_sums(work.turns, self._retracer.plan.layout.dense_mesh.replicas)
        gradients = BatchGradients(trained, tensor_count, work.divides_late, many_terms, self._device)
        early = self._early_sums(work, trained, gradients.is_wide)
        try:
            with leaves.hooks_suspended(tensors), masters.collecting(tensors):
                gradients.begin()
                with self._holdings.as_planned():
                    outcome = self._run(work, early, scale_of(scaler, self._device), gradients.is_wide)
            gradients.complete(outcome.divisor, early)
        except BaseException as error:
            gradients.abandon()
            if not gradients.reversible:
                self._lost = LostGradients(trained)
                error.add_note(LostGradients.NOTE)
            raise
        self._holdings.stepped(work.changed)
        if given.held:
            together(given.pass_on)
        return work.outcomes if isinstance(work, JoinedWork) else [outcome]

    def evaluate(self, batch: GivenBatch, forward: Forward | None, wants_output: bool) -> Any:
        self._get_ready()
        work = self._prepare(batch, forward, backward=False, wants_output=wants_output)
        with self._holdings.as_planned():
            loss = self._run(work, None).loss
        self._holdings.left_behind(work.changed)
        if work.has_a_loss:
            return loss
        last = self._retracer.plan.stages[-1].rank
        tensors = work.output_tensors(self._groups.replicas) if self._process.rank == last else []
        output: Any = work.output_of(outputs.from_rank(last, tensors, self._process))
        return output[0] if wants_output else output

    def _get_ready(self) -> None:
        self.metrics = {}
        self.expert_load = {}
        if self._raised and self._device.type != "cpu":
            gc.collect()  # the error's traceback holds that step's activations in a cycle, and a GPU has no room

    def check_gradients(self) -> None:
        if self._lost:
            together(self._lost.check_cleared)
            self._lost = None

    def _prepare(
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

    def _early_sums(self, work: Work, trained: list[HeldTensor], is_wide: bool) -> EarlySums:
        gradients = []
        for each in trained:
            stage = self._sole_stages.get(each.names[0])
            if stage is not None and id(each.tensor) in work.trained and id(each.tensor) not in work.looked_up:
                if self._shards:
                    gradients.append(self._shards.gradient(each, stage))
                else:
                    gradients.append(of_parameter(each, stage, is_wide or masters.is_master(each.tensor)))
        return EarlySums(gradients, work.turns, self._retracer.plan.ranks[self._process.rank].memory.params)

    def _seeds(self, work: Work) -> Seeds | None:
        """The devices that split a graph share even their own."""
        if not work.random:
            return None
        self.draws = True
        drawn = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
        drawn[dist.get_rank()] = draw_seed()
        dist.all_reduce(drawn, group=hosts())
        leader = self._process.mesh.group(dist.get_rank(), *GRAPH_AXES)[0]
        return Seeds(own=int(drawn[leader]) + leader, shared=int(drawn[0]) // 2)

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

    def _run(
        self, work: Work, early: EarlySums | None, scale: torch.Tensor | None = None, wide_sums: bool = False
    ) -> Outcome:
        """With `early`, backward too. If a stage raises, every rank raises its error, with the buffers as before."""
        changed = [each for each in self._holdings.held if id(each.tensor) in work.changed]
        before = [each.tensor.detach().clone() for each in changed]
        seeds = self._seeds(work)
        try:
            if work.has_two_passes:
                self._pass(work, seeds)
                outcome = self._meet(work, seeds, scale)
                loads = self._pass(work, seeds, early, scale, wide_sums)
            else:
                loads = self._pass(work, seeds, early, scale, wide_sums)
                outcome = self._meet(work, seeds, scale)
        except BaseException:
            for each, values in zip(changed, before, strict=True):
                each.tensor.detach().copy_(values)
            raise
        copy_from_leader(changed)
        work.update_state()
        for layer, load in expert_load.summed(self._retracer.plan, loads).items():
            self.expert_load[layer] = self.expert_load.get(layer, 0) + load
        self.metrics = outcome.with_the_loss
        return outcome

    def _pass(
        self,
        work: Work,
        seeds: Seeds | None,
        early: EarlySums | None = None,
        scale: torch.Tensor | None = None,
        wide_sums: bool = False,
    ) -> Loads:
        """Returns the tokens that this process has sent to each expert."""
        backward = early is not None
        self.out_of_step = True
        with self._groups.in_graphs.running(work.axes) as alarm:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(backward))
                stack.enter_context(torch.autocast(self._device.type, enabled=False))  # each op has its own setting
                if seeds:
                    # Stages draw different amounts. With generators of their own, the ranks' global ones stay
                    # in step, which a data loader that shuffles relies on, and replicas get different masks.
                    stack.enter_context(generators.forked(self._device, seeds.own))
                loads = stack.enter_context(tallying())
                around: Mapping[int, Around] = {}
                if self._shards:
                    trained = work.trained if backward else ()
                    around = stack.enter_context(self._shards.running(work.turns, trained, work.overlaps, wide_sums))
                if early and early.numbers:
                    around = stack.enter_context(early.running())
                failed = None
                try:
                    work.run(around, backward, seeds, scale)
                except StageFailed as caught:
                    failed = caught
            error = first_error(failed, is_cause=bool(alarm and alarm.sounded_here))
            if alarm and error is not None:
                alarm.catch_up()
        self.out_of_step = False
        self._raised = error is not None
        if error is not None:
            raise error
        return loads

    def _meet(self, work: Work, seeds: Seeds | None, scale: torch.Tensor | None) -> Outcome:
        work.exchange()
        if work.gathers:
            return together(lambda: work.meet(seeds, scale))
        return work.meet(seeds, scale)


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
