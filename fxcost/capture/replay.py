"""Recording a graph that already exists, whichever front end made it, by running it node by node."""

import contextlib
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxcost.capture.recorder import Recorder
from fxcost.errors import TraceError
from fxcost.ir import graph_ops, settings, sources
from fxcost.ir.call_types import Args, Kwargs
from fxcost.ir.effects import NeedsValues
from fxcost.ir.provenance import INSERTED
from fxcost.ir.settings import Checkpoint
from fxcost.ir.tape import Region, Scope
from fxcost.ir.wrapping import FlatModule, WrappingCodeGen
from fxcost.torch_compat import graph_code, internals
from fxcost.torch_compat.block_masks import BlockMaskParts

_MOST_MASK_PAIRS = 2**28  # a block mask that forward makes is computed from all of its pairs
_DYNAMO_PATH = re.compile(r"^L\['\w+'\]\.?|_modules\['([^']*)'\]")
_ModuleStack = tuple[tuple[str, tuple[str, object]], ...]  # the items of a node's


class _Interpreter(fx.Interpreter):
    def __init__(self, recorder: Recorder, graph_module: fx.GraphModule, path: str | None) -> None:
        super().__init__(graph_module)
        self.extra_traceback = False
        self._recorder = recorder
        self._is_root = path == ""
        # A graph inside a graph, such as a checkpoint's body, names modules as the outer one does.
        self._prefix = "" if recorder.node or not path else f"{path}."
        self._scope = recorder.scope._replace(path="", parent=None) if recorder.node else recorder.scope
        self._checkpoints: tuple[Checkpoint, ...] = ()  # of the last call
        self._regions: list[Region] = []  # one for each of them
        self._last_stack: tuple[_ModuleStack, Scope] = (), self._scope
        self._mentioned: set[str] = set()

    def run_node(self, node: fx.Node) -> object:
        recorder = self._recorder
        before = recorder.node, recorder.scope, recorder.scope_is_fixed, recorder.source
        if self._is_root:
            recorder.node = node.name
        if node.meta.get(INSERTED) or (node.op != "call_module" and "nn_module_stack" in node.meta):
            recorder.scope, recorder.scope_is_fixed = self._scope_of(node), node.op == "call_module"
        recorder.source = sources.parse(node.meta.get("stack_trace"))
        try:
            result = self._under_settings(node) if settings.is_call(node) else super().run_node(node)
            if self._is_root:
                recorder.note_result(node.name, result)
            return result
        except Exception as error:
            vars(error).setdefault("_fxcost_scope", recorder.scope)
            raise
        finally:
            recorder.node, recorder.scope, recorder.scope_is_fixed, recorder.source = before

    def _under_settings(self, node: fx.Node) -> object:
        own = settings.settings_of(node)
        if own.checkpoints != self._checkpoints:
            kept = len(settings.shared_checkpoints(own.checkpoints, self._checkpoints))
            opened = own.checkpoints[kept:]
            self._regions[kept:] = [Region(each.reentrant, writes_once=each.writes_once) for each in opened]
            self._checkpoints = own.checkpoints
        if own == settings.PLAIN:
            return super().run_node(node)
        outer = self._recorder.regions
        try:
            self._recorder.regions = (*outer, *self._regions) if torch.is_grad_enabled() else outer
            with contextlib.ExitStack() as stack:
                own.enter(stack, [self.env[each] for each in node.all_input_nodes])
                return super().run_node(node)
        finally:
            self._recorder.regions = outer

    def _scope_of(self, node: fx.Node) -> Scope:
        stack = tuple((node.meta["nn_module_stack"] or {}).items())
        if stack != self._last_stack[0]:
            self._last_stack = stack, self._scope_in(stack)
        return self._last_stack[1]

    def _scope_in(self, stack: _ModuleStack) -> Scope:
        scope = self._scope
        for key, (path, kind) in stack:
            path = _DYNAMO_PATH.sub(lambda match: match[1] or "", path) if "[" in path else path
            if path:
                call = key.rpartition("@")[2] if "@" in key else ""
                scope = Scope(self._prefix + path, kind, scope, int(call) if call.isdigit() else 0)
                if scope.path not in self._mentioned:
                    self._mentioned.add(scope.path)
                    self._recorder.inventory.mention(scope)
        return scope


def signature_of(model: Callable[..., object]) -> inspect.Signature:
    """For a graph of ours, without generating its code."""
    if isinstance(model, FlatModule) and not any(node.args for node in model.graph.find_nodes(op="placeholder")):
        names = [str(node.target) for node in model.graph.find_nodes(op="placeholder")]
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)


@contextlib.contextmanager
def node_by_node(recorder: Recorder, graph_module: fx.GraphModule, path: str | None) -> Iterator[None]:
    """Meanwhile, calling the module on this thread interprets its graph, between its own hooks."""
    thread = threading.get_ident()
    before = vars(graph_module).get("forward")
    signature = signature_of(graph_module)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return before(*args, **kwargs) if before else type(graph_module).forward(graph_module, *args, **kwargs)
        if kwargs:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args + tuple(bound.kwargs.values())
        settings.inherit(graph_module.graph)
        is_flat = isinstance(graph_code.codegen_of(graph_module.graph), WrappingCodeGen)
        return _Interpreter(recorder, graph_module, path).run(*args, enable_io_processing=not is_flat)

    try:
        vars(graph_module)["forward"] = forward
        yield
    finally:
        vars(graph_module).pop("forward")
        if before is not None:
            vars(graph_module)["forward"] = before


def higher_order(recorder: Recorder, op: internals.HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
    name = op.name()
    if name == "flex_attention":
        with internals.without_function_modes():
            return recorder.call(graph_ops.flex_attention, args, {**kwargs, "kept_pairs": _kept_pairs(recorder, args)})
    if name == "cond":
        predicate, if_true, if_false, operands = args
        return (if_true if predicate else if_false)(*operands)
    if name == "tag_activation_checkpoint":
        with recorder.region(False, args[1:]):
            return args[0](*args[1:])
    if name in ("wrap", "strict_mode"):
        return args[0](*args[1:], **kwargs)
    if name == "invoke_subgraph":
        return args[0](*args[2:])
    raise TraceError(f"{recorder.where()} uses the operator {name}, which fxcost cannot trace. Pass it in `opaque=`.")


def _kept_pairs(recorder: Recorder, args: Args) -> int | None:
    """The query-key pairs, over all samples and heads, in the blocks that flex attention runs."""
    (batch, heads, queries, _), keys = args[0].shape, args[1].shape[-2]
    mask = BlockMaskParts.of(args[4])
    if mask.rows >= queries and mask.columns >= keys:
        return None
    counts = [recorder.value_of(each) for each in (mask.partial_counts, mask.full_counts) if each is not None]
    if counts[0].producer is None or counts[0].spec.numel * mask.rows * keys <= _MOST_MASK_PAIRS:
        with contextlib.suppress(NeedsValues), recorder.aside():
            blocks = sum(int(recorder.evaluator.data(each).expand(batch, heads, -1).sum()) for each in counts)
            return blocks * min(mask.rows, queries) * min(mask.columns, keys)
    recorder.warn(
        "A flex attention's block mask has no real values, or is too large to compute, so it is timed as full "
        "attention. Make the mask outside forward, on the CPU."
    )
    return None
