"""`FuseContractions`: a product that is only summed is never formed."""

from torch import fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxcost.ir import annotations
from fxcost.kernels.contractions import find_contractions
from fxcost.kernels.rewriting import rewritten
from fxcost.passes.shape_prop import ShapeProp


class FuseContractions(PassBase):
    """Returns a graph with `torch.matmul` for each broadcast multiply and sum that is one, and `kernels.reduce`
    for each sum of squares over a whole tensor.

    Results keep their dtypes and layouts, and a product with another user stays. The new graph shares the old
    one's parameters, holds for the example's shapes, and has been through `ShapeProp`.
    """

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.check_graph(graph_module, self)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if not (annotations.peek(graph_module, "ShapeProp") and annotations.is_fresh(graph_module)):
            ShapeProp()(graph_module)
        tape = annotations.peek(graph_module, "ShapeProp")
        if not (replacements := find_contractions(tape)):
            return PassResult(graph_module, False)
        return PassResult(ShapeProp().call(rewritten(tape, replacements)).graph_module, True)
