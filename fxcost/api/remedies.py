"""What would fit where nothing does. Each remedy is planned, so that it is known to fit, and has a step time."""

import copy
import dataclasses
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fxcost.capture.inputs import Inputs
from fxcost.capture.quantised import form_of
from fxcost.costs.memory.optimizers import Optimizer
from fxcost.errors import FxcostError
from fxcost.hardware.device import Device
from fxcost.ir import collector
from fxcost.ir.batches import map_tensors, tensors_of
from fxcost.models.adapting import as_requested
from fxcost.models.request import Request, Workload
from fxcost.planner.choices import Choices
from fxcost.planner.fitting import Candidate
from fxcost.planner.meshes import MAX_DEVICES, Degrees
from fxcost.probing.known_effects import sharing_effects
from fxcost.recipe.options import Model, Recipe
from fxcost.records.layout import OFFLOADS, OPTIMIZER, WEIGHTS
from fxcost.records.units import format_seconds
from fxcost.search.choice import choose
from fxcost.search.layouts import MOST_GROWTH
from fxcost.search.tracings import Tracings

_SMALLER_OPTIMIZERS = ("adamw-8bit", "adafactor")  # by falling memory
_LORA_RANK = 16
_HALVINGS = 4  # of the sequence
_SHORTEST = 16  # tokens


class Question(NamedTuple):
    """What `plan` was asked. `tracings` are of this model, these inputs and this recipe, if any have been made."""

    degrees: Degrees
    model: Model
    inputs: Inputs
    devices: Sequence[Device]
    choices: Choices
    recipe: Recipe
    exact: bool
    tracings: Tracings | None = None

    def answer(self) -> Candidate | None:
        try:
            return choose(*self, explains=False)[0].found.candidates[0]
        except FxcostError:
            return None


_Tries = Iterator[tuple[Question, Callable[[Candidate], str]]]  # each with the words for it, the mildest first


def what_would_fit(question: Question) -> Iterator[str]:
    """A heading, and a line for each kind of remedy that would do alone, those that give up the least first."""
    heading = ["Each of these would fit:"]
    for tries in (_offloading, _smaller_optimizer, _lora, _shorter_sequence, _more_devices):
        with warnings.catch_warnings(action="ignore"), collector.paused(), sharing_effects():
            answers = ((words, found) for changed, words in tries(question) if (found := changed.answer()))
            words, found = next(answers, (None, None))
        if words and found:
            yield from heading
            heading = []
            yield f"  {words(found)}: {'' if found.sizes else 'about '}{format_seconds(found.step_time)} a step"


def _saying(text: str) -> Callable[[Candidate], str]:
    return lambda found: f"{text}, offloaded" if found.layout.offload else text


def _offloading(question: Question) -> _Tries:
    """A search of a cluster has tried it already."""
    degrees = question.degrees
    if degrees.offload in (None, OFFLOADS) or any(device.kind == "cpu" for device in question.devices):
        return

    def words(found: Candidate) -> str:
        kinds = [kind for kind in found.layout.offload if kind != OPTIMIZER or WEIGHTS not in found.layout.offload]
        shard = f", shard={found.layout.shard!r}" if found.layout.shards > 1 else ""
        return f"offloading, with offload={','.join(kinds)!r}{shard}"

    for each in degrees.offloading():
        is_free = degrees.keeps_weights_whole and OPTIMIZER in (each.offload or ()) and degrees.shard_group is None
        yield question._replace(degrees=each._replace(sharding=None) if is_free else each), words


def _smaller_optimizer(question: Question) -> _Tries:
    costing = question.recipe.costing
    if costing is None or (own := costing.optimizer) is None or own.name.startswith("sgd"):
        return
    first = _SMALLER_OPTIMIZERS.index(own.name) + 1 if own.name in _SMALLER_OPTIMIZERS else 0
    for name in _SMALLER_OPTIMIZERS[first:]:
        changed = dataclasses.replace(costing, optimizer=Optimizer(name, master_weights=own.master_weights))
        recipe = dataclasses.replace(question.recipe, costing=changed)
        tracings = question.tracings and question.tracings.costed_by(recipe)
        yield question._replace(recipe=recipe, tracings=tracings), _saying(f"the optimizer {name}")


def _lora(question: Question) -> _Tries:
    """For a transformers model, of which a copy without values gets the adapter."""
    model = question.model
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config") and importlib.util.find_spec("peft")):
        return
    if hasattr(model, "peft_config") or any(map(form_of, model.parameters())):
        return
    blanks = {id(each): torch.nn.Parameter(each.detach().to("meta")) for each in model.parameters()}
    try:
        adapted = as_requested(Workload("", copy.deepcopy(model, blanks), (), {}), Request(lora=_LORA_RANK)).model
    except Exception:  # it cannot be copied, or peft finds no layer to adapt
        return
    yield question._replace(model=adapted, tracings=None), _saying(f"LoRA of rank {_LORA_RANK} on every linear layer")


def _shorter_sequence(question: Question) -> _Tries:
    """Where the first input is a matrix of tokens, every axis of that length is cut."""
    tree, dims = question.inputs
    tokens, axis = tensors_of(tree, dims)[0]
    if tokens.dim() != 2 or axis is None or tokens.dtype not in (torch.int32, torch.int64):
        return
    whole = tokens.shape[1 - axis]

    def of_length(length: int) -> Question:
        def cut(tensor: torch.Tensor, batch: int | None) -> torch.Tensor:
            kept = (slice(length if size == whole and at != batch else None) for at, size in enumerate(tensor.shape))
            return tensor[tuple(kept)].contiguous()

        return question._replace(inputs=Inputs(map_tensors(cut, tree, dims), dims), tracings=None)

    lengths = [whole >> count for count in range(1, _HALVINGS + 1) if whole >> count >= _SHORTEST]
    if lengths and of_length(lengths[-1]).answer():  # often the weights alone are too large
        yield from ((of_length(length), _saying(f"sequences of {length:,} tokens")) for length in lengths)


def _more_devices(question: Question) -> _Tries:
    """By doubling, as a cluster. Its degrees stay pinned only if it was one already."""
    degrees, given = question.degrees, question.degrees.world_size
    if len(set(question.devices)) > 1:
        return
    if not degrees.whole_cluster:
        degrees = Degrees.checked(None, devices=given, whole_cluster=True)
    count = given
    while (count := 2 * count) <= min(MOST_GROWTH * given, MAX_DEVICES):
        larger = degrees._replace(devices=count, offload=degrees.offload or ())
        yield question._replace(degrees=larger, devices=question.devices[:1]), _saying(f"a cluster of {count} devices")
