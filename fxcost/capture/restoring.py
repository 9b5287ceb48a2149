"""Undoing whatever a forward pass writes to its modules, such as a cached tensor or a counter."""

import collections
import functools
import numbers
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from fxcost.capture.python_draws import Generator, GeneratorState
from fxcost.ir.tape import Assignment
from fxcost.ir.trees import is_machinery

_DEPTH = 5
_TABLES = {dict, set, collections.OrderedDict}
_PLAIN = {int, float, str, bool, type(None), torch.nn.Parameter, torch.Tensor}


class Snapshot:
    """The attributes of modules, and the contents of the containers and plain objects among them."""

    def __init__(self) -> None:
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._generators: list[GeneratorState] = []
        self._python_random = random.getstate()
        self._numpy_random: Any = numpy.random.get_state()
        self._torch_random = torch.get_rng_state()

    def add(self, item: object, depth: int = _DEPTH) -> None:
        if isinstance(item, dict | list | set | collections.deque):
            if not item:
                self._empty.append(item)
                return
            if id(item) in self._seen:
                return
            self._seen.add(id(item))
            copy = dict(item) if isinstance(item, dict) else list(item)
            self._filled.append((item, copy))
            children = copy.values() if isinstance(copy, dict) else copy
        elif isinstance(item, tuple):
            children = list(item)
        elif isinstance(item, Generator):
            return self._generators.append(GeneratorState(item))
        elif _is_stateful(item):
            return self.add(vars(item), _DEPTH if isinstance(item, torch.nn.Module) else depth)
        else:
            return
        for child in children if depth else ():
            kind = type(child)
            if kind in _TABLES and not child:  # as a dozen of each module's are
                self._empty.append(child)
            elif kind not in _PLAIN:
                self.add(child, depth - 1)

    def drew_from_python(self) -> bool:
        """Whether Python's or NumPy's generator moved. A graph keeps what they gave as a constant."""
        now: Any = numpy.random.get_state()
        (_, keys, position, *_), (_, old_keys, old_position, *_) = now, self._numpy_random
        numpy_moved = position != old_position or not numpy.array_equal(keys, old_keys)
        own_moved = any(each.has_moved() for each in self._generators)
        return numpy_moved or own_moved or random.getstate() != self._python_random

    def torch_was_seeded(self) -> bool:
        """A trace draws nothing, so a change comes from the model's own code."""
        return not torch.equal(torch.get_rng_state(), self._torch_random)

    def flipped_flag(self) -> str | None:
        """The name of a boolean attribute that forward changed, as in `self.initialised = True`."""
        for container, copy in self._changed:
            for name, before in copy.items() if isinstance(copy, dict) else ():
                if type(before) is bool and container.get(name) is (not before):
                    return str(name)
        return None

    def changed_numbers(self) -> tuple[Assignment, ...]:
        """The attributes that held a number and now hold another, as after `self.calls += 1`."""
        pairs = ((container, copy) for container, copy in self._changed if isinstance(copy, dict))
        return tuple(
            Assignment(container, name, now)
            for container, copy in pairs
            for name, before in copy.items()
            if (now := container.get(name)) is not before and is_number(before) and is_number(now) and now != before
        )

    def new_items(self) -> Iterator[object]:
        """What is in the containers that forward changed, and in the lists, tuples and dicts among that."""
        pending = list(filter(None, self._empty))
        pending += [now for now, _ in self._changed]
        seen = self._seen | set(map(id, self._empty))
        while pending:
            container = pending.pop()
            for item in container.values() if isinstance(container, dict) else container:
                if type(item) not in (list, tuple, dict):
                    yield item
                elif id(item) not in seen:
                    seen.add(id(item))
                    pending.append(item)

    @functools.cached_property
    def _changed(self) -> list[tuple[Any, Any]]:
        """It is asked for only once the code that may change them has ended."""
        return [(now, before) for now, before in self._filled if len(now) != len(before) or not _unchanged(now, before)]

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, copy in self._changed:
            container.clear()
            (container.extend if isinstance(container, list | collections.deque) else container.update)(copy)
        del self._changed
        if self.drew_from_python():
            random.setstate(self._python_random)
            numpy.random.set_state(self._numpy_random)
            for generator in self._generators:
                generator.restore()
        if self.torch_was_seeded():
            torch.set_rng_state(self._torch_random)


def is_number(item: object) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, bool)


def _unchanged(container: Any, copy: Any) -> bool:
    if isinstance(container, dict):
        return all(map(operator.is_, container, copy)) and all(map(operator.is_, container.values(), copy.values()))
    return all(map(operator.is_, container, copy))


def _is_stateful(item: object) -> bool:
    if isinstance(item, torch.nn.Module | types.SimpleNamespace):
        return True
    if isinstance(item, type | torch.Tensor | torch.ScriptObject) or not hasattr(item, "__dict__"):
        return False
    return not is_machinery(item) and type(item).__module__.partition(".")[0] not in ("torch", "fxcost")
