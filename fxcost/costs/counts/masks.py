"""The share of an attention's query-key pairs that its mask keeps."""

from fractions import Fraction
from typing import Any

import torch

from fxcost.ir import graph_ops
from fxcost.ir.effects import NeedsValues
from fxcost.ir.tape import Step, Tape, Value
from fxcost.torch_compat import internals

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_PAIRS_AT_ONCE = 2**24
_ALL = Fraction(1)


def kept_share(tape: Tape, step: Step) -> Fraction:
    """1 for a step that is no attention call, and, with a warning, for a mask whose values are unknown."""
    args, kwargs = step.arguments()
    with internals.clean_slate():
        if step.func is graph_ops.flex_attention:
            return _flex_share(args[0].spec.shape, args[1].spec.shape[-2], args[4][-1])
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


def _mask_share(tape: Tape, mask: Value) -> Fraction:
    try:
        data = tape.evaluator.data(mask)
    except NeedsValues:
        message = "An attention mask has no real values, so its attention is counted as dense."
        tape.warnings += [message] * (message not in tape.warnings)
        return _ALL
    finally:
        tape.evaluator.forget()
    # Libraries write a masked pair as -inf or as the dtype's lowest number.
    kept = data if data.dtype == torch.bool else data > torch.finfo(data.dtype).min / 2
    return Fraction(int(kept.count_nonzero()), kept.numel())


def _flex_share(query: tuple[int, ...], keys: int, mask_mod: Any) -> Fraction:
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, queries = query[:3]
    rows = max(1, _MOST_PAIRS_AT_ONCE // (batch * heads * keys))
    kept = 0
    for start in range(0, queries, rows):

        def shifted(b: Any, h: Any, q: Any, k: Any, start: int = start) -> Any:
            return mask_mod(b, h, q + start, k)

        kept += int(create_mask(shifted, batch, heads, min(rows, queries - start), keys, device="cpu").sum())
    return Fraction(kept, batch * heads * queries * keys)
