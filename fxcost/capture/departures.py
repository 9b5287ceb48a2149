"""What forward does to Python's state that a graph cannot repeat. A doubt is settled by recording once more."""

import contextvars
from collections.abc import Callable
from typing import Protocol

import torch

from fxcost.capture import next_forward, python_draws
from fxcost.capture.next_forward import Call
from fxcost.capture.recorder import Recorder
from fxcost.errors import FxcostError
from fxcost.ir.contexts import set_meanwhile
from fxcost.ir.tape import Tape

_DRAWS = (
    "The model draws from Python's or NumPy's random numbers. The graph keeps one draw. "
    "Draw a tensor with torch instead, or pass the value as an input."
)
_is_checking = contextvars.ContextVar("is_checking", default=False)


class Record(Protocol):
    """`model_tapes.record`, with the options of the recording that is being checked."""

    def __call__(self, model: Callable[..., object], args: object, /) -> Tape: ...


class Doubts:
    """Made after forward, before its changes to the model are undone."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        inventory = recorder.inventory
        self._drew = inventory.snapshot.drew_from_python()
        flag = inventory.snapshot.flipped_flag()
        params = (value for value in inventory.state.values() if value.storage.kind == "param")
        written = next((value.name for value in params if value.storage.written), None)
        self._left_state = bool(flag) or next_forward.keeps_data(recorder.steps)
        if written and flag:
            self._left_state = False
            recorder.depart(
                f"Forward writes to {written} and changes `{flag}`, like a set-up that runs once. The graph would "
                "repeat the write at each step. Run the model once first."
            )

    def settle(
        self, record: Record, model: Callable[..., object], loss_fn: Callable[..., object] | None, call: Call
    ) -> None:
        """Note the departures, once the model is as it was."""
        if _is_checking.get():
            if self._drew:
                self._recorder.depart(_DRAWS)
            return
        if not (self._drew or self._left_state):
            return
        owner = model if isinstance(model, torch.nn.Module) else getattr(model, "__self__", None)
        twice = next_forward.TwoForwards(model, owner if isinstance(owner, torch.nn.Module) else None, loss_fn)
        try:
            with set_meanwhile(_is_checking, True), python_draws.undrawn():
                tape = record(twice.function, (call, call))
            found = _DRAWS if _DRAWS in tape.departures else twice.difference(tape)
        except (FxcostError, python_draws.ValueMatters) as error:
            found = _DRAWS if self._drew else f"Forward leaves state with which the next one cannot be traced: {error}"
        if found:
            self._recorder.depart(found)
