"""The steps of one device that has a share of the tokens, with explicit collectives where tokens meet."""

import dataclasses
from collections import Counter

import torch

from fxcost.ir import graph_ops
from fxcost.ir.losses import separable_loss
from fxcost.ir.signatures import Mode
from fxcost.ir.tape import Step, Tape, Value
from fxcost.probing.rewriting import Draft
from fxcost.records.mesh import CONTEXT
from fxcost.records.units import format_bytes
from fxcost.sharding import conversions
from fxcost.sharding.local_calls import NotLocal, local_call, with_own_draws
from fxcost.sharding.placements import SAME, Averaged, Split
from fxcost.sharding.sequence import shares
from fxcost.sharding.sequence.attention import AUTO, HEADS, HEADS_IF_EVEN, SPLIT_ATTENTION
from fxcost.sharding.sequence.finding import attention_arguments, wanted_shares
from fxcost.sharding.sequence.following import Share, Way, picks_tokens, ways_for
from fxcost.sharding.sequence.shares import Tokens
from fxcost.sharding.structure import Structure, in_any_block
from fxcost.torch_compat import flash


class _CannotGather(Exception):
    """A step needs all of a value whose rows each device has sorted for itself."""

    def __init__(self, sorted_by: Step | None) -> None:
        self.sorted_by = sorted_by


def one_device(structure: Structure, size: int, method: str) -> tuple[Tape, list[str]]:
    """With a sentence for each kind of step that gets the whole sequence."""
    unsplit: set[object] = set()
    while True:
        builder = _Builder(structure, size, method, unsplit)
        try:
            return builder.build(), builder.notes()
        except _CannotGather as problem:
            assert problem.sorted_by is not None
            unsplit.add(problem.sorted_by.effect)


