"""A plan's cuts in the terms of other trainers."""

from typing import Any

from fxcost.errors import PlanError, unknown_name
from fxcost.planner.schedules import V_SHAPED
from fxcost.records.plan import PlanRecord

FORMATS = ("split-spec", "torchtitan", "megatron")
_REMEDY = "Plan with split='whole-blocks'."


def export(record: PlanRecord, format: str) -> Any:
    name = str(format).strip().lower().replace("_", "-")
    if name not in FORMATS:
        raise unknown_name("export format", format, FORMATS)
    modules = {module.name for module in record.report.modules}
    for stage in record.stages[1:]:
        if stage.cut not in modules:
            raise PlanError(f"A stage starts inside a module, at {stage.cut}, which {name} cannot express. {_REMEDY}")
    if name == "split-spec":
        from torch.distributed.pipelining import SplitPoint

        return {stage.cut: SplitPoint.BEGINNING for stage in record.stages[1:]}
    blocks = [[block for block in record.blocks if _within(block, stage.modules)] for stage in record.stages]
    if not record.blocks or sum(map(len, blocks)) != len(record.blocks):
        raise PlanError(f"{name} takes whole repeated blocks, and this plan cuts one, or the model has none. {_REMEDY}")
    return _torchtitan(record, blocks) if name == "torchtitan" else _megatron(record, blocks)


def _within(name: str, modules: tuple[str, ...]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _torchtitan(record: PlanRecord, blocks: list[list[str]]) -> list[list[str]]:
    """Its `module_fqns_per_model_part`, which lists blocks one by one."""
    parts = []
    for stage, own in zip(record.stages, blocks, strict=True):
        names: list[str] = []
        for module in stage.modules:
            inner = [block for block in own if _within(block, (module,))]
            only_blocks = inner and all(block.rpartition(".")[0] == module for block in inner)
            names += inner if only_blocks else [module]
        parts.append(names)
    return parts


def _megatron(record: PlanRecord, blocks: list[list[str]]) -> str:
    """E is the embedding, t a transformer layer, and L the head with the loss."""
    if record.schedule in V_SHAPED:
        raise PlanError(
            f"Megatron places stages round-robin, not in the V of {record.schedule}. Plan with 'interleaved'."
        )
    if any(not own for own in blocks[1:-1]):
        raise PlanError(f"A middle stage has no block, which Megatron cannot express. {_REMEDY}")
    return "E" + "|".join(f"t*{len(own)}" if len(own) > 1 else "t" * len(own) for own in blocks) + "L"
