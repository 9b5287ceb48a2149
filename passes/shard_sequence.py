"""`ShardSequence`: the graph of one device in a context-parallel group."""

from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from fxcost.errors import UsageError
from fxcost.passes.own_rewrite import Splitter
from fxcost.passes.shape_prop import ShapeProp, with_shapes
from fxcost.planner.choices import one_of
from fxcost.probing.rewriting import rewritten
from fxcost.records.mesh import CONTEXT
from fxcost.sharding.chunks import without_chunks
from fxcost.sharding.concatenations import with_concatenations
from fxcost.sharding.sequence.attention import AUTO, METHODS
from fxcost.sharding.sequence.finding import longest_sequence
from fxcost.sharding.sequence.one_device import one_device
from fxcost.sharding.structure import Structure, without_unread


class ShardSequence(Splitter):
    """Returns the graph that each of `degree` devices runs on its share of the tokens. It still takes whole samples.

    The sequence is the axis along which attention's queries lie. `attention` is "keys" to gather keys and values,
    "heads" to trade tokens for heads, or "auto" for whichever has the faster kernel, or else moves fewer bytes. Any
    other op that works along the sequence gets its input gathered, and the graph's `meta["whole_layers"]` says which,
    and how much.
    """

    axis = CONTEXT

    def __init__(self, degree: int, *, attention: str = AUTO) -> None:
        super().__init__(degree)
        self._attention = one_of("attention", attention, METHODS)

    @property
    def options(self) -> dict[str, object]:
        return {"degree": self.degree, "attention": self._attention}

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if self.degree == 1:
            return PassResult(graph_module, False)
        structure = Structure(without_chunks(with_concatenations(without_unread(with_shapes(graph_module)))))
        if self.weights is None:  # in a run, a batch of single tokens is computed whole on every device
            check_sequence(self.degree, longest_sequence(structure), structure.tape.name)
        tape, notes = one_device(structure, self.degree, self._attention)
        result = ShapeProp().call(rewritten(graph_module, tape, {})).graph_module
        return PassResult(self.finished(result, None, notes), True)


def check_sequence(degree: int, length: int, model: str) -> None:
    if not length:
        raise UsageError(
            f"{model} has no sequence axis to split {degree} ways: fxcost finds it from attention over several "
            "tokens, and there is none. Use data_parallel or tensor_parallel."
        )
