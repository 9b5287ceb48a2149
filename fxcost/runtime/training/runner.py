"""A pass over a batch: the ranks run their stages, and add up the results."""

import contextlib
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fxcost.hardware import heap
from fxcost.ir import generators
from fxcost.recipe.options import LossFn
from fxcost.records.mesh import GRAPH_AXES
from fxcost.records.summing import needs_wide_sums
from fxcost.runtime.processes.agreement import together
from fxcost.runtime.processes.failures import StageFailed, first_error
from fxcost.runtime.processes.groups import hosts
from fxcost.runtime.processes.process_groups import ProcessGroups
from fxcost.runtime.tracing.computations import Forward
from fxcost.runtime.tracing.microbatch import ThisProcess
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.training import expert_load, outputs
from fxcost.runtime.training.accumulation import JoinedWork
from fxcost.runtime.training.early_sums import EarlySums, of_parameter, sole_stages
from fxcost.runtime.training.gradients import BatchGradients, InputGradients, LostGradients
from fxcost.runtime.training.loss_scaling import scale_of
from fxcost.runtime.training.preparing import GivenBatch, Preparer
from fxcost.runtime.training.work import BatchWork, Outcome, Seeds
from fxcost.runtime.weights import masters
from fxcost.runtime.weights.filling import draw_seed
from fxcost.runtime.weights.holdings import Holdings
from fxcost.runtime.weights.state import HeldTensor, copy_from_leader
from fxcost.sharding.experts.routing import Loads, tallying
from fxcost.torch_compat import leaves
from fxcost.torch_compat.pipelining import Around

Work = BatchWork | JoinedWork


class BatchRunner:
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
        self._process, self._groups, self._device, self._shards = process, groups, process.device, holdings.shards
        self._preparer = Preparer(retracer, holdings, loss_fn, process, groups)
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
                work = self._preparer.work_on(GivenBatch(*given.inputs), forward, backward=True, scaler=scaler)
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
        work = self._preparer.work_on(batch, forward, backward=False, wants_output=wants_output)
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
