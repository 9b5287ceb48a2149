"""The tuple in which flex attention's operator takes a `BlockMask`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class BlockMaskParts(NamedTuple):
    """Counts are [batch, heads, row of blocks], and indices add the columns. Batch and heads may be 1."""

    partial_counts: Any
    partial_indices: Any
    full_counts: Any  # or None
    rows: int  # of one block
    columns: int
    mask_mod: Callable[..., Any]

    @classmethod
    def of(cls, parts: Sequence[Any]) -> "BlockMaskParts":
        return cls(*parts[2:5], *parts[-3:])
