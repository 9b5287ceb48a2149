"""Dtypes as people spell them."""

import torch

from fxcost.errors import unknown_name

_DTYPES = {
    torch.float32: ("fp32", "float32", "f32", "float"),
    torch.float16: ("fp16", "float16", "f16", "half"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float64: ("fp64", "float64", "f64", "double"),
}


def parse_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).strip().lower().removeprefix("torch.")
    for found, names in _DTYPES.items():
        if name in names:
            return found
    raise unknown_name("dtype", dtype, (names[0] for names in _DTYPES.values()))
