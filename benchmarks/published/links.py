"""Transfers (Microsoft, vidur) and collectives (NVIDIA, AWS, Hugging Face), and the fit of links to them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.published.rows import read_table
from fxcost.hardware.catalogue import NVLINK_SHARE, configured, resolve_device
from fxcost.hardware.collectives import collective_time
from fxcost.hardware.datasheets import DATASHEETS
from fxcost.hardware.device import Device
from fxcost.hardware.factors import COMMUNICATION_FACTORS
from fxcost.hardware.links import link_between

PRIOR = {
    "ring_start": 0.6, "ring_hop": 0.1, "exchange_start": 0.6, "exchange_hop": 0.1, "ramp": 1.0, "own_share": 0.3,
    "network_step": 2.0, "tree_hop": 1.0, "tree_pace": 1.0, "network_ramp": 1.0,
}  # fmt: skip
_OWN_PRIOR = {"link_latency": 1e-5, "network_latency": 2.5e-5, "switch_sum": 1.0, "link_share": NVLINK_SHARE}
_PULL = 0.3
_MANY_NODES_WEIGHT = 3.0  # each is the median of many runs
_LIST_COPIES = 2  # the list API reads and writes the whole buffer once more
_AWS_NETWORKS = {"p4de.24xlarge": "4x100Gb/s"}  # the H100 machines have a DGX's 3,200 Gb/s
_SEND_RECV_NETWORKS = {"a100": "8x85Gb/s"}  # unknown and far below a DGX's: this is read from those rows themselves


class Series(NamedTuple):
    """One kind of message among one group of ranks, at several sizes."""

    table: str
    group: str  # what is left out together
    device: Device
    kind: str  # a collective, or "transfer"
    ranks: tuple[int, ...]
    nbytes: np.ndarray
    seconds: np.ndarray
    copying: float = 0.0  # seconds of `seconds` that are not the collective's
    weight: float = 1.0

    def predict(self, device: Device) -> np.ndarray:
        if self.kind == "transfer":
            link = link_between(device, device, *self.ranks)
            return link.latency + self.nbytes / link.bandwidth
        return collective_time(self.kind, self.nbytes, device, self.ranks) + self.copying


class LinkFit(NamedTuple):
    general: dict[str, float]
    by_fabric: dict[str, dict[str, float]]

    def applied(self, device: Device) -> Device:
        own = self.by_fabric[DATASHEETS[device.name].fabric]
        factors = self.general | {name: value for name, value in own.items() if name in COMMUNICATION_FACTORS}
        return dataclasses.replace(device, factors=factors, **self.figures(device.name))

    def figures(self, name: str) -> dict[str, float]:
        """The fields of a `Device` that were fitted."""
        sheet = DATASHEETS[name]
        figures = {key: value for key, value in self.by_fabric[sheet.fabric].items() if key.endswith("latency")}
        if share := self.by_fabric[sheet.fabric].get("link_share"):
            figures["link_bandwidth"] = min(share, 1) * sheet.link * 1e9
        return figures


def read_series(folder: Path) -> list[Series]:
    return [*_one_machine(folder), *_two_machines(folder), *_many_machines(folder), *_transfers(folder)]


def fit(everything: Sequence[Series], chosen: Sequence[Series]) -> LinkFit:
    """The constants of all collectives, and each fabric's own, with the least error in log time on `chosen`."""
    keys: list[tuple[str, str]] = [("", name) for name in PRIOR]
    for fabric, device in {DATASHEETS[each.device.name].fabric: each.device for each in everything}.items():
        own = ["link_latency", "ramp", "own_share"] + ([] if fabric == "pcie" else ["network_latency", "link_share"])
        if fabric != "pcie" and device.capability >= (9, 0):  # the switches that can sum came with Hopper
            own.append("switch_sum")
        keys += [(fabric, name) for name in own]
    start = np.array([1.0 if fabric and name in PRIOR else (PRIOR | _OWN_PRIOR)[name] for fabric, name in keys])

    def unpacked(values: Sequence[float]) -> LinkFit:
        tables: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for (fabric, name), value in zip(keys, values, strict=True):
            scale = tables[""][name] if fabric and name in PRIOR else 1.0  # a fabric's own is a multiple of the general
            tables[fabric][name] = float(value) * scale
        return LinkFit(tables.pop(""), dict(tables))

    def errors(shift: np.ndarray) -> np.ndarray:
        found = unpacked(start * np.exp(shift))
        devices = {device: found.applied(device) for device in {each.device for each in chosen}}
        misses = [each.weight * np.log(each.predict(devices[each.device]) / each.seconds) for each in chosen]
        return np.concatenate([*misses, _PULL * shift])

    shift = least_squares(errors, np.zeros(len(keys)), loss="soft_l1", f_scale=0.1, ftol=1e-4).x
    general, by_fabric = unpacked(start * np.exp(shift))
    return LinkFit(rounded(general), {fabric: rounded(own) for fabric, own in by_fabric.items()})


