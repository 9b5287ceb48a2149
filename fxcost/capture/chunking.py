"""Recording a loop over chunks of tokens with fewer turns than it has, or with one. See `recipe/chunk_loops.py`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from fxcost.capture.comprehensions import cannot_count_turns
from fxcost.capture.recorder import Recorder
from fxcost.ir.call_types import Func
from fxcost.ir.contexts import set_meanwhile
from fxcost.ir.tape import Source, Step

Place = tuple[str, Source]  # a module, and a line of its code


@dataclasses.dataclass
class Chunking:
    """At the places that are `whole`, a split gives one chunk, and joining a single tensor gives it back."""

    samples: Collection[int]  # numbers of rows that are taken for samples, and not for tokens
    most: int | None = None  # chunks, for a loop that cannot tell
    whole: Collection[Place] = ()
    splits: list[Step] = dataclasses.field(default_factory=list)  # that have been recorded
    shortened: list[Step] = dataclasses.field(default_factory=list)  # those of them that gave fewer chunks than asked


_chunking: contextvars.ContextVar[Chunking | None] = contextvars.ContextVar("chunking", default=None)


def following(chunking: Chunking) -> contextlib.AbstractContextManager[None]:
    return set_meanwhile(_chunking, chunking)


def split(recorder: Recorder, func: Func, *args: Any, **kwargs: Any) -> object:
    chunking, given = _chunking.get(), dict(zip(("tensor", "split_size", "dim"), args, strict=False)) | kwargs
    rows, length = given["tensor"], given.get("split_size", given.get("split_size_or_sections", 0))
    is_by_rows = rows.ndim and given.get("dim", 0) in (0, -rows.ndim) and type(length) is int and length > 1
    if not (chunking and is_by_rows) or len(rows) in chunking.samples:
        return recorder.call(func, args, kwargs)
    _, source = place = recorder.place()
    if place in chunking.whole:
        return (rows,)
    if is_shortened := chunking.most and len(rows) > chunking.most * length and cannot_count_turns(source):
        args, kwargs = (rows, _fewer_chunks(len(rows), length, chunking.most)), {}
    chunks = recorder.call(func, args, kwargs)
    chunking.splits.append(recorder.steps[-1])
    chunking.shortened += recorder.steps[-1:] if is_shortened else ()
    return chunks


def _fewer_chunks(rows: int, length: int, count: int) -> list[int]:
    """The last keeps its own length, since code may treat a short chunk apart. The one before takes all the rest."""
    first, last = [length] * (count - 2), rows % length or length
    return [*first, rows - sum(first) - last, last]


def join(recorder: Recorder, func: Func, *args: Any, **kwargs: Any) -> object:
    chunking, parts = _chunking.get(), args[0] if args else kwargs["tensors"]
    if chunking and chunking.whole and len(parts) == 1 and recorder.place() in chunking.whole:
        return parts[0]
    return recorder.call(func, args, kwargs)


FUNCTIONS: dict[Func, Func] = {
    **dict.fromkeys((torch.Tensor.split, torch.split), split),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), join),
}
