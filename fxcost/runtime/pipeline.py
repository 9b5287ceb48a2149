"""`Pipeline`: one rank's part of a plan, as something to train."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fxcost.capture.inputs import Inputs, has_target
from fxcost.errors import PlanError, UsageError
from fxcost.ir import trees
from fxcost.ir.annotations import state_of
from fxcost.ir.batches import tensors_of
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number
from fxcost.runtime import state as copies
from fxcost.runtime.agreement import together
from fxcost.runtime.early_sums import EarlySums, of_parameter, sole_stages
from fxcost.runtime.failures import StageFailed, first_error
from fxcost.runtime.gradients import InputGradients, LostGradients, StepGradients, clip
from fxcost.runtime.local_batches import repeated
from fxcost.runtime.masters import Masters
from fxcost.runtime.microbatch import ThisProcess
from fxcost.runtime.program import Work
from fxcost.runtime.programs import Programs
from fxcost.runtime.retracing import Retracer
from fxcost.runtime.saving import SavingHook
from fxcost.runtime.shards import Shards
from fxcost.runtime.weights import materialise, seed_generators
from fxcost.sharding.tensor.group import running_on
from fxcost.torch_compat import leaves
from fxcost.torch_compat.pipelining import Around

if TYPE_CHECKING:
    from fxcost.runtime.checkpoints import Contents

_SAMPLED = 256  # elements of each input that the ranks compare


class Pipeline:
    """It comes from `Plan.pipeline`. Every rank makes the same calls, in the same order, with the same batch.

    With `local_batches`, each replica has a batch of its own.
    """

    def __init__(
        self, retracer: Retracer, weights: Any, loss_fn: Callable[..., Any] | None, local_batches: bool = False
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise UsageError("There is no process group. Start under torchrun, and call init_process_group first.")
        plan, model = retracer.plan, retracer.model
        self._retracer, self._loss_fn, self._device = retracer, loss_fn, _device(model)
        self._draws = False
        self._nothing = torch.nn.Parameter(torch.empty(0, device=self._device))
        mesh = plan.mesh

        def check() -> dict[str, torch.Tensor]:
            if dist.get_world_size() != mesh.world_size:
                split = f" × {mesh.tensor} that share tensors" if mesh.tensor > 1 else ""
                raise PlanError(
                    f"The plan is for {mesh.world_size} processes ({mesh.pipeline} ranks × {mesh.data_parallel} "
                    f"replicas{split}), and the world size is {dist.get_world_size()}. Start that many, or plan again."
                )
            if not (callable(loss_fn) or (loss_fn is None and not plan.needs_loss_fn)):
                raise UsageError("A saved plan holds no code. Pass the function that it was made with as `loss_fn`.")
            state = retracer.checked_state()
            if any(isinstance(tensor, DTensor) for tensor in state.values()):
                raise UsageError("The model is already sharded. Build it again, and load a checkpoint.")
            return state

        layout = [(stage.rank, stage.start, stage.state, stage.regions) for stage in plan.stages]
        facts = plan.schedule, plan.microbatch_size, plan.autocast, plan.fingerprint, layout
        sharing = mesh.shape, plan.shard, plan.has_master_weights, plan.blocks, plan.split_weights, plan.summed_weights
        other = "hold different plans. Make the plan once, save it, and load that file on every rank."
        state = together(
            check,
            self._device,
            lambda _: {other: (facts, sharing), "differ in local_batches. Give all the same.": bool(local_batches)},
        )
        group = copies.group_along(mesh, "pipeline")
        dist.all_reduce(torch.zeros(1, device=self._device), group=group)  # NCCL's first call needs all
        self._tensor_group = (copies.group_along(mesh, "tensor") or dist.group.WORLD) if mesh.tensor > 1 else None
        local = bool(local_batches) and mesh.data_parallel > 1
        self._replicas = copies.peers_along(mesh, "replicate", "shard")
        self._one_replica = copies.peers_along(mesh, "pipeline", "tensor")
        self._input_peers = copies.peers_along(mesh, "pipeline", *(() if local else ("replicate", "shard")))
        stale = SavingHook.remove_from(model)
        self._held = copies.held_here(plan, state)
        seed = torch.tensor([_draw() if callable(weights) else 0], device=self._device)
        dist.broadcast(seed, 0)
        self._shards = None
        if mesh.shard > 1 or mesh.tensor > 1:
            self._shards = Shards(plan, model, state, self._held, self._device)
            self._shards.fill(state, self._held, weights, int(seed))
            state, self._held = self._shards.state, self._shards.held
        else:
            together(lambda: materialise(model, self._held, weights, self._device, int(seed)), self._device)
        copies.copy_from_leader(self._held)
        self._process = ThisProcess(mesh.coordinates(dist.get_rank()), self._device, group, self._shards, local)
        self._programs = Programs(retracer, self._process)
        self._state, self._known = state, set(map(id, state.values()))
        self._saved = set(model.state_dict() if isinstance(model, torch.nn.Module) else state)
        self._masters = Masters(plan.has_master_weights and not self._shards)  # shards are their own masters
        self._masters.provide(self._held)
        self._saving = SavingHook(model, state, self._held, self._masters)
        if weights is None:
            self._saving.inherit(stale)
        else:
            self._saving.left_behind(frozen_too=True)
        self._sole_stages = sole_stages(plan, self._held)
        self._lost: LostGradients | None = None
        self._raised = self._out_of_step = False

    @property
    def replica(self) -> int:
        """Which share of the batch this process works on: the `rank` of a `DistributedSampler`."""
        return self._retracer.plan.mesh.replica(self._process.at)

    @property
    def replicas(self) -> int:
        """The `num_replicas` of a `DistributedSampler`."""
        return self._retracer.plan.data_parallel

    def step(self, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, target: Any = None) -> torch.Tensor:
        """Forward and backward over the whole batch. Adds its gradient to `.grad`, and returns its loss."""
        self._get_ready()
        self._check_gradients()
        given = InputGradients((args, kwargs, target), len(self._known), self._input_peers)
        args, kwargs, target = given.inputs
        with torch.enable_grad():
            work = self._prepare(args, kwargs, target, backward=True)
        trained = [*(each for each in self._held if id(each.tensor) in work.trained), *given.held]
        weights = self._masters.of(trained)
        gradients = StepGradients(weights, trained, len(self._known) + len(given.held), work.divides_late, self._device)
        early = self._early_sums(work, weights, trained)
        try:
            with leaves.hooks_suspended(each.tensor for each in trained), self._masters.collecting(trained):
                shares = self._run(work, early)
            loss, count = self._total(work, shares)
            gradients.complete(count, early)
        except BaseException as error:
            gradients.abandon()
            if not gradients.reversible:
                self._lost = LostGradients(weights)
                error.add_note(LostGradients.NOTE)
            raise
        finally:
            self._masters.follow_the_model()
        self._saving.left_behind()
        if given.held:
            together(given.pass_on, self._device)
        return loss

    def evaluate(self, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, target: Any = None) -> Any:
        """Forward alone, in the model's own train or eval mode. Returns the loss on every rank.

        Where there is no loss, it returns the model's output on the ranks of the last stage, and None elsewhere.
        """
        self._get_ready()
        work = self._prepare(args, kwargs, target, backward=False)
        found = self._run(work, None)
        if work.loss_dtype:
            return self._total(work, found)[0]
        plan = self._retracer.plan
        if plan.data_parallel > 1 and not self._process.local_batches:
            group = self._replicas.group
            if self._process.at.pipeline == plan.stages[-1].rank:
                gathered: list[Any] = [None] * plan.data_parallel
                dist.all_gather_object(
                    gathered, [[t.cpu() for t in trees.flatten(each).tensors] for each in found], group
                )
                parts = [[tensor.to(self._device) for tensor in part] for own in gathered for part in own]
                found = [trees.fill(work.template, part) for part in parts]
        return work.merged(found) if found else None

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale all ranks' gradients so that their joint 2-norm is at most `max_norm`. Returns the norm before."""
        limit = max_norm if max_norm == float("inf") else finite_number("max_norm", max_norm, zero=True)
        self._check_gradients()
        return clip(self._weights(), limit, self._device)

    def save_checkpoint(self, path: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the folder `path`. If a rank dies meanwhile, the checkpoint that was there stays whole."""
        from fxcost.runtime import checkpoints

        checkpoints.save(path, self._contents(optimizer), self._draws, self._device)

    def load_checkpoint(self, path: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Read a checkpoint of this model, saved under any plan."""
        from fxcost.runtime import checkpoints

        checkpoints.load(path, self._contents(optimizer), self._device)
        self._masters.refresh()
        self._saving.left_behind(frozen_too=True)

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """This rank's, under the model's own names. A tied one comes once. With master weights, those."""
        self._masters.provide(self._held)
        weights = self._weights()
        return ((each.names[0], each.tensor) for each in weights if isinstance(each.tensor, torch.nn.Parameter))

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """On a rank that has none there is one without elements, since torch's optimizers refuse an empty list."""
        return iter([parameter for _, parameter in self.named_parameters()] or [self._nothing])

    def state_dict(self) -> dict[str, torch.Tensor]:
        """This rank's entries of the model's state dict."""
        return {name: each.tensor.detach() for each in self._weights() for name in each.names if name in self._saved}

    def _weights(self) -> list[copies.Held]:
        """What this rank holds, as the optimizer sees it."""
        self._masters.follow_the_model()
        return self._masters.of(self._held)

    def _contents(self, optimizer: torch.optim.Optimizer | None) -> "Contents":
        from fxcost.runtime.checkpoints import Contents

        names = {id(each.tensor): each.names[0] for each in (*self._held, *self._weights())}
        return Contents(self.state_dict(), self._saved, names, optimizer)

    def _get_ready(self) -> None:
        if self._out_of_step:
            raise UsageError("An earlier step was cut off between its messages. Start the processes again.")
        if self._raised and self._device.type == "cuda":
            gc.collect()  # the error's traceback holds that step's activations in a cycle, and a GPU has no room
        self._masters.refresh()

    def _check_gradients(self) -> None:
        if self._lost:
            self._masters.follow_the_model()
            together(self._lost.check_cleared, self._device)
            self._lost = None

    def _prepare(self, args: Any, kwargs: Any, target: Any, backward: bool) -> Work:
        local = self._process.local_batches
        facts: dict[str, Any] = {}
        of_batch = {} if local else facts  # what the ranks that share a batch must agree on

        def prepare() -> Work:
            self._follow_the_state()
            inputs, loss_fn = self._inputs(args, kwargs, target, backward)
            with self._sharing_tensors(), self._shards.standing_in() if self._shards else contextlib.nullcontext():
                work, mode = self._programs.work(
                    repeated(inputs, self.replicas) if local else inputs, loss_fn, backward
                )
            if work.trained - self._known:
                raise UsageError(
                    "The loss or a pass trains a parameter that is not the model's. Register it on the model."
                )
            tensors = [tensor for tensor, _ in tensors_of(inputs.tree)]
            batch = "the ranks of a replica the same batch" if local else "every rank the same batch"
            whole = batch if local else "every rank the whole batch"
            of_batch[f"got batches of different shapes. Pass {whole}."] = [tensor.shape for tensor in tensors]
            of_batch[f"got different data. Pass {batch}."] = [_sample(tensor) for tensor in tensors]
            of_batch["traced different graphs. Give them the same model and mode."] = work.boundaries, mode
            if local:
                facts["got different numbers of samples. Give each replica as many."] = inputs.size
                form = work.loss_dtype, work.divides_late, [each.shape for each in work.means.values()]
                facts["traced different losses. Give them the same model, mode and kinds of input."] = form, mode
            return work

        work = together(prepare, self._device, lambda _: facts)
        if local and len(self._one_replica.ranks) > 1:
            together(lambda: together(dict, self._device, lambda _: of_batch, self._one_replica.group), self._device)
        if local:
            work.pool(list(map(id, self._state.values())), self._replicas, self._device)
        return work

    def _early_sums(self, work: Work, weights: list[copies.Held], trained: list[copies.Held]) -> EarlySums:
        gradients = []
        for weight, copy in zip(weights, trained, strict=True):
            stage = self._sole_stages.get(copy.names[0])
            if stage is not None and id(copy.tensor) in work.trained and id(copy.tensor) not in work.looked_up:
                own = self._shards.gradient(copy, stage) if self._shards else of_parameter(weight, stage, copy.tensor)
                gradients.append(own)
        return EarlySums(gradients, work.turns)

    def _sharing_tensors(self) -> contextlib.AbstractContextManager[None]:
        return running_on(self._tensor_group) if self._tensor_group else contextlib.nullcontext()

    def _seed(self) -> int:
        """One for each rank of each replica, which the devices of a tensor group share."""
        seed = torch.tensor([_draw() + dist.get_rank()])
        if self._tensor_group:
            seed = seed.to(self._device)
            dist.broadcast(seed, group=self._tensor_group, group_src=0)
        return int(seed)

    def _follow_the_state(self) -> None:
        """A buffer that was assigned anew takes the old one's place. A new parameter has no optimizer."""
        model = self._retracer.model
        state = state_of(model) if isinstance(model, torch.nn.Module) else self._state
        changed = [name for name in {**self._state, **state} if state.get(name) is not self._state.get(name)]
        for name in changed:
            if any(isinstance(each.get(name), torch.nn.Parameter) for each in (state, self._state)):
                raise UsageError(
                    f"The parameter {name} was added, removed or replaced after the pipeline was made. Make a new "
                    "pipeline and optimizer, or copy values in place, as `load_state_dict` does without `assign`."
                )
        for at, each in enumerate(self._held if changed else ()):
            if (tensor := state.get(each.names[0], each.tensor)) is not each.tensor:
                tensor.data = tensor.data.to(self._device)
                self._held[at] = each._replace(tensor=tensor)
        self._state = state

    def _inputs(self, args: Any, kwargs: Any, target: Any, backward: bool) -> tuple[Inputs, Any]:
        records, loss_fn = self._retracer.plan.inputs, self._loss_fn
        if loss_fn is None and target is not None:
            raise UsageError("A target was given without a loss_fn. Give that to `pipeline`, or labels to the model.")
        if target is None and (has_target(records) or not self._retracer.plan.needs_loss_fn):
            if backward and has_target(records):
                raise UsageError("The plan's loss_fn takes a target. Pass it as `target=`.")
            loss_fn = loss_fn if backward else None
        inputs = Inputs.like(records, args, kwargs, target)
        if any(tensor.is_meta for tensor, _ in tensors_of(inputs.tree)):
            raise UsageError("An input is on the meta device, and has no data to train on. Pass real tensors.")
        return inputs.to(self._device), loss_fn

    def _run(self, work: Work, early: EarlySums | None) -> list[Any]:
        """With `early`, backward too. If a stage raises, every rank raises its error, with the buffers as before."""
        backward = early is not None
        changed = [each for each in self._held if id(each.tensor) in work.changed]
        before = [each.tensor.detach().clone() for each in changed]
        self._out_of_step = True
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(backward))
            stack.enter_context(torch.autocast(self._device.type, enabled=False))  # each op carries its own setting
            if work.random:
                # Stages draw different amounts. With generators of their own, the ranks' global ones stay
                # in step, which a data loader that shuffles relies on, and replicas get different masks.
                self._draws, seed = True, self._seed()
                stack.enter_context(torch.random.fork_rng([self._device] if self._device.type == "cuda" else []))
                seed_generators(seed, self._device)
            stack.enter_context(self._sharing_tensors())
            around: Mapping[int, Around] = {}
            if self._shards:
                trained = work.trained if backward else ()
                around = stack.enter_context(self._shards.running(work.turns, trained, work.overlaps))
            if early and early.numbers:
                around = stack.enter_context(early.running())
            failed = None
            try:
                found = work.run(around)
            except StageFailed as caught:
                failed = caught
        error = first_error(failed, self._device)
        self._out_of_step, self._raised = False, error is not None
        if error is not None:
            for each, values in zip(changed, before, strict=True):
                each.tensor.detach().copy_(values)
            raise error
        copies.copy_from_leader(changed)
        return found

    def _total(self, work: Work, shares: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the whole batch, and what it was divided by at the end."""
        counts = bool(shares) and self._process.at.tensor == 0  # the others of its group have the same
        total = torch.stack(shares).sum(0) if counts else torch.zeros(2, dtype=torch.float64, device=self._device)
        dist.all_reduce(total)
        count = total[1] if work.divides_late else total.new_ones(())
        return (total[0] / count).to(work.loss_dtype), count


def _device(model: Any) -> torch.device:
    """Under NCCL, the GPU that the model is on, else the one that the user or torchrun gave this process."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    index = next((parameter.device.index for parameter in parameters if parameter.is_cuda), None)
    if "nccl" not in dist.get_backend_config() or not torch.cuda.is_available():
        if index is not None:
            raise UsageError("The model is on a GPU, and gloo sends only CPU tensors. Use the nccl backend.")
        return torch.device("cpu")
    if index is None:
        index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _draw() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def _sample(tensor: torch.Tensor) -> bytes:
    picked = torch.take(
        tensor.detach(), torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLED | 1, device=tensor.device)
    )
    return picked.cpu().view(torch.uint8).numpy().tobytes()
