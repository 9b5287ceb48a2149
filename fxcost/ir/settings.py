"""`no_grad`, autocast and checkpoints as a mark on each node, and how a node that a pass inserts comes by one."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxcost.errors import UsageError
from fxcost.torch_compat import graph_code

KEY = "settings"
_SOURCES = "fxcost.sources"  # by their place among a node's inputs, the name and settings of those that have others
_CALLS = frozenset(("call_function", "call_method", "call_module"))
graph_code.keep_through_transformers(KEY)


class Checkpoint(NamedTuple):
    """Consecutive nodes that have the same one run again during backward, in place of saving their activations."""

    number: int
    reentrant: bool = False
    writes_once: bool = False  # the second run leaves buffers alone, which torch's own checkpoint does not
    buffers: frozenset[str] = frozenset()  # the names of the nodes before it that give it a buffer
    written: frozenset[str] = frozenset()  # and of those whose result it writes to


class Settings(NamedTuple):
    """What a node runs under, in `node.meta["settings"]`. The defaults leave things as the graph's caller has them."""

    grad: bool = True
    autocast: torch.dtype | Literal[False] | None = None  # False where the model switches it off
    attention: tuple[SDPBackend, ...] | None = None  # the kernels that `sdpa_kernel` allows this call
    checkpoints: tuple[Checkpoint, ...] = ()  # outermost first

    @property
    def changes_the_call(self) -> bool:
        return not self.grad or self.autocast is not None or self.attention is not None

    def enter(self, stack: contextlib.ExitStack, arguments: Sequence[object]) -> None:
        """All but the checkpoints. Autocast is that of the device of the tensors among `arguments`."""
        if not self.grad:
            stack.enter_context(torch.no_grad())
        if self.autocast is not None and (kind := _device_type(arguments)) and kind != "meta":
            dtype = self.autocast or None
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
        if self.attention is not None:
            stack.enter_context(sdpa_kernel(list(self.attention)))


PLAIN = Settings()


def is_call(node: fx.Node) -> bool:
    return node.op in _CALLS


def settings_of(node: fx.Node) -> Settings:
    settings = node.meta.get(KEY, PLAIN) if node.op in _CALLS else PLAIN
    if not isinstance(settings, Settings):
        raise UsageError(f"node.meta[{KEY!r}] of {node.name} is {settings!r}. Change its fields with `_replace`.")
    return settings


def are_plain(nodes: Iterable[fx.Node]) -> bool:
    return all(settings_of(node) == PLAIN for node in nodes)


def shared_checkpoints(one: Sequence[Checkpoint], other: Sequence[Checkpoint]) -> tuple[Checkpoint, ...]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return tuple(checkpoint for checkpoint, _ in pairs)


def on_replace(old: fx.Node, new: str, user: fx.Node) -> None:
    """The hook for `replace_all_uses_with`."""
    node = next((each for each in _beside(user, "prev") if each.name == new), None)
    if node is not None and _is_new(node) and _is_marked(old):
        _succeed(node, settings_of(old), old)


def inherit(graph: fx.Graph) -> None:
    """Give settings to the nodes that have none. A graph from another front end has none at all, and stays so."""
    if not any(map(_is_marked, graph.nodes)):
        return
    if any(map(_is_new, graph.nodes)):
        _follow_readers(graph)
        _follow_neighbours(graph)
    unusual: list[fx.Node] = []
    for node in graph.nodes:
        node.meta.pop(_SOURCES, None)
        if settings_of(node) != PLAIN:
            unusual += node, *node.users
    for node in dict.fromkeys(unusual):
        own, inputs = settings_of(node), enumerate(node.all_input_nodes)
        if others := {
            at: (each.name, each.meta[KEY]) for at, each in inputs if is_call(each) and each.meta[KEY] != own
        }:
            node.meta[_SOURCES] = others


def _follow_readers(graph: fx.Graph) -> None:
    """Find the replacements that no hook saw: a node reads a new one where it read one that nothing reads now."""
    in_use = {node.name for node in graph.nodes if node.users and not _is_new(node)}
    for reader in list(graph.nodes):
        for at, node in enumerate(reader.all_input_nodes):
            name, settings = reader.meta.get(_SOURCES, {}).get(at, ("", None))
            if settings and name not in in_use and _is_new(node):
                earlier = filter(_is_marked, _beside(node, "prev"))
                place = next((each for each in earlier if each.meta[KEY].checkpoints == settings.checkpoints), node)
                _succeed(node, settings, place)


def _succeed(node: fx.Node, settings: Settings, place: fx.Node) -> None:
    """A new node takes the settings of the one that it replaces, which stood at `place`, and joins its checkpoint.

    `replace_pattern` puts new nodes before their first reader, which may be in the next checkpoint.
    """
    between = itertools.takewhile(lambda each: each > place, _beside(node, "prev"))
    if any(_is_marked(each) and settings_of(each).checkpoints != settings.checkpoints for each in between):
        _move_up(node, place)
    node.meta[KEY] = settings


def _follow_neighbours(graph: fx.Graph) -> None:
    """A node that replaces none takes the settings of the nodes that it stands among, or else of its reader."""
    for node in filter(_is_new, reversed(graph.nodes)):
        before = _first_settings(_beside(node, "prev"))
        after = _first_settings(_beside(node, "next"))
        readers = [settings_of(each) for each in node.users if _is_marked(each)]
        sources = [settings_of(each) for each in node.all_input_nodes if _is_marked(each)]
        if before == after and before in (*readers, *sources):
            settings = before
        else:  # of several readers, one that needs a gradient must get it
            settings = max(readers or sources or [before], key=lambda each: each.grad)
        if settings.checkpoints not in (before.checkpoints, after.checkpoints):
            settings = settings._replace(checkpoints=shared_checkpoints(before.checkpoints, after.checkpoints))
        node.meta[KEY] = settings


def _is_marked(node: fx.Node) -> bool:
    return KEY in node.meta and is_call(node)


def _is_new(node: fx.Node) -> bool:
    return KEY not in node.meta and is_call(node)


def _beside(node: fx.Node, direction: str) -> Iterator[fx.Node]:
    while (node := getattr(node, direction)).op != "root":
        yield node


def _first_settings(nodes: Iterable[fx.Node]) -> Settings:
    return next(map(settings_of, filter(_is_marked, nodes)), PLAIN)


def _move_up(node: fx.Node, place: fx.Node) -> fx.Node:
    """Put it, and the new nodes that it reads, as soon after `place` as their inputs allow. Returns it."""
    for source in sorted(node.all_input_nodes):
        if source > place:
            place = _move_up(source, place) if _is_new(source) or source.op == "get_attr" else source
    if place.next is not node:
        place.append(node)
    return node


def _device_type(items: Sequence[object]) -> str | None:
    """That of the tensors among `items`. A CPU scalar may stand beside tensors on a GPU."""
    found = None
    for item in items:
        if found in (None, "cpu") and isinstance(item, torch.Tensor):
            found = item.device.type
        elif found in (None, "cpu") and isinstance(item, tuple | list):
            found = _device_type(item) or found
    return found
