"""The share of an attention's query-key pairs that its mask keeps."""

from fractions import Fraction

import torch

from fxcost.ir import graph_ops
from fxcost.ir.effects import NeedsValues
from fxcost.ir.tape import Step, Tape, Value
from fxcost.torch_compat import internals
from fxcost.torch_compat.block_masks import BlockMaskParts

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_PAIRS_AT_ONCE = 2**24
_ALL = Fraction(1)


def kept_share(tape: Tape, step: Step) -> Fraction:
    """1 for a step that is no attention call, and, with a warning, for a mask whose values are unknown."""
    args, kwargs = step.arguments()
    with internals.clean_slate():
        if step.func is graph_ops.flex_attention:
            return _flex_share(tape, args[0].spec.shape[-2], args[1].spec.shape[-2], BlockMaskParts.of(args[4]))
        if step.op == "scaled_dot_product_attention":
            named = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        elif step.op.startswith("_scaled_dot_product"):
            named = dict(zip(internals.argument_names(step.effect.calls[0].op), args, strict=False)) | kwargs
        else:
            return _ALL
        if named.get("is_causal"):
            queries, keys = named["query"].spec.shape[-2], named["key"].spec.shape[-2]
            diagonal = min(queries, keys)
            return Fraction(diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys, queries * keys)
        mask = named.get("attn_mask") or named.get("attn_bias")
        return _ALL if mask is None else _mask_share(tape, mask)


def _data(tape: Tape, mask: Value) -> torch.Tensor | None:
    try:
        return tape.evaluator.data(mask)
    except NeedsValues:
        message = "An attention mask has no real values, so its attention is counted as dense."
        if message not in tape.warnings:
            tape.warnings.append(message)
        return None
    finally:
        tape.evaluator.forget()


def _mask_share(tape: Tape, mask: Value) -> Fraction:
    if (data := _data(tape, mask)) is None:
        return _ALL
    # Libraries write a masked pair as -inf or as the dtype's lowest number.
    kept = data if data.dtype == torch.bool else data > torch.finfo(data.dtype).min / 2
    return Fraction(int(kept.count_nonzero()), kept.numel())


def _flex_share(tape: Tape, queries: int, keys: int, mask: BlockMaskParts) -> Fraction:
    """Full blocks count whole, and the mask function is asked only about the pairs in partial ones."""
    from torch.nn.attention.flex_attention import noop_mask

    if mask.mask_mod is noop_mask and mask.rows >= queries and mask.columns >= keys:
        return _ALL
    counts, indices = _data(tape, mask.partial_counts), _data(tape, mask.partial_indices)
    full = torch.zeros(()) if mask.full_counts is None else _data(tape, mask.full_counts)
    if counts is None or indices is None or full is None:
        return _ALL
    rows, columns, device = min(mask.rows, queries), min(mask.columns, keys), indices.device
    listed = torch.arange(indices.shape[-1], device=device) < counts[..., None]
    blocks = torch.cat([listed.nonzero()[:, :3], indices[listed][:, None]], 1)  # sample, head, row and column
    over_keys = torch.vmap(mask.mask_mod, (None, None, None, 0))
    over_blocks = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))
    kept = int(full.sum()) * rows * columns
    for some in blocks.split(max(1, _MOST_PAIRS_AT_ONCE // (rows * columns))) if len(blocks) else ():
        q = some[:, 2:3] * rows + torch.arange(rows, device=device)
        k = some[:, 3:4] * columns + torch.arange(columns, device=device)
        allowed = over_blocks(some[:, 0], some[:, 1], q.clamp(max=queries - 1), k.clamp(max=keys - 1))
        kept += int((allowed & (q < queries)[:, :, None] & (k < keys)[:, None]).count_nonzero())
    return Fraction(kept, counts.shape[0] * counts.shape[1] * queries * keys)
