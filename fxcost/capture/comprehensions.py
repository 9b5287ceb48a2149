"""Telling from its source that a loop over chunks does not know which turn it is in, or how many there are.

A trace of a few turns then stands for all. It would not for `enumerate(x.split(n))`, whose tenth turn may differ.
"""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator

from fxcost.ir.tape import Source

_JOINS = ("cat", "concat", "concatenate")


def cannot_count_turns(source: Source) -> bool:
    """Whether each split on that line goes, alone or zipped, into a comprehension that is joined at once."""
    return source.line in _lines_of_such_splits("".join(linecache.getlines(source.file)))


@functools.lru_cache(maxsize=16)
def _lines_of_such_splits(text: str) -> set[int]:
    try:
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except SyntaxError:  # the file has changed since it was imported
        return set()
    joined = {split for call in calls if _name(call) in _JOINS for split in _splits_joined_by(call)}
    others = {call for call in calls if _name(call) == "split"} - joined
    return _lines(joined) - _lines(others)


def _splits_joined_by(join: ast.Call) -> Iterator[ast.expr]:
    for parts in (*join.args, *(keyword.value for keyword in join.keywords)):
        if isinstance(parts, ast.ListComp) and len(parts.generators) == 1:
            chunks = parts.generators[0].iter
            zipped = chunks.args if isinstance(chunks, ast.Call) and _name(chunks) == "zip" else [chunks]
            if all(_name(each) == "split" for each in zipped):
                yield from zipped


def _name(node: ast.expr) -> str:
    """Of the function or method that it calls, if it is a call."""
    called = node.func if isinstance(node, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", ""))


def _lines(nodes: Iterable[ast.expr]) -> set[int]:
    return {line for node in nodes for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
