"""What planning warns of, over the model zoos. A batch norm that trains is the one true alarm.

python -m benchmarks.false_alarms [--source timm torchvision transformers] [--only TEXT]
"""

import warnings

import torch

from benchmarks import models
from benchmarks.options import parser_of
from fxcost.capture.inputs import Inputs
from fxcost.ir.batches import map_tensors
from fxcost.recipe.microbatches import planning_warnings
from fxcost.recipe.options import Recipe


def alarms(example: models.Example) -> list[str]:
    """For four samples in micro-batches of two, and of one where the model takes that, with an H100's kernels."""
    model, args, kwargs = example
    args, kwargs = map_tensors(lambda tensor, _: torch.cat([tensor, tensor]), (args, kwargs))
    inputs, recipe = Inputs.given(args, kwargs, None, 0), Recipe.checked(device="h100")
    found = planning_warnings(model, inputs, 2, recipe, {})
    if not any("normalises over the batch" in text for text in found):
        found += planning_warnings(model, inputs, 1, recipe, {})
    return [text for text in dict.fromkeys(found) if "normalises over the batch" not in text]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--source", nargs="+", default=["transformers", "torchvision", "timm"])
    parser.add_argument("--only", nargs="+", default=[""])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    catalogue = models.catalogue(options.source)
    names, quiet = [name for name in catalogue if any(text in name for text in options.only)], 0
    names = names[:1] if options.quick else names
    for name in names:
        found = alarms(catalogue[name]())
        quiet += not found
        for text in found:
            print(f"{name}: {text.partition('. Each')[0]}", flush=True)
    print(f"{quiet} of {len(names)} models raise no alarm")


if __name__ == "__main__":
    main()
