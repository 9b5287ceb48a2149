"""One rank's graphs and schedule for inputs of one shape, in one mode."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fxcost.capture.inputs import Inputs
from fxcost.capture.tracking import value_now
from fxcost.capture.watching import Change, Watch
from fxcost.errors import FxcostWarning, GuardError, NotExact, TraceError
from fxcost.exactness.separation import Method
from fxcost.ir import trees
from fxcost.ir.tape import Tape
from fxcost.runtime.tracing.blanks import reasons_against_blanks
from fxcost.runtime.tracing.computations import Computation
from fxcost.runtime.tracing.input_values import Guards, Tensors
from fxcost.runtime.tracing.microbatch import MicrobatchGraph, ThisProcess
from fxcost.runtime.tracing.overruns import Overruns
from fxcost.runtime.tracing.retracing import Retracer
from fxcost.runtime.tracing.shared_modules import SharedModules
from fxcost.runtime.tracing.stages import Timetable
from fxcost.runtime.training.work import BatchWork, Microbatch

_SPARE_GRAPHS = 8  # kept beyond one for each micro-batch
_OTHER_PATHS = (
    "The model takes other paths for some micro-batches, which differ in where samples meet or in what the loss "
    "divides by. Treat all samples alike, without reading their values in Python."
)
_log = logging.getLogger("fxcost")
Traced = TypeVar("Traced")


class Program:
    """Building one sends nothing, so that a failure can be shared with the other ranks first.

    `size` is that of a micro-batch.
    `tracked` takes a batch, and puts a stand-in in the place of each Python number that changes from step to step.
    """

    def __init__(
        self,
        retracer: Retracer,
        process: ThisProcess,
        inputs: Inputs,
        size: int,
        computation: Computation,
        backward: bool,
        watch: Watch,
        tracked: Callable[[Inputs], Inputs],
        forms: Mapping[int, SharedModules],
    ) -> None:
        plan = retracer.plan
        self._retracer, self._process = retracer, process
        self.watch, self._tracked = watch, tracked
        self._forms: Mapping[int, SharedModules] | None = forms  # for its first graph
        self._has_target, self._warned = computation.loss_fn is not None, set[str]()
        method = Method.of(retracer.exact, inputs.size // size == plan.data_parallel)
        self._batch = batch = self._traced(lambda: retracer.batch(tracked(inputs), size, computation, backward, method))
        self._counters = None if batch.whole is None else self._counters_of(batch.whole, inputs)
        self._guards = batch.whole and Guards(batch.whole, batch.whole.reads_dynamic_shapes, process.device)
        self._graphs: list[MicrobatchGraph] = []
        self._needs_tapes = True  # to trace micro-batches that take other paths
        replica = process.replica
        first, last = (-(-batch.count * each // plan.data_parallel) for each in (replica, replica + 1))
        self._share = slice(first, last)
        # A short batch may leave a replica less, or nothing. One that holds shards or experts still takes every turn.
        is_needed = plan.layout.sharding.divides or plan.expert_parallel > 1
        self._turns = -(-batch.count // plan.data_parallel) if is_needed else last - first
        self._has_blanks = plan.expert_parallel > 1 and batch.count % plan.data_parallel != 0  # on any replica
        self._timetables: dict[tuple[bool, int], Timetable] = {}

    @property
    def calls(self) -> int:
        """How many traced calls it keeps in memory."""
        whole = self._batch.whole
        return (len(whole.steps) if whole else 0) + sum(graph.calls for graph in self._graphs)

    def holds_for(self, inputs: Inputs) -> bool:
        """Whether the trace of the whole batch read nothing from its data that differs in these."""
        try:
            if self._guards:
                self._guards.check(self._tensors(inputs))
        except GuardError:
            return False
        return True

    def work(self, inputs: Inputs, overruns: Overruns | None = None) -> BatchWork:
        """Every rank looks at every micro-batch that it has, so that all make the same traces, and know every count."""
        batch, own = self._batch, range(self._batch.count)[self._share]
        seen = self._microbatches(inputs, own if self._process.sees_only_its_own else range(batch.count))
        del self._graphs[batch.count + _SPARE_GRAPHS :]
        for value in batch.whole.inputs if batch.whole else ():
            value.tensor = None  # or each kept trace would keep a batch alive
        blanks = self._turns - len(own) if self._has_blanks else 0
        work = BatchWork(
            self._process,
            seen=list(seen.values()),
            own=[seen[at] for at in own],
            blanks=blanks,
            batch=self._tensors(inputs),
            parts=batch.count,
            turns=self._turns,
            timetable=self._timetable,
            count_up=self._count_up if self._counters else None,
        )
        first = next(iter(seen.values())).graph
        if overruns:
            overruns.check(first, inputs, batch.size, len(own) + blanks)
        if self._needs_tapes and first.holds_for_any_data and not self._retracer.has_users_passes:
            self._needs_tapes = False
            first.drop_tapes()
            if batch.whole:
                batch.whole.dismantle()
                batch.whole = None
        return work

    def _microbatches(self, inputs: Inputs, numbers: range) -> dict[int, Microbatch]:
        """Their graphs must agree on where samples meet. If they do not, all take on each other's meetings."""
        batch = self._batch
        data = {at: self._tensors(inputs.part(at * batch.size, batch.size)) for at in numbers}
        while True:
            found = {at: Microbatch(at, self._graph_for(inputs, at, tensors), tensors) for at, tensors in data.items()}
            graphs = {each.graph for each in found.values()}
            if len(graphs) == 1 or len({graph.form for graph in graphs}) == 1:
                return found
            meetings = {step for graph in graphs for step in graph.meeting}
            if meetings <= batch.given_up:
                raise NotExact([_OTHER_PATHS])
            batch.given_up |= meetings
            self._graphs.clear()

    def _timetable(self, backward: bool, turns: int) -> Timetable:
        if (backward, turns) not in self._timetables:
            plan, process = self._retracer.plan, self._process
            events = self._retracer.pattern.events(len(plan.ranks), len(plan.stages) // len(plan.ranks), turns)
            timetable = Timetable(events, process.rank, backward, process.device, process.group)
            self._timetables[backward, turns] = timetable
        return self._timetables[backward, turns]

    def _counters_of(self, tape: Tape, inputs: Inputs) -> list[Change]:
        """What the forward that was just traced does to Python numbers: in closures and globals, and on the model."""
        elsewhere = self.watch.changes
        if not tape.assignments:
            return elsewhere
        with self.watch.tracing():
            assignments = self._batch.counters(tape, self._tracked(inputs))
        on_the_model = [Change(functools.partial(table.__setitem__, name), new) for table, name, new in assignments]
        return [*elsewhere, *on_the_model]

    def _count_up(self) -> None:
        for assign, number in [(each.assign, value_now(each.number)) for each in self._counters or ()]:
            assign(number)

    def _graph_for(self, inputs: Inputs, index: int, tensors: Tensors) -> MicrobatchGraph:
        for graph in self._graphs:
            if graph.index in (None, index):
                with contextlib.suppress(GuardError):
                    graph.guards.check(tensors)
                    return graph
        if len(self._graphs) == 1:
            _log.info("Micro-batches need traces of their own: the model reads values, or loops over samples.")
        graph, tape = self._traced(lambda: self._new_graph(inputs, index))
        if self._counters is None:
            self._counters = self._counters_of(tape, inputs)
        graph.guards.check(tensors)
        self._graphs.insert(0, graph)
        return graph

    def _new_graph(self, inputs: Inputs, index: int) -> tuple[MicrobatchGraph, Tape]:
        with self._retracer.agreeing():
            uneven, known = self._process.sees_only_its_own, self._retracer.batch_sizes
            tape, separation, reasons = self._batch.proved(self._tracked(inputs), index, uneven, known)
            if self._has_blanks:
                reasons = [*reasons, *reasons_against_blanks(tape)]
            if reasons and self._retracer.exact:
                raise NotExact(reasons)
            self._warn([*tape.warnings, *reasons])
            forms, self._forms = self._forms, None
            graph = MicrobatchGraph(self._retracer, self._process, tape, separation, self._batch.whole, index, forms)
        return graph, tape

    def _traced(self, trace: Callable[[], Traced]) -> Traced:
        try:
            with self.watch.tracing():
                traced = trace()
        except TraceError:
            if not self.watch.stop_tracking():
                raise
            return self._traced(trace)
        self.watch.settle()
        return traced

    def _warn(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, FxcostWarning, stacklevel=2)

    def _tensors(self, inputs: Inputs) -> Tensors:
        return trees.flatten(inputs.tree if self._has_target else inputs.tree[:2]).tensors
