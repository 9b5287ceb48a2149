"""Checkpoints through torch.distributed.checkpoint, under the model's own names and so for any plan.

The model's tensors are at the top level, as in its state dict. Each parameter's optimizer state is
under `fxcost.optimizer/NAME/`.
"""

import dataclasses
import json
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from fxcost.errors import FormatError, UsageError
from fxcost.records.files import PathLike
from fxcost.runtime.state import Held

_OPTIMIZER, _RANDOM, _SETTINGS = "fxcost.optimizer/", "fxcost.random", "settings.json"
Together = Callable[[Callable[[], Any]], Any]  # runs a function, and raises on every rank if it does on any


class _Writer(dcp.FileSystemWriter):
    """Writes new files beside the old, so that the last checkpoint is whole until the index is replaced."""

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self.stamp = uuid.uuid4().hex[:8]
        return [
            dataclasses.replace(plan, storage_data=type(plan.storage_data)(f"__{self.stamp}_{rank}_"))
            for rank, plan in enumerate(super().prepare_global_plan(plans))
        ]

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        for file in Path(self.path).glob("__*.distcp"):
            if not file.name.startswith(f"__{self.stamp}_"):
                file.unlink()


def save(
    path: PathLike,
    state: dict[str, torch.Tensor],
    held: Sequence[Held],
    optimizer: Any,
    random: bool,
    together: Together,
) -> None:
    def gather() -> dict[str, torch.Tensor]:
        entries = dict(state)
        for name, parameter, group in _optimized(optimizer, held):
            own = optimizer.state.get(parameter, {})
            tensors = {key: item for key, item in own.items() if isinstance(item, torch.Tensor)}
            entries |= {f"{_OPTIMIZER}{name}/{key}": tensor for key, tensor in tensors.items()}
            settings = {key: item for key, item in group.items() if key not in ("params", "param_names")}
            plain = {"group": settings, "state": {key: item for key, item in own.items() if key not in tensors}}
            text = json.dumps(plain, default=lambda item: item.tolist() if hasattr(item, "tolist") else None)
            entries[f"{_OPTIMIZER}{name}/{_SETTINGS}"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        if random and optimizer is not None and dist.get_rank() == 0:
            entries[_RANDOM] = torch.get_rng_state()
        return entries

    entries = together(gather)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            dcp.save(entries, storage_writer=_Writer(Path(path).expanduser()))
    except dcp.CheckpointException as error:
        raise FormatError(
            f"Cannot write {path}: {_cause(error)}. Choose a folder that all ranks can write to."
        ) from error


def load(
    path: PathLike, state: dict[str, torch.Tensor], held: Sequence[Held], optimizer: Any, together: Together
) -> None:
    reader = dcp.FileSystemReader(Path(path).expanduser())
    entries = together(lambda: _blanks(path, reader, state, held, optimizer))
    try:
        dcp.load(entries, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise FormatError(f"{path} is damaged: {_cause(error)}. Load an earlier checkpoint.") from error
    if optimizer is None:
        return
    if _RANDOM in entries:
        torch.set_rng_state(entries[_RANDOM])
    own = _by_parameter(entries)
    resumed = optimizer.state_dict()
    sizes = [parameter.numel() for group in optimizer.param_groups for parameter in group["params"]]
    groups = [(number, group) for group in resumed["param_groups"] for number in group["params"] if sizes[number]]
    resumed["state"] = {}
    for (name, _, _), (number, group) in zip(_optimized(optimizer, held), groups, strict=True):
        plain = json.loads(bytes(own[name].pop(_SETTINGS).tolist()))
        for key, item in plain["group"].items():
            was = group.get(key)
            group[key] = (
                tuple(item) if isinstance(was, tuple) else was.new_tensor(item) if torch.is_tensor(was) else item
            )
        if own[name] or plain["state"]:
            resumed["state"][number] = own[name] | plain["state"]
    optimizer.load_state_dict(resumed)


def _blanks(
    path: PathLike, reader: Any, state: dict[str, torch.Tensor], held: Sequence[Held], optimizer: Any
) -> dict[str, torch.Tensor]:
    """What to read into. Everything is checked first, so that a wrong checkpoint changes nothing."""
    try:
        metadata = reader.read_metadata()
        stored = metadata.state_dict_metadata
        for where in metadata.storage_data.values():
            if (Path(reader.path) / where.relative_path).stat().st_size < where.offset + where.length:
                raise EOFError(f"{where.relative_path} is cut short")
    except Exception as error:
        raise FormatError(f"{path} is no whole checkpoint ({error}). Give the folder that was saved to.") from error
    for name, tensor in state.items():
        if getattr(stored.get(name), "size", None) != tensor.shape:
            raise FormatError(f"{path} has no {name} of shape {tuple(tensor.shape)}. Load a checkpoint of this model.")
    wanted, own = [_RANDOM] * (optimizer is not None and _RANDOM in stored), _by_parameter(stored)
    for name, _, _ in _optimized(optimizer, held):
        if name not in own:
            raise FormatError(f"{path} has no optimizer state for {name}. Save with the optimizer, or load without it.")
        wanted += [f"{_OPTIMIZER}{name}/{key}" for key in own[name]]
    return state | {key: torch.empty(stored[key].size, dtype=stored[key].properties.dtype) for key in wanted}


def _by_parameter(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for key, item in entries.items():
        if key.startswith(_OPTIMIZER):
            name, _, field = key.removeprefix(_OPTIMIZER).rpartition("/")
            found.setdefault(name, {})[field] = item
    return found


def _optimized(optimizer: Any, held: Sequence[Held]) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a torch optimizer or None, not {optimizer!r}.")
    names = {id(each.tensor): each.names[0] for each in held}
    for group in optimizer.param_groups if optimizer is not None else ():
        for parameter in group["params"]:
            if not parameter.numel():
                continue
            if id(parameter) not in names:
                raise UsageError("The optimizer has a parameter of another rank. Build it from pipe.parameters().")
            yield names[id(parameter)], parameter, group


def _cause(error: Any) -> str:
    return str(next(iter(error.failures.values()))[0]).rstrip(".")
