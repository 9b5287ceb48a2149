"""Direct solvers, by the leading terms of their textbook counts. Iterative ones, such as the SVD, are unknown."""

from fxcost.costs.counts.registry import rule
from fxcost.costs.counts.work import Work
from fxcost.ir.specs import OpCall, TensorSpec


def _cubed(matrices: TensorSpec) -> int:
    return matrices.numel * matrices.shape[-1]


@rule("linalg_cholesky_ex")
def cholesky(call: OpCall) -> Work:
    return Work(0, _cubed(call.args[0]) // 3)


@rule("linalg_lu_factor_ex _linalg_det _linalg_slogdet")
def lu(call: OpCall) -> Work:
    return Work(0, 2 * _cubed(call.args[0]) // 3)


@rule("linalg_inv_ex")
def inverse(call: OpCall) -> Work:
    return Work(0, 2 * _cubed(call.args[0]))


@rule("linalg_solve_triangular")
def triangular_solve(call: OpCall) -> Work:
    return Work(0, call.results[0].numel * call.args[0].shape[-1])


@rule("linalg_lu_solve")
def factored_solve(call: OpCall) -> Work:
    return Work(0, 2 * triangular_solve(call).flops)


@rule("cholesky_solve")
def cholesky_solve(call: OpCall) -> Work:
    return Work(0, 2 * call.results[0].numel * call.args[1].shape[-1])


@rule("_linalg_solve_ex")
def solve(call: OpCall) -> Work:
    return Work(0, lu(call).flops + factored_solve(call).flops)
