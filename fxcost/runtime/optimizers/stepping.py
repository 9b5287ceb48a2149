"""What happens around `optimizer.step()` where a plan divides the parameters among processes.

| The step | In a pipeline | On DTensors |
|---|---|---|
| Updates each element on its own | skips other ranks' parameters | runs on the pieces |
| Needs a whole parameter | skips other ranks' parameters | runs on the parameter's keeper |
| Needs all parameters | is refused | runs on the DTensors if that gives the same, and is refused otherwise |
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxcost.errors import UsageError
from fxcost.ir import generators
from fxcost.records.plan import PlanRecord
from fxcost.runtime.optimizers.doubles import parameters_of, take_out
from fxcost.runtime.optimizers.dry_runs import DryRuns, Traits
from fxcost.runtime.optimizers.gathering import Keepers
from fxcost.runtime.weights.elsewhere import Elsewhere, outdate
from fxcost.runtime.weights.holdings import Holdings
from fxcost.runtime.weights.pieces import home_of
from fxcost.runtime.weights.state import ranks_of
from fxcost.torch_compat import optimizer_hooks, subclasses

_Arguments = tuple[tuple[object, ...], dict[str, object]]  # of `step`, with the optimizer first
_Closure = Callable[[], object]
_OR_INEXACT = "exact=False, given to `pipeline`, lets it step on what each process has."


class _Verdict(NamedTuple):
    parameters: list[tuple[int, bool]]  # that it holds for: their ids, and whether they train
    gathers: bool
    skips_missing_gradients: bool
    refusal: str | None


class Optimizers:
    """Those that hold parameters of one pipeline's model, whenever and however they were made."""

    def __init__(self, plan: PlanRecord, holdings: Holdings, device: torch.device, exact: bool) -> None:
        """Every process makes one."""
        self._device = device
        self._home = home_of(plan.layout, device)
        self._exact = exact
        self.draws = False  # whether a step has drawn from torch's generator, which a checkpoint must then hold
        self._holdings = holdings
        self._state = holdings.state  # so that their ids stay theirs
        self.ranks = ranks_of(plan, holdings.state)
        self._keepers = None
        owned = (each for each in plan.expert_weights if each.owner is not None)
        self._owners = {id(holdings.state[each.name]): each.owner for each in owned}
        if holdings.shards:
            sharers = holdings.shards.sharers
            self._keepers = Keepers(
                [(each.tensor, sharers[each.number].peers) for each in holdings.held if each.number in sharers]
            )
        self._verdicts = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Verdict]()
        _pipelines[:] = [weakref.ref(self), *(each for each in _pipelines if each())]
        _watch_all_steps()

    def keepers_for(self, optimizer: torch.optim.Optimizer) -> Keepers | None:
        """None if its state lies as the parameters do. All processes must ask."""
        return self._keepers if self._keepers and self._verdict(optimizer, False).gathers else None

    def admit(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> "_Step":
        """Its step is about to begin."""
        if has_closure:  # it may run the first step, and by then this one must know which parameters to skip
            self._holdings.hide_others()
        verdict = self._verdict(optimizer, has_closure)
        if verdict.refusal and self._exact:
            raise UsageError(f"{type(optimizer).__name__} {verdict.refusal} No weight has changed. {_OR_INEXACT}")
        keepers = self._keepers if verdict.gathers else None
        return _Step(optimizer, keepers, verdict.skips_missing_gradients, self._device)

    def _verdict(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> _Verdict:
        with subclasses.as_plain_tensors():
            parameters = [(id(each), each.requires_grad) for each in parameters_of(optimizer)]
        earlier = self._verdicts.get(optimizer)
        if earlier and earlier.parameters == parameters:
            return earlier
        is_spread = len({(self.ranks.get(key), self._owners.get(key)) for key, trains in parameters if trains}) > 1
        if not (is_spread or self._keepers):
            return _Verdict(parameters, gathers=False, skips_missing_gradients=True, refusal=None)
        runs = DryRuns(optimizer, self._home, has_closure)
        traits = runs.traits
        if earlier and traits.failure:  # its state is no longer what its constructor made
            verdict = earlier._replace(parameters=parameters)
        else:
            refusal = self._refusal(traits, is_spread, runs.is_alike_on_shards)
            gathers = not (traits.is_elementwise or traits.is_coupled or traits.keeps_parameters)
            gathers = gathers or bool(earlier and earlier.gathers)  # its state is already with the keepers
            verdict = _Verdict(parameters, gathers, traits.skips_missing_gradients, refusal)
        self._verdicts[optimizer] = verdict
        return verdict

    def _refusal(self, traits: Traits, is_spread: bool, is_alike_on_shards: Callable[[], bool]) -> str | None:
        """`is_spread` says that the optimizer's parameters lie on different ranks of the pipeline."""
        replicas = "Plan with plain replicas, or use another optimizer."
        if traits.failure:
            return (
                f"could not step on small copies of its parameters ({traits.failure}), so it is not known whether its "
                f"step can be divided among processes. {replicas}"
            )
        if traits.draws:
            return f"draws random numbers, which would differ among the processes that divide its step. {replicas}"
        if traits.is_coupled and is_spread:
            return (
                "updates each parameter from others too, as by a global norm, and those are on other ranks of the "
                f"pipeline. If it clips, turn that off and call pipe.clip_grad_norm_. Or: {replicas}"
            )
        if not self._keepers:
            return None
        if traits.needs_sparse_gradients:
            return f"needs sparse gradients, and sharded or tensor-parallel ones are dense. {replicas}"
        needs_all = traits.is_coupled or (traits.keeps_parameters and not traits.is_elementwise)
        if needs_all and not is_alike_on_shards():
            return f"needs all its parameters at once, and does not work on sharded or tensor-parallel ones. {replicas}"
        return None


class _Step:
    """One that has begun. Meanwhile the optimizer sees only the gradients that this process is to apply."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        keepers: Keepers | None,
        skips_missing_gradients: bool,
        device: torch.device,
    ) -> None:
        self.nested = 0  # calls of a base class's step that are running, around which torch calls the hooks too
        self._device = device
        self._random_states = generators.states_of(device)
        self._keepers = keepers
        self._skips_missing_gradients = skips_missing_gradients
        self._put_back: Callable[[], None] = lambda: None
        self._absent = [each for each in parameters_of(optimizer) if isinstance(each, Elsewhere)]
        self._grads: list[torch.Tensor | None] = []
        self._wholes: dict[torch.Tensor, torch.Tensor] = {}

    def begin(self, optimizer: torch.optim.Optimizer, closure: _Closure | None) -> _Closure | None:
        """Returns the closure to use."""
        if closure and self._keepers:  # the gradients must be there to be gathered
            with torch.enable_grad():
                loss = closure()
            closure = lambda: loss  # noqa: E731
        self._hide_gradients()
        if self._keepers:
            self._wholes = self._keepers.gather(optimizer)
        if not self._skips_missing_gradients:
            left_out = [*self._absent, *(each for each in self._wholes.values() if each.grad is None)]
            self._put_back = take_out(optimizer, set(map(id, left_out)))
        return functools.partial(self._evaluate, closure) if closure and not self._keepers else closure

    def end(self, optimizer: torch.optim.Optimizer) -> None:
        self._put_back()
        if self._keepers:
            self._keepers.scatter(optimizer, self._wholes)
        self._show_gradients()

    def has_drawn(self) -> bool:
        return not all(map(torch.equal, self._random_states, generators.states_of(self._device)))

    def abandon(self) -> None:
        """No hook is called after a step that raises, so the next one has to."""
        if self._wholes:
            raise UsageError("This optimizer's last step was cut off. Start again from the last checkpoint.")
        self._put_back()

    def _evaluate(self, closure: _Closure) -> object:
        self._show_gradients()
        loss = closure()
        self._hide_gradients()
        return loss

    def _hide_gradients(self) -> None:
        self._grads = [each.grad for each in self._absent]
        for each in self._absent:
            if each.grad is not None:
                outdate(each)
            each.grad = None

    def _show_gradients(self) -> None:
        for each, grad in zip(self._absent, self._grads, strict=True):
            each.grad = grad


_pipelines: list["weakref.ref[Optimizers]"] = []  # the latest first
_steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Step]()


@functools.cache
def _watch_all_steps() -> None:
    register_optimizer_step_pre_hook(_admit)


def _pipeline_of(optimizer: torch.optim.Optimizer) -> Optimizers | None:
    alive = filter(None, (reference() for reference in _pipelines))
    return next((each for each in alive if not each.ranks.keys().isdisjoint(map(id, parameters_of(optimizer)))), None)


@optimizer_hooks.uncompiled
def _admit(optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """The rest is done inside the user's own hooks, which so see the parameters as all other code does."""
    if step := _steps.get(optimizer):
        if _is_inside_step(optimizer):
            step.nested += 1
            return
        step.abandon()
        del _steps[optimizer]
    if pipeline := _pipeline_of(optimizer):
        _steps[optimizer] = pipeline.admit(optimizer, _closure_in(args, kwargs) is not None)
        optimizer_hooks.put_innermost(optimizer, _before, _after)


@optimizer_hooks.uncompiled
def _before(optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> _Arguments:
    step = _steps.get(optimizer)
    if not step or step.nested or (closure := step.begin(optimizer, _closure_in(args, kwargs))) is None:
        return args, kwargs
    return (args, {**kwargs, "closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)


@optimizer_hooks.uncompiled
def _after(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if (step := _steps.get(optimizer)) and step.nested:
        step.nested -= 1
    elif step:
        step.end(optimizer)
        del _steps[optimizer]
        if step.has_drawn() and (pipeline := _pipeline_of(optimizer)):
            pipeline.draws = True


def _is_inside_step(optimizer: torch.optim.Optimizer) -> bool:
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer):
        frame = frame.f_back
    return frame is not None


def _closure_in(args: tuple[object, ...], kwargs: Mapping[str, object]) -> _Closure | None:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) else None
