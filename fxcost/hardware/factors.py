"""The constants of the time model. Each belongs to a kind of op, and each kind of device has a fitted set."""

import functools
import json
from importlib import resources
from typing import Any

# Most are multiples of the time that the device's peak allows, so 1.25 means 80% of peak.
FACTORS = {
    "launch": "seconds of host time for each op",
    "latency": "seconds that a kernel takes with no work to do",
    "matmul": "arithmetic of whole tiles",
    "matmul_memory": "operands and result",
    "unaligned": "added where rows are no multiple of 16 bytes",
    "convolution": "arithmetic of whole tiles",
    "convolution_memory": "operands and result",
    "weight_gradient": "added for a convolution's weight gradient",
    "layout": "reordering channels-first tensors around a convolution",
    "layout_1x1": "the same for a 1×1 filter, which can often do without",
    "filter_layout": "reordering the filters into blocks, on a CPU",
    "padding": "padding channels to a multiple of 16 bytes",
    "grouped": "arithmetic of a convolution in several groups",
    "depthwise": "arithmetic, channels first",
    "depthwise_last": "arithmetic, channels last",
    "depthwise_backward": "arithmetic of both gradients, channels first",
    "depthwise_backward_last": "arithmetic of both gradients, channels last",
    "depthwise_memory": "operands and result, channels first",
    "depthwise_memory_last": "operands and result, channels last",
    "attention": "arithmetic of the blocks that are not masked out",
    "attention_backward": "added in backward",
    "attention_memory": "operands and results",
    "scores": "arithmetic of attention's softmax",
    "recurrent": "arithmetic",
    "recurrent_memory": "gates, and the weights again at each time step",
    "pointwise": "bytes, where all operands share a dense layout",
    "cast": "bytes, where they differ in dtype",
    "strided": "bytes, where one is broadcast or has gaps",
    "transposed": "bytes, where one is read against its grain",
    "copy": "bytes of concatenating, padding and rolling",
    "transcendental": "arithmetic of exp, erf, tanh and their kin",
    "reduction": "bytes",
    "softmax": "bytes",
    "norm": "bytes of layer, RMS and group norms",
    "batch_norm": "bytes, channels first",
    "batch_norm_last": "bytes, channels last",
    "pooling": "bytes, channels first; resampling too",
    "pooling_last": "bytes, channels last",
    "window": "one step for each element of each pooling window, channels first",
    "interpolation": "seconds for each plane, where a GPU interpolates them one after another",
    "indexing": "bytes of the rows that are touched",
    "random": "arithmetic of drawing numbers",
    "allocation": "bytes of a large new tensor, which a CPU must map page by page",
    "optimizer": "bytes",
}


@functools.cache
def fitted() -> dict[str, Any]:
    """What `benchmarks.fit_time` wrote: constants for each kind of device, and where a device's own differ."""
    return json.loads(resources.files("fxcost.hardware").joinpath("fitted.json").read_text())
