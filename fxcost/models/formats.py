"""The bytes of a weight in each format that a `quantization_config` can name."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fxcost.errors import UsageError
from fxcost.ir.quantised import Quantised, bitsandbytes_4bit, bitsandbytes_8bit

Settings = Mapping[str, Any]


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    itemsize: int  # of the dense weight

    @property
    def elements(self) -> int:
        return self.outputs * self.inputs

    def packed(self, bits: int) -> int:
        return math.ceil(self.elements * bits / 8)

    def groups(self, size: int | None) -> int:
        """Along each row. Without a size, or with -1, a row is one group."""
        return self.outputs * (math.ceil(self.inputs / size) if size and size > 0 else 1)

    def blocks(self, shape: tuple[int, int] | None) -> int:
        return math.ceil(self.outputs / shape[0]) * math.ceil(self.inputs / shape[1]) if shape else 1


def bitsandbytes(matrix: Matrix, settings: Settings) -> Quantised:
    if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
        scheme, nested = settings.get("bnb_4bit_quant_type", "fp4"), settings.get("bnb_4bit_use_double_quant", False)
        return bitsandbytes_4bit(scheme, matrix.elements, nested=nested)
    return bitsandbytes_8bit(matrix.outputs, matrix.inputs)


def fp8(matrix: Matrix, settings: Settings) -> Quantised:
    """A scale for each block, or one for the tensor. It is an fp32, or a power of two in one byte."""
    scale = 1 if settings.get("scale_fmt") == "ue8m0" else 4
    blocks = matrix.blocks(settings.get("weight_block_size"))
    return Quantised("fp8", matrix.elements, matrix.elements + scale * blocks)


def fbgemm_fp8(matrix: Matrix, settings: Settings) -> Quantised:
    """An fp32 scale for each row."""
    return Quantised("fp8", matrix.elements, matrix.elements + 4 * matrix.outputs)


def awq(matrix: Matrix, settings: Settings) -> Quantised:
    """Each group has an fp16 scale, and a zero point as wide as a weight."""
    bits = _bits(settings.get("bits", settings.get("w_bit", 4)))
    groups = matrix.groups(settings.get("group_size", settings.get("q_group_size", 128)))
    return Quantised("awq", matrix.elements, matrix.packed(bits) + 2 * groups + math.ceil(groups * bits / 8))


def gptq(matrix: Matrix, settings: Settings) -> Quantised:
    """As AWQ, with an int32 for each input that names its group."""
    return Quantised("gptq", matrix.elements, awq(matrix, settings).nbytes + 4 * matrix.inputs)


def mxfp4(matrix: Matrix, settings: Settings) -> Quantised:
    """Every 32 weights share a power of two in one byte."""
    return Quantised("mxfp4", matrix.elements, matrix.packed(4) + matrix.groups(32))


def compressed_tensors(matrix: Matrix, settings: Settings) -> Quantised:
    """`settings` are those of one group's weights. Scales have the model's dtype, but one byte beside 4-bit floats."""
    bits, kind, strategy = _bits(settings.get("num_bits", 8)), settings.get("type", "int"), settings.get("strategy")
    if strategy == "block":
        scales = matrix.blocks(settings["block_structure"])
    else:
        scales = matrix.groups(settings.get("group_size")) if settings.get("group_size") or strategy == "channel" else 1
    scale = 1 if (kind, bits) == ("float", 4) else matrix.itemsize
    zero_points = 0 if settings.get("symmetric", True) else math.ceil(scales * bits / 8)
    return Quantised(f"{kind}{bits}", matrix.elements, matrix.packed(bits) + scale * scales + zero_points)


def _bits(bits: object) -> int:
    if type(bits) is not int or not 1 <= bits <= 8:
        raise UsageError(f"The quantization_config has weights of {bits!r} bits. Give a whole number from 1 to 8.")
    return bits


FORMATS = {
    "bitsandbytes": bitsandbytes,
    "fp8": fp8,
    "fbgemm_fp8": fbgemm_fp8,
    "awq": awq,
    "gptq": gptq,
    "mxfp4": mxfp4,
    "compressed-tensors": compressed_tensors,
}
