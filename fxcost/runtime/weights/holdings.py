"""The tensors of the model that this process holds: giving them values, and keeping up with what the user does."""

import contextlib
import os
import warnings
from collections.abc import Collection, Iterator, Mapping

import torch
import torch.distributed as dist

from fxcost.capture.quantised import form_of
from fxcost.errors import FxcostWarning, UsageError
from fxcost.ir.annotations import state_of
from fxcost.recipe.options import Model
from fxcost.records.files import PathLike
from fxcost.records.plan import PlanRecord
from fxcost.runtime.files.conversions import unwrapped
from fxcost.runtime.files.loading import Loading
from fxcost.runtime.processes.agreement import together
from fxcost.runtime.processes.groups import hosts, patient_hosts
from fxcost.runtime.weights import elsewhere, masters
from fxcost.runtime.weights.filling import Initialiser, WeightSource, draw_seed, materialise
from fxcost.runtime.weights.packing import is_quantised, is_row
from fxcost.runtime.weights.pieces import TensorBox
from fxcost.runtime.weights.saving import guard_state_dict
from fxcost.runtime.weights.shards import Shards
from fxcost.runtime.weights.state import copy_from_leader, held_here, is_narrow
from fxcost.runtime.weights.wholes import Pieces
from fxcost.torch_compat import fsdp, subclasses

GivenWeights = PathLike | Initialiser | None  # a hub name counts as a path


@contextlib.contextmanager
def as_planned(model: object, state: Mapping[str, torch.Tensor] | None = None) -> Iterator[None]:
    """Meanwhile the model is as a trace needs it: masters have 16 bits, and other ranks' tensors are plain."""
    if state is None:
        state = state_of(model) if isinstance(model, torch.nn.Module) else {}
    with elsewhere.revealed(state.values()), masters.narrowed(state.values()):
        yield


