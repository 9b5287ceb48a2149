"""`FuseContractions`: a product that is only summed is never formed."""

from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from fxcost.ir import annotations
from fxcost.kernels.contractions import find_contractions
from fxcost.passes.own_rewrite import OwnRewrite
from fxcost.passes.shape_prop import ShapeProp, with_shapes
from fxcost.probing.rewriting import rewritten


class FuseContractions(OwnRewrite):
    """Returns a graph with `torch.matmul` for each broadcast multiply and sum that is one, and `kernels.reduce`
    for each sum of squares over a whole tensor.

    Results keep their dtypes and layouts, and a product with another user stays. The new graph shares the old
    one's parameters, holds for the example's shapes, and has been through `ShapeProp`.
    """

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.check_graph(graph_module, self)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape = with_shapes(graph_module)
        if not (replacements := find_contractions(tape)):
            return PassResult(graph_module, False)
        return PassResult(ShapeProp().call(rewritten(graph_module, tape, replacements)).graph_module, True)
