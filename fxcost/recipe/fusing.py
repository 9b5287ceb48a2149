"""The passes that `fuse=True` stands for."""

from fxcost.passes import ChunkLoss, FuseKernels
from fxcost.recipe.rewrites import Pass


def fusing_passes() -> tuple[Pass, ...]:
    """They come last in a recipe."""
    return ChunkLoss(), FuseKernels()


def with_fusing(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """One that is among `passes` already keeps its place and its options."""
    given = {type(each) for each in passes}
    return (*passes, *(each for each in fusing_passes() if type(each) not in given))
