"""The C++ objects in which torch's quantised layers keep their weights."""

from collections.abc import Iterator

import torch

_PACKAGES = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def is_packed(item: object) -> bool:
    return type(item) is torch.ScriptObject and item._type().qualified_name().startswith(_PACKAGES)  # type: ignore[attr-defined]


def tensors_in(item: torch.ScriptObject) -> list[torch.Tensor]:
    """The weights and biases, unpacked. Those that are stored in fp16 come as fp32."""
    # A recurrent layer lists its biases twice.
    found = {id(each.untyped_storage()): each for each in _state(item) if isinstance(each, torch.Tensor)}
    return [each for each in found.values() if each.is_quantized or each.is_floating_point()]


def is_fp16_cell(item: torch.ScriptObject) -> bool:
    return "quantized_fp16" in [each for each in _state(item) if isinstance(each, str)]


def _state(item: object) -> Iterator[object]:
    if isinstance(item, torch.ScriptObject):
        yield from _state(item.__getstate__())
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _state(part)
    else:
        yield item
