"""The public interface. Every line of the fixture is a promise to programs that already use it."""

import argparse
import dataclasses
import functools
import inspect
from pathlib import Path

import fxcost
from fxcost.api.comparison import Comparison
from fxcost.cli.main import parser
from fxcost.planner import simulation
from fxcost.records import changes, lifetimes, plan, report
from fxcost.runtime.pipeline import Pipeline

FIXTURE = Path(__file__).parent / "fixtures" / "interface.txt"
# Results that users get from us, and do not construct.
RETURNED = [fxcost.Report, fxcost.Plan, Pipeline, simulation.Timeline, plan.StageRecord, plan.Action, plan.Alternative]
RETURNED += [lifetimes.StorageLifetime, lifetimes.Moment, Comparison, changes.Change, changes.Figures]
RETURNED += [report.Memory, report.NodeMemory, report.OpRecord, report.OpTypeRecord]
RETURNED += [report.ModuleRecord, report.MemoryProfile, report.MemoryPoint, report.LiveTensor, report.TimeError]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = [name for base in cls.__mro__ if base.__module__.startswith("fxcost") for name in vars(base)]
    for name in sorted(name for name in {*fields, *own} if not name.startswith("_")):
        member = inspect.getattr_static(cls, name, None)
        yield f"{cls.__name__}.{name}" + (signature(member) if inspect.isfunction(member) else "")


@functools.cache
def interface():
    lines = []
    for module in (fxcost, fxcost.passes, fxcost.kernels):
        for name in module.__all__:
            item = getattr(module, name)
            constructed = item not in (*RETURNED, fxcost.FxcostError)
            lines.append(f"{module.__name__}.{name}" + (signature(item) if constructed else ""))
    for cls in (*RETURNED, fxcost.Cost, fxcost.Timing, fxcost.Device, fxcost.Optimizer):
        lines += members(cls)
    commands = next(action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        lines += [
            f"fxcost {name} {flag}" for action in command._actions for flag in action.option_strings or [action.metavar]
        ]
    return lines


def test_the_interface_is_the_pinned_one():
    assert sorted(interface()) == sorted(FIXTURE.read_text().splitlines())


def test_the_reference_names_every_function_and_flag():
    reference = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()
    names = [line.partition("(")[0].split()[-1].rpartition(".")[2] for line in interface() if line.startswith("fxcost")]
    assert [name for name in names if name not in reference] == []
