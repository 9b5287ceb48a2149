"""`SelectKernels`: the fastest kernel that agrees, for each hot op or chain."""

import time
import warnings

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.capture import annotations
from fxcost.capture.tape import Step
from fxcost.costs.counting import Counter
from fxcost.costs.timing_measured import signature_of
from fxcost.errors import FxcostWarning
from fxcost.hardware.catalogue import DeviceSpec, device_at_hand
from fxcost.hardware.store import Store
from fxcost.kernels.candidates import groups_of, hottest
from fxcost.kernels.rewriting import rewritten
from fxcost.kernels.stopwatch import Stopwatch
from fxcost.kernels.trials import Trial, race
from fxcost.passes.backward_cost import count_backward
from fxcost.passes.count_flops import count_forward
from fxcost.passes.measure_hot_ops import check_share, progress_bar
from fxcost.passes.shape_prop import ShapeProp, tape_for
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number


class SelectKernels(PassBase):
    """Races ATen, our Triton kernels and Inductor on this machine's `device`, and returns a graph with the winners.

    It goes from the longest down, until `share` of the contractions' time and of the chains' is covered or
    `budget` seconds are spent.
    A candidate must agree with ATen and be faster beyond the noise, forward and backward together; one
    that fails is skipped with a warning. The new graph shares the old one's parameters, holds for the example's
    shapes, and has been through `ShapeProp`. The winners' times are added to `measurements`.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        *,
        share: float = 0.95,
        budget: float = 300.0,
        measurements: PathLike | None = "auto",
    ) -> None:
        self._share, self._budget = check_share(share), finite_number("budget", budget)
        self._device = device_at_hand(device)
        self._store = None if measurements is None else Store(measurements)
        if self._store:
            self._store.prepare()

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape, counter = tape_for(graph_module, self._device), Counter()
        groups = groups_of(tape, count_forward(tape, counter).calls, count_backward(tape, counter).calls, self._device)
        stopwatch, deadline = Stopwatch(torch.device(self._device.kind)), time.monotonic() + self._budget
        hot = hottest(groups, self._share)
        trials: list[Trial] = []
        with progress_bar() as progress:
            task = progress.add_task("Compiling and timing", total=len(hot))
            for group in hot:
                if time.monotonic() > deadline:
                    problem = f"The budget of {self._budget:g} s ran out after {len(trials)} of {len(hot)} races."
                    warnings.warn(f"{problem} Raise it to try the rest.", FxcostWarning, stacklevel=2)
                    break
                trials.append(race(tape, group, stopwatch))
                progress.update(task, advance=1, refresh=True)
        replacements: dict[Step, list[Step]] = {}
        for trial in trials:
            for entry in trial.entries:
                if entry.problem:
                    problem = f"{trial.group.label}: {entry.candidate.name} is skipped ({entry.problem})."
                    warnings.warn(problem, FxcostWarning, stacklevel=2)
            if trial.winner is not trial.entries[0]:
                for site in trial.group.sites:
                    replacements |= {step: [] for step in site.steps}
                    replacements[site.steps[-1]] = trial.winner.candidate.draft(site)
        if replacements:
            graph_module = ShapeProp().call(rewritten(tape, replacements)).graph_module
            self._save(graph_module, trials)
        annotations.put(graph_module, "SelectKernels", tuple(trials))
        return PassResult(graph_module, bool(replacements))

    def _save(self, graph_module: fx.GraphModule, trials: list[Trial]) -> None:
        """A compiled chain is one call each way, so its race has already measured it."""
        if not self._store:
            return
        tape = annotations.peek(graph_module, "ShapeProp")
        winners = {trial.winner.candidate.key: trial.winner for trial in trials}
        counter, seconds = Counter(), {}
        for direction, counts in (("forward", count_forward), ("backward", count_backward)):
            for call in {call for calls in counts(tape, counter).calls for call, _ in calls}:
                if call.op.name().startswith("fxcost::fused") and call.args[0] in winners:
                    seconds[signature_of(call, self._device)] = getattr(winners[call.args[0]], direction).median
        self._store.add(self._device, seconds)
