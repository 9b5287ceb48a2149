"""Adding up the micro-batches' totals, and working out the whole batch's metrics from them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from fxcost.ir.graphs import partial_graph
from fxcost.ir.specs import TensorSpec
from fxcost.ir.tape import Tape, Value
from fxcost.sharding.metrics import Metric, Total
from fxcost.sharding.weights import weighted


class _Place(NamedTuple):
    """Identifies a total. It is the same in every trace of one batch's micro-batches."""

    metric: str
    number: int
    shape: tuple[int, ...]


class MetricTotals:
    """The sums and means that the metrics of one micro-batch's trace are made of.

    All lie in one fp64 vector, which can be added up over micro-batches and ranks. Each total takes its elements times
    their weight, and then that weight.
    """

    def __init__(self, metrics: Sequence[Metric], whole: Tape, device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self._totals = {
            _Place(metric.name, number, total.twin.spec.shape): total
            for metric in metrics
            for number, total in enumerate(metric.totals)
        }
        self.form: list[Hashable] = [[metric.name for metric in metrics], *self._totals]  # type: ignore[list-item]
        self.size = sum(total.twin.spec.numel + 1 for total in self._totals.values())
        self.reads = [value for total in self._totals.values() for value in (total.twin, *_counted(total))]
        self.from_whole = [value for metric in metrics for value in metric.from_whole]
        self._formulas = {
            metric.name: partial_graph(
                whole,
                metric.steps,
                [*(total.value for total in metric.totals), *metric.from_whole],
                [metric.result],
                dict.fromkeys(metric.steps, ()),
            )
            for metric in metrics
            if metric.steps and isinstance(metric.result, Value)
        }

    def terms(self, results: Sequence[torch.Tensor], layout: "MetricTotals") -> list[torch.Tensor]:
        """What a micro-batch adds to the totals of `layout`. `results` has a tensor for each of `reads`."""
        data = {value: tensor.detach() for value, tensor in zip(self.reads, results, strict=True)}
        terms = []
        for place, other in layout._totals.items():
            if (total := self._totals.get(place)) is None:  # its metric has been warned of
                terms.append(torch.zeros(other.twin.spec.numel + 1, dtype=torch.float64, device=self._device))
                continue
            scale, by = total.weight
            count = by.of(*(data[value] for value in by.values)) if by else torch.ones(())
            count = count.to(self._device, torch.float64).reshape(1)
            terms += [weighted(data[total.twin].to(self._device, torch.float64).flatten(), count * scale), count]
        return terms

    def metrics(self, sums: torch.Tensor, whole: Mapping[Value, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`sums` has all micro-batches' `terms` added up, and `whole` what is in `from_whole`."""
        parts = iter(sums.split([total.twin.spec.numel + 1 for total in self._totals.values()]))
        found = {}
        for metric in self._metrics:
            pairs = zip(metric.totals, parts, strict=False)
            given = [_laid_out(part[:-1] / part[-1], total.value.spec) for total, part in pairs]
            given += [whole[value].clone() for value in metric.from_whole]
            if metric.name in self._formulas:
                with torch.no_grad():
                    given = self._formulas[metric.name].forward(*given)
            found[metric.name] = given[0] if given else torch.tensor(metric.result, device=self._device)
        return found


def _counted(total: Total) -> tuple[Value, ...]:
    return total.weight.by.values if total.weight.by else ()


def _laid_out(elements: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return (elements if spec.dtype.is_floating_point else elements.round()).to(spec.dtype).view(spec.shape)
