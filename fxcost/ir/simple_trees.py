"""`trees.fill` and `trees.leaves` for the usual containers, in Python that `torch.compile` can trace."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from fxcost.ir.trees import Path, Slot


def fill(template: Any, items: Sequence[Any]) -> Any:
    kind = type(template)
    if kind is Slot:
        return items[template.index]
    if isinstance(template, (tuple, list)):
        parts = [fill(part, items) for part in template]
        return kind(*parts) if hasattr(kind, "_make") else kind(parts)
    if isinstance(template, dict):
        entries = {key: fill(part, items) for key, part in template.items()}
        return kind(**entries) if dataclasses.is_dataclass(kind) else kind(entries)
    if callable(template) or isinstance(template, enum.Enum) or not hasattr(template, "__dict__"):
        return template
    copy = object.__new__(kind)
    for name, part in template.__dict__.items():
        object.__setattr__(copy, name, fill(part, items))
    return copy


def leaves(tree: Any, path: Path = ()) -> dict[Path, Any]:
    parts: list[tuple[Any, Any]]
    if isinstance(tree, (tuple, list)):
        parts = list(enumerate(tree))
    elif isinstance(tree, dict):
        parts = list(tree.items())
    elif dataclasses.is_dataclass(type(tree)):
        parts = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    else:
        return {path: tree}
    return {below: leaf for key, part in parts for below, leaf in leaves(part, (*path, key)).items()}
