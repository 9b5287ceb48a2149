"""Attention without a mask, among devices that each have a share of the tokens.

There are two ways. By *keys*, each device gathers all keys and values for its own queries. By *heads*, the devices
trade their tokens for a share of the heads, as in DeepSpeed-Ulysses. Both do the same arithmetic, so on the same
kernel the one that moves fewer bytes is the faster. That is keys for few devices and few key heads. But causal
attention by keys needs torch's flash kernel, so heads are the faster where the model's own call gets cuDNN's.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxcost.ir.graph_ops import Whole
from fxcost.records.mesh import CONTEXT
from fxcost.sharding.axes import Axes
from fxcost.sharding.collectives import all_gather, all_to_all, position, reduce_scatter
from fxcost.sharding.sequence.shares import Tokens, gathered
from fxcost.torch_compat import flash

AUTO, KEYS, HEADS = METHODS = "auto", "keys", "heads"
HEADS_IF_EVEN = "heads if even"  # and else keys. Tensor parallelism may yet change the number of heads
_HEAD, _TOKEN = 1, 2  # the axes of queries, keys and values


class _SplitAttention(Whole):
    """It goes by the shapes that it is given, so that tensor parallelism can split its heads again."""

    def stated_axes(self, *_: object) -> Axes:
        return Axes([(0, _HEAD)] * 3, [(0, _HEAD)], grouped=(_HEAD,))


def _attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, int], size: int, method: str, **options: Any
) -> Tensor:
    """`options` are those of `scaled_dot_product_attention`."""
    queries, keys = (Tokens(length, size, _TOKEN) for length in lengths)
    heads, key_heads = q.shape[_HEAD], k.shape[_HEAD]
    if method == AUTO:
        gathers = 3 if options["is_causal"] else 2  # which saves no keys, and so gathers them again
        traded = 2 * (heads * queries.share + _traded_key_heads(heads, key_heads, size) * keys.share)
        method = KEYS if heads % size or gathers * key_heads * keys.length < traded else HEADS
    if method == HEADS or (method == HEADS_IF_EVEN and not heads % size):
        return _by_heads(q, k, v, queries, keys, options)
    if options["is_causal"]:
        return _CausalByKeys.apply(q, k, v, keys, options["scale"])
    k, v = gathered(k, keys), gathered(v, keys)
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=key_heads != heads, **options)


SPLIT_ATTENTION = _SplitAttention(_attention, "SplitAttention")


def _traded_key_heads(heads: int, key_heads: int, size: int) -> int:
    """Key heads are repeated until every device gets whole ones."""
    return heads if heads % math.lcm(key_heads, size) else math.lcm(key_heads, size)


def _by_heads(q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens, options: dict[str, Any]) -> Tensor:
    heads, size = q.shape[_HEAD], queries.size
    if (repeats := _traded_key_heads(heads, k.shape[_HEAD], size) // k.shape[_HEAD]) > 1:
        k, v = (each.repeat_interleave(repeats, _HEAD) for each in (k, v))

    def for_own_heads(x: Tensor, tokens: Tokens) -> Tensor:
        x = functional.pad(x, (0, 0, 0, 0, 0, -heads % size)) if heads % size else x
        arrived = _Trade.apply(x.unflatten(_HEAD, (size, -1)).permute(1, 3, 0, 2, 4), size)
        return arrived.flatten(0, 1).index_select(0, tokens.order(x).argsort()[: tokens.length]).permute(1, 2, 0, 3)

    q, k, v = for_own_heads(q, queries), for_own_heads(k, keys), for_own_heads(v, keys)
    result = functional.scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[_HEAD] != q.shape[_HEAD], **options)
    by_device = result.permute(2, 0, 1, 3).index_select(0, queries.order(q).clamp(max=queries.length - 1))
    own = _Trade.apply(by_device.unflatten(0, (size, -1)), size).permute(2, 1, 0, 3, 4).flatten(2, 3)
    return own[:, :, :heads].transpose(1, 2)


class _Trade(torch.autograd.Function):
    """Each place on the first axis goes to that device, and what that device has for this one takes its place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int) -> Tensor:
        return all_to_all(x.contiguous(), CONTEXT, size, [1] * size * size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_to_all(grad.contiguous(), CONTEXT, len(grad), [1] * len(grad) ** 2), None


class _CausalByKeys(torch.autograd.Function):
    """Each run of queries attends to its own keys causally, and to all earlier ones. That needs no mask.

    The two results are merged by their log-sum-exps. Only this device's keys and values are saved.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, scale: float | None) -> Tensor:
        keys, values = _all_of(k, tokens), _all_of(v, tokens)
        result = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)  # as the kernel lays it out
        totals, ctx.states = [], []
        for own, spans in _blocks(tokens):
            parts = [flash.forward(q[own], keys[span], values[span], causal, scale) for span, causal in spans]
            totals.append(total := torch.stack([part.log_total for part in parts]).logsumexp(0))
            result[own] = sum(part.result * (part.log_total - total).exp().unsqueeze(-1) for part in parts)
            ctx.states.append([part.state for part in parts])
        ctx.save_for_backward(q, k, v, result, *totals)
        ctx.tokens = tokens
        ctx.scale = scale
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, result, *totals), tokens = ctx.saved_tensors, ctx.tokens
        keys, values = _all_of(k, tokens), _all_of(v, tokens)
        of_q, of_keys, of_values = map(torch.zeros_like, (q, keys, values))
        for (own, spans), total, states in zip(_blocks(tokens), totals, ctx.states, strict=True):
            for (span, causal), state in zip(spans, states, strict=True):
                merged = flash.Attended(result[own], total, state)
                grads = flash.backward(grad[own], q[own], keys[span], values[span], merged, causal, ctx.scale)
                for into, each in zip((of_q[own], of_keys[span], of_values[span]), grads, strict=True):
                    into += each
        del keys, values
        return of_q, _own_sum(of_keys, tokens), _own_sum(of_values, tokens), None, None


_Span = tuple[slice, ...]


def _blocks(tokens: Tokens) -> list[tuple[_Span, list[tuple[_Span, bool]]]]:
    """Each of this device's runs of queries, with the spans of keys that it attends to, and whether causally."""

    def runs(start: int, stop: int) -> _Span:
        return slice(None), slice(None), slice(start * tokens.run, stop * tokens.run)

    return [
        (runs(at, at + 1), [(runs(run, run + 1), True), *[(runs(0, run), False)] * bool(run)])
        for at, run in enumerate(tokens.runs_of(position(CONTEXT)))
    ]


def _all_of(x: Tensor, tokens: Tokens) -> Tensor:
    """In order, with the padding at the end, where no real query sees it."""
    rows = all_gather(x.movedim(_TOKEN, 0).contiguous(), CONTEXT, tokens.size).flatten(0, 1)
    return rows.index_select(0, tokens.order(x).argsort()).movedim(0, _TOKEN)


def _own_sum(grad: Tensor, tokens: Tokens) -> Tensor:
    by_device = grad.movedim(_TOKEN, 0).index_select(0, tokens.order(grad)).unflatten(0, (tokens.size, -1))
    return reduce_scatter(by_device.contiguous(), CONTEXT, tokens.size).movedim(0, _TOKEN)
