"""The passes that `fuse=True` stands for, and those that stand for a user's `torch.compile`."""

import torch

from fxcost.passes import ChunkLoss, FuseKernels
from fxcost.recipe.rewrites import Pass
from fxcost.torch_compat.internals import is_compiled_by_inductor


def fusing_passes() -> tuple[Pass, ...]:
    """They come last in a recipe."""
    return ChunkLoss(), FuseKernels()


def with_fusing(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """One that is among `passes` already keeps its place and its options."""
    given = {type(each) for each in passes}
    return (*passes, *(each for each in fusing_passes() if type(each) not in given))


def compiled_modules(model: object) -> list[str]:
    """The outermost that the user has compiled. The model itself is ""."""
    found: list[str] = []
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else [("", model)]:
        inside = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if not inside and is_compiled_by_inductor(module):
            found.append(path)
    return found


def compiled_note(modules: list[str]) -> str:
    others = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return (
        f"torch.compile wraps {modules[0] or 'the model'}{others}, so its memory-bound ops are costed as FuseKernels "
        "fuses them. That is an estimate of Inductor's own work, and is what a pipeline runs."
    )
