"""The errors and warnings that fxcost raises. Each message names the cause and the remedy."""

import difflib
import itertools
from collections.abc import Iterable, Iterator


class FxcostError(Exception):
    """The base of every error that fxcost raises."""


class UsageError(FxcostError, ValueError):
    """An argument that cannot work."""


class TraceError(FxcostError, RuntimeError):
    """The model could not be recorded."""


class GuardError(FxcostError, RuntimeError):
    """A traced graph was run on data that it does not hold for."""


class PassOrderError(FxcostError, RuntimeError):
    """A pass ran before one that it needs, or after a rewrite made that one's results stale."""


class FormatError(FxcostError, ValueError):
    """A file that cannot be read or written."""


class PlanError(FxcostError, ValueError):
    """No plan meets the request, or a plan does not match what it is used with."""


class DoesNotFit(PlanError):
    """Every plan needs more memory than a device or its host has.

    Each of its remedies takes a search of its own, so they are planned only once the message is read.
    """

    def __init__(self, refusal: str, remedies: Iterable[str] = ()) -> None:
        super().__init__(refusal)
        self._lines: Iterator[str] = itertools.chain([refusal], remedies)

    def lines(self) -> Iterator[str]:
        """Those of the message, each as soon as it is known."""
        self._lines, lines = itertools.tee(self._lines)
        return iter(lines)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


class NotExact(PlanError):
    """A step that cannot be shown to equal the eager one. Each of the `reasons` names its remedy."""

    def __init__(self, reasons: Iterable[str]) -> None:
        self.reasons = tuple(reasons)
        super().__init__(self.reasons)

    def __str__(self) -> str:
        otherwise = "To train all the same, give exact=False (--inexact on the command line)."
        return " ".join(["A step would not be the one that the model's own code takes.", *self.reasons, otherwise])


class FxcostWarning(UserWarning):
    """A result that holds less firmly than it looks."""


def unknown_name(kind: str, name: object, known: Iterable[str], remedy: str = "") -> UsageError:
    """The error for a name that is not among `known`, with the nearest that are."""
    names = sorted(set(known))
    nearest = difflib.get_close_matches(str(name).lower(), names, n=4, cutoff=0.5)
    offer = f" Did you mean {', '.join(nearest)}?" if nearest else ""
    if len(names) <= 16:
        offer += f" Choose from {', '.join(names)}."
    return UsageError(f"Unknown {kind} {name!r}.{offer} {remedy}".rstrip())
