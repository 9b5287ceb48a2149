"""`MeasureHotOps`: real times for the ops that make up most of a step."""

import collections
import time
import warnings
from typing import NamedTuple

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.errors import FxcostWarning, UsageError
from fxcost.hardware.catalogue import DeviceSpec, device_at_hand
from fxcost.hardware.store import Store
from fxcost.ir import annotations
from fxcost.kernels import hot_ops
from fxcost.passes.estimate_time import EstimateTime, step_calls
from fxcost.progress import progress_bar
from fxcost.records.files import PathLike
from fxcost.records.limits import finite_number

_SAVE_EVERY = 5.0  # seconds, so that a killed run loses little


class Measured(NamedTuple):
    hardware: str
    outcomes: tuple[hot_ops.JobResult, ...]
    share: float

    @property
    def seconds(self) -> dict[str, float]:
        return {each.job.signature: each.seconds for each in self.outcomes if each.seconds}


class MeasureHotOps(PassBase):
    """Times distinct ops one at a time on this machine's `device`, and sets `node.meta["time"]` with them.

    It goes from the longest down, until `share` of the step is measured or `budget` seconds are spent. Backward
    is included after `BackwardCost`, and the optimizer after `EstimateMemory`. Times are added to `measurements`
    ("auto" for the user's cache, a file, or None), and those already there are reused unless `again` is set.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        *,
        share: float = 0.95,
        budget: float = 120.0,
        measurements: PathLike | None = "auto",
        again: bool = False,
    ) -> None:
        self._share, self._budget = check_share(share), finite_number("budget", budget)
        self._device, self._again = device_at_hand(device), again
        self._store = None if measurements is None else Store(measurements)
        if self._store:
            self._store.prepare()

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.require(graph_module, self, "ShapeProp", "CountFlops")

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        jobs = hot_ops.call_jobs(step_calls(graph_module, self._device).distinct(), self._device)
        if memory := annotations.peek(graph_module, "EstimateMemory"):
            params = [value.spec for value in memory.liveness.trained]
            jobs += hot_ops.optimizer_jobs(memory.optimizer, params, self._device)
        measured = self._measure(jobs)
        annotations.put(graph_module, "MeasureHotOps", measured)
        reasons = collections.Counter(each.note for each in measured.outcomes if not each.seconds)
        if reasons and measured.share < self._share:
            why = "; ".join(f"{count} ({note})" for note, count in reasons.most_common(3))
            problem = f"Only {measured.share:.0%} of the step is measured. Ops that keep their estimates: {why}."
            warnings.warn(problem, FxcostWarning, stacklevel=2)
        return EstimateTime(self._device, measurements=None).call(graph_module)

    def _measure(self, jobs: list[hot_ops.Job]) -> Measured:
        known = self._store.current(self._device) if self._store and not self._again else {}
        outcomes, unsaved, share, saved_at = {}, {}, 0.0, time.monotonic()
        try:
            with progress_bar("Measuring") as progress:
                for outcome, share in hot_ops.measure(jobs, self._device, known, self._share, self._budget):
                    outcomes[outcome.job.signature] = outcome
                    if outcome.seconds and not outcome.note:
                        unsaved[outcome.job.signature] = outcome.seconds
                    if self._store and time.monotonic() - saved_at > _SAVE_EVERY:
                        self._store.add(self._device, unsaved)
                        unsaved, saved_at = {}, time.monotonic()
                    progress(share / (self._share or 1))
        finally:
            if self._store and unsaved:
                self._store.add(self._device, unsaved)
        return Measured(self._device.hardware, tuple(outcomes.values()), share)


def check_share(share: float) -> float:
    if finite_number("share", share) > 1:
        raise UsageError(f"share is {share!r}. Give a fraction of the step, such as 0.95.")
    return float(share)
