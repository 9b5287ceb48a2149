"""Memory as a simulation of the step: each storage lives while the code, autograd or a checkpoint holds it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence

import torch

from fxcost.costs.counts.backward import Action, BackwardStep, Replay, backward_pass
from fxcost.costs.memory import ledger as categories
from fxcost.costs.memory.ledger import ACTIVATIONS, GRADS, TEMPORARIES, Ledger, Live
from fxcost.costs.memory.optimizers import Optimizer, as_stepped, optimizer_cost
from fxcost.ir.effects import FREED
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import STATE_KINDS, Region, Regions, Step, Storage, Tape, Value
from fxcost.probing.cuda import ALLOCATION_UNIT
from fxcost.records.report import Memory, NodeMemory

_STATE = (categories.PARAMS, categories.BUFFERS)


@dataclasses.dataclass(slots=True)
class StepMemory:
    output: int = 0
    saved: int = 0
    temporary: int = 0
    gradient: int = 0
    forward_peak: int = 0
    backward_peak: int = 0

    def record(self) -> NodeMemory:
        return _record(self.output, self.saved, self.temporary, self.gradient)


_record = functools.lru_cache(maxsize=1024)(NodeMemory)  # equal blocks share theirs


@functools.lru_cache(maxsize=1024)
def _lies_alike(grad: TensorSpec, leaf: TensorSpec) -> bool:
    strides = zip(grad.shape, grad.stride, leaf.densified().stride, strict=True)
    return all(size <= 1 or given == wanted for size, given, wanted in strides)


class Liveness:
    """One step of `steps`, a whole tape or a part of it. The caller holds `inputs`, `outputs` and the seeds' gradients.

    `eager` follows the model's own code, which holds a tensor for as long as a variable does, and whose
    autocast caches cast weights. Otherwise it follows a graph, which drops each tensor after its last use.
    `grads_exist` is for a later micro-batch, whose gradients are added to those already there.
    `actions` are those of its backward pass, if they are known.
    """

    def __init__(
        self,
        tape: Tape,
        steps: Sequence[Step],
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        seeds: Sequence[Value],
        *,
        state: Iterable[Value] | None = None,
        regions: Regions | None = None,
        optimizer: Optimizer | None = None,
        eager: bool = False,
        grads_exist: bool = False,
        actions: Sequence[Action] | None = None,
    ) -> None:
        self.ledger = Ledger(ALLOCATION_UNIT if tape.backend.kind == "cuda" else 1)
        self.by_step: dict[Step, StepMemory] = {step: StepMemory() for step in steps}
        self.actions = actions or backward_pass(steps, seeds, regions)
        self.saved, self._stepper = 0, optimizer
        self.on_gpu = tape.backend.kind == "cuda"
        self._steps, self._outputs, self._seeds = steps, set(outputs), seeds
        self._regions, self._eager, self._grads_exist = regions or {}, eager, grads_exist
        self._live: dict[Storage, Live] = {}
        self._kept: dict[Step | Region, dict[int, Live]] = {}  # what autograd and the checkpoints hold
        self._pending: dict[Value, tuple[Live, TensorSpec]] = {}  # gradients on their way
        self._caller: list[Live] = []
        self._ends = self._lifetimes()
        self._externals = self._region_inputs()

        held = {value.storage for value in state or ()} | {value.storage for step in steps for value in step.inputs}
        all_state = [*(value for value in tape.inputs if value.storage.kind in STATE_KINDS), *tape.state.values()]
        self.state = list({value.storage: value for value in all_state if value.storage in held}.values())
        self._last_gradient = {
            value: action.step
            for action in self.actions
            if isinstance(action, BackwardStep)
            for value, grad in zip(action.step.inputs, action.effect.grads, strict=True)
            if grad
        }
        reached = {value.storage for value in (*self._last_gradient, *seeds) if value.producer is None}
        self.trained = [value for value in self.state if value.storage in reached and value.storage.kind == "param"]
        self.optimizer = optimizer_cost(optimizer, [value.spec for value in self.trained], tape.backend.kind)
        self._place(inputs)

    def run(self) -> "Liveness":
        self.forward()
        self.backward()
        self.optimizer_step()
        return self

    def memory(self) -> Memory:
        def total(kind: str) -> int:
            return sum(value.storage.nbytes for value in self.state if value.storage.kind == kind)

        grads = sum(as_stepped(self._stepper, value.spec).nbytes for value in self.trained)
        return Memory(
            params=total("param"),
            buffers=total("buffer"),
            grads=grads,
            optimizer=sum(self.optimizer.state),
            saved=self.saved,
            peak=self.ledger.peak,
        )

    def forward(self) -> None:
        self._caller += self._run_forward(self._steps, "forward", depth=0, stops_early=False)
        charged: set[Live] = set()
        for holder, kept in self._kept.items():
            step = holder if isinstance(holder, Step) else self._externals[holder][0]
            for key, live in kept.items():
                if self._eager and isinstance(holder, Region) and key >= len(holder.held):
                    continue  # the checkpointed function's closure holds it, not autograd
                if live not in charged and live.category not in _STATE:
                    charged.add(live)
                    self.by_step[step].saved += live.nbytes
                    self.saved += live.nbytes

    def backward(self) -> None:
        ledger = self.ledger
        for value in self._seeds:
            spec = value.spec.densified()
            self._caller.append(ledger.allocate(spec.nbytes, TEMPORARIES, "gradient of an output"))
            self._pending[value] = ledger.hold(self._caller[-1]), spec
        last_of = {
            region: action.step
            for action in (self.actions if self._externals else ())
            if isinstance(action, BackwardStep)
            for region in self._regions_of(action.step)
            if region.reentrant or action.step.effect.saves
        }
        for action in self.actions:
            if isinstance(action, Replay):
                self._replay(action)
                continue
            self.backward_step(action)
            for region in self._regions_of(action.step) if last_of else ():
                if last_of.get(region) is action.step:
                    self._let_go(region)

    def optimizer_step(self) -> None:
        for holder in list(self._kept):
            self._let_go(holder)
        while self._caller:
            self.ledger.release(self._caller.pop())
        if self.optimizer.kernels:
            self.ledger.allocate(self.optimizer.temporary, TEMPORARIES, "optimizer temporaries")
            self.ledger.mark("optimizer", -1)

    def backward_step(self, action: BackwardStep) -> None:
        ledger, step, effect = self.ledger, action.step, action.effect
        ledger.begin()
        held = self._kept.pop(step, {})
        for block, value in zip(effect.seeds, action.incoming, strict=True):
            held[block] = self._pending.pop(value)[0]
        returned = [grad.block for grad in effect.grads if grad]
        for block, nbytes in effect.events:
            if nbytes != FREED:
                held[block] = ledger.allocate(nbytes, TEMPORARIES, f"{step.name} (backward)")
                if block in returned:
                    self.by_step[step].gradient += nbytes
            elif block in held:
                ledger.release(held.pop(block))
        grads = [
            grad and ledger.hold(held.get(grad.block) or ledger.allocate(0, TEMPORARIES, "")) for grad in effect.grads
        ]
        for live in held.values():
            ledger.release(live)
        for value, grad, arrived, total in zip(step.inputs, effect.grads, grads, action.sums, strict=True):
            if grad and arrived:
                spec = grad.spec
                if total and self._sums_in_place(*self._pending[value], total.results[0]):
                    ledger.release(arrived)
                    arrived, spec = self._pending[value]
                elif total:
                    parts, spec = (self._pending[value][0], arrived), total.results[0]
                    arrived = ledger.allocate(spec.nbytes, TEMPORARIES, f"{step.name} (sum of gradients)")
                    for part in parts:
                        ledger.release(part)
                self._pending[value] = arrived, spec
        for value in step.inputs:
            if value.producer not in self.by_step and self._last_gradient.get(value) is step:
                self.accumulate(value, *self._pending.pop(value))
        self._mark("backward", step)

    def _sums_in_place(self, first: Live, spec: TensorSpec, total: TensorSpec) -> bool:
        """Whether autograd adds a second gradient onto the first, as it does if nothing else holds a dense one.

        Under a dispatch mode it makes a new tensor. A CPU's memory is checked under such a mode, so there we do too.
        """
        return self.on_gpu and first.holders == 1 and spec.dense and spec.dtype == total.dtype

    def accumulate(self, leaf: Value, grad: Live, spec: TensorSpec) -> None:
        """A leaf takes its finished gradient as it is, unless that has another layout or another owner."""
        ledger, label = self.ledger, f"gradient of {leaf.name or 'an input'}"
        if self._grads_exist and leaf.storage.kind == "param":
            return ledger.release(grad)
        shared = grad.holders > 1 and grad.nbytes == spec.nbytes
        if leaf.storage.kind == "param" and (summed := as_stepped(self._stepper, leaf.spec)) != leaf.spec:
            ledger.allocate(summed.nbytes, GRADS, label)
            ledger.release(grad)
        elif shared or not _lies_alike(spec, leaf.spec):
            ledger.allocate(spec.nbytes, GRADS, label)
            ledger.release(grad)
        else:
            ledger.recategorise(grad, GRADS, label)

    def _place(self, inputs: Iterable[Value]) -> None:
        ledger = self.ledger
        for value in self.state:
            category = categories.PARAMS if value.storage.kind == "param" else categories.BUFFERS
            self._live[value.storage] = ledger.allocate(value.storage.nbytes, category, value.name)
        for nbytes, owner in zip(self.optimizer.state, self.optimizer.owners, strict=True):
            ledger.allocate(nbytes, categories.OPTIMIZER, f"optimizer state of {self.trained[owner].name}")
        for value in self.trained if self._grads_exist else ():
            ledger.allocate(as_stepped(self._stepper, value.spec).nbytes, GRADS, f"gradient of {value.name}")
        for value in inputs:
            if value.storage not in self._live:
                # What another stage made arrives as a dense copy.
                nbytes = value.storage.nbytes if value.producer is None else value.spec.nbytes
                self._live[value.storage] = ledger.allocate(nbytes, categories.INPUTS, value.name or "input")
        ledger.mark("forward", -1)

    def _regions_of(self, step: Step) -> tuple[Region, ...]:
        return self._regions.get(step, step.regions)

    def _lifetimes(self) -> dict[Value | Step, float]:
        """The index of the step before which each value is dropped, and each step's autograd node."""
        ends: dict[Value | Step, float] = {}
        needed_until: dict[Value, float] = {}
        for step in reversed(self._steps):
            node_end: float = step.index + 1
            for value in step.outputs:
                end = max(ends.get(value, 0), step.index + 1)
                if self._eager:
                    end = max(end, value.released or self._steps[-1].index + 1)
                ends[value] = end = math.inf if value in self._outputs else end
                if value.requires_grad:
                    node_end = max(node_end, end, needed_until.get(value, 0))
            ends[step] = node_end
            for value in step.inputs:
                ends.setdefault(value, step.index + 1)
                needed_until[value] = max(needed_until.get(value, 0), node_end)
        return ends

    def _region_inputs(self) -> dict[Region, tuple[Step, list[Value]]]:
        """The first step of each region that backward replays, and the values that it keeps for that."""
        replayed = {action.region for action in self.actions if isinstance(action, Replay)}
        found: dict[Region, tuple[Step, list[Value]]] = {}
        for step in self._steps if replayed else ():
            for region in replayed.intersection(self._regions_of(step)):
                first, values = found.setdefault(region, (step, list(region.held) if self._eager else []))
                values += [v for v in step.inputs if v.producer is None or v.producer.index < first.index]
        return found

    def _run_forward(self, steps: Sequence[Step], phase: str, depth: int, stops_early: bool) -> list[Live]:
        """Steps inside more than `depth` regions save nothing. Returns what the code still holds at the end."""
        ledger = self.ledger
        due: dict[float, list[Live | Step]] = collections.defaultdict(list)
        casts: dict[Storage, Live] = {}
        clock = steps[0].index if steps else 0
        for step in steps:
            # A stage's steps can skip some of the tape's.
            for end in [end for end in due if end <= step.index] if step.index > clock + 1 else (step.index,):
                for item in due.pop(end, ()):
                    if isinstance(item, Step):
                        self._let_go(item)
                    else:
                        ledger.release(item)
            clock = step.index
            while casts and not step.sets_autocast:
                ledger.release(casts.popitem()[1])
            inner = self._regions_of(step)[depth:]
            if inner and self._externals.get(inner[0], (None,))[0] is step:
                lives = (self._live.get(value.storage) for value in self._externals[inner[0]][1])
                self._kept[inner[0]] = {at: ledger.hold(live) for at, live in enumerate(lives) if live and live.holders}
            stop = step.effect.last_save.events if stops_early and step is steps[-1] else None
            for value, live in self._forward_step(step, not inner, casts, stop):
                due[self._ends[value]].append(live)
                if value.stored and self._eager and phase == "forward":
                    ledger.hold(live)  # until the next step's forward replaces it
            if phase == "forward":
                due[self._ends[step]].append(step)
            self._mark(phase, step)
        for live in casts.values():
            ledger.release(live)
        still_held = []
        for end, items in due.items():
            for item in items:
                if isinstance(item, Step):
                    if end < math.inf:
                        self._let_go(item)
                elif end < math.inf and phase == "forward":
                    ledger.release(item)
                else:
                    still_held.append(item)
        return still_held

    def _forward_step(
        self, step: Step, saves: bool, casts: dict[Storage, Live], stop: int | None
    ) -> list[tuple[Value, Live]]:
        ledger, effect, figures = self.ledger, step.effect, self.by_step[step]
        ledger.begin()
        blocks = {index: self._live[value.storage] for index, value in enumerate(step.inputs)}
        results = [result.block for result in effect.results]
        cached = self._cached_casts(step)
        made: dict[int, Live] = {}
        before = fullest = ledger.total
        for block, nbytes in effect.events[:stop]:
            if nbytes == FREED:
                if block in made:
                    ledger.release(made.pop(block))
            elif cached.get(block) in casts:
                made[block] = ledger.hold(casts[cached[block]])
            else:
                lasting = block in results or block in effect.saved
                made[block] = ledger.allocate(nbytes, ACTIVATIONS if lasting else TEMPORARIES, step.name)
                fullest = max(fullest, ledger.total)
                if block in cached:
                    casts[cached[block]] = ledger.hold(made[block])
        blocks |= made
        if saves and effect.saved:
            self._kept[step] = {block: ledger.hold(blocks[block]) for block in effect.saved if block in blocks}
        held = []
        for result, value in zip(effect.results, step.outputs, strict=True):
            if result.block in blocks:
                self._live[value.storage] = blocks[result.block]
                held.append((value, ledger.hold(blocks[result.block])))
        if made and not figures.forward_peak:
            figures.output = sum([live.nbytes for block, live in made.items() if block in results])
            figures.temporary = max(0, fullest - ledger.total) if fullest > before else 0
        for live in made.values():
            ledger.release(live)
        return held

    def _cached_casts(self, step: Step) -> dict[int, Storage]:
        """The blocks that autocast would take from its cache: those cast from an fp32 leaf that needs a gradient."""
        if not (self._eager and len(step.effect.calls) > 1 and step.mode.autocast):
            return {}
        sources = ((block, step.inputs[index]) for block, index in step.effect.casts)
        return {
            block: value.storage
            for block, value in sources
            if value.requires_grad and value.producer is None and value.spec.dtype == torch.float32
        }

    def _replay(self, replay: Replay) -> None:
        region = replay.region
        rest = self._run_forward(replay.steps, "backward", replay.depth + 1, replay.stops_early)
        if region.reentrant:  # it keeps its outputs, and their gradients, through its whole backward
            outputs: Collection[Value] = [v for step in replay.steps for v in step.outputs if v in self._pending]
            lives = [self._live[value.storage] for value in outputs] + [self._pending[value][0] for value in outputs]
            self._kept.setdefault(region, {}).update((-at - 1, self.ledger.hold(live)) for at, live in enumerate(lives))
        for live in rest:
            self.ledger.release(live)

    def _let_go(self, holder: Step | Region) -> None:
        for live in self._kept.pop(holder, {}).values():
            self.ledger.release(live)

    def _mark(self, phase: str, step: Step) -> None:
        fullest, figures = self.ledger.mark(phase, step.index), self.by_step[step]
        if phase == "forward":
            figures.forward_peak = fullest
        else:
            figures.backward_peak = max(figures.backward_peak, fullest)
