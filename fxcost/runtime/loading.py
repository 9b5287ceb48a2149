"""Where each tensor of a model gets its values from, when `weights=` names files. Every rank works out all of it."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxcost.errors import FormatError, UsageError
from fxcost.records.files import PathLike
from fxcost.runtime import adapters, conversions, weight_files
from fxcost.runtime.conversions import unwrapped
from fxcost.runtime.new_tensors import initial_value
from fxcost.runtime.pieces import Box
from fxcost.runtime.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Stored

_IN_A_BLOCK = re.compile(r"\.\d+\.")
_MAGNITUDE = ".lora_magnitude_vector."
_MOST_LISTED = 12


class Loading:
    """All is checked before anything is read. `sources` can be read until `stack` closes.

    A tensor without a source keeps its values, or is a constant.
    """

    def __init__(
        self, model: Any, state: Mapping[str, torch.Tensor], weights: PathLike, seed: int, stack: contextlib.ExitStack
    ) -> None:
        self._model = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        self._state, self._weights, self._stack = state, weights, stack
        self._peft = adapters.peft_model_of(model)
        self._inner = _pretrained_in(self._model)
        self.sources: dict[str, Stored] = {}  # by the model's names
        self.base: str | None = None  # a name or folder from which `from_pretrained` would load the same
        self.new: list[str] = []  # what the files lack, but for adapters
        self._found_in(weights)
        ties: dict[int, list[str]] = {}
        for name, tensor in state.items():
            ties.setdefault(id(tensor), []).append(name)
        saved = set(map(unwrapped, self._model.state_dict()))
        for names in ties.values():
            source = next((self._checked(name) for name in names if name in self.sources), None)
            if source is None and (isinstance(state[names[0]], torch.nn.Parameter) or unwrapped(names[0]) in saved):
                source = self._new(names, seed)
            self.sources |= dict.fromkeys(names, source) if source else {}

    def warning(self) -> str | None:
        names = list(dict.fromkeys(self.new))
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        listed = ", ".join(names[:_MOST_LISTED]) + more
        return (
            f"{self._weights} lacks these, which are newly initialised and need training: {listed}." if names else None
        )

    def _found_in(self, weights: PathLike) -> None:
        path, adapter = weight_files.locate(weights), {}
        path = path.parent if path.name == ADAPTER_WEIGHTS and self._peft else path
        holds_adapter = (path / ADAPTER_WEIGHTS).exists() and (path / ADAPTER_CONFIG).exists()
        self._keeps_base = False
        if holds_adapter and self._peft:
            base, adapter = adapters.checked_base(self._peft, path), self._adapter_in(path)
            if not weight_files.model_files(path):
                blank = (name for name, _ in self._model.named_parameters() if self._state[name].is_meta)
                self._keeps_base = all(name in adapter for name in blank)
                if self._keeps_base:
                    return self.sources.update(adapter)
                if not base:
                    raise FormatError(
                        f"{weights} is an adapter that names no base, and the model's is on the meta device. "
                        f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
                    )
                self._weights, path = base, weight_files.locate(base)
        elif holds_adapter and not weight_files.model_files(path):
            raise UsageError(
                f"{weights} is an adapter, and the model has none. Give get_peft_model(model, "
                "PeftConfig.from_pretrained(that folder)) to plan and pipeline."
            )
        if self._peft:
            adapters.check_base_is_unchanged(self._peft)
        if path.is_dir() and (path / "config.json").exists():
            self.base = str(path.absolute() if Path(self._weights).expanduser() == path else self._weights)
        self.sources = self._model_in(path) | adapter

    def _adapter_in(self, folder: Path) -> dict[str, Stored]:
        files = weight_files.tensors_in(folder / ADAPTER_WEIGHTS, self._stack)
        own = {unwrapped(name): name for name in self._state}
        keys = adapters.file_keys(self._peft, own, self._peft.active_adapter, embeddings=True)
        needed = adapters.file_keys(self._peft, own, self._peft.active_adapter, embeddings=False)
        if differing := sorted(files.keys() - keys.keys() or needed.keys() - files.keys()):
            raise FormatError(
                f"The adapter in {folder} and the model's differ: only one has {differing[0]}. "
                "Build the model with PeftConfig.from_pretrained of that folder."
            )
        return {own[keys[key]]: stored for key, stored in files.items()}

    def _model_in(self, path: Path) -> dict[str, Stored]:
        files = {unwrapped(key): each for key, each in weight_files.tensors_in(path, self._stack).items()}
        if not any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in self._state.values()):
            files = weight_files.with_scales(files, path)
        prefix, inner = self._inner or ("base_model.model." if self._peft else "", None)
        in_base = {name: adapters.base_name(unwrapped(name)).removeprefix(prefix) for name in self._state}
        made = files if inner is None else {}
        for conversion in conversions.conversions_for(inner, set(in_base.values()), files) if inner else ():
            try:
                made |= conversions.converted(inner, conversion, files)
            except (RuntimeError, ValueError) as error:
                raise FormatError(
                    f"The tensors in {path} do not make up {conversion.name} ({error}). Give the weights of this model."
                ) from error
        # The model's own name counts where no conversion claims it, as in a checkpoint of an adapted model.
        found = {
            name: (files.get(unwrapped(name)) if unwrapped(name) != base else None) or made.get(base)
            for name, base in in_base.items()
        }
        return {name: stored for name, stored in found.items() if stored}

    def _checked(self, name: str) -> Stored:
        stored, tensor = self.sources[name], self._state[name]
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and stored.dtype in ("I8", "U8"):
            raise FormatError(f"{name} is quantised to integers in {self._weights}. Give unquantised weights.")
        if stored.shape != tensor.shape:
            raise FormatError(
                f"{name} is {stored.shape} in {self._weights} and {tuple(tensor.shape)} in the model. "
                "Give its own weights."
            )
        return stored

    def _new(self, names: Sequence[str], seed: int) -> Stored | None:
        """A head, a pooler or an adapter may be new. A missing part of a block means the weights of another model."""
        name, tensor = names[0], self._state[names[0]]
        if self._keeps_base:
            return None
        layer = adapters.layer_of(self._model, name) if self._inner or self._peft else None
        if layer is None:
            if not (self._inner and self.sources) or self._is_in_a_block(name):
                raise FormatError(f"{self._weights} has no tensor named {name}. Give the weights of this model.")
            self.new.append(adapters.base_name(unwrapped(name)).removeprefix(self._inner[0]))
        elif _MAGNITUDE in name:
            weight = self.sources[f"{name.partition(_MAGNITUDE)[0]}.base_layer.weight"]
            return Stored(tuple(tensor.shape), functools.partial(_magnitudes, weight, layer, tensor.shape))
        if not tensor.is_meta:
            return None
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return Stored(tuple(tensor.shape), lambda box: box.within(initial_value(self._model, name, blank, seed)))

    def _is_in_a_block(self, name: str) -> bool:
        assert self._inner is not None
        prefix, inner = self._inner
        body = prefix if inner.base_model is inner else f"{prefix}{inner.base_model_prefix}."
        return unwrapped(name).startswith(body) and bool(_IN_A_BLOCK.search(unwrapped(name).removeprefix(prefix)))


def _pretrained_in(model: torch.nn.Module) -> tuple[str, Any] | None:
    """The transformers model that this one is or wraps, if there is just one, with the prefix of its names."""
    found: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        prefix = unwrapped(f"{path}." if path else "")
        if conversions.is_pretrained(module) and not any(prefix.startswith(outer) for outer, _ in found):
            found.append((prefix, module))
    return found[0] if len(found) == 1 else None


def _magnitudes(weight: Stored, layer: Any, shape: torch.Size, box: Box) -> torch.Tensor:
    """DoRA starts from the norm of each output's weights."""
    values = weight.whole().float()
    by_column = getattr(layer, "fan_in_fan_out", False) or isinstance(layer.get_base_layer(), torch.nn.Embedding)
    return box.within((values.T if by_column else values).flatten(1).norm(dim=1).view(shape))
