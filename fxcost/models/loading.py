"""A model's name, config or factory, to a model and an example batch."""

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxcost.capture.meta_mode import MetaTensorMode
from fxcost.errors import FxcostError, UsageError, unknown_name
from fxcost.ir import trees
from fxcost.models import hugging_face
from fxcost.models.extras import installed, require


class Workload(NamedTuple):
    name: str
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def for_inference(self) -> "Workload":
        if isinstance(self.model, torch.nn.Module):
            self.model.eval()
        if "labels" not in self.kwargs or not hasattr(self.model, "config"):
            return self
        kwargs = dict(self.kwargs)
        labels = kwargs.pop("labels")
        if getattr(self.model.config, "is_encoder_decoder", False):
            kwargs["decoder_input_ids"] = labels
        return self._replace(kwargs=kwargs)


class Request(NamedTuple):
    """How to build a model and its example. None leaves a choice to the model."""

    batch: int | None = None
    seq: int | None = None
    shape: tuple[int, ...] | None = None  # of one sample
    dtype: torch.dtype | None = None
    real: bool = False  # otherwise nothing is allocated
    resize: bool = False  # whether `batch` overrules the size of a factory's own example
    trust_remote_code: bool = False

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.real else MetaTensorMode()

    def samples(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = (self.batch or 1, *shape)
        return torch.randn(size, dtype=dtype) if self.real else torch.empty(size, dtype=dtype, device="meta")


def load_model(name: str, request: Request) -> Workload:
    try:
        if re.fullmatch(r".+:[\w.]+", name) and not Path(name).exists():
            return Workload(name, *_from_factory(name, request))
        if not hugging_face.is_local(name) and (found := _vision_model(name.lower(), request)):
            return Workload(name, *found)
        if hugging_face.is_local(name) or "/" in name or name.lower().endswith(".json") or _is_on_hub(name):
            return Workload(name, *hugging_face.load(name, request))
    except FxcostError:
        raise
    except Exception as error:
        raise UsageError(f"Building {name} raised {type(error).__name__}: {error}. Check the model.") from error
    raise unknown_name("model", name, _known_names(), "`fxcost analyze --help` lists the forms that MODEL takes.")


def _is_on_hub(name: str) -> bool:
    """A bare name, such as distilgpt2, that is not a near miss of one that we know."""
    import difflib

    return not difflib.get_close_matches(name.lower(), _known_names(), cutoff=0.8) and hugging_face.exists(name)


def _known_names() -> list[str]:
    names = list(hugging_face.PRESETS)
    for library in ("torchvision", "timm"):
        if module := installed(library):
            names += (module.models if library == "torchvision" else module).list_models()
    if len(names) == len(hugging_face.PRESETS):
        require("timm", "A model from torchvision or timm")
    return names


def _vision_model(name: str, request: Request) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """torchvision's comes first where both have the name; `timm/NAME` picks timm's."""
    torchvision, timm = installed("torchvision"), None
    if torchvision and name in torchvision.models.list_models():
        builder = torchvision.models.get_model_builder(name)
        options: dict[str, Any] = (
            {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
        )
        with request.building():
            model = builder(**options)
        preset = torchvision.models.get_model_weights(name).DEFAULT.transforms
        crop = getattr(preset, "keywords", {}).get("crop_size", 224)
        if ".segmentation." in builder.__module__:  # a batch norm after global pooling cannot train on one sample
            request = request._replace(batch=request.batch or 2)
        shape: tuple[int, ...] = (3, crop, crop) if isinstance(crop, int) else (3, 16, *crop)
    elif (timm := installed("timm")) and timm.is_model(name := name.removeprefix("timm/")):
        with request.building():
            model = timm.create_model(name)
        shape = tuple(model.pretrained_cfg["input_size"])
    else:
        return None
    if request.seq:
        raise UsageError(f"{name} takes images, so --seq does not apply. Use --input, as in 3x224x224.")
    dtype = request.dtype or torch.float32
    return model.to(dtype), (request.samples(request.shape or shape, dtype),), {}


def _from_factory(name: str, request: Request) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A factory takes no arguments, and returns a model, (model, args) or (model, args, kwargs)."""
    factory = _find_factory(name)
    with request.building():
        made = factory if isinstance(factory, torch.nn.Module) else factory()
        model, *example = made if isinstance(made, tuple) and made else (made,)
        if request.dtype and isinstance(model, torch.nn.Module):
            model = model.to(request.dtype)
    if not callable(model) or len(example) > 2:
        raise UsageError(
            f"{name} returned {type(made).__name__}. Return a model, (model, args) or (model, args, kwargs)."
        )
    if not example and hasattr(model, "config") and hasattr(model, "main_input_name"):
        return model, (), hugging_face.example(model, request)
    if request.seq:
        raise UsageError(f"--seq does not apply to {name}. Use --input, or change the example that it returns.")
    if request.shape:
        params = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
        return (
            model,
            (request.samples(request.shape, request.dtype or (params[0].dtype if params else torch.float32)),),
            {},
        )
    if not example:
        raise UsageError(f"{name} gives no example input. Pass --input, or return (model, args) from it.")
    args, kwargs = (example[0] if type(example[0]) is tuple else (example[0],)), dict(example[1] if example[1:] else {})
    template, tensors, _ = trees.flatten((args, kwargs))
    given = next((len(tensor) for tensor in tensors if tensor.dim()), 0)

    def adapt(tensor: torch.Tensor) -> torch.Tensor:
        if request.resize and request.batch and tensor.dim() and 0 < len(tensor) == given:
            tensor = tensor[torch.arange(request.batch, device=tensor.device) % given]
        return tensor.to(request.dtype) if request.dtype and tensor.is_floating_point() else tensor

    with request.building():
        return model, *trees.fill(template, [adapt(tensor) for tensor in tensors])


def _find_factory(name: str) -> Callable[[], Any]:
    place, _, attribute = name.rpartition(":")
    if place.lower().endswith(".py"):
        path = Path(place).expanduser().resolve()
        spec = importlib.util.spec_from_file_location(f"_fxcost_user_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise UsageError(f"There is no file {place}. Check the path.")
        sys.path.insert(0, str(path.parent))  # as when Python runs the file
        found: Any = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = found
        spec.loader.exec_module(found)
    else:
        sys.path.append("")
        try:
            found = importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise UsageError(f"Cannot import {place}: {error}. Install it, or give a path: file.py:factory.") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            offered = (each for each in dir(found) if not each.startswith("_") and callable(getattr(found, each)))
            raise unknown_name(f"factory in {place}", part, offered)
        found = getattr(found, part)
    return found
