"""Giving data to the tensors that one rank holds. Each keeps its identity, so ties stay tied."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fxcost.capture.meta_mode import buffer_data, constant_data
from fxcost.errors import FormatError, UsageError
from fxcost.records.files import read_text
from fxcost.runtime.state import Held


def materialise(model: Any, held: Sequence[Held], weights: Any, device: torch.device, seed: int) -> None:
    """`weights` is None, a safetensors file, index or folder, or a function that initialises a module."""
    if not (weights is None or callable(weights) or isinstance(weights, str | os.PathLike)):
        raise UsageError(f"weights must be a safetensors path or a function of a module, not {weights!r}.")
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    blank = [each for each in held if each.tensor.is_meta]
    constants = {id(each.tensor): _constant(module, each) for each in blank}
    if weights is None:
        refuse_blanks([each for each in blank if constants[id(each.tensor)] is None], "is on the meta device")
    with contextlib.ExitStack() as stack:
        readers = {} if weights is None or callable(weights) else _readers(module, held, Path(weights), stack)
        if readers:
            unknown = [each for each in blank if id(each.tensor) not in readers and constants[id(each.tensor)] is None]
            refuse_blanks(unknown, f"is neither in {weights} nor a constant")
        for each in held:
            tensor = each.tensor
            data = readers[id(tensor)]() if id(tensor) in readers else constants.get(id(tensor))
            if tensor.is_meta:
                fill(tensor, device, data)
            else:
                tensor.data = tensor.data.to(device)
                if data is not None:
                    tensor.detach().copy_(data)
    if callable(weights):
        _initialise(module, weights, device, seed)
        unset = [each for each in blank if each.tensor.is_floating_point() and each.tensor.isnan().any()]
        refuse_blanks(unset, "was not set by the function given as `weights`")


def fill(tensor: torch.Tensor, device: torch.device, data: torch.Tensor | None) -> None:
    """Turn a meta tensor into a real one. Without `data` it holds NaN, so that a gap shows."""
    real = torch.empty_like(tensor, device=device)
    if data is None:
        real.fill_(torch.nan if real.is_floating_point() else 0)
    else:
        real.copy_(data)
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _constant(module: torch.nn.Module, held: Held) -> torch.Tensor | None:
    if isinstance(held.tensor, torch.nn.Parameter):
        return None
    owner, _, name = held.names[0].rpartition(".")
    try:
        return buffer_data(module.get_submodule(owner), name)
    except AttributeError:  # it belongs to a function, not a module
        return constant_data(held.tensor)


def refuse_blanks(blank: Sequence[Held], problem: str) -> None:
    if blank:
        more = f", like {len(blank) - 1} more" if len(blank) > 1 else ""
        raise UsageError(
            f"{blank[0].names[0]} {problem}{more}. Build the model under fxcost.MetaTensorMode, and pass as `weights` "
            "safetensors files, or a function that sets every parameter of the module that it is given."
        )


def _initialise(model: torch.nn.Module, initialise: Callable[..., Any], device: torch.device, seed: int) -> None:
    """As `model.apply` does. Each module has its own seed, so the weights do not depend on the plan."""
    modules: list[torch.nn.Module] = []
    model.apply(modules.append)
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    before = [(now, name, tensor) for now in tables for name, tensor in now.items() if tensor is not None]
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        for number, module in enumerate(modules):
            if any(not tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
                seed_generators(seed + number, device)
                initialise(module)
        # A function may assign a new tensor in place of filling the old one, which would undo a tie.
        for now, name, tensor in before:
            if now[name] is not tensor:
                tensor.copy_(now[name])
                now[name] = tensor


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _readers(
    model: torch.nn.Module, held: Sequence[Held], path: Path, stack: contextlib.ExitStack
) -> dict[int, Callable[[], torch.Tensor]]:
    """By a tensor's id, how to read it. All is checked before anything is read."""
    from safetensors import SafetensorError, safe_open

    files: dict[str, Any] = {}
    for file in _files(path.expanduser()):
        try:
            opened = stack.enter_context(safe_open(file, "pt"))
        except (OSError, SafetensorError) as error:
            raise FormatError(f"Cannot read {file} as safetensors: {error}. Check the path.") from error
        files |= dict.fromkeys(opened.keys(), opened)
    saved = model.state_dict().keys()
    prefix = (
        f"{getattr(model, 'base_model_prefix', '')}."  # Hugging Face saves some models without their head's wrapper
    )
    readers = {}
    for tensor, names, *_ in held:
        key = next((key for key in (*names, *(name.removeprefix(prefix) for name in names)) if key in files), None)
        if key is None:
            if isinstance(tensor, torch.nn.Parameter) or names[0] in saved:
                raise FormatError(f"{path} has no tensor named {names[0]}. Give the weights of this model.")
            continue
        if (shape := tuple(files[key].get_slice(key).get_shape())) != tensor.shape:
            raise FormatError(
                f"{key} is {shape} in {path} and {tuple(tensor.shape)} in the model. Give its own weights."
            )
        readers[id(tensor)] = lambda key=key: files[key].get_tensor(key)
    return readers  # type: ignore[return-value]


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json"))[:1] or sorted(path.glob("*.safetensors"))
        if not found:
            raise FormatError(f"{path} holds no .safetensors file. Give the folder that does.")
        return [file for each in found for file in _files(each)]
    if path.suffix != ".json":
        return [path]
    try:
        return [path.parent / name for name in sorted(set(json.loads(read_text(path))["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise FormatError(f"{path} is not a safetensors index. Give the index, or the folder of the files.") from error
