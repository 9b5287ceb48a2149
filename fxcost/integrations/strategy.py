"""A strategy for Lightning's `Trainer` that runs the module's own steps on a pipeline."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as lightning
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torchmetrics import Metric

from fxcost.errors import UsageError
from fxcost.integrations import plans
from fxcost.integrations.loaders import for_all_processes
from fxcost.integrations.plans import Example, GivenPlan
from fxcost.integrations.redirection import Redirection
from fxcost.integrations.strategy_steps import TracedStep
from fxcost.integrations.swapping import swapped
from fxcost.ir.annotations import state_of
from fxcost.runtime.pipeline import Pipeline
from fxcost.runtime.weights.holdings import GivenWeights
from fxcost.stages.placement import fingerprint

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_PRECISIONS = ("32-true", "64-true", "bf16-true", *_AUTOCAST)


class Strategy(DDPStrategy):
    """`plan` is a `Plan` or its file, for the module or for the network in it. Without one, it plans for the devices.

    A loader's batch is that of one process, as under DDP, unless `split_batches` makes it the whole batch.
    `weights` is as in `Plan.pipeline`. The other options are those with which `DDPStrategy` starts its processes.
    """

    strategy_name = "fxcost"

    def __init__(
        self, plan: GivenPlan = None, *, weights: GivenWeights = None, split_batches: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        if unknown := [*self._ddp_kwargs, *(name for name in options if name.startswith("ddp_comm"))]:
            raise UsageError(f"{unknown[0]} is an option of DistributedDataParallel, which a plan does not use.")
        if self._start_method != "popen":
            raise UsageError("start_method would copy the trained model out of one process. Leave it out.")
        self.plan = plans.read(plan)
        self._weights = weights
        self._split_batches = split_batches
        self._pipelined: tuple[torch.nn.Module, Pipeline] | None = None
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # set aside while Lightning zeroes them
        self._resumed: tuple[Path, bool] | None = None  # the checkpoint, and whether it is trusted

    @property
    def pipeline(self) -> Pipeline:
        """It is made when it is first needed, so every process must ask."""
        module = self.lightning_module
        if module is None:
            raise UsageError("There is no pipeline before the trainer has a module. Call fit or validate first.")
        if self._pipelined is None or self._pipelined[0] is not module:
            self._check(module)
            plans.draw_as_the_first_process()
            self.precision_plugin.convert_module(module)
            autocast = _AUTOCAST.get(self.precision_plugin.precision)
            self._step = TracedStep(module)
            if self.plan is None:
                self.plan = plans.for_these_processes(
                    module, self._example, self.root_device, autocast, self._step.apart
                )
            plans.check_precision(self.plan, autocast, "`precision`")
            self._network = _planned_part(module, self.plan._record.fingerprint)
            with self._step.apart():
                pipeline = plans.pipeline_for(self.plan, self._network, self._weights)
            self._pipelined = module, pipeline
        return self._pipelined[1]

    def _check(self, module: Any) -> None:
        refusals = {
            "automatic_optimization=False": not module.automatic_optimization,
            "A `backward` of the module's own": type(module).backward is not lightning.LightningModule.backward,
            "training_step(dataloader_iter)": "dataloader_iter" in inspect.signature(module.training_step).parameters,
        }
        if name := next((name for name, is_used in refusals.items() if is_used), None):
            raise UsageError(f"{name} cannot be honoured under a plan. Let training_step map a batch to a loss.")
        if (precision := self.precision_plugin.precision) not in _PRECISIONS:
            raise UsageError(f"precision={precision!r} cannot be honoured under a plan. Use {', '.join(_PRECISIONS)}.")

    def _example(self) -> Example:
        module: Any = self.lightning_module
        source = module.trainer.fit_loop._data_source
        if not source.is_defined():
            raise UsageError("Without a plan, one is made from the first training batch. Call fit first, or give one.")
        batch = next(iter(self.process_dataloader(source.dataloader())))
        batch = self.batch_to_device(module._on_before_batch_transfer(self.precision_plugin.convert_input(batch)))
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        return Example(self._step.forward, self._step.arguments(batch, *[0] * takes_index), {})

    # Setting up

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._redirection = Redirection(self.pipeline, self._network, self._step.apart)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.precision_plugin.clip_grad_by_norm = self._clip

    def model_to_device(self) -> None:
        """The pipeline moves only what this process holds. Each metric sees the whole batch, and needs no other's."""
        module: Any = self.lightning_module
        module._device = self.root_device
        for metric in (each for each in module.modules() if isinstance(each, Metric)):
            metric.to(self.root_device)
            metric.distributed_available_fn = bool

    def connect(self, model: Any) -> None:
        """Lightning is to give every process all the data."""
        super().connect(model)
        model.trainer._accelerator_connector.use_distributed_sampler = False

    def process_dataloader(self, dataloader: object) -> Any:
        times = 1 if self._split_batches else self.world_size
        joined = for_all_processes(dataloader, times, "Strategy(split_batches=True)")
        _auto_add_worker_init_fn(joined, rank=0)  # or Lightning would seed each process's workers apart
        return joined

    def teardown(self) -> None:
        """The weights stay where they are, for the next call of the trainer."""
        with swapped(self, _lightning_module=None, _model=None, _optimizers=[]):
            super().teardown()

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Backward runs here too. Lightning zeroes the gradients between this and `backward`, so they wait aside."""
        pipeline, trainer = self.pipeline, self.lightning_module.trainer  # type: ignore[union-attr]
        is_first = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        parameters = [each for group in self.optimizers[0].param_groups for each in group["params"]] if is_first else []
        for each in parameters:
            each.grad = None
        arguments = self._step.arguments(*args)
        with self.precision_plugin.train_step_context(), self._step.apart():
            pipeline.step(arguments, scaler=getattr(self.precision_plugin, "scaler", None), forward=self._step.forward)
        self._gradients = [(each, each.grad) for each in parameters]
        for each in parameters:
            each.grad = None
        with swapped(self.lightning_module, _current_fx_name="training_step"):
            return self._step.finish(pipeline.metrics)

    def backward(self, closure_loss: torch.Tensor, optimizer: object, *args: Any, **kwargs: Any) -> torch.Tensor:
        module: Any = self.lightning_module
        closure_loss = self.precision_plugin.pre_backward(closure_loss, module)
        while self._gradients:
            parameter, gradient = self._gradients.pop()
            parameter.grad = gradient
        return self.precision_plugin.post_backward(closure_loss, module)

    def _clip(self, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, each in self._network.named_parameters():
            if id(each) not in own and each.requires_grad:
                raise UsageError(f"gradient_clip_val would count {name}, which the optimizer lacks. Freeze it.")
        self.pipeline.clip_grad_norm_(clip_val)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().predict_step(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """What the pipeline keeps must serve training too, which tensors from inference mode cannot."""
        with torch.inference_mode(False), torch.no_grad(), self._redirection.active():
            yield

    # Every process has the whole batch's results.

    def reduce(self, tensor: Any, group: object = None, reduce_op: object = "mean") -> Any:
        return tensor

    def all_gather(self, tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> torch.Tensor:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    # A checkpoint is the pipeline's folder, with all else of Lightning's as its extra state.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: object = None) -> None:
        if storage_options is not None:
            raise UsageError("storage_options cannot be honoured under a plan. Save to a folder that all can reach.")
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        self.pipeline.save_checkpoint(self.broadcast(filepath), optimizers, checkpoint if self.is_global_zero else None)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path = Path(self.broadcast(checkpoint_path))
        if path.is_file():
            raise UsageError(f"{path} was saved without a plan. Read it with load_from_checkpoint, and fit that.")
        self._resumed = path, weights_only is False
        checkpoint: dict[str, Any] = self.pipeline.load_checkpoint(path, trust=weights_only is False)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """`load_checkpoint` has."""

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._resumed is not None
        path, trust = self._resumed
        self.pipeline.load_checkpoint(path, self.optimizers, trust=trust)


def _planned_part(module: torch.nn.Module, planned: str) -> torch.nn.Module:
    """The module that has all the state, under the names that the plan knows. If none has, the pipeline says so."""
    state = {id(each) for each in state_of(module).values()}
    for part in module.modules():
        own = state_of(part)
        if set(map(id, own.values())) == state and fingerprint(own) == planned:
            return part
    return module
