"""The place of `ShardTensors` in a recipe: after the user's passes, and before fxcost's other rewrites."""

import dataclasses

from fxcost.errors import UsageError
from fxcost.passes import ShardTensors
from fxcost.recipe.microbatches import without_own_rewrites
from fxcost.recipe.options import Recipe


def tensor_degree(recipe: Recipe) -> int | None:
    """That of a `ShardTensors` among its passes."""
    degrees = [each.degree for each in recipe.passes if isinstance(each, ShardTensors)]
    if len(degrees) > 1:
        raise UsageError(f"passes has ShardTensors {len(degrees)} times. Give it once, with the size of the group.")
    return degrees[0] if degrees else None


def with_tensor_parallel(recipe: Recipe, degree: int) -> Recipe:
    if degree == 1 or tensor_degree(recipe):
        return recipe
    first, later = without_own_rewrites(recipe)
    return dataclasses.replace(recipe, passes=(*first.passes, ShardTensors(degree), *later))
