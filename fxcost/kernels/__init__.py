"""Triton kernels as torch custom ops. Without a GPU or Triton they run ATen's; `backend` says which."""

from fxcost.kernels.dispatch import backend
from fxcost.kernels.products import matmul
from fxcost.kernels.reductions import reduce

__all__ = ["backend", "matmul", "reduce"]
