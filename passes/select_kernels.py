"""`SelectKernels`: the fastest kernel that agrees, for each hot op or chain."""

import os
import time
import warnings

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from fxcost.capture.graph_tapes import current_tape
from fxcost.costs.counts.counting import Counter
from fxcost.costs.time.measured import signature_of
from fxcost.errors import FxcostWarning
from fxcost.hardware.catalogue import DeviceSpec, device_at_hand
from fxcost.hardware.store import Store
from fxcost.ir import annotations
from fxcost.ir.decisions import agreed
from fxcost.ir.tape import Step, Tape
from fxcost.kernels.candidates import SiteGroup, candidates_for, groups_of, hottest
from fxcost.kernels.fusing import in_place_of, key_of
from fxcost.kernels.stopwatch import Stopwatch
from fxcost.kernels.trials import Trial, race, stored_winner, verdict_of
from fxcost.passes.backward_cost import count_backward
from fxcost.passes.count_flops import count_forward
from fxcost.passes.measure_hot_ops import check_share
from fxcost.passes.own_rewrite import OwnRewrite
from fxcost.passes.shape_prop import ShapeProp, tape_for
from fxcost.probing.rewriting import rewritten
from fxcost.progress import progress_bar
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number


class SelectKernels(OwnRewrite):
    """Races ATen, our Triton kernels and Inductor on this machine's `device`, and returns a graph with the winners.

    It goes from the longest down, until `share` of the contractions' time and of the chains' is covered or `budget`
    seconds are spent. A candidate must agree with ATen and be faster beyond the noise, forward and backward
    together; one that fails is skipped with a warning. Results are kept in `measurements`, and a race that is
    there is not run again unless `again` is set. The new graph shares the old one's parameters, holds for the
    example's shapes, and has been through `ShapeProp`.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        *,
        share: float = 0.95,
        budget: float = 300.0,
        measurements: PathLike | None = "auto",
        again: bool = False,
    ) -> None:
        self._share, self._budget = check_share(share), finite_number("budget", budget)
        self._device, self._again = device_at_hand(device), again
        self._store = None if measurements is None else Store(measurements)
        self._measurements = None if measurements is None else os.fspath(measurements)
        if self._store:
            self._store.prepare()

    @property
    def options(self) -> dict[str, object]:
        return {"share": self._share, "budget": self._budget, "measurements": self._measurements}

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape = current_tape(graph_module, tape_for(graph_module, self._device))
        counter, kind = Counter(), self._device.kind
        groups = groups_of(tape, count_forward(tape, counter).calls, count_backward(tape, counter).calls, self._device)
        stored = self._store.current(self._device) if self._store and not self._again else {}
        hot = hottest(groups, self._share)
        winners = [stored_winner(tape, group, kind, stored) for group in hot]
        trials = self._race(tape, [group for group, winner in zip(hot, winners, strict=True) if not winner])
        raced = {id(trial.group): trial.winner.candidate for trial in trials}
        replacements: dict[Step, list[Step]] = {}
        for group, winner in zip(hot, winners, strict=True):
            winner = winner or raced.get(id(group))
            name = agreed(f"kernel {key_of(tape, group.sites[0])}", winner.name if winner else "aten")
            if name != "aten":
                candidate = next(each for each in candidates_for(tape, group, kind) if each.name == name)
                for site in group.sites:
                    replacements |= in_place_of(site, candidate.draft(site))
        if replacements:
            graph_module = ShapeProp().call(rewritten(graph_module, tape, replacements)).graph_module
            self._save_chains(annotations.peek(graph_module, "ShapeProp"), trials)
        annotations.put(graph_module, "SelectKernels", tuple(trials))
        return PassResult(graph_module, bool(replacements))

    def _race(self, tape: Tape, groups: list[SiteGroup]) -> list[Trial]:
        stopwatch, deadline = Stopwatch(torch.device(self._device.kind)), time.monotonic() + self._budget
        trials: list[Trial] = []
        with progress_bar("Compiling and timing") as progress:
            for done, group in enumerate(groups, 1):
                if time.monotonic() > deadline:
                    problem = f"The budget of {self._budget:g} s ran out after {len(trials)} of {len(groups)} races."
                    warnings.warn(f"{problem} Raise it to try the rest.", FxcostWarning, stacklevel=2)
                    break
                trials.append(race(tape, group, stopwatch))
                for entry in trials[-1].entries:
                    if entry.problem:
                        problem = f"{group.label}: {entry.candidate.name} is skipped ({entry.problem})."
                        warnings.warn(problem, FxcostWarning, stacklevel=2)
                if self._store:
                    self._store.add(self._device, verdict_of(tape, trials[-1]))
                progress(done / len(groups))
        return trials

    def _save_chains(self, tape: Tape, trials: list[Trial]) -> None:
        """A compiled chain is one call each way, so its race has already measured it."""
        if not (self._store and trials):
            return
        winners = {trial.winner.candidate.key: trial.winner for trial in trials}
        counter, seconds = Counter(), {}
        for direction, counts in (("forward", count_forward), ("backward", count_backward)):
            for call in {call for calls in counts(tape, counter).calls for call, _ in calls}:
                if call.op.name().startswith("fxcost::fused") and call.args[0] in winners:
                    seconds[signature_of(call, self._device)] = getattr(winners[call.args[0]], direction).median
        self._store.add(self._device, seconds)
