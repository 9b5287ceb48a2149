"""Devices by name, by file, or as found in this machine."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Any

from fxcost.errors import UsageError, unknown_name
from fxcost.hardware import host
from fxcost.hardware.datasheets import ALIASES, DATASHEETS, Datasheet
from fxcost.hardware.device import Device
from fxcost.hardware.device_file import byte_rate, read_device, with_settings
from fxcost.hardware.factors import fitted

DeviceSpec = str | os.PathLike[str] | Device | None

# The share of its rating that a link reaches in the published transfers and collectives.
NVLINK_SHARE, PCIE_SHARE, NETWORK_SHARE = 0.8, 0.63, 0.73
_FASTEST_PCIE = 64  # GB/s
_LARGEST_HOST, _SERVER_BANDWIDTH = 2 * 10**12, 200e9  # assumed, of a server with two sockets
_DECORATION = re.compile(r"nvidia|geforce|tesla|amd|instinct|oam|sxm(\d(?![0-9]))?|hbm\de?|(?<=\d) ?gi?b|\bac$")
_SHORT_GIGABYTES = re.compile(r"([-_ ]\d{2,3})g(?![a-z])")  # as in A100-40G. The A10G is a card of its own
_SETTING = re.compile(r":\s*([A-Za-z][\w -]*)=")


def catalogue() -> dict[str, Device]:
    """Every GPU that is known by name."""
    return {name: _device(name) for name in DATASHEETS}


@functools.cache
def _device(name: str) -> Device:
    sheet = DATASHEETS[name]
    chips, links = fitted()["chips"], fitted()["links"]
    factors = chips.get(sheet.chip, {}) | links.get(sheet.fabric, {}).get("factors", {}) | dict(sheet.factors)
    if sheet.throttles_like:
        factors |= {key: value for key, value in chips.get(sheet.throttles_like, {}).items() if "sustained" in key}
    figures = {
        "link_bandwidth": sheet.link * 1e9 * (NVLINK_SHARE if sheet.link > _FASTEST_PCIE else PCIE_SHARE),
        "network_bandwidth": sheet.network * 1e9 / 8 * NETWORK_SHARE,
    }
    return Device(
        name,
        memory=sheet.memory * 2**20,
        bandwidth=sheet.bandwidth * 1e9,
        flops={precision: peak * 1e12 for precision, peak in sheet.peaks.items()},
        capability=sheet.capability,
        units=sheet.units,
        network_cards=sheet.cards,
        factors=factors,
        basis="fitted" if name in fitted()["measured"] else "datasheet",
        **figures | links.get(sheet.fabric, {}).get("figures", {}) | _assumed_host(sheet),
    )


def _assumed_host(sheet: Datasheet) -> dict[str, Any]:
    """No datasheet says what a GPU is plugged into. A PCIe card gets a workstation, which is a `Device`'s default."""
    pcie = _FASTEST_PCIE // 2 ** min(max(9 - sheet.capability[0], 0), 2)  # each generation of GPUs has doubled it
    link = {"host_link_bandwidth": pcie * 1e9 * PCIE_SHARE}
    if sheet.fabric == "pcie":
        return link
    memory = min(2 * 8 * sheet.memory * 2**20, _LARGEST_HOST)  # twice that of its eight GPUs
    return link | {"host_memory": memory, "host_optimizer_bandwidth": _SERVER_BANDWIDTH}


def find_gpu(name: str) -> Device | None:
    """The entry for a name as people or drivers spell it: `H100`, `NVIDIA A100-SXM4-80GB`, `RTX 4090`."""
    names = {_plain(known): known for known in DATASHEETS} | {_plain(alias): to for alias, to in ALIASES.items()}
    return _device(known) if (known := names.get(_plain(name))) else None


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _DECORATION.sub("", _SHORT_GIGABYTES.sub(r"\1", name.lower())))


