"""The signature of a torch-level call: all that decides its result's layout and its cost, and nothing else."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxcost.ir import trees
from fxcost.ir.call_types import Func, Tree
from fxcost.ir.quantised import Quantised
from fxcost.ir.specs import TensorSpec


class Backend(NamedTuple):
    """The kind of device whose kernels a trace follows."""

    kind: str = "cpu"
    capability: tuple[int, int] | None = None


class Mode(NamedTuple):
    """The thread state that a call runs under."""

    grad: bool = True
    autocast: torch.dtype | None = None
    attention: tuple[SDPBackend, ...] | None = None  # the kernels allowed, where that is not all of them

    @contextlib.contextmanager
    def entered(self, device_type: str) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.grad),
            autocast_state(device_type, self.autocast),
            contextlib.nullcontext() if self.attention is None else sdpa_kernel(list(self.attention)),
        ):
            yield


@contextlib.contextmanager
def autocast_state(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Like `torch.autocast`, but for a device that need not be present, and without its cache of weights."""
    was = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_enabled(device_type, dtype is not None)
        torch.set_autocast_dtype(device_type, dtype or was[1])
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_enabled(device_type, was[0])
        torch.set_autocast_dtype(device_type, was[1])
        torch.set_autocast_cache_enabled(cached)


def allowed_attention() -> tuple[SDPBackend, ...] | None:
    flags = torch.backends.cuda
    kernels = {
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    return None if all(kernels.values()) else tuple(kernel for kernel, allowed in kernels.items() if allowed)


class Signature(NamedTuple):
    func: Func
    arguments: Any  # (args, kwargs), frozen
    inputs: tuple[tuple[TensorSpec, bool], ...]  # each distinct tensor, and whether it needs a gradient
    mode: Mode
    backend: Backend
    quantised: tuple[tuple[int, Quantised], ...] = ()  # the inputs that are quantised weights, or views of them


class Held:
    """An argument that is no literal, compared by identity."""

    __slots__ = ("item",)

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.item is self.item


class Lengths(tuple[int, ...]):
    """A CPU tensor of integers whose values are known. The sandbox gets the tuple, and a real call the tensor."""


class LiveNumber:
    """A Python number that changes between steps, such as an annealed coefficient. A graph reads it as it runs."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[], float]) -> None:
        self._compute = compute

    def now(self) -> float:
        return self._compute()

    def in_graph(self) -> float:
        """`now`, under a name that a recording of the graph can tell."""
        return self._compute()

    def __deepcopy__(self, memo: object) -> "LiveNumber":
        return self


def has_live_numbers(frozen: object) -> bool:
    return type(frozen) is tuple and (frozen[0] == "live" or any(map(has_live_numbers, frozen[1:])))


_LITERALS = {int, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format}
_HOME = ("home",)


def freeze(item: Any, slot: Callable[[torch.Tensor], int], home: torch.device | None = None) -> object:
    """A hashable form of `item`. Scalars carry their type, since 1, 1.0 and True promote differently.

    `home` is the very object that traced tensors give as their device: it stands for wherever the graph will run.
    """
    kind = type(item)
    if kind in _LITERALS:
        return item
    if kind is tuple or kind is list:
        return (kind, *[part if type(part) is int else freeze(part, slot, home) for part in item])
    if kind is dict and not item:
        return (dict,)
    if isinstance(item, torch.Tensor):
        return ("tensor", slot(item))
    if kind is float or kind is bool or kind is complex:
        return ("scalar", kind, item)
    if kind is LiveNumber:
        return ("live", Held(item))
    if kind is Lengths:
        return ("lengths", *item)
    if kind is torch.device:
        return _HOME if item is home else item
    if kind is slice:
        return (slice, *[freeze(part, slot, home) for part in (item.start, item.stop, item.step)])
    if isinstance(item, dict) and kind.__module__ in ("builtins", "torch.fx.immutable_collections"):
        return (dict, *[(key, freeze(part, slot, home)) for key, part in item.items()])
    if kind is torch.Size or (isinstance(item, list) and kind.__module__ == "torch.fx.immutable_collections"):
        return freeze(tuple(item) if kind is torch.Size else list(item), slot, home)
    if kind.__module__ == "numpy" and item.shape == () and kind.__name__ != "ndarray":
        return freeze(item.item(), slot)
    template, tensors, _ = trees.flatten(item)
    return ("tree", Held(template), *map(slot, tensors)) if tensors else Held(item)


class ArgumentBuilder:
    """Turns frozen arguments back into a call's, with `tensors` in the slots."""

    def __init__(self, tensors: Sequence[object], device: torch.device | None = None) -> None:
        self.tensors = tensors
        self._device = device or torch.device("cpu")

    def __call__(self, frozen: object) -> Tree:
        if type(frozen) is not tuple:
            return self.held(frozen.item) if type(frozen) is Held else frozen
        tag = frozen[0]
        if tag == "tensor":
            return self.tensors[frozen[1]]
        parts = frozen[1:]
        if tag is tuple or tag is list:
            return tag([part if type(part) is int else self(part) for part in parts])
        if tag is dict:
            return {key: self(part) for key, part in parts} if parts else {}
        if tag == "scalar":
            return parts[1]
        if tag == "live":
            return self.live(parts[0].item)
        if tag == "lengths":
            return self.lengths(list(parts))
        if tag == "home":
            return self.home()
        if tag == "tree":
            return self.tree(parts[0].item, [self.tensors[index] for index in parts[1:]])
        return slice(*map(self, parts))

    def home(self) -> object:
        return self._device

    def lengths(self, values: list[int]) -> object:
        return values

    def live(self, number: LiveNumber) -> object:
        return number.now()

    def held(self, item: object) -> Any:
        return item

    def tree(self, template: Tree, tensors: list[object]) -> object:
        return trees.fill(template, tensors)
