"""Frozen dataclasses to and from versioned JSON. msgspec checks every field, and decoding runs no code.

A field with a default may be absent, so adding one needs no new format version. A record checks
what its types cannot say in `__post_init__`, by raising `ValueError`.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import msgspec

from fxcost.errors import FormatError
from fxcost.records.files import PathLike, read_text

_LARGEST = 10**100  # so that products of figures stay within a float


def dumps(record: Any) -> str:
    """The JSON text of a record whose class has `FORMAT` and `VERSION`."""
    body = {"format": record.FORMAT, "version": record.VERSION, **_fields(record)}
    return json.dumps(body, default=_fields, allow_nan=False, separators=(",", ":")) + "\n"


def read(path: PathLike, *classes: type) -> Any:
    """The record in `path`, which must be of one of `classes`."""
    by_format: dict[str, Any] = {cls.FORMAT: cls for cls in classes}  # type: ignore[attr-defined]
    text = read_text(path)
    try:
        body = json.loads(text, parse_int=_bounded(int), parse_float=_bounded(float), parse_constant=_bounded(float))
    except OverflowError as error:
        raise FormatError(f"{path} is damaged: {error}. Save it again.") from error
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
        record = msgspec.convert(body, cls)
        _refuse_unknown_keys(body, record)
    except (msgspec.ValidationError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {error}. Save it again.") from error
    return record


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _bounded(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not abs(number := kind(text)) < _LARGEST:
            raise OverflowError(f"the number {text[:20]} is out of range")
        return number

    return parse


def _refuse_unknown_keys(saved: Any, decoded: Any) -> None:
    """msgspec skips the keys that a dataclass lacks, so a misspelt one would give its field's default."""
    if isinstance(saved, list):
        for pair in zip(saved, decoded, strict=True):
            _refuse_unknown_keys(*pair)
    elif isinstance(saved, dict):
        fields = decoded if isinstance(decoded, dict) else _fields(decoded)
        for key, item in saved.items():
            if key not in fields:
                raise ValueError(f"unknown key {key!r}")
            _refuse_unknown_keys(item, fields[key])