def configured(device: Device, network: str | float | None = None, headroom: str | float | None = None) -> Device:
    """`device` with another network or headroom.

    `network` is a machine's rating: "8x400Gb/s" for eight cards, or "100Gb/s" for one that its ranks share.
    """
    if network is not None:
        match = re.fullmatch(r"\s*([0-9]{1,3})\s*[x×*]\s*(.*)", str(network), re.IGNORECASE)
        cards, rate = (int(match[1]), match[2]) if match else (1, network)
        try:
            bandwidth = byte_rate("network", rate) * NETWORK_SHARE
        except UsageError:
            cards = 0
        if not cards:
            raise UsageError(f"network is {network!r}. Give a machine's cards and their rating, as in '8x400Gb/s'.")
        device = dataclasses.replace(device, network_cards=cards, network_bandwidth=bandwidth)
    return device if headroom is None else dataclasses.replace(device, headroom=headroom)  # type: ignore[arg-type]


def resolve_device(spec: DeviceSpec) -> Device:
    """The device that a name, a TOML file or `None` (this machine's GPU, else its CPU) stands for.

    A name may be followed by settings, as in "h100:memory=96GB:bandwidth=2.4TB/s". All else stays, its fit too.
    """
    if isinstance(spec, Device):
        return spec
    if spec is None:
        return local_device("cuda" if host.has_gpu() else "cpu")
    if isinstance(spec, os.PathLike):
        return read_device(spec)
    if not isinstance(spec, str) and type(spec).__name__ != "device":
        raise UsageError(f"device must be a name such as 'h100', a TOML file or a fxcost.Device, not {spec!r}.")
    name = str(spec).strip()
    if _SETTING.search(name) and not os.path.isfile(name):
        return _with_own_settings(name)
    if name.lower() == "cpu":
        return local_device("cpu")
    if match := re.fullmatch(r"(?:cuda|gpu)(?::(\d{1,3}))?", name.lower()):
        if not host.has_gpu(int(match[1] or 0)):
            raise UsageError(f"This machine has no GPU {name!r}. Name the GPU to plan for, such as 'h100'.")
        return local_device("cuda", int(match[1]) if match[1] else None)
    if device := find_gpu(name):
        return device
    if name.lower().endswith(".toml") or os.path.isfile(name):
        return read_device(name)
    raise unknown_name("device", name, [*catalogue(), "cpu"], "Or describe yours in a TOML file.")


def _with_own_settings(text: str) -> Device:
    """The name shows what differs, so that a result says what it is for."""
    name, *parts = (part.strip() for part in _SETTING.split(text))
    listed, keys, values = resolve_device(name), parts[::2], parts[1::2]
    if len(set(keys)) < len(keys):
        raise UsageError(f"The device {text!r} gives a setting twice. Keep one.")
    settings = dict(zip(keys, values, strict=True))
    device = with_settings(listed, settings)
    if device == listed or device.name != listed.name:
        return device
    return dataclasses.replace(device, name=":".join([listed.name, *map("=".join, settings.items())]))


def local_device(kind: str, index: int | None = None) -> Device:
    """This machine's CPU or GPU: as calibrated if it has been, else as described."""
    device = described_device(kind, index)
    path = calibration_path(device)
    return read_device(path) if path.is_file() else device


def device_at_hand(spec: DeviceSpec) -> Device:
    """`resolve_device`, for work that must run on the device."""
    device = resolve_device(spec)
    here = described_device(device.kind).hardware if device.kind == "cpu" or host.has_gpu() else "no GPU"
    if device.hardware != here:
        raise UsageError(
            f"Measuring needs the device itself, which is {device.hardware}, but this process has "
            f"{here}. Leave the device out to measure this one, or run where that one is."
        )
    return device


def described_device(kind: str, index: int | None = None) -> Device:
    """This machine's CPU or GPU, from what it says of itself. Nothing is timed."""
    if kind == "cpu":
        return host.describe_cpu()
    found = host.describe_gpu(index)
    listed = find_gpu(found.name)
    return dataclasses.replace(listed, memory=found.memory, host_memory=found.host_memory) if listed else found


def calibration_path(device: Device) -> Path:
    """Where `fxcost calibrate` keeps what it finds for `device`."""
    return host.cache_folder() / "devices" / f"{host.file_stem(device.hardware)}.toml"
