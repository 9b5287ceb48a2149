"""`FuseKernels`: each chain of memory-bound ops becomes one compiled kernel."""

from collections.abc import Iterable

from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from fxcost.errors import UsageError, unknown_name
from fxcost.ir import annotations
from fxcost.kernels.fusing import find_fusions
from fxcost.passes.own_rewrite import OwnRewrite
from fxcost.passes.shape_prop import ShapeProp, with_shapes
from fxcost.probing.rewriting import rewritten


class FuseKernels(OwnRewrite):
    """Returns a graph with one node for each chain of pointwise ops, reductions, norms and copies.

    It needs no device and no compiler: Inductor compiles a chain when it first runs. `modules` names those to
    look in, by default the whole model. The new graph shares the old one's parameters, holds for the example's
    shapes, and has been through `ShapeProp`.
    """

    def __init__(self, modules: str | Iterable[str] = "") -> None:
        self._modules = list(modules) if isinstance(modules, list | tuple | set | frozenset) else [modules]
        if not all(isinstance(name, str) for name in self._modules):
            raise UsageError("FuseKernels takes the names of modules, as in modules=['model.layers.0'].")

    @property
    def options(self) -> dict[str, object]:
        return {"modules": self._modules}

    def requires(self, graph_module: fx.GraphModule) -> None:
        annotations.check_graph(graph_module, self)

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        tape, modules = with_shapes(graph_module), list(map(str, self._modules))
        known = {"", *tape.modules, *(step.module for step in tape.steps)}
        for name in modules:
            if name not in known:
                raise unknown_name("module", name, known, "FuseKernels takes the names of modules.")
        if not (replacements := find_fusions(tape, modules)):
            return PassResult(graph_module, False)
        return PassResult(ShapeProp().call(rewritten(graph_module, tape, replacements)).graph_module, True)
