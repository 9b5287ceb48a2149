"""Devices by name, by file, or as found in this machine."""

import dataclasses
import functools
import os
import re
from pathlib import Path

from fxcost.errors import UsageError, unknown_name
from fxcost.hardware import host
from fxcost.hardware.device import Device
from fxcost.hardware.device_file import read_device
from fxcost.hardware.factors import fitted

DeviceSpec = str | os.PathLike[str] | Device | None

# Dense peaks in TFLOP/s, accumulating in fp32, as the datasheets give them. Memory is what the driver reports,
# in MiB. Links are one way. The name of each row is followed by its compute capability and multiprocessors.
_PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8")
_DATASHEETS = (
    # name, capability, units, MiB, GB/s, link GB/s, network GB/s, peaks
    ("v100", (7, 0), 80, 32768, 900, 150, 12.5, (7.8, 15.7, 0, 125, 0, 0, 0)),
    ("t4", (7, 5), 40, 15360, 320, 16, 6.25, (0, 8.1, 0, 65, 0, 0, 130)),
    ("a100-40gb", (8, 0), 108, 40960, 1555, 300, 12.5, (19.5, 19.5, 156, 312, 312, 0, 624)),
    ("a100-80gb", (8, 0), 108, 81920, 2039, 300, 12.5, (19.5, 19.5, 156, 312, 312, 0, 624)),
    ("l4", (8, 9), 58, 23034, 300, 32, 12.5, (0, 30.3, 60, 121, 121, 242, 242)),
    ("l40s", (8, 9), 142, 46068, 864, 32, 12.5, (0, 91.6, 183, 362, 362, 733, 733)),
    ("h100-pcie", (9, 0), 114, 81559, 2000, 64, 25, (51.2, 51.2, 378, 756, 756, 1513, 1513)),
    ("h100", (9, 0), 132, 81559, 3350, 450, 50, (67, 67, 494.5, 989.5, 989.5, 1979, 1979)),
    ("h200", (9, 0), 132, 143771, 4800, 450, 50, (67, 67, 494.5, 989.5, 989.5, 1979, 1979)),
    ("b200", (10, 0), 148, 183359, 7700, 900, 50, (40, 80, 1125, 2250, 2250, 4500, 4500)),
    ("rtx3090", (8, 6), 82, 24576, 936, 32, 1.25, (0, 35.6, 35.6, 71, 71, 0, 284)),
    ("rtx4090", (8, 9), 128, 24564, 1008, 32, 1.25, (0, 82.6, 82.6, 165.2, 165.2, 330.3, 660.6)),
    ("mi300x", (9, 4), 304, 196592, 5300, 64, 50, (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9, 2614.9)),
)
_ACHIEVED = 0.75  # of a link's rated speed, where no published transfer times say better
_SAME_CHIP = {"a100-40gb": "a100-80gb", "h100-pcie": "h100", "h200": "h100"}
_ALIASES = {
    "a10040": "a100-40gb",
    "a10080": "a100-80gb",
    "a100": "a100-80gb",
    "h10080": "h100",
    "h100pcie80": "h100-pcie",
    "h10080pcie": "h100-pcie",
    "h200141": "h200",
    "b200180": "b200",
    "v10032": "v100",
    "t416": "t4",
    "l424": "l4",
    "l40s48": "l40s",
    "3090": "rtx3090",
    "4090": "rtx4090",
    "rtx309024": "rtx3090",
    "rtx409024": "rtx4090",
    "mi300x192": "mi300x",
}
_DECORATION = re.compile(r"nvidia|geforce|tesla|amd|instinct|oam|sxm(\d(?![0-9]))?|hbm\de?|gi?b")


@functools.cache
def catalogue() -> dict[str, Device]:
    """Every GPU that is known by name."""
    devices, own = {}, fitted()["devices"]
    for name, capability, units, memory, bandwidth, link, network, peaks in _DATASHEETS:
        device = Device(
            name,
            memory=memory * 2**20,
            bandwidth=bandwidth * 1e9,
            flops={key: peak * 1e12 for key, peak in zip(_PRECISIONS, peaks, strict=True) if peak},
            capability=capability,
            units=units,
            link_bandwidth=link * 1e9 * _ACHIEVED,
            network_bandwidth=network * 1e9 * _ACHIEVED,
            factors=own.get(_SAME_CHIP.get(name), {}).get("factors", {}),
        )
        devices[name] = dataclasses.replace(device, basis="fitted", **own[name]) if name in own else device
    return devices


def find_gpu(name: str) -> Device | None:
    """The entry for a name as people or drivers spell it: `H100`, `NVIDIA A100-SXM4-80GB`, `RTX 4090`."""
    plain = re.sub(r"[^a-z0-9]", "", _DECORATION.sub("", name.lower()))
    names = {known.replace("-", ""): known for known in catalogue()} | _ALIASES
    return catalogue().get(names.get(plain, ""))


def resolve_device(spec: DeviceSpec) -> Device:
    """The device that a name, a TOML file or `None` (this machine's GPU, else its CPU) stands for."""
    if isinstance(spec, Device):
        return spec
    if spec is None:
        return local_device("cuda" if host.has_gpu() else "cpu")
    if isinstance(spec, os.PathLike):
        return read_device(spec)
    if not isinstance(spec, str) and type(spec).__name__ != "device":
        raise UsageError(f"device must be a name such as 'h100', a TOML file or a fxcost.Device, not {spec!r}.")
    name = str(spec).strip()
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
    return dataclasses.replace(listed, memory=found.memory) if listed else found


def calibration_path(device: Device) -> Path:
    """Where `fxcost calibrate` keeps what it finds for `device`."""
    return host.cache_folder() / "devices" / f"{host.file_stem(device.hardware)}.toml"
