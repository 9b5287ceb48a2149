"""Frozen dataclasses to and from versioned JSON. Decoding checks every field and runs no code.

A field with a default may be absent, so adding one needs no new format version. A record checks
what its types cannot say in `__post_init__`, by raising `ValueError`.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from fxcost.errors import FormatError
from fxcost.records.files import PathLike, read_text

_LARGEST = 10**100


def dumps(record: Any) -> str:
    """The JSON text of a record whose class has `FORMAT` and `VERSION`."""
    body = {"format": record.FORMAT, "version": record.VERSION, **to_plain(record)}
    return json.dumps(body, allow_nan=False, separators=(",", ":")) + "\n"


def read(path: PathLike, *classes: type) -> Any:
    """The record in `path`, which must be of one of `classes`."""
    by_format: dict[str, Any] = {cls.FORMAT: cls for cls in classes}  # type: ignore[attr-defined]
    text = read_text(path)
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is cut short or is not JSON ({error}). Save it again.") from error
    kind = body.pop("format", None) if isinstance(body, dict) else None
    if not isinstance(kind, str) or kind not in by_format:
        raise FormatError(f"{path} is not an {' or '.join(by_format)} file. Give a file that fxcost saved as such.")
    cls, version = by_format[kind], body.pop("version", None)
    if type(version) is not int or version < 1:
        raise FormatError(f"{path} has no valid format version. Save it again.")
    if version > cls.VERSION:
        raise FormatError(f"{path} has format version {version}, newer than {cls.VERSION}. Upgrade fxcost to read it.")
    try:
        return _decoder(cls)(body)
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}. Save it again.") from error


def to_plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return {name: to_plain(getattr(value, name)) for name in value.__dataclass_fields__ if not name.isupper()}


def _expect(value: Any, kind: Any) -> Any:
    if type(value) is not kind or (kind in (int, float) and not (abs(value) < _LARGEST and math.isfinite(value))):
        raise ValueError(f"expected {kind.__name__}, found {str(value)[:40]!r}")
    return value


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_decoder(part) for part in parts if part is not type(None))
        return lambda value: None if value is None else present(value)
    if origin is tuple and parts[-1] is Ellipsis:
        each = _decoder(parts[0])
        return lambda value: tuple(map(each, _expect(value, list)))
    if origin is tuple:
        return lambda value: tuple(_decoder(p)(item) for p, item in zip(parts, _expect(value, list), strict=True))
    if origin in (dict, Mapping):
        entry = _decoder(parts[1])
        return lambda value: {key: entry(item) for key, item in _expect(value, dict).items()}
    if hint is float:
        return lambda value: float(_expect(value, int if type(value) is int else float))
    return lambda value: _expect(value, hint)


def _record_decoder(cls: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(cls)
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(cls)}
    required = {f.name for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING}

    def decode(value: Any) -> Any:
        decoded = {}
        for name, item in _expect(value, dict).items():
            if name not in fields:
                raise ValueError(f"unknown key {name!r}")
            try:
                decoded[name] = fields[name](item)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if missing := required - decoded.keys():
            raise ValueError(f"missing key {min(missing)!r}")
        return cls(**decoded)

    return decode
