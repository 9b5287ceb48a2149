"""Which line of the user's code a call comes from."""

import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

import torch

from fxcost.ir.call_types import Func
from fxcost.ir.tape import Scope, Source

NOWHERE = Source("", 0, "")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


_MACHINERY, _LAYER, _USERS = 0, 1, 2  # whose code a file holds, in rising order of interest


@functools.lru_cache(maxsize=4096)
def _rank(file: str) -> int:
    if file.startswith(_LAYERS):
        return _MACHINERY if file.endswith("module.py") else _LAYER
    is_machinery = file.startswith((_TORCH, _OURS, "<eval_with_key>")) or file.endswith("contextlib.py")
    return _MACHINERY if is_machinery else _USERS


def nearest(frames: Iterable[tuple[CodeType, int]]) -> Source:
    """The first of `frames` that is the user's, or failing that a layer of torch's."""
    best = NOWHERE
    for code, line in frames:
        rank = _rank(code.co_filename)
        if rank == _USERS:
            return Source(code.co_filename, line, code.co_name)
        if rank == _LAYER and best is NOWHERE:
            best = Source(code.co_filename, line, code.co_name)
    return best


def nearest_caller(outermost: FrameType | None) -> Source:
    """`nearest` of the running frames. Getting a frame's line is slow, so that is done only for candidates."""
    best, frame = NOWHERE, sys._getframe(1).f_back
    while frame is not None and frame is not outermost:
        if rank := _rank(frame.f_code.co_filename):
            if rank == _USERS or best is NOWHERE:
                best = Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            if rank == _USERS:
                break
        frame = frame.f_back
    return best


def local_of(function: Func, name: str) -> object:
    """A local variable of the nearest running call of `function`, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame.f_locals.get(name) if frame else None


@functools.lru_cache(maxsize=4096)
def stack_trace(source: Source) -> str:
    """In the form of `node.meta["stack_trace"]`."""
    code = linecache.getline(source.file, source.line).strip()
    return f'  File "{source.file}", line {source.line}, in {source.function}\n    {code}\n'


@functools.lru_cache(maxsize=4096)
def parse(stack_trace: str | None) -> Source:
    frames = [Source(file, int(line), name) for file, line, name in _FRAME.findall(stack_trace or "")]
    return max(reversed(frames), key=lambda source: _rank(source.file), default=NOWHERE)


def place(scope: Scope, source: Source) -> str:
    """A module and a line, for a message."""
    kind = getattr(scope.type, "__name__", scope.type)
    module = f"module {scope.path!r} ({kind})" if scope.path else f"{kind}"
    return f"{module} at {source}" if source.file else module


def is_called_by(function: str) -> bool:
    """Whether a function of this name is running, at any depth."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(sys._getframe()))
