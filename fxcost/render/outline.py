"""The tree of modules, with runs of equal siblings folded into one row."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from fxcost.records.report import Cost, ModuleRecord, ReportRecord, total


@dataclasses.dataclass
class Row:
    """One module, or a run of equal ones. `children` are those of the first."""

    members: list[ModuleRecord]
    children: list["Row"]

    @property
    def label(self) -> str:
        first, last = (module.name.rpartition(".")[2] for module in (self.members[0], self.members[-1]))
        return first if len(self.members) == 1 else f"{first}…{last} ×{len(self.members)}"

    @property
    def params(self) -> int:
        return sum(module.params for module in self.members)

    @property
    def saved(self) -> int:
        return sum(module.memory.saved for module in self.members)

    @property
    def time(self) -> float:
        return sum(module.step_time for module in self.members)

    def cost(self, direction: str) -> Cost:
        return total(getattr(module, direction) for module in self.members)


def children_of(record: ReportRecord) -> dict[str, list[ModuleRecord]]:
    children: dict[str, list[ModuleRecord]] = {module.name: [] for module in record.modules}
    for module in record.modules:
        if module.name:
            children[module.name.rpartition(".")[0]].append(module)
    return children


def likeness(module: ModuleRecord) -> tuple[object, ...]:
    """Equal for siblings that fold: numbered alike, of one class, and doing the same forward work."""
    leaf = module.name.rpartition(".")[2]
    stem = leaf.rstrip("0123456789")
    return (
        stem if stem != leaf else module.name,
        module.type,
        module.params,
        module.forward.macs or module.forward.flops,
    )


def outline(record: ReportRecord) -> Row:
    children = children_of(record)

    def row(members: Sequence[ModuleRecord]) -> Row:
        shown = [child for child in children[members[0].name] if child.params or child.forward != Cost()]
        return Row(list(members), [row(list(run)) for _, run in itertools.groupby(shown, likeness)])

    return row([record.modules[0]])


def rows(root: Row, depth: int | None, most: int = 24) -> list[tuple[int, Row]]:
    """Each row with its level. Without a `depth`, as many levels as fit in `most` rows."""

    def walk(row: Row, level: int, limit: int) -> Iterator[tuple[int, Row]]:
        for child in row.children if level < limit else ():
            yield level, child
            yield from walk(child, level + 1, limit)

    if depth is not None:
        return list(walk(root, 0, depth))
    levels = [list(walk(root, 0, limit)) for limit in range(1, 6)]
    return next((each for each in reversed(levels) if len(each) <= most), levels[0])