def rounded(constants: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.3g}") for name, value in constants.items()}


def _grouped(path: Path, columns: Sequence[str], time: str, scale: float) -> Iterator[tuple]:
    groups = collections.defaultdict(list)
    for row in read_table(path):
        groups[tuple(row[column] for column in columns)].append((float(row["bytes"]), float(row[time]) * scale))
    return ((*key, *np.array(points).T) for key, points in groups.items())


def _one_machine(folder: Path) -> Iterator[Series]:
    for gpu, kind, size, *points in _grouped(folder / "nccl-one-node.csv", ("gpu", "collective", "gpus"), "ms", 1e-3):
        device, ranks = resolve_device(gpu), tuple(range(int(size)))
        # This one host's PCIe collapses beyond a pair, which says nothing of other hosts.
        weight = 0.0 if DATASHEETS[device.name].fabric == "pcie" and len(ranks) > 2 else 1.0
        yield Series("nccl-one-node", kind, device, kind.replace("_", "-"), ranks, *points, weight=weight)


def _two_machines(folder: Path) -> Iterator[Series]:
    path = folder / "all-reduce-two-nodes-aws.csv"
    for instance, gpu, size, *points in _grouped(path, ("instance", "gpu", "gpus"), "us", 1e-6):
        device = configured(resolve_device(gpu), _AWS_NETWORKS.get(instance))
        yield Series("all-reduce-two-nodes-aws", instance, device, "all-reduce", tuple(range(int(size))), *points)


def _many_machines(folder: Path) -> Iterator[Series]:
    device, nbytes = resolve_device("h100"), np.array([2.0**30])
    for row in read_table(folder / "nccl-many-nodes-h100.csv"):
        size, kind, far = int(row["gpus"]), row["collective"].replace("_", "-"), int(row["nodes"]) > 16
        passes = 2 if kind == "all-reduce" else 1
        yield Series(
            table="nccl-many-nodes, " + ("32 and 64 machines" if far else "up to 16 machines"),
            group=f"{row['nodes']} machines",
            device=device,
            kind=kind,
            ranks=tuple(range(size)),
            nbytes=nbytes,
            seconds=nbytes * passes * (size - 1) / size / float(row["median_bus_gb_s"]) / 1e9,
            copying=0.0 if kind == "all-reduce" else _LIST_COPIES * nbytes[0] / device.bandwidth,
            weight=_MANY_NODES_WEIGHT,
        )


def _transfers(folder: Path) -> Iterator[Series]:
    """In five interleaved parts by size, so that each can be left out."""
    for gpu, same, nbytes, seconds in _grouped(folder / "send-recv.csv", ("gpu", "same_node"), "ms", 1e-3):
        device = configured(resolve_device(gpu), _SEND_RECV_NETWORKS.get(gpu))
        table, ranks = ("inside a machine", (0, 1)) if same == "True" else ("between machines", (0, 8))
        for part in range(5):
            points = nbytes[part::5], seconds[part::5]
            yield Series(f"send-recv, {gpu} {table}", f"sizes {part}", device, "transfer", ranks, *points, weight=0.5)
