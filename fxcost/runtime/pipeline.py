"""`Pipeline`: one rank's part of a plan, as something to train."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fxcost.errors import PlanError, UsageError
from fxcost.recipe.options import Arguments, LossFn
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number
from fxcost.records.mesh import PIPELINE
from fxcost.runtime.files.drafts import folder_at
from fxcost.runtime.files.exporting import Export, export_of
from fxcost.runtime.files.loading import TiesDiffer
from fxcost.runtime.optimizers.stepping import Optimizers
from fxcost.runtime.processes.agreement import together
from fxcost.runtime.processes.devices import process_device
from fxcost.runtime.processes.process_groups import ProcessGroups
from fxcost.runtime.processes.stopping import Stopping
from fxcost.runtime.tracing.computations import Forward
from fxcost.runtime.tracing.microbatch import ThisProcess
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.training.expert_load import imbalance_of
from fxcost.runtime.training.gradients import clip
from fxcost.runtime.training.preparing import GivenBatch
from fxcost.runtime.training.runner import BatchRunner
from fxcost.runtime.weights import wholes
from fxcost.runtime.weights.holdings import GivenWeights, Holdings, as_planned
from fxcost.runtime.weights.packing import is_quantised
from fxcost.runtime.weights.quantised import check_savable, check_trainable
from fxcost.runtime.weights.state import is_in_pieces
from fxcost.runtime.weights.untying import untie
from fxcost.torch_compat import gloo_threads

if TYPE_CHECKING:
    from fxcost.runtime.files.checkpoints import Contents

GivenOptimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


class Pipeline:
    """It comes from `Plan.pipeline`. Every rank makes the same calls, in the same order, with the same batch.

    With `local_batches`, each replica has a batch of its own.
    """

    def __init__(
        self,
        retracer: Retracer,
        weights: GivenWeights,
        loss_fn: LossFn | None,
        local_batches: bool = False,
        replaces_head: bool = False,
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise UsageError("There is no process group. Start under torchrun, and call init_process_group first.")
        gloo_threads.wait_at_exit()
        plan, model = retracer.plan, retracer.model
        self._retracer, self._device = retracer, _device(model)
        mesh = plan.mesh

        def check() -> dict[str, torch.Tensor]:
            if dist.get_world_size() != mesh.world_size:
                raise PlanError(
                    f"The plan is for {mesh.world_size} processes ({plan.layout}), and the world size is "
                    f"{dist.get_world_size()}. Start that many, or plan again."
                )
            if not (callable(loss_fn) or (loss_fn is None and not plan.needs_loss_fn)):
                raise UsageError("A saved plan holds no code. Pass the function that it was made with as `loss_fn`.")
            with as_planned(model):
                state = retracer.checked_state()
            if any(isinstance(tensor, DTensor) for tensor in state.values()):
                raise UsageError("The model is already sharded. Build it again, and load a checkpoint.")
            stages = (stage for stage in plan.stages if stage.rank == mesh.position(dist.get_rank(), PIPELINE))
            with as_planned(model, state):
                own = state.keys() & {name for stage in stages for name in stage.state}
                check_trainable(
                    state, (name for name in own if not is_in_pieces(plan.layout, state[name])), self._device
                )
            return state

        layout = [(stage.rank, stage.start, stage.state, stage.regions) for stage in plan.stages]
        facts = (
            [(rank.order, rank.numbers) for rank in plan.ranks],
            plan.microbatch_size,
            plan.autocast,
            plan.fingerprint,
            layout,
        )
        sharing = (
            mesh.shape,
            plan.layout.sharding,
            plan.master_weights,
            plan.blocks,
            plan.layout.splits,
            plan.split_weights,
            plan.summed_weights,
            plan.expert_weights,
        )
        other = "hold different plans. Make the plan once, save it, and load that file on every rank."
        state = together(
            check,
            lambda _: {other: (facts, sharing), "differ in local_batches. Give all the same.": bool(local_batches)},
        )
        local = bool(local_batches) and mesh.replicas > 1
        groups = ProcessGroups.of(plan.layout, local, self._device)
        try:
            self._holdings = Holdings(plan, model, state, weights, self._device, replaces_head)
        except TiesDiffer as differing:
            if not isinstance(model, torch.nn.Module):
                raise
            untie(model, state, differing.groups)
            self._holdings = Holdings(plan, model, together(check), weights, self._device, replaces_head)
        self._process = ThisProcess(mesh, self._device, groups.pipeline, self._holdings.shards, local)
        self._steps = steps = BatchRunner(retracer, self._holdings, loss_fn, self._process, groups)
        self._optimizers = Optimizers(plan, self._holdings, self._device, retracer.exact)
        self.is_whole = False  # inside `whole_model`
        self._stopping = Stopping(lambda: steps.out_of_step)

    @property
    def metrics(self) -> dict[str, torch.Tensor]:
        """The loss of the last step or evaluation, and all else that `loss_fn` returned, for the whole batch."""
        return self._steps.metrics

    @property
    def expert_load(self) -> dict[str, torch.Tensor]:
        """For each layer of split experts, each expert's tokens in the last `step`, `accumulate` or `evaluate`."""
        return self._steps.expert_load

    @property
    def expert_imbalance(self) -> float:
        """That load on the fullest device of an expert group, over the mean. `plan` takes it under this name."""
        return imbalance_of(self.expert_load, self._retracer.plan.expert_parallel)

    @property
    def replica(self) -> int:
        """Which share of the batch this process works on: the `rank` of a `DistributedSampler`."""
        return self._process.replica

    @property
    def replicas(self) -> int:
        """The `num_replicas` of a `DistributedSampler`."""
        return self._retracer.plan.data_parallel

    def step(
        self,
        args: Arguments = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        target: object = None,
        scaler: torch.amp.GradScaler | None = None,
        forward: Forward | None = None,
    ) -> torch.Tensor:
        """Forward and backward over the whole batch. Adds its gradient to `.grad`, and returns its loss.

        With a `scaler`, the gradient is that of `scaler.scale(loss)`, and an overflow on any rank counts on all.
        `forward(model, *args, **kwargs)` replaces the model's call and `loss_fn`, and returns what that would.
        """
        batch = {"args": args, "kwargs": kwargs, "target": target}
        return self.accumulate([batch], scaler=scaler, forward=forward)[0]["loss"]

    def accumulate(
        self,
        batches: Sequence[Mapping[str, Any]],
        *,
        scaler: torch.amp.GradScaler | None = None,
        forward: Forward | None = None,
    ) -> list[dict[str, torch.Tensor]]:
        """As a `step` on each batch, which is a dict of its `args`, `kwargs` and `target`. Returns each one's metrics.

        The batches may differ in shape. Their micro-batches share one run of the schedule where that changes nothing.
        """
        if not all(isinstance(each, Mapping) and each.keys() <= set(GivenBatch._fields) for each in batches):
            raise UsageError('Give each batch as a dict of the arguments of `step`, such as {"kwargs": batch}.')
        with self._stopping.cancelling():
            metrics = self._steps.accumulate([GivenBatch(**each) for each in batches], forward, scaler)
            self._stopping.start_afresh()
        return metrics

    def evaluate(
        self,
        args: Arguments = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        target: object = None,
        forward: Forward | None = None,
        output: bool = False,
    ) -> Any:
        """Forward alone, in the model's own train or eval mode. Returns the loss on every rank.

        With `output`, or where there is no loss, every rank gets the output of the model, or of `forward`.
        """
        with self._stopping.cancelling():
            return self._steps.evaluate(GivenBatch(args, kwargs, target), forward, bool(output))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Scale all ranks' gradients so that their joint norm is at most `max_norm`. Returns the norm before."""
        limit = max_norm if max_norm == float("inf") else finite_number("max_norm", max_norm, zero=True)
        order = norm_type if norm_type == float("inf") else finite_number("norm_type", norm_type)
        with self._stopping.cancelling():
            together(lambda: None)  # a rank that was interrupted may be saving instead
            self._steps.check_gradients()
            return clip(self._holdings.held, limit, order, self._device)

    def save_weights(self, folder: PathLike) -> None:
        """Write the whole model as `save_pretrained` would, or a PEFT model's adapter. No process holds all of it.

        If that fails, the model that was in the folder stays whole.
        """
        from fxcost.runtime.files import export_files

        holdings = self._holdings

        def prepare() -> tuple[Path, Export, dict[str, torch.Tensor]]:
            holdings.follow_the_state()
            holdings.take_over()
            with holdings.as_planned():
                blanks = holdings.blanks()
                export = export_of(self._retracer.model, blanks, dist.get_world_size(), holdings.base)
                entries = (entry for file in export.files.values() for entry in file)
                check_savable(holdings.state, (name for entry in entries for name in entry.names))
            return folder_at(folder), export, blanks

        def facts(found: tuple[Path, Export, object]) -> dict[str, object]:
            keys = [(file, [entry.keys for entry in entries]) for file, entries in found[1].files.items()]
            return {"would write different files. Give them the same model.": keys}

        with self._stopping.saving(()):
            export_files.write(*together(prepare, facts), holdings.held)

    def load_weights(self, weights: PathLike) -> None:
        """Read files, as `pipeline` does with `weights`, into the parameters that the optimizer already has."""
        with self._stopping.finishing():
            self._holdings.reload(weights)
            self._stopping.start_afresh()

    @contextlib.contextmanager
    def whole_model(self, device: torch.device | str | None = None) -> Iterator[torch.nn.Module]:
        """Meanwhile the model has all its trained weights, as plain tensors on every process, to generate or to copy.

        They are copies, on `device` or else this process's. Afterwards the pipeline trains on from its own.
        """
        model = self._retracer.model
        if not isinstance(model, torch.nn.Module):
            raise UsageError("The model is a function, which cannot be given other weights. Call save_weights.")
        if self.is_whole:
            yield model
            return
        with self._stopping.cancelling():
            tensors = self._holdings.gathered()
        with wholes.installed(model, tensors, torch.device(device or self._device)):
            self.is_whole = True
            try:
                yield model
            finally:
                self.is_whole = False

    def save_checkpoint(self, path: PathLike, optimizer: GivenOptimizers = None, extra: object = None) -> None:
        """Write the folder `path`. If a rank dies meanwhile, the checkpoint that was there stays whole.

        `optimizer` may be a list of several.
        `extra` is your own state, such as a step count and a scheduler's state dict.
        """
        from fxcost.runtime.files import checkpoints

        with self._stopping.saving(_listed(optimizer)):
            draws = self._steps.draws or self._optimizers.draws
            checkpoints.save(path, self._contents(optimizer), extra, draws, self._device)

    def load_checkpoint(self, path: PathLike, optimizer: GivenOptimizers = None, *, trust: bool = False) -> Any:
        """Read a checkpoint of this model, saved under any plan. Returns the `extra` that it was saved with.

        No code from its files runs. One that holds objects of other classes than plain data needs `trust=True`.
        """
        from fxcost.runtime.files import checkpoints

        with self._stopping.finishing():
            extra = checkpoints.load(path, self._contents(optimizer), trust is True, self._device)
            self._holdings.left_behind(self._holdings.known)
            self._stopping.start_afresh()
        return extra

    def named_parameters(self, *, local: bool = False) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """The model's, in its order, on every rank. Other ranks' have no values, and `local` leaves them out."""
        own = {id(each.tensor) for each in self._holdings.held}
        return ((name, each) for name, each in self._holdings.parameters().items() if not local or id(each) in own)

    def parameters(self, *, local: bool = False) -> Iterator[torch.nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters(local=local))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """This rank's entries of the model's state dict."""
        self._holdings.take_over()
        return {
            name: each.tensor.detach()
            for each in self._holdings.held
            for name in each.names
            if name in self._holdings.saved
        }

    def _contents(self, given: GivenOptimizers) -> "Contents":
        from fxcost.runtime.files.checkpoints import Contents
        from fxcost.runtime.files.optimizer_state import OptimizerState, holder_of_state

        names = {id(each): name for name, each in reversed(list(self._holdings.state.items()))}
        optimizers = _listed(given)
        together(lambda: OptimizerState.check(optimizers, names))
        held = {id(each.tensor) for each in self._holdings.held}
        states = [
            OptimizerState(each, names, held, self._optimizers.keepers_for(holder_of_state(each)))
            for each in optimizers
        ]
        quantised = [name for each in self._holdings.held if is_quantised(each.tensor) for name in each.names]
        return Contents(together(self.state_dict), self._holdings.saved, states, quantised)


def _listed(given: GivenOptimizers) -> Sequence[torch.optim.Optimizer]:
    return given if isinstance(given, list | tuple) else () if given is None else (given,)  # type: ignore[return-value]


def _device(model: object) -> torch.device:
    """Under NCCL, the GPU that the model is on, else the one that the user or torchrun gave this process."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    given = next((each.device for each in parameters if not (each.is_cpu or each.is_meta)), None)
    return process_device(given)
