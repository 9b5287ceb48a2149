"""Which code runs our kernels for a tensor."""

import contextlib
import functools
import importlib.util
import os

import torch

_OLDEST_GPU = (8, 0)  # Triton's own limit


def backend(where: torch.Tensor | torch.device | str) -> str:
    """What runs `matmul` and `reduce` for a tensor or a device: "triton", "interpreter" or "aten".

    Triton runs on GPUs of compute capability 8.0 and up. With `TRITON_INTERPRET=1` set before Triton is
    imported, its interpreter runs the same code on any tensor, slowly. ATen runs everywhere else.
    """
    device = where.device if isinstance(where, torch.Tensor) else torch.device(where)
    if device.type in ("cpu", "cuda") and interpreting():
        return "interpreter"
    usable = device.type == "cuda" and _has_triton() and torch.cuda.is_available()
    return "triton" if usable and _capability(device.index) >= _OLDEST_GPU else "aten"


def interpreting() -> bool:
    if not os.environ.get("TRITON_INTERPRET") or not _has_triton():
        return False
    import triton

    # Triton settles this for its own library when it is imported, so setting the variable later changes nothing.
    return not isinstance(triton.language.sum, triton.JITFunction)


def launching_on(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever holds the tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _capability(index: int | None) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)
