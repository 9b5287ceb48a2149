"""Reductions and what is built on them: softmax, normalisations, losses, sorting and the FFT."""

import math

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.rules.pointwise import one_each
from fxcost.costs.counts.work import FREE, Work
from fxcost.ir.specs import OpCall

# FLOPs for each element of the first input.
_PER_ELEMENT = {
    1: """sum nansum mean prod amax amin argmax argmin any all count_nonzero cumsum cumprod cummax cummin median
        nanmedian mode kthvalue topk histc bincount nonzero nonzero_static equal trace _is_all_true _is_any_true
        unique_consecutive segment_reduce embedding_dense_backward""",
    2: "aminmax linalg_vector_norm norm allclose linalg__powsum",
    3: "var std var_mean std_mean mse_loss renorm dist",
    4: """logsumexp logcumsumexp _softmax_backward_data _log_softmax_backward_data smooth_l1_loss huber_loss
        soft_margin_loss multi_margin_loss multilabel_margin_loss_forward _fused_rms_norm""",
    5: "_softmax _log_softmax _safe_softmax _masked_softmax binary_cross_entropy binary_cross_entropy_with_logits",
    8: "_fused_rms_norm_backward _weight_norm_interface_backward",
}
for _flops, _names in _PER_ELEMENT.items():
    rule(_names)(lambda call, flops=_flops: Work(0, flops * call.inputs[0].numel))  # type: ignore[misc]


@rule("max min")
def extreme(call: OpCall) -> Work:
    return one_each(call) if len(call.inputs) > 1 else Work(0, call.inputs[0].numel)


@rule("_weight_norm_interface")
def weight_norm(call: OpCall) -> Work:
    return Work(0, 4 * call.args[0].numel)


def _normalisation_flops(call: OpCall) -> int:
    """Three an element for the statistics, two to normalise, and one each for a weight and a bias."""
    frozen = "no_training" in call.op.__name__ or "no_update" in call.op.__name__
    statistics = not frozen and call.arg("training", call.arg("train", True))
    return 3 * bool(statistics) + 2 + bool(call.arg("weight")) + bool(call.arg("bias"))


@rule("native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm")
@rule("_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training")
@rule("_batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update")
def normalisation(call: OpCall) -> Work:
    return Work(0, _normalisation_flops(call) * call.args[0].numel)


@rule("native_layer_norm_backward native_group_norm_backward native_batch_norm_backward batch_norm_backward")
@rule("cudnn_batch_norm_backward miopen_batch_norm_backward")
def normalisation_backward(call: OpCall) -> Work:
    """For each element: eight for the input (two with fixed statistics), three for the weight, one for the bias."""
    for_input, for_weight, for_bias = call.arg("output_mask", (True,) * 3)
    return Work(0, ((8 if call.arg("train", True) else 2) * for_input + 3 * for_weight + for_bias) * call.args[0].numel)


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def picked_loss(call: OpCall) -> Work:
    return Work(0, 2 * call.arg("target").numel)


@rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward")
@rule("binary_cross_entropy_backward multi_margin_loss_backward multilabel_margin_loss_backward")
def loss_backward(call: OpCall) -> Work:
    return Work(0, 3 * call.results[0].numel)


@rule("_ctc_loss _ctc_loss_backward")
def alignment_loss(call: OpCall) -> Work:
    """A log-sum-exp of three terms for each cell of the lattice."""
    return Work(0, 10 * (call.arg("log_alpha") or call.results[1]).numel)


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: OpCall) -> Work:
    return Work(0, call.args[1].numel * call.args[0].shape[-1])


@rule("_embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward")
def embedding_bag_backward(call: OpCall) -> Work:
    return Work(0, call.arg("indices").numel * call.args[0].shape[-1])


@rule("embedding_renorm")
def embedding_renorm(call: OpCall) -> Work:
    return Work(0, 3 * call.args[1].numel * call.args[0].shape[-1])


@rule("scatter_add scatter_reduce index_add index_reduce")
def scattered_sum(call: OpCall) -> Work:
    return Work(0, call.args[2 if "scatter" in call.op.__name__ else 3].numel)


@rule("index_put _index_put_impl _unsafe_index_put put")
def indexed_write(call: OpCall) -> Work:
    return Work(0, call.args[2].numel) if call.arg("accumulate") else FREE


@rule("_cdist_forward _cdist_backward")
def distances(call: OpCall) -> Work:
    return Work(0, 3 * (call.arg("cdist") or call.results[0]).numel * call.arg("x1").shape[-1])


@rule("_pdist_forward _pdist_backward")
def distances_within(call: OpCall) -> Work:
    rows, width = call.arg("self").shape
    return Work(0, 3 * math.comb(rows, 2) * width)


def _log2(size: int) -> float:
    return math.log2(max(size, 1))


@rule("sort")
def sort(call: OpCall) -> Work:
    x = call.args[0]
    return Work(0, round(x.numel * _log2(x.shape[call.arg("dim")] if x.shape else 1)))


@rule("_unique _unique2 unique_dim multinomial")
def sort_everything(call: OpCall) -> Work:
    return Work(0, round(call.args[0].numel * _log2(call.args[0].numel)))


@rule("searchsorted bucketize")
def binary_search(call: OpCall) -> Work:
    table = call.arg("sorted_sequence") or call.arg("boundaries")
    return Work(0, round(call.results[0].numel * _log2(table.shape[-1])))


@rule("_fft_c2c _fft_r2c _fft_c2r")
def fft(call: OpCall) -> Work:
    """5·n·log₂n for a complex transform of n points, and half that where one side is real."""
    signal = call.results[0] if "c2r" in call.op.__name__ else call.args[0]
    points = math.prod(signal.shape[axis] for axis in call.arg("dim"))
    return Work(0, round((5 if signal.dtype.is_complex else 2.5) * signal.numel * _log2(points)))
