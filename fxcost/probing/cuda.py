"""Everything in which a CUDA device differs from the CPU tensors that the sandbox runs on.

The autocast lists are those of `ATen/autocast_mode.h`, and a test compares them with the installed header.
What each kernel returns and saves comes from torch's own meta kernels and derivatives.
"""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fxcost.ir.specs import TensorSpec
from fxcost.probing.sandbox import Sandbox
from fxcost.probing.stand_ins import Summary, op_call, summarise
from fxcost.torch_compat import internals

aten = torch.ops.aten

ALLOCATION_UNIT = 512  # the caching allocator rounds every request up to this


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


AUTOCAST_LOWER = _names(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention"""
)
AUTOCAST_FP32 = _names(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d
    upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa"""
) | _names("rms_norm" * internals.cuda_autocasts("aten::rms_norm"))  # newer than torch 2.11
AUTOCAST_FP32_RESULT = _names("prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum")
AUTOCAST_WIDEST = _names("addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add")

# Spellings that reach one of the ops above in C++, where no mode sees it.
_SPELLINGS = {"__matmul__": "matmul", "__pow__": "pow", "square": "pow", "nll_loss_nd": "nll_loss"}
_SPELLINGS |= {"linalg_matmul": "matmul", "linalg_norm": "linalg_vector_norm", "norm": "linalg_vector_norm"}


class CudaRules(TorchFunctionMode):
    def __init__(self, sandbox: Sandbox, capability: tuple[int, int] | None) -> None:
        super().__init__()
        self._sandbox = sandbox
        self._capability = capability or (8, 0)
        self._inside: set[Any] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if isinstance(func, types.FunctionType) and name != "__pow__":
            if func in self._inside:
                return func(*args, **kwargs)
            self._inside.add(func)
            try:
                with self:
                    return internals.body_of(func)(*args, **kwargs)
            finally:
                self._inside.discard(func)
        name = _SPELLINGS.get(name, name)
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = _autocast(name, args, kwargs)
        kernel = getattr(self, f"_{name}", None) if name in _REPLACED else None
        result = kernel(*args, **kwargs) if kernel else None
        return func(*args, **kwargs) if result is None else result

    def _dropout(self, x: torch.Tensor, p: float, train: bool) -> torch.Tensor | None:
        return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 and x.numel() else None

    def _softmax(self, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor | None:
        """Only fp16 is widened inside the kernel; bf16 is copied first."""
        return aten._softmax(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None

    def _rms_norm(self, x: torch.Tensor, shape: Any, weight: torch.Tensor | None = None, eps: Any = None) -> Any:
        if weight is not None and weight.dtype != x.dtype:
            return None
        x = x.contiguous()
        out = TensorSpec.of(x)
        rows = TensorSpec.contiguous(out.shape[: -len(shape)] + (1,) * len(shape), torch.float32)
        forward = op_call(aten._fused_rms_norm.default, (x, shape, weight, eps), (out, rows))
        wanted = (x.requires_grad, weight is not None and weight.requires_grad)
        backward = op_call(aten._fused_rms_norm_backward.default, (x, x, shape, None, weight, wanted))
        backward = backward._replace(args=(*backward.args[:3], rows, *backward.args[4:]))
        inputs = [x] if weight is None else [x, weight]
        return summarise(self._sandbox, Summary(forward, backward, saves_outputs=(1,)), inputs)[0]

    def _cross_entropy_loss(self, x: torch.Tensor, target: torch.Tensor, *rest: Any, **named: Any) -> Any:
        """Autocast leaves the log-softmax in 16 bits, and widens its result for the loss."""
        if not torch.is_autocast_enabled("cuda") or x.dtype.itemsize != 2 or target.is_floating_point():
            return None
        weight, reduction, ignore_index = (*rest, *(None, 1, -100)[len(rest) :])[:3]
        log_probs = x.log_softmax(0 if x.dim() == 1 else 1).float()
        return aten.nll_loss_nd(log_probs, target, weight, reduction, ignore_index)

    def _scaled_dot_product_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        q, k, v, mask = query, key, value, attn_mask
        if not q.dtype == k.dtype == v.dtype or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise RuntimeError(f"attention cannot combine {', '.join(str(TensorSpec.of(t)) for t in (q, k, v))}")
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v))
        kernel = attention_kernel(q, k, v, mask, is_causal, training, self._capability)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=q.dtype))
        if kernel == "cudnn":
            op = aten._scaled_dot_product_cudnn_attention
            return op(q, k, v, mask, training, dropout_p, is_causal, False, scale=scale)[0]
        if kernel == "flash":
            width = q.shape[-1]
            if width % 8:  # the padded copies take memory, and the padding is no MAC of the model's
                q, k, v = (F.pad(tensor, (0, -width % 8))[..., :width] for tensor in (q, k, v))
            return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if kernel == "efficient":
            if mask is not None:
                if any(step % 8 for step in mask.stride()[:-1]):
                    mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
                mask = mask.expand(*q.shape[:-1], k.shape[-2])
            op = aten._scaled_dot_product_efficient_attention
            return op(q, k, v, mask, training, dropout_p, is_causal, scale=scale)[0]
        return _unfused_attention(q, k, v, mask, dropout_p, is_causal, enable_gqa)


