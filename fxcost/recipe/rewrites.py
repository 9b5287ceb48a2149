"""The passes of a recipe: running anyone's, and writing them into a plan and reading them back."""

import contextlib
import functools
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager

from fxcost import passes as own
from fxcost.capture.rearrangements import Rearrangements
from fxcost.errors import FxcostError, FxcostWarning, PlanError, UsageError
from fxcost.ir import annotations
from fxcost.ir.wrapping import follow_settings, refresh_code
from fxcost.passes.own_rewrite import OwnRewrite, Splitter
from fxcost.recipe.own_parameters import Outcome, restore_parameters
from fxcost.records.plan import PassRecord

Pass = Callable[[fx.GraphModule], PassResult | fx.GraphModule | None]
Passes = Pass | Iterable[Pass] | None
UNNAMED = "the rewrites made before summarize"  # stands for passes that ran outside any recipe


def as_passes(given: Passes) -> tuple[Pass, ...]:
    """One pass, or several, or None."""
    if given is None:
        return ()
    passes = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for each in passes:
        if isinstance(each, type):
            raise UsageError(f"passes holds the class {each.__name__}. Give an instance: {each.__name__}().")
        if not callable(each):
            raise UsageError(f"passes holds {each!r}. Give passes, or functions from a graph module to a PassResult.")
    return passes  # type: ignore[return-value]


def name_of(each: object) -> str:
    if isinstance(each, functools.partial):
        return name_of(each.func)
    if isinstance(each, PassManager):
        return f"PassManager({', '.join(map(name_of, each.passes))})"
    return getattr(each, "__name__", type(each).__name__)


def run_pass(each: Pass, graph_module: fx.GraphModule) -> tuple[fx.GraphModule, Outcome]:
    """As `PassManager` runs it, but it may also return the graph alone, or nothing after changing it in place."""
    state = annotations.state_of(graph_module)
    parameters = {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.nn.Parameter)}
    seen = None if _is_own(each) else Rearrangements(parameters)
    try:
        with seen or contextlib.nullcontext():
            result = each(graph_module)
        result = graph_module if result is None else getattr(result, "graph_module", result)
        if not isinstance(result, fx.GraphModule):
            raise UsageError(
                f"The pass {name_of(each)} returned {result!r}. Return PassResult(graph_module, modified)."
            )
        result.graph.lint()
        follow_settings(result)
        outcome = restore_parameters(result, state, seen, name_of(each)) if seen else Outcome()
    except FxcostError:
        raise
    except Exception as error:
        raise UsageError(
            f"The pass {name_of(each)} raised {type(error).__name__}: {error}. "
            "It is given a new graph for each shape of input, with `val` on its nodes."
        ) from error
    annotations.hand_over(graph_module, result)
    refresh_code(result)
    return result, outcome


def records_of(passes: Sequence[Pass]) -> tuple[PassRecord, ...]:
    return tuple(
        PassRecord(name_of(each), json.dumps(each.options) if _is_own(each) else None)  # type: ignore[attr-defined]
        for each in passes
    )


def _is_own(each: object) -> bool:
    return isinstance(each, OwnRewrite) and type(each) is getattr(own, name_of(each), None)


def passes_for(records: Sequence[PassRecord], given: Sequence[Pass]) -> tuple[Pass, ...]:
    """A plan's passes: the user's from `given`, and fxcost's own made again unless they are given too."""
    if any(record.name == UNNAMED for record in records):
        if not given:
            raise PlanError(
                "The plan was summarised from a graph that had been rewritten, and it holds no code. Give the "
                "passes that rewrite the model as `passes=`, or give that graph in place of the model."
            )
        return tuple(given)
    left, passes = list(given), []
    for record in records:
        at = next((at for at, each in enumerate(left) if name_of(each) == record.name), None)
        if at is None and record.options is None:
            wanted = ", ".join(each.name for each in records if each.options is None)
            raise PlanError(
                f"The plan was made with the pass {record.name}, and a saved plan holds no code. "
                f"Give `passes=` again: {wanted}."
            )
        passes.append(_made_again(record) if at is None else left.pop(at))
    if left:
        problem = f"The plan was made without the pass {name_of(left[0])}, so its figures leave that out. Plan with it."
        warnings.warn(problem, FxcostWarning, stacklevel=4)
    return tuple(given) if len(passes) + len(left) == len(given) else (*left, *passes)


def _made_again(record: PassRecord) -> Pass:
    kind = getattr(own, record.name, None)
    if not (isinstance(kind, type) and issubclass(kind, OwnRewrite)):
        raise PlanError(f"The plan names the pass {record.name}, which this release lacks. Upgrade fxcost.")
    try:
        return kind(**json.loads(record.options or "{}"))
    except (TypeError, json.JSONDecodeError) as error:
        raise PlanError(f"The plan's options for {record.name} are damaged ({error}). Plan again.") from error


def with_splitters_first(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """Among each run of fxcost's own rewrites. The others hide ops in kernels, which no axis can follow."""
    runs = (run for _, run in itertools.groupby(passes, key=lambda each: isinstance(each, OwnRewrite)))
    return tuple(each for run in runs for each in sorted(run, key=lambda each: not isinstance(each, Splitter)))
