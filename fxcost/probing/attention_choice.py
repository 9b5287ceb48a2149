"""Which kernel `scaled_dot_product_attention` runs on a CUDA device.

The conditions are those of torch's `ATen/native/transformers/cuda/sdp_utils.cpp`, with the cuDNN that its wheels bring.
"""

from typing import NamedTuple

import torch

Capability = tuple[int, int]

_SINCE_2_14 = torch.__version__ >= "2.14"
_HALF = (torch.float16, torch.bfloat16)
_CUDNN_MOST_ROWS = 65535  # of samples, and of heads
_CUDNN_WIDE_BACKWARD = ((192, 128), (256, 256))  # widths of a key and a value


class Attention(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    dropout: float
    causal: bool
    training: bool


def attention_kernel(call: Attention, capability: Capability) -> str:
    """One of "cudnn", "flash", "efficient" and "math"."""
    flags, (q, k, v) = torch.backends.cuda, (call.query, call.key, call.value)
    if not all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == q.shape[0] and t.numel() for t in (q, k, v)):
        return "math"
    if q.shape[1] % k.shape[1] or q.shape[1] % v.shape[1]:
        return "math"
    tensor_cores = q.dtype in _HALF and capability >= (8, 0)
    cudnn = flags.cudnn_sdp_enabled() and tensor_cores and _cudnn_takes(call, capability)
    if cudnn and capability[0] in (9, 10):
        return "cudnn"
    if flags.flash_sdp_enabled() and tensor_cores and _flash_takes(call, capability):
        return "flash"
    if flags.mem_efficient_sdp_enabled() and _efficient_takes(call, capability):
        return "efficient"
    return "cudnn" if cudnn and not flags.math_sdp_enabled() else "math"


def _cudnn_takes(call: Attention, capability: Capability) -> bool:
    q, k, v, mask = call.query, call.key, call.value, call.mask
    widths = (q.shape[-1], v.shape[-1])
    if any(width % 8 for width in widths) or max(q.shape[:2]) > _CUDNN_MOST_ROWS or k.shape[-2] == 1:
        return False
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    if call.dropout and q.shape[-2] == 1:
        return False
    if not _SINCE_2_14:
        return max(widths) <= (256 if capability == (9, 0) else 128)
    if call.dropout * 16 % 1:  # it draws in sixteenths
        return False
    if max(widths) <= 128:
        return True
    takes_wide = capability == (9, 0) or capability[0] == 10
    return takes_wide and max(widths) <= 256 and (not call.training or widths in _CUDNN_WIDE_BACKWARD)


def _flash_takes(call: Attention, capability: Capability) -> bool:
    q, k, v, mask = call.query, call.key, call.value, call.mask
    width = q.shape[-1]
    if mask is not None or not width == v.shape[-1] <= 256 or k.shape[1] != v.shape[1]:
        return False
    if call.causal and q.shape[-2] != k.shape[-2]:
        return False
    little_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    return not (call.training and little_shared_memory and width > 192 and (width <= 224 or call.dropout > 0))


def _efficient_takes(call: Attention, capability: Capability) -> bool:
    q, k, v, mask = call.query, call.key, call.value, call.mask
    if q.dtype not in (torch.float16, torch.float32) and not (q.dtype == torch.bfloat16 and capability >= (8, 0)):
        return False
    if k.shape[1] != v.shape[1] or (q.shape[1] != k.shape[1] and not _SINCE_2_14):
        return False
    alignment = 1  # without tensor cores for this dtype
    if q.dtype in _HALF and capability >= (7, 0):
        alignment = 8
    elif capability >= (8, 0):
        alignment = 4
    return not (q.shape[-1] % alignment or v.shape[-1] % alignment) and (mask is None or mask.stride(-1) == 1)
