"""`Pipeline`: one rank's part of a plan, as something to train."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from fxcost import kernels
from fxcost.capture.inputs import Inputs, has_target
from fxcost.errors import GuardError, PlanError, UsageError
from fxcost.ir import trees
from fxcost.ir.batches import tensors_of
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number
from fxcost.runtime import state as copies
from fxcost.runtime.agreement import together
from fxcost.runtime.failures import StageFailed, first_error
from fxcost.runtime.gradients import InputGradients, LostGradients, StepGradients
from fxcost.runtime.losses import loss_of
from fxcost.runtime.masters import Masters
from fxcost.runtime.program import Feed, Program, ThisProcess
from fxcost.runtime.retracing import Retracer
from fxcost.runtime.saving import SavingHook
from fxcost.runtime.weights import materialise, seed_generators
from fxcost.torch_compat import leaves

if TYPE_CHECKING:
    from fxcost.runtime.checkpoints import Contents

MOST_PROGRAMS = 32  # shapes and modes whose traces are kept
_SAMPLED = 256  # elements of each input that the ranks compare


class Pipeline:
    """It comes from `Plan.pipeline`. Every rank makes the same calls, in the same order, with the same batch."""

    def __init__(self, retracer: Retracer, weights: Any, loss_fn: Callable[..., Any] | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise UsageError("There is no process group. Start under torchrun, and call init_process_group first.")
        plan, model = retracer.plan, retracer.model
        self._retracer, self._loss_fn, self._device = retracer, loss_fn, _device(model)
        self._programs: dict[Any, Program] = {}
        self._draws = False
        self._nothing = torch.nn.Parameter(torch.empty(0, device=self._device))
        mesh = plan.mesh

        def check() -> dict[str, torch.Tensor]:
            if dist.get_world_size() != mesh.world_size:
                raise PlanError(
                    f"The plan is for {mesh.world_size} processes ({mesh.pipeline} ranks × {mesh.data_parallel} "
                    f"replicas), and the world size is {dist.get_world_size()}. Start that many, or plan again."
                )
            if not (callable(loss_fn) or (loss_fn is None and not plan.needs_loss_fn)):
                raise UsageError("A saved plan holds no code. Pass the function that it was made with as `loss_fn`.")
            return retracer.checked_state()

        layout = [(stage.rank, stage.start, stage.state, stage.regions) for stage in plan.stages]
        facts = plan.schedule, plan.microbatch_size, plan.autocast, plan.fingerprint, layout
        other = "hold different plans. Make the plan once, save it, and load that file on every rank."
        state = together(check, self._device, lambda _: {other: facts})
        self._process = ThisProcess(
            mesh.coordinates(dist.get_rank()), self._device, copies.group_along(mesh, "pipeline")
        )
        dist.all_reduce(torch.zeros(1, device=self._device), group=self._process.group)  # NCCL's first call needs all
        stale = SavingHook.remove_from(model)
        self._known = set(map(id, state.values()))
        self._held = copies.held_here(plan, state)
        seed = torch.tensor([_draw() if callable(weights) else 0], device=self._device)
        dist.broadcast(seed, 0)
        together(lambda: materialise(model, self._held, weights, self._device, int(seed)), self._device)
        copies.copy_from_leader(self._held)
        self._saved = set(model.state_dict() if isinstance(model, torch.nn.Module) else state)
        self._masters = Masters(plan.has_master_weights)
        self._masters.provide(self._held)
        self._saving = SavingHook(model, state, self._held, self._masters)
        if weights is None:
            self._saving.inherit(stale)
        else:
            self._saving.left_behind(frozen_too=True)
        self._lost: LostGradients | None = None
        self._raised = self._out_of_step = False

    def step(self, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, target: Any = None) -> torch.Tensor:
        """Forward and backward over the whole batch. Adds its gradient to `.grad`, and returns its loss."""
        self._get_ready()
        self._check_gradients()
        given = InputGradients((args, kwargs, target), len(self._known))
        args, kwargs, target = given.inputs
        with torch.enable_grad():
            program, feed = self._prepare(args, kwargs, target, backward=True)
        trained = [*(each for each in self._held if id(each.tensor) in program.trained), *given.held]
        late = program.loss is not None and program.loss.late_count is not None
        weights = self._masters.of(trained)
        gradients = StepGradients(weights, trained, len(self._known) + len(given.held), late, self._device)
        try:
            with leaves.hooks_suspended(each.tensor for each in trained), self._masters.collecting(trained):
                shares = self._run(program, feed, backward=True)
            loss, count = self._total(program, shares)
            gradients.complete(count)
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
        program, feed = self._prepare(args, kwargs, target, backward=False)
        found = self._run(program, feed, backward=False)
        if program.loss is not None:
            return self._total(program, found)[0]
        plan = self._retracer.plan
        if plan.data_parallel > 1:
            group = copies.group_along(plan.mesh, "replicate", "shard")
            if self._process.at.pipeline == plan.stages[-1].rank:
                gathered: list[Any] = [None] * plan.data_parallel
                dist.all_gather_object(
                    gathered, [[t.cpu() for t in trees.flatten(each).tensors] for each in found], group
                )
                parts = [[tensor.to(self._device) for tensor in part] for own in gathered for part in own]
                found = [trees.fill(program.tape.template, part) for part in parts]
        return program.merged(found) if found else None

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale all ranks' gradients so that their joint 2-norm is at most `max_norm`. Returns the norm before."""
        limit = max_norm if max_norm == float("inf") else finite_number("max_norm", max_norm, zero=True)
        self._check_gradients()
        grads = [(each.tensor.grad, each.leads) for each in self._weights() if each.tensor.grad is not None]
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for grad in (grad for grad, leads in grads if leads):
            dense = grad.coalesce().values() if grad.is_sparse else grad
            by_dtype.setdefault(dense.dtype, []).append(torch.view_as_real(dense) if dense.is_complex() else dense)
        for alike in by_dtype.values():
            total += kernels.reduce(alike, "sumsq")
        dist.all_reduce(total)
        scale = (limit / (total.sqrt() + 1e-6)).clamp(max=1.0)
        for grad, _ in grads:
            grad.mul_(scale)
        return total.sqrt().float()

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

    def _prepare(self, args: Any, kwargs: Any, target: Any, backward: bool) -> tuple[Program, Feed]:
        facts: dict[str, Any] = {}

        def work() -> tuple[Program, Feed]:
            inputs, loss_fn = self._inputs(args, kwargs, target, backward)
            key = self._key(inputs, backward)
            program = self._programs.pop(key, None)
            feed = None
            if program:
                with contextlib.suppress(GuardError):  # it was traced for other values, so it is traced again
                    feed = program.feed(inputs)
            if program is None or feed is None:
                program = Program(self._retracer, self._process, inputs, loss_fn, backward)
                if program.trained - self._known:
                    raise UsageError("The loss trains a parameter that is not the model's. Register it on the model.")
                feed = program.feed(inputs)
            self._programs[key] = program
            if len(self._programs) > MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            tensors = [tensor for tensor, _ in tensors_of(inputs.tree)]
            facts["got batches of different shapes. Pass every rank the whole batch."] = [t.shape for t in tensors]
            facts["got different data. Pass every rank the same batch."] = [_sample(tensor) for tensor in tensors]
            facts["traced different graphs. Give them the same model and mode."] = program.boundaries, key[1:]
            return program, feed

        return together(work, self._device, lambda _: facts)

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

    def _key(self, inputs: Inputs, backward: bool) -> tuple[Any, ...]:
        """All that a trace depends on and that changes in ordinary use."""

        def form(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
            return repr(leaf) if isinstance(leaf, str | int | float | torch.Size | None) else id(leaf)

        model, kind = self._retracer.model, self._device.type
        is_module = isinstance(model, torch.nn.Module)
        return (
            tuple((path, form(leaf)) for path, leaf in trees.leaves(inputs.tree).items()),
            tuple(module.training for module in model.modules()) if is_module else (),
            tuple(parameter.requires_grad for parameter in model.parameters()) if is_module else (),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            backward,
        )

    def _run(self, program: Program, feed: Feed, backward: bool) -> list[Any]:
        """If a stage raises, every rank raises its error, with the buffers as they were."""
        changed = [each for each in self._held if id(each.tensor) in program.changed]
        before = [each.tensor.detach().clone() for each in changed]
        self._out_of_step = True
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(backward))
            stack.enter_context(torch.autocast(self._device.type, enabled=False))  # each op carries its own setting
            if program.random:
                # Stages draw different amounts. With generators of their own, the ranks' global ones stay
                # in step, which a data loader that shuffles relies on, and replicas get different masks.
                self._draws, seed = True, _draw() + dist.get_rank()
                stack.enter_context(torch.random.fork_rng([self._device] if self._device.type == "cuda" else []))
                seed_generators(seed, self._device)
            failed = None
            try:
                found = program.run(feed)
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

    def _total(self, program: Program, shares: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the whole batch, and what it was divided by at the end."""
        total = torch.stack(shares).sum(0) if shares else torch.zeros(2, dtype=torch.float64, device=self._device)
        dist.all_reduce(total)
        count = total[1] if program.loss and program.loss.late_count else total.new_ones(())
        loss = loss_of(program.tape)
        return (total[0] / count).to(loss.spec.dtype if loss else torch.float32), count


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
