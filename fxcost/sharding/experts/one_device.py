"""The steps of one device in an expert group: its own experts, on the rows that all the devices send it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from fxcost.errors import PlanError
from fxcost.ir.graph_ops import apply_of
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.rewriting import Draft
from fxcost.records.layout import SplitWeights
from fxcost.records.mesh import EXPERT
from fxcost.sharding.collectives import position
from fxcost.sharding.experts.layers import Kind, Layer, is_rows
from fxcost.sharding.experts.loop_op import ExpertLoop, Group, expert_loop
from fxcost.sharding.experts.routing import Combine, Dispatch, Route
from fxcost.sharding.local_calls import NotLocal, local_call, local_shape, share_of_weight
from fxcost.sharding.placements import SAME, Placement, Split
from fxcost.sharding.solving import solve
from fxcost.sharding.structure import Structure


def one_device(
    tape: Tape, layers: Sequence[Layer], size: int, imbalance: float, weights: SplitWeights | None
) -> tuple[Tape, SplitWeights]:
    """`imbalance` is the rows that it gets, over the mean. `weights` says how those already lie, if they do."""
    structure, refused = Structure(tape), set[Step]()
    while True:
        try:
            builder = _Builder(structure, layers, _Shares(structure, layers, size, weights, refused), imbalance)
            return builder.build(), builder.shares.weights
        except NotLocal as problem:
            if problem.step in refused:
                raise PlanError(f"{problem.step.op} at {problem.step.source} holds a number of tokens.") from None
            refused.add(problem.step)


def twin_weights(layers: Sequence[Layer], size: int) -> dict[str, list[str]]:
    """For each tensor of the first device's experts in a loop, those that the other devices read in its place."""
    twins = defaultdict(list)
    for layer in (each for each in layers if each.kind is Kind.LOOP):
        for own in (each for each in layer.steps[0].arguments()[0][2] if isinstance(each, list)):
            for expert, value in enumerate(own):
                if value.name:
                    twins[own[expert % (layer.experts // size)].name].append(value.name)
    return dict(twins)


class _Shares:
    """Which weights a device has only its own experts of. That goes back through what makes a stack, as LoRA does.

    A weight that anything else reads stays whole. Each device then takes its part, and the replicas' sum of the
    gradient does the rest.
    """

    def __init__(
        self, structure: Structure, layers: Sequence[Layer], size: int, given: SplitWeights | None, refused: set[Step]
    ) -> None:
        self.size = size
        self.made: dict[Value, Split] = {}  # in shares
        self.reads: dict[tuple[Step, Value], Placement] = {}
        self._structure = structure
        owners: dict[Value, set[int | None]] = defaultdict(set)
        for layer in layers:
            self._note(layer, owners)
        for step in reversed(structure.tape.steps):
            if len(step.outputs) == 1 and step not in refused and (split := self._agreed(step.outputs[0])):
                solution = solve(step.effect, (SAME,) * len(step.inputs), size, wanted=(0, split))
                if solution and structure.can_work_on_shares(step):
                    self.made[step.outputs[0]] = split
                    self.reads.update(zip(((step, each) for each in step.inputs), solution.inputs, strict=True))
        params = {name: value for name, value in structure.tape.state.items() if value.storage.kind == "param"}
        loops = {layer.steps[0] for layer in layers}
        alone = {
            v: next(iter(own)) for v, own in owners.items() if len(own) == 1 and loops.issuperset(structure.readers[v])
        }
        found = SplitWeights(
            dims={name: 0 for name, value in params.items() if self._agreed(value) == Split(0)},
            summed=frozenset(),
            owners={name: owner for name, value in params.items() if (owner := alone.get(value)) is not None},
        )
        self.weights = given or found
        kept = (*self.weights.dims.items() - found.dims.items(), *self.weights.owners.items() - found.owners.items())
        if read := next((name for name, _ in kept if name in params and structure.readers[params[name]]), None):
            raise PlanError(f"On these inputs, more than its experts read {read}. Plan with inputs like these.")
        self.made.update((params[name], Split(0)) for name in self.weights.dims if name in params)

    def _note(self, layer: Layer, owners: dict[Value, set[int | None]]) -> None:
        stacks = set(layer.stacks)
        for weight in layer.steps[0].arguments()[0][2] if layer.kind is Kind.LOOP else ():
            if isinstance(weight, Value):
                stacks.add(weight)
                continue
            for expert, value in enumerate(weight):
                owners[value].add(expert * self.size // layer.experts)
        self.reads.update(((step, value), Split(0)) for step in layer.steps for value in step.inputs if value in stacks)

    def _agreed(self, value: Value) -> Split | None:
        """How all that read it want it."""
        structure = self._structure
        wanted = {self.reads.get((step, value), SAME) for step in structure.readers[value]}
        split = wanted.pop() if len(wanted) == 1 and value in structure.weights else None
        return split if isinstance(split, Split) and value not in structure.tape.outputs else None


class _Builder:
    def __init__(self, structure: Structure, layers: Sequence[Layer], shares: _Shares, imbalance: float) -> None:
        self.shares = shares
        self._structure = structure
        self._size = shares.size
        self._imbalance = min(imbalance, shares.size)
        self._layers = {step: layer for layer in layers for step in layer.steps}
        self._steps: list[Step] = []
        self._exchanges: dict[Layer, _Exchange] = {}
        self._local = {
            value: share_of_weight(value, split, shares.size)
            for value, split in shares.made.items()
            if not value.producer
        }

    def build(self) -> Tape:
        tape, here = self._structure.tape, position(EXPERT)
        for step in tape.steps:
            layer = self._layers.get(step)
            if layer and layer.kind is Kind.LOOP:
                self._loop(step, layer)
            elif layer:
                self._on_arrived_rows(step, layer)
            elif step.outputs and step.outputs[0] in self.shares.made:
                self._on_shares(step)
            else:
                self._steps.append(dataclasses.replace(step, inputs=tuple(self._local.get(v, v) for v in step.inputs)))
        owners = self.shares.weights.owners
        state = {
            name: self._local.get(value, value) for name, value in tape.state.items() if owners.get(name, here) == here
        }
        outputs = [self._local.get(value, value) for value in tape.outputs]
        return dataclasses.replace(tape, steps=self._steps, outputs=outputs, state=state, results={})

    def _weight(self, draft: Draft, step: Step, value: Value) -> Value:
        """As the step takes it."""
        split = self.shares.reads.get((step, value), SAME)
        if value in self.shares.made or not isinstance(split, Split):
            return self._local.get(value, value)
        parts = draft.call(torch.unflatten, value, split.dim, (split.outer or 1, self._size, -1))
        own = draft.call(torch.select, parts, split.dim + 1, position(EXPERT))
        return draft.call(torch.flatten, own, split.dim, split.dim + 1)

    def _on_shares(self, step: Step) -> None:
        draft, result = Draft(step, autocast=True), step.outputs[0]
        inputs = [self._weight(draft, step, value) for value in step.inputs]
        shape = local_shape(result, self.shares.made[result], self._size)
        first = self.shares.reads[step, step.inputs[0]]
        (self._local[result],) = local_call(draft, step, inputs, first, [shape], self._size, EXPERT)
        self._steps += draft.steps

    def _loop(self, step: Step, layer: Layer) -> None:
        draft, loop, (choices, inputs, weights) = Draft(step, autocast=True), step.func, step.arguments()[0]
        assert isinstance(loop, ExpertLoop)
        share = layer.experts // self._size
        own = [
            self._weight(draft, step, each) if isinstance(each, Value) else each[position(EXPERT) * share :][:share]
            for each in weights
        ]
        group = Group(layer.name, self._size, math.ceil(layer.rows * self._imbalance), step.outputs[0].requires_grad)
        given = self._local.get(choices, choices), [self._local.get(each, each) for each in inputs], own
        self._local[step.outputs[0]] = draft.call(expert_loop(loop.program, loop.experts, loop.skips, group), *given)
        self._steps += draft.steps

    def _on_arrived_rows(self, step: Step, layer: Layer) -> None:
        before, draft, after = (Draft(step, autocast=autocast) for autocast in (False, True, False))
        if layer not in self._exchanges:
            imbalance = 1.0 if layer.kind is Kind.BATCHED else self._imbalance
            key = self._local.get(layer.key, layer.key)
            self._exchanges[layer] = _Exchange(before, layer, key, self._size, math.ceil(layer.rows * imbalance))
        exchange, inputs = self._exchanges[layer], []
        for value in step.inputs:
            if value not in exchange.arrived and is_rows(value, layer, self._structure):
                exchange.arrived[value] = exchange.there(before, self._local.get(value, value))
            inputs.append(exchange.arrived.get(value) or self._weight(before, step, value))
        try:
            results = draft.add(step.func, step.effect.signature.arguments, inputs)
        except (RuntimeError, IndexError) as error:
            raise NotLocal(step) from error
        for value, result in zip(step.outputs, results, strict=True):
            exchange.arrived[value] = result
            readers = self._structure.readers[value]
            if value in self._structure.tape.outputs or any(self._layers.get(each) is not layer for each in readers):
                self._local[value] = exchange.back(after, result, value)
        self._steps += before.steps + draft.steps + after.steps


class _Exchange:
    """One layer's. `arrived` has what stands for each of its values on the device that has the experts."""

    def __init__(self, draft: Draft, layer: Layer, key: Value, size: int, assumed: int) -> None:
        self._layer = layer
        self._share = layer.experts // size
        self._sorting = None
        ends = key
        if layer.kind is Kind.BATCHED:
            ones = draft.call(torch.Tensor.new_ones, key, layer.experts, dtype=torch.int64)
            ends = draft.call(torch.mul, draft.call(torch.cumsum, ones, 0), key.spec.shape[1])
        elif layer.kind is Kind.LOOKED_UP:
            numbers = draft.call(torch.sort, key, stable=True)
            self._sorting = draft.steps[-1].outputs[1]
            counting = draft.call(torch.cumsum, draft.call(torch.Tensor.new_ones, key, layer.experts), 0)
            ends = draft.call(torch.searchsorted, numbers, counting)
        draft.call(apply_of(Route), ends, layer.name, size, assumed)
        self._table, own_ends, own_numbers, self._order = draft.steps[-1].outputs
        self.arrived = dict.fromkeys(layer.numbers, own_numbers)
        if layer.kind is Kind.GROUPED:
            self.arrived[layer.key] = own_ends

    def there(self, draft: Draft, rows: Value) -> Value:
        if self._sorting:
            rows = draft.call(torch.index_select, rows, 0, self._sorting)
        if self._layer.kind is not Kind.BATCHED:
            return draft.call(apply_of(Dispatch), rows, self._table, self._order)
        arrived = draft.call(apply_of(Dispatch), draft.call(torch.flatten, rows, 0, 1), self._table, self._order)
        return draft.call(torch.unflatten, arrived, 0, (self._share, -1))

    def back(self, draft: Draft, rows: Value, like: Value) -> Value:
        if self._layer.kind is Kind.BATCHED:
            rows = draft.call(torch.flatten, rows, 0, 1)
        own = draft.call(apply_of(Combine), rows, self._table, self._order, self._layer.rows)
        if self._sorting:
            own = draft.call(torch.index_select, own, 0, draft.call(torch.argsort, self._sorting))
        return draft.call(torch.reshape, own, like.spec.shape) if self._layer.kind is Kind.BATCHED else own
