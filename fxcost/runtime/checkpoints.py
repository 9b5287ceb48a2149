"""Checkpoints through torch.distributed.checkpoint, under the model's own names and so for any plan.

The model's tensors are at the top level, as in its state dict. Each parameter's optimizer state is
under `fxcost.optimizer/NAME/`. The user's extra state is pickled under `fxcost.extra/RANK/WORLD_SIZE`: the first
rank's, and that of each rank whose own differs.
"""

import io
import json
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from fxcost.errors import FormatError, FxcostWarning, UsageError
from fxcost.records.files import PathLike
from fxcost.runtime import checkpoint_files
from fxcost.runtime.agreement import together
from fxcost.runtime.pieces import TensorBox

_OPTIMIZER, _RANDOM, _SETTINGS = "fxcost.optimizer/", "fxcost.random", "settings.json"
_EXTRA = "fxcost.extra/"
ParamGroup = dict[str, Any]  # one of an optimizer's `param_groups`


class Contents(NamedTuple):
    """What one rank saves, or loads into."""

    state: dict[str, torch.Tensor]
    all_names: Collection[str]  # in the whole model's state dict
    names: Mapping[int, str]  # of this rank's parameters, by their ids
    optimizer: torch.optim.Optimizer | None

    def optimized(self) -> Iterator[tuple[str, torch.Tensor, ParamGroup]]:
        if self.optimizer is None:
            return
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise UsageError(f"optimizer must be a torch optimizer or None, not {self.optimizer!r}.")
        for group in self.optimizer.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.numel()):
                if id(parameter) not in self.names:
                    raise UsageError("The optimizer has a parameter of another rank. Build it from pipe.parameters().")
                yield self.names[id(parameter)], parameter, group