_REPLACED = {"dropout", "softmax", "rms_norm", "cross_entropy_loss", "scaled_dot_product_attention"}


def attention_kernel(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    training: bool,
    capability: tuple[int, int],
) -> str:
    """The first of "cudnn" (preferred on sm_90 and sm_100 only), "flash", "efficient" and "math" that can run."""
    flags = torch.backends.cuda
    if not all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == q.shape[0] and t.numel() for t in (q, k, v)):
        return "math"
    width, value_width = q.shape[-1], v.shape[-1]
    half = q.dtype in (torch.float16, torch.bfloat16)
    tensor_cores = half and capability >= (8, 0)
    cudnn = flags.cudnn_sdp_enabled() and tensor_cores and not (width % 8 or value_width % 8) and k.shape[-2] > 1
    cudnn &= max(width, value_width) <= (256 if capability == (9, 0) else 128)
    cudnn &= mask is None or not mask.requires_grad
    if cudnn and capability in ((9, 0), (10, 0)):
        return "cudnn"
    flash = tensor_cores and mask is None and width == value_width <= 256
    flash &= not (causal and q.shape[-2] != k.shape[-2])
    flash &= not (training and 192 < width <= 224 and capability in ((8, 6), (8, 9)))
    if flash and flags.flash_sdp_enabled():
        return "flash"
    alignment = 8 if half else 4
    efficient = q.dtype in (torch.float16, torch.float32) or tensor_cores
    efficient &= q.shape[1] == k.shape[1] and not (width % alignment or value_width % alignment)
    if efficient and flags.mem_efficient_sdp_enabled() and (mask is None or mask.stride(-1) == 1):
        return "efficient"
    return "cudnn" if cudnn and not flags.math_sdp_enabled() else "math"


def _unfused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, p: float, causal: bool, groups: bool
) -> torch.Tensor:
    """torch's reference path, which works in fp32, with CUDA's dropout."""
    dtype = q.dtype
    q, k, v = (tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in (q, k, v))
    if causal:
        mask = q.new_zeros(q.shape[-2], k.shape[-2])
    if groups:
        k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    scores = (q * 0.5) @ (k.transpose(-2, -1) * 0.5)
    scores = aten._safe_softmax(scores if mask is None else scores.add_(mask), -1)
    return ((torch.native_dropout(scores, p, True)[0] if p else scores) @ v).to(dtype)


def _autocast(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def eligible(item: Any) -> bool:
        return isinstance(item, torch.Tensor) and item.is_floating_point() and item.dtype != torch.float64

    if "out" in kwargs and kwargs["out"] is not None:
        return args, kwargs
    if name in AUTOCAST_FP32_RESULT:
        chosen = kwargs.get("dtype") or any(isinstance(arg, torch.dtype) for arg in args)
        return args, kwargs if chosen or not (args and eligible(args[0])) else kwargs | {"dtype": torch.float32}
    wide = name in AUTOCAST_WIDEST and any(eligible(arg) and arg.dtype == torch.float32 for arg in args)
    if not (wide or name in AUTOCAST_FP32 or name in AUTOCAST_LOWER):
        return args, kwargs
    dtype = torch.get_autocast_dtype("cuda") if name in AUTOCAST_LOWER else torch.float32

    def cast(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(cast, item))
        return item.to(dtype) if eligible(item) else item

    return cast(tuple(args)), {key: cast(item) for key, item in kwargs.items()}