class _Builder:
    """`unsplit` are the effects of steps that must have whole inputs."""

    def __init__(self, structure: Structure, size: int, method: str, unsplit: set[object]) -> None:
        self._structure = structure
        self._size = size
        self._method = method
        self._unsplit = unsplit
        self._wanted = wanted_shares(structure)
        self._steps: list[Step] = []
        self._shares: dict[Value, Share] = {}
        self._forms: dict[tuple[Value, Share | None], Value] = {}  # each value, as a share or whole
        self._gathered: Counter[str] = Counter()  # bytes, by what needs them

    def build(self) -> Tape:
        tape = self._structure.tape
        for step in tape.steps:
            if not (self._attention(step) or self._loss(step) or self._on_shares(step)):
                self._whole(step)
        last = dataclasses.replace(tape.steps[-1], regions=())
        outputs = [self._result(value, last) for value in tape.outputs]
        return dataclasses.replace(tape, steps=self._steps, outputs=outputs, results={})

    def notes(self) -> list[str]:
        return [
            f"{name} needs the whole sequence. Each device gathers {format_bytes(size)} a micro-batch, and repeats it."
            for name, size in self._gathered.items()
        ]

    def _on_shares(self, step: Step) -> bool:
        structure, given = self._structure, [self._shares.get(value) for value in step.inputs]
        wanted = next(
            ((at, self._wanted[value]) for at, value in enumerate(step.outputs) if value in self._wanted), None
        )
        if not (any(given) or wanted) or step.effect in self._unsplit or not structure.can_work_on_shares(step):
            return False
        for way in ways_for(step, given, wanted):
            split = [
                v for v, share in zip((*step.inputs, *step.outputs), way.inputs + way.results, strict=True) if share
            ]
            writes_shares = all(way.inputs[at] for at in step.effect.writes)
            if writes_shares and all(map(structure.can_be_split, split)) and self._run(step, way):
                return True
        return False

    def _run(self, step: Step, way: Way) -> bool:
        length = next(share.length for share in way.inputs if share)
        sums = [share.placement for share in way.results if share and isinstance(share.placement, Averaged)]
        # A repeated token would count twice in a sum, and shift every slice after it.
        if Tokens(length, self._size).is_padded and (sums or picks_tokens(step, way.inputs[0])):
            return False
        if sums and (len(step.outputs) > 1 or sums[0].scale not in (1, length)):
            return False
        inputs = [self._as(value, share, step) for value, share in zip(step.inputs, way.inputs, strict=True)]
        draft, first = Draft(step, autocast=True), way.inputs[0].placement if way.inputs[0] else SAME
        shapes = [self._shape(value, share) for value, share in zip(step.outputs, way.results, strict=True)]
        try:
            results = local_call(draft, step, inputs, first, shapes, self._size, CONTEXT)
        except NotLocal:
            return False
        if sums:
            total = draft.call(graph_ops.apply_of(shares.Total), results[0], self._size)
            self._forms[step.outputs[0], None] = (
                total if sums[0].scale > 1 else draft.call(torch.div, total, self._size)
            )
        else:
            for value, share, result in zip(step.outputs, way.results, results, strict=True):
                self._made(value, share, result)
        self._steps += draft.steps
        return True

    def _attention(self, step: Step) -> bool:
        given = attention_arguments(step)
        if not given or not all(len(value.spec.shape) == 4 for value in (given["query"], given["key"])):
            return False
        query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        queries, keys = (Share(Split(2), each.spec.shape[2]) for each in (query, key))
        sizes_agree = all(each.spec.shape[0] == query.spec.shape[0] for each in (key, value))
        pinned = not all(map(self._structure.can_be_split, (*step.inputs, *step.outputs)))
        if queries.length < 2 or pinned or not sizes_agree or (mask and given["is_causal"]):
            return False
        draft = Draft(step, autocast=True)
        options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
        if mask or not (given["is_causal"] or key in self._shares):  # each device needs only its rows of a mask
            rows = len(mask.spec.shape) - 2 if mask else -1
            by_rows = Share(Split(rows), queries.length) if rows >= 0 and mask.spec.shape[rows] > 1 else None
            tensors = self._as(query, queries, step), self._as(key, None, step), self._as(value, None, step)
            options |= {
                "attn_mask": mask and self._as(mask, by_rows, step),
                "enable_gqa": given.get("enable_gqa", False),
            }
            draft.call(step.func, *tensors, **options)
        else:
            dtype = step.outputs[0].spec.dtype
            parts = [self._as(query, queries, step), self._as(key, keys, step), self._as(value, keys, step)]
            parts = [each if each.spec.dtype == dtype else draft.call(torch.Tensor.to, each, dtype) for each in parts]
            merges = (
                queries == keys
                and not given["dropout_p"]
                and flash.takes([each.spec for each in parts], step.effect.signature.backend)
            )
            method = self._method if merges or not given["is_causal"] else HEADS
            if method == AUTO and given["is_causal"] and any("cudnn" in call.op.name() for call in step.effect.calls):
                method = HEADS_IF_EVEN
            draft.call(SPLIT_ATTENTION, *parts, (queries.length, keys.length), self._size, method, **options)
        results = with_own_draws(draft, CONTEXT) if given["dropout_p"] else draft.steps[-1].outputs
        self._made(step.outputs[0], queries, results[0])
        self._steps += draft.steps
        return True

    def _loss(self, step: Step) -> bool:
        """It stays a `cross_entropy`, so that it can still be split by vocabulary, or taken in pieces."""
        given = separable_loss(step)
        share = self._shares.get(given["input"]) if given else None
        if not (given and share and share.is_plain) or given["reduction"] == "none" or given["weight"] in self._shares:
            return False
        assert isinstance(share.placement, Split)
        if (dim := share.placement.dim) == 1 or len(given["input"].spec.shape) < 2:
            return False
        labels, ignored, draft = (
            self._as(given["target"], None, step),
            given["ignore_index"],
            Draft(step, autocast=True),
        )
        weight = given["weight"] and self._as(given["weight"], None, step)
        own = draft.call(shares.take, labels, *self._tokens(share)._replace(dim=max(dim - 1, 0)), padding=ignored)
        smoothing = {"label_smoothing": given["label_smoothing"]} if "label_smoothing" in given else {}
        scores = self._as(given["input"], share, step)
        part = draft.call(step.func, scores, own, weight, ignore_index=ignored, reduction="sum", **smoothing)
        total = draft.call(graph_ops.apply_of(shares.Total), part, self._size)
        if given["reduction"] == "mean":
            total = draft.call(shares.mean_over_labels, total, labels, weight, ignored)
        self._made(step.outputs[0], None, total)
        self._steps += draft.steps
        return True

    def _whole(self, step: Step) -> None:
        inputs = []
        for value in step.inputs:
            if value in self._shares and (value, None) not in self._forms:
                module = in_any_block(step.module) or "the model"
                self._gathered[f"{step.op} in {module}"] += value.spec.nbytes
            inputs.append(self._as(value, None, step))
        if not (step.has_own_backward or isinstance(step.func, graph_ops.Hooked)):
            self._steps.append(dataclasses.replace(step, inputs=tuple(inputs)))
            return
        # A backward of the user's need not be linear, so it gets the whole gradient, and hands on a part.
        before, after = Draft(step, autocast=False), Draft(step, autocast=False)
        divide, add_up = map(graph_ops.apply_of, (conversions.DivideGradient, conversions.AllReduceGradient))
        inputs = [before.call(divide, each, self._size) if each.requires_grad else each for each in inputs]
        for value in (each for each in step.outputs if each.requires_grad):
            self._forms[value, None] = after.call(add_up, value, CONTEXT, self._size)
        self._steps += [*before.steps, dataclasses.replace(step, inputs=tuple(inputs)), *after.steps]

    def _result(self, value: Value, last: Step) -> Value:
        """The caller gives it its whole gradient on every device."""
        draft, share = self._converting(last), self._shares.get(value)
        if share and share.is_plain:
            result = draft.call(shares.GATHER, self._forms[value, share], tuple(self._tokens(share)), True)
        else:
            result = self._as(value, None, last)
            if value.requires_grad:
                result = draft.call(graph_ops.apply_of(conversions.DivideGradient), result, self._size)
        self._steps += draft.steps
        return result

    def _made(self, value: Value, share: Share | None, result: Value) -> None:
        self._forms[value, share] = result
        if share:
            self._shares[value] = share

    def _as(self, value: Value, wanted: Share | None, reader: Step) -> Value:
        share = self._shares.get(value)
        if (value, wanted) not in self._forms and (wanted or share):
            draft = self._converting(reader)
            if wanted:
                form = draft.call(shares.take, self._as(value, None, reader), *self._tokens(wanted))
            elif share and share.is_plain:
                form = draft.call(shares.GATHER, self._forms[value, share], tuple(self._tokens(share)), False)
                if value.spec.dense and form.spec.stride != value.spec.stride:  # its readers may take views of it
                    blank = draft.call(torch.Tensor.new_empty_strided, form, value.spec.shape, value.spec.stride)
                    form = draft.call(torch.Tensor.copy_, blank, form)
            else:
                raise _CannotGather(share and share.sorted_by)
            self._forms[value, wanted] = form
            self._steps += draft.steps
        return self._forms.get((value, wanted), value)

    def _converting(self, reader: Step) -> Draft:
        """A conversion keeps the gradient whoever reads it first, since others may reuse it."""
        return Draft.outside_of(reader, Mode(self._structure.tape.grad))

    def _tokens(self, share: Share) -> Tokens:
        assert isinstance(share.placement, Split)
        return Tokens(share.length, self._size, share.placement.dim, share.placement.outer or 1)

    def _shape(self, value: Value, share: Share | None) -> tuple[int, ...]:
        is_split = share is not None and isinstance(share.placement, Split)
        return self._tokens(share).local(value.spec.shape) if share and is_split else value.spec.shape