def save(path: PathLike, contents: Contents, extra: object, random: bool, device: torch.device) -> None:
    optimizer: Any = contents.optimizer
    pickled = together(lambda: _pickled(extra), device)
    first = [pickled]
    dist.broadcast_object_list(first, 0)

    def gather() -> tuple[Path, dict[str, torch.Tensor]]:
        entries = dict(contents.state)
        for name, parameter, group in contents.optimized():
            own = optimizer.state.get(parameter, {})
            tensors = {key: item for key, item in own.items() if isinstance(item, torch.Tensor)}
            entries |= {f"{_OPTIMIZER}{name}/{key}": tensor for key, tensor in tensors.items()}
            settings = {
                "class": type(optimizer).__name__,
                "group": {key: item for key, item in group.items() if key not in ("params", "param_names")},
                "state": {key: item for key, item in own.items() if key not in tensors},
                "tensors": sorted(map(str, tensors)),
            }
            text = json.dumps(settings, default=lambda item: item.tolist() if hasattr(item, "tolist") else None)
            entries[f"{_OPTIMIZER}{name}/{_SETTINGS}"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        if random and optimizer is not None and dist.get_rank() == 0:
            entries[_RANDOM] = torch.get_rng_state()
        if pickled and (dist.get_rank() == 0 or pickled != first[0]):
            key = f"{_EXTRA}{dist.get_rank()}/{dist.get_world_size()}"
            entries[key] = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
        return folder_at(path), entries

    checkpoint_files.write(*together(gather, device), device)


def load(path: PathLike, contents: Contents, device: torch.device) -> Any:
    """Returns the extra state. Every rank reads and checks all that it needs before any changes anything."""

    def check() -> tuple[dcp.Metadata, dict[str, torch.Tensor], Any]:
        folder = folder_at(path)
        index = checkpoint_files.read_index(folder)
        _check_model(folder, index.state_dict_metadata, contents)
        boxes = {name: TensorBox.of(tensor) for name, tensor in contents.state.items()}
        for _ in checkpoint_files.checked_pieces(folder, index, boxes):
            pass  # to keep them would take a second copy of the weights
        return index, _optimizer_entries(folder, index, contents), _extra(folder, index)

    def files(found: tuple[dcp.Metadata, Any, Any]) -> dict[str, Any]:
        names = sorted({where.relative_path for where in found[0].storage_data.values()})
        return {"were given different checkpoints. Give all ranks the same folder.": names}

    _, entries, extra = together(check, device, files)
    try:
        dcp.load(dict(contents.state), storage_reader=dcp.FileSystemReader(folder_at(path)))
    except dcp.CheckpointException as error:
        raise FormatError(f"{path} is damaged: {checkpoint_files.cause_of(error)}. Load an earlier one.") from error
    if _RANDOM in entries:
        torch.set_rng_state(entries[_RANDOM])
    together(lambda: _resume(contents, _by_parameter(entries)), device)
    return extra


def _pickled(extra: object) -> bytes | None:
    if extra is None:
        return None
    data = io.BytesIO()
    try:
        torch.save(extra, data)
    except Exception as error:
        raise UsageError(f"extra cannot be pickled ({error}). Give plain state, such as a state_dict().") from error
    return data.getvalue()


def _extra(folder: Path, index: dcp.Metadata) -> Any:
    keys = [key for key in index.state_dict_metadata if key.startswith(_EXTRA)]
    own = f"{_EXTRA}{dist.get_rank()}/{dist.get_world_size()}"
    key = own if own in keys else next((key for key in keys if key.startswith(f"{_EXTRA}0/")), None)
    if len(keys) > 1 and not keys[0].endswith(f"/{dist.get_world_size()}"):
        message = f"{folder} was saved by another number of ranks, whose extra states differed. All get the first's."
        warnings.warn(message, FxcostWarning, stacklevel=6)
    if key is None:
        return None
    ((_, stored),) = checkpoint_files.checked_pieces(folder, index, {key: None})
    try:
        return torch.load(io.BytesIO(stored.numpy().tobytes()), "cpu", weights_only=False)
    except Exception as error:
        raise FormatError(f"The extra state in {folder} cannot be rebuilt ({error}). Import what it holds.") from error


def folder_at(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A folder is needed, and {path!r} is no path. Give one.")
    return Path(path).expanduser()


def _check_model(folder: Path, stored: Mapping[str, Any], contents: Contents) -> None:
    remedy = "Load a checkpoint of this model."
    for name, tensor in contents.state.items():
        if getattr(stored.get(name), "size", None) != tensor.shape:
            raise FormatError(f"{folder} has no {name} of shape {tuple(tensor.shape)}. {remedy}")
    for name in stored:
        if name not in contents.all_names and not name.startswith((_OPTIMIZER, _RANDOM, _EXTRA)):
            raise FormatError(f"{folder} has {name}, which the model lacks. {remedy}")


def _optimizer_entries(folder: Path, index: dcp.Metadata, contents: Contents) -> dict[str, torch.Tensor]:
    stored = _by_parameter(index.state_dict_metadata)
    wanted: dict[str, TensorBox | None] = {}
    if contents.optimizer is not None and _RANDOM in index.state_dict_metadata:
        wanted[_RANDOM] = None
    owners: dict[str, DTensor] = {}  # of the state that the optimizer keeps as DTensors
    for name, parameter, _ in contents.optimized():
        if _SETTINGS not in stored.get(name, ()):
            raise FormatError(
                f"{folder} has no optimizer state for {name}. Save with the optimizer, or load without it."
            )
        for key, listed in stored[name].items():
            entry, shape = f"{_OPTIMIZER}{name}/{key}", getattr(listed, "size", None)
            wanted[entry] = TensorBox.of(parameter) if shape == parameter.shape and key != _SETTINGS else None
            if isinstance(parameter, DTensor) and key not in (_SETTINGS, "step") and (shape or wanted[entry]):
                owners[entry] = parameter
    entries = dict(checkpoint_files.checked_pieces(folder, index, wanted))
    for entry, owner in owners.items():
        piece = entries[entry].to(owner.device)
        if wanted[entry]:
            layout = {"shape": owner.shape, "stride": owner.stride()}
            entries[entry] = DTensor.from_local(piece, owner.device_mesh, owner.placements, **layout)  # type: ignore[arg-type]
        else:  # such as Adafactor's means of rows, which every process has whole
            entries[entry] = DTensor.from_local(piece, owner.device_mesh)
    for name, _, group in contents.optimized():
        settings = _settings(entries[f"{_OPTIMIZER}{name}/{_SETTINGS}"])
        if not _same_class(settings, contents.optimizer, group):
            raise FormatError(
                f"{folder} holds the state of {settings.get('class', 'another optimizer')}, not of "
                f"{type(contents.optimizer).__name__}. Use the optimizer that was saved, or load without one."
            )
        if not set(settings.get("tensors", ())) <= stored[name].keys():
            raise FormatError(f"{folder} is damaged: optimizer state of {name} is missing. Load an earlier one.")
    return entries


def _same_class(settings: Mapping[str, Any], optimizer: Any, group: ParamGroup) -> bool:
    """Whether the saved state is of this kind of optimizer.

    A checkpoint of version 0.1.0 names no class, so its options are compared. It may have numbers that `group` lacks,
    since a scheduler or the user can add those, but no further switches.
    """
    if "class" in settings:
        return settings["class"] == type(optimizer).__name__
    saved = settings["group"]
    switches = {key for key, item in saved.items() if isinstance(item, bool)}
    decay = "decoupled_weight_decay"  # all that tells AdamW from Adam
    has_our_options = optimizer.defaults.keys() & group.keys() <= saved.keys()
    return has_our_options and switches <= group.keys() and saved.get(decay) == group.get(decay)


def _resume(contents: Contents, own: Mapping[str, dict[str, torch.Tensor]]) -> None:
    if (optimizer := contents.optimizer) is None:
        return
    resumed = optimizer.state_dict()
    sizes = [parameter.numel() for group in optimizer.param_groups for parameter in group["params"]]
    groups = [(number, group) for group in resumed["param_groups"] for number in group["params"] if sizes[number]]
    resumed["state"] = {}
    for (name, _, _), (number, group) in zip(contents.optimized(), groups, strict=True):
        settings = _settings(own[name].pop(_SETTINGS))
        for key, item in settings["group"].items():
            was = group.get(key)
            if isinstance(was, tuple):  # JSON has made lists and plain numbers of tuples and tensors
                group[key] = tuple(item)
            elif torch.is_tensor(was):
                group[key] = was.new_tensor(item)
            else:
                group[key] = item
        if own[name] or settings["state"]:
            resumed["state"][number] = own[name] | settings["state"]
    optimizer.load_state_dict(resumed)


def _settings(stored: torch.Tensor) -> dict[str, Any]:
    return json.loads(bytes(stored.tolist()))


def _by_parameter(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for key, item in entries.items():
        if key.startswith(_OPTIMIZER):
            name, _, field = key.removeprefix(_OPTIMIZER).rpartition("/")
            found.setdefault(name, {})[field] = item
    return found
