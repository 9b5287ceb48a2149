"""Ops that are known to do no arithmetic: they make, copy, cast, gather or check tensors. They still take time."""

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.rules.spatial import NEAREST
from fxcost.costs.counts.work import FREE, Work
from fxcost.ir.specs import OpCall

_FACTORIES = """empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like new_empty
    new_empty_strided new_zeros new_ones new_full scalar_tensor arange linspace logspace eye fill zero tril_indices
    triu_indices _efficientzerotensor hann_window hamming_window kaiser_window blackman_window
    fft_fftfreq fft_rfftfreq"""
_RANDOM = """rand rand_like randn randn_like randint randint_like randperm bernoulli normal uniform random exponential
    normal_functional poisson cauchy geometric log_normal"""
_COPIES = """clone copy _to_copy lift_fresh_copy cat stack _chunk_cat repeat repeat_interleave flip roll rot90 tril triu
    diag_embed block_diag constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle im2col
    lu_unpack _unsafe_view unsafe_split unsafe_split_with_sizes resize set _conj_physical int_repr quantized::cat
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"""
_GATHERS = """embedding index _unsafe_index index_select gather take masked_select scatter index_copy index_fill
    masked_scatter masked_scatter_backward max_unpool2d max_unpool3d slice_scatter select_scatter diagonal_scatter
    as_strided_scatter slice_backward select_backward diagonal_backward _sparse_coo_tensor_with_dims_and_tensors"""
_CHECKS = """_local_scalar_dense _assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async
    sym_constrain_range sym_constrain_range_for_size is_same_size _linalg_check_errors _fused_sdp_choice
    _has_compatible_shallow_copy_type _nested_tensor_from_mask_left_aligned record_stream"""


@rule(_FACTORIES, _RANDOM, _COPIES, _GATHERS, _CHECKS, NEAREST)
def free(call: OpCall) -> Work:
    return FREE
