"""`fxcost COMMAND`. Nothing heavy is imported until a command runs."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Sequence

import fxcost
from fxcost.cli.overwriting import refuse_overwriting_inputs
from fxcost.errors import DoesNotFit, FxcostError, FxcostWarning
from fxcost.render.text import printable

_COMMANDS = {
    "analyze": "count a model's FLOPs, memory and time",
    "plan": "cut a model into pipeline stages",
    "verify": "run a plan here or on a cluster, and compare it with the prediction",
    "show": "print or convert a saved report or plan",
    "compare": "show what changed between two saved reports or plans",
    "devices": "list the device catalogue",
    "calibrate": "measure this machine, and write a device file",
    "measure": "time a model's hot ops on this machine",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="fxcost",
        description="What a PyTorch model costs to train, and how to spread it over devices.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"fxcost {fxcost.__version__}")
    top.add_argument("--debug", action="store_true", help="show the traceback of an error")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"fxcost.cli.{name}")
        # An abbreviated flag that works today would break when a later one shares its start.
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
        command.set_defaults(run=module.run)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a locale that lacks a character of ours, or of a name
    args = parser().parse_args(argv)
    args.asked = _without_outputs(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        if not args.debug:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)  # what libraries log as they are imported
            warnings.simplefilter("ignore")
            warnings.simplefilter("once", FxcostWarning)
            warnings.showwarning = _show_warning
        try:
            refuse_overwriting_inputs(args)
            return args.run(args) or 0
        except BrokenPipeError:  # the reader, such as `head`, has what it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (Exception, KeyboardInterrupt) as error:
            if args.debug:
                raise
            if isinstance(error, KeyboardInterrupt):
                _say("interrupted")
                return 130
            if isinstance(error, DoesNotFit):
                return _refuse(error)
            unexpected = f"{type(error).__name__}: {error}. Run again with --debug to see where."
            _say(f"error: {error if isinstance(error, FxcostError) else unexpected}")
            return 1


def _refuse(error: DoesNotFit) -> int:
    """The refusal comes at once, and each remedy when it has been planned."""
    lines = error.lines()
    _say(f"error: {next(lines)}")
    with contextlib.suppress(KeyboardInterrupt):
        for line in lines:
            print(printable(line), file=sys.stderr)
    return 1


def _without_outputs(argv: Sequence[str]) -> str:
    outputs = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flags in (("-o", "--output"), ("--export",), ("--depth",), ("--top",)):
        outputs.add_argument(*flags)
    for flag in ("--json", "--debug"):
        outputs.add_argument(flag, action="store_true")
    return shlex.join(["fxcost", *outputs.parse_known_args(argv)[1]])


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _say(f"warning: {message}")


def _say(message: str) -> None:
    print("fxcost: " + "\n".join(map(printable, message.splitlines())), file=sys.stderr)