class Holdings:
    """Every process makes one. `state` has all the model's tensors by name, and `held` this process's.

    The others stay plain tensors for as long as their values are right. Then they become `Elsewhere`.
    """

    def __init__(
        self,
        plan: PlanRecord,
        model: Model,
        state: Mapping[str, torch.Tensor],
        weights: GivenWeights,
        device: torch.device,
        replaces_head: bool,
    ) -> None:
        self._model, self._device = model, device
        self.state, self.held = state, held_here(plan, state)
        together(self._check_fresh if weights is None else lambda: None)
        stale = [name for name, tensor in state.items() if elsewhere.is_stale(tensor)]
        is_divided = plan.layout.divides_weights
        for tensor in state.values():  # undo what an earlier pipeline did
            elsewhere.reveal(tensor)
            if weights is not None or is_divided:
                masters.narrow(tensor)
        self.base: str | None = None  # the name or folder that the weights were read from
        self._wants_masters = plan.master_weights
        try:
            self.shards = Shards(plan, model, state, self.held, device) if is_divided else None
            self._fill(weights, replaces_head)
        except BaseException:
            for name in stale:
                self._hide(name, state[name], is_stale=True)
            raise
        self.known = set(map(id, self.state.values()))
        self.saved = set(model.state_dict() if isinstance(model, torch.nn.Module) else state)
        self._others = self._not_held()
        self.take_over()
        copy_from_leader(self.held)
        guard_state_dict(model)
        outdated = {id(self.state[name]) for name in stale} if weights is None else self.known
        self.left_behind(outdated | {id(tensor) for tensor in self.state.values() if tensor.is_meta})

    def as_planned(self) -> contextlib.AbstractContextManager[None]:
        return as_planned(self._model, self.state)

    def take_over(self) -> None:
        """Give a master to what was unfrozen, and undo what another pipeline of this model has done since."""
        self._check_fresh()
        has_masters = self._wants_masters and not self.shards  # shards are their own masters
        for tensor in (each.tensor for each in self.held):
            elsewhere.reveal(tensor)
            if not has_masters:
                masters.narrow(tensor)
            elif is_narrow(tensor) and tensor.requires_grad:
                masters.widen(tensor)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Of all ranks, each under its first name.

        Others' are hidden even while their values are right, so that a copy, such as an average, goes without too.
        """
        self.take_over()
        self.hide_others()
        return {name: each for name, each in _once(self.state).items() if isinstance(each, torch.nn.Parameter)}

    def hide_others(self) -> None:
        """The parameters that other ranks train, as the first step would."""
        for name, tensor in self._others.items():
            if tensor.requires_grad:
                self._hide(name, tensor, is_stale=False)

    def left_behind(self, changed: Collection[int]) -> None:
        """The holders of these tensors, by their ids, have changed them."""
        for name, tensor in self._others.items():
            if id(tensor) in changed:
                self._hide(name, tensor, is_stale=True)

    def stepped(self, changed: Collection[int]) -> None:
        """As `left_behind`, and the holders of all that trains have gradients."""
        with subclasses.as_plain_tensors():
            trained = [(name, tensor) for name, tensor in self._others.items() if tensor.requires_grad]
        for name, tensor in trained:
            self._hide(name, tensor, is_stale=True)
            elsewhere.give_gradient(tensor)
        self.left_behind(changed)

    def working_copies(self) -> list[torch.Tensor]:
        """What graphs read in the parameters' place, and is kept between steps."""
        return self.shards.resident() if self.shards else masters.copies_of(each.tensor for each in self.held)

    def check_masters(self, trained: Collection[int]) -> None:
        """Refuse to train, by their ids, 16-bit shards that were frozen when the master weights were made."""
        if not (self._wants_masters and self.shards):
            return
        if name := next((h.names[0] for h in self.held if id(h.tensor) in trained and is_narrow(h.tensor)), None):
            raise UsageError(
                f"{name} was unfrozen, and has no master weight to keep its small updates. "
                "Let it need a gradient when you call `pipeline`, and freeze it afterwards."
            )

    def blanks(self) -> dict[str, torch.Tensor]:
        """The whole state dict on the meta device, in the dtypes that the model computes in. Ties stay tied.

        It is called under `as_planned`.
        """
        saved = set(map(unwrapped, self.saved))
        return {name: blank for name, blank in self._all_blanks().items() if unwrapped(name) in saved}

    def gathered(self) -> dict[str, torch.Tensor]:
        """Every process calls it, and gets all tensors whole on the CPU. Quantised ones are whole already."""

        def prepare() -> dict[str, torch.Tensor]:
            if name := next((each.names[0] for each in self.held if is_row(each.tensor)), None):
                raise UsageError(
                    f"{name} is quantised and sharded, and is never whole between steps. Save the adapter."
                )
            self.follow_the_state()
            self.take_over()
            with self.as_planned():
                return {name: blank for name, blank in self._all_blanks().items() if not form_of(self.state[name])}

        blanks = together(prepare)
        found = Pieces(blanks, self.held).gather(_once(blanks), None)
        by_blank = {id(blanks[name]): tensor for name, tensor in found.items()}
        return {name: by_blank[id(blank)] for name, blank in blanks.items()}

    def reload(self, weights: PathLike) -> None:
        """Every process calls it. What the files lack keeps its values, as the base does when they are an adapter."""
        with contextlib.ExitStack() as stack:

            def find() -> Loading:
                self.follow_the_state()
                self.take_over()
                with self.as_planned():
                    blanks = self._all_blanks()
                    # With values, so that nothing counts as still to be initialised.
                    filled = {id(blanks[name]): _with_values(self.state[name], blanks[name]) for name in _once(blanks)}
                    state = {name: filled[id(blank)] for name, blank in blanks.items()}
                    return Loading(self._model, state, weights, 0, stack, replaces_head=False)

            def read() -> None:
                for each in self.held:
                    if source := loading.sources.get(each.names[0]):
                        fsdp.local(each.tensor).detach().copy_(source.read(TensorBox.of(each.tensor)))

            loading = together(find, group=patient_hosts())
            together(read, group=patient_hosts())
        self.left_behind({id(self.state[name]) for name in loading.sources})

    def _all_blanks(self) -> dict[str, torch.Tensor]:
        state = self.shards.blanks if self.shards else self.state
        blanks = {id(each): torch.empty(each.shape, dtype=each.dtype, device="meta") for each in state.values()}
        return {name: blanks[id(tensor)] for name, tensor in state.items()}

    def follow_the_state(self) -> None:
        """A buffer that was assigned anew takes the old one's place. A new parameter has no optimizer."""
        if not isinstance(self._model, torch.nn.Module) or self._is_current(self._model):
            return
        state = state_of(self._model)
        changed = [name for name in {**self.state, **state} if state.get(name) is not self.state.get(name)]
        for name in changed:
            if any(isinstance(each.get(name), torch.nn.Parameter) for each in (state, self.state)):
                raise UsageError(
                    f"The parameter {name} was added, removed or replaced after the pipeline was made. Make a new "
                    "pipeline and optimizer, or copy values in place, as `load_state_dict` does without `assign`."
                )
        for at, each in enumerate(self.held):
            if (tensor := state.get(each.names[0], each.tensor)) is not each.tensor:
                tensor.data = tensor.data.to(self._device)
                self.held[at] = each._replace(tensor=tensor)
        self.state = state
        self._others = self._not_held()

    def _is_current(self, model: torch.nn.Module) -> bool:
        """As `state_of(model) == self.state`, in one walk over the modules, since every step asks."""
        found = 0
        for path, module in model.named_modules(remove_duplicate=False):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if self.state.get(f"{path}.{name}" if path else name) is not tensor:
                    return False
                found += tensor is not None
        return found == len(self.state)

    def _not_held(self) -> dict[str, torch.Tensor]:
        own = {id(each.tensor) for each in self.held}
        return {name: tensor for name, tensor in _once(self.state).items() if id(tensor) not in own}

    def _hide(self, name: str, tensor: torch.Tensor, is_stale: bool) -> None:
        if isinstance(tensor, elsewhere.Elsewhere):
            return elsewhere.outdate(tensor) if is_stale else None
        masters.narrow(tensor)
        has_master = self._wants_masters and is_narrow(tensor) and tensor.requires_grad
        elsewhere.hide(tensor, name, torch.float32 if has_master else tensor.dtype, self._device, is_stale)

    def _check_fresh(self) -> None:
        if name := next((each.names[0] for each in self.held if elsewhere.is_stale(each.tensor)), None):
            raise UsageError(
                f"Another pipeline trained {name} on another rank, so here it has its old values. Save that "
                "pipeline with save_checkpoint(path), and pass `weights=path` to a new one."
            )

    def _fill(self, given: GivenWeights, replaces_head: bool) -> None:
        from_files = isinstance(given, str | os.PathLike)
        with torch.random.fork_rng([], enabled=from_files):  # reading files leaves the generator where it was
            drawn = torch.tensor([0 if given is None else draw_seed()], device="cpu")
        dist.broadcast(drawn, 0, hosts())
        seed = int(drawn)
        loadings: list[Loading] = []
        waiting = patient_hosts() if from_files else None
        with contextlib.ExitStack() as stack:

            def resolve() -> WeightSource:
                if isinstance(given, str | os.PathLike):
                    loading = Loading(self._model, self.state, given, seed, stack, replaces_head)
                    self.base = loading.base
                    loadings.append(loading)
                    return loading.sources
                if given is None or callable(given):
                    return given
                raise UsageError(f"weights must be a path, a hub name or a function of a module, not {given!r}.")

            weights = together(resolve, group=waiting)
            if self.shards:
                self.shards.fill(self.state, self.held, weights, seed, waiting)
                self.state, self.held = self.shards.state, self.shards.held
            else:
                together(lambda: materialise(self._model, self.held, weights, self._device, seed), group=waiting)
        for loading in loadings:
            loading.pass_on_settings()
            for note in loading.warnings():
                warnings.warn(note, FxcostWarning, stacklevel=5)


def _with_values(tensor: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    """A tensor of the same kind as the model's that is not on the meta device, and takes no memory."""
    if is_quantised(tensor):
        return tensor
    zeros = torch.zeros((), dtype=blank.dtype, device="cpu").expand(blank.shape)
    return torch.nn.Parameter(zeros, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else zeros


def _once(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A tied tensor keeps only its first name."""
    first: dict[int, str] = {}
    return {name: tensor for name, tensor in state.items() if first.setdefault(id(tensor), name) == name}
