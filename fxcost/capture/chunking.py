"""Recording a loop over chunks of tokens with fewer turns than it has, or with one. See `recipe/chunk_loops.py`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import torch

from fxcost.capture.recorder import Recorder
from fxcost.ir.call_types import Func
from fxcost.ir.tape import Source, Step

Place = tuple[str, Source]  # a module, and a line of its code


@dataclasses.dataclass
class Chunking:
    """At the places that are `whole`, a split gives one chunk, and joining a single tensor gives it back."""

    samples: Collection[int]  # numbers of rows that are taken for samples, and not for tokens
    most: int | None = None  # chunks. The last then takes all the rest
    whole: Collection[Place] = ()
    splits: list[Step] = dataclasses.field(default_factory=list)  # that have been recorded
    shortened: list[Step] = dataclasses.field(default_factory=list)  # those of them that gave fewer chunks than asked


_chunking: contextvars.ContextVar[Chunking | None] = contextvars.ContextVar("chunking", default=None)


@contextlib.contextmanager
def following(chunking: Chunking) -> Iterator[Chunking]:
    token = _chunking.set(chunking)
    try:
        yield chunking
    finally:
        _chunking.reset(token)


def split(recorder: Recorder, func: Func, *args: Any, **kwargs: Any) -> object:
    chunking, (rows, length, *rest) = _chunking.get(), (*args, None)
    is_by_rows = kwargs.get("dim", rest[0] if rest else 0) in (0, None) and type(length) is int
    if not (chunking and is_by_rows and rows.ndim and length > 1) or len(rows) in chunking.samples:
        return recorder.call(func, args, kwargs)
    if recorder.place() in chunking.whole:
        return (rows,)
    if is_long := chunking.most and len(rows) > chunking.most * length:
        first = [length] * (chunking.most - 1)
        args, kwargs = (rows, [*first, len(rows) - sum(first)]), {}
    chunks = recorder.call(func, args, kwargs)
    chunking.splits.append(recorder.steps[-1])
    chunking.shortened += recorder.steps[-1:] if is_long else ()
    return chunks


def join(recorder: Recorder, func: Func, *args: Any, **kwargs: Any) -> object:
    chunking = _chunking.get()
    if chunking and chunking.whole and args and len(args[0]) == 1 and recorder.place() in chunking.whole:
        return args[0][0]
    return recorder.call(func, args, kwargs)


FUNCTIONS: dict[Func, Func] = {torch.Tensor.split: split, torch.split: split, torch.cat: join}
