"""A number of devices of one kind, as people write it."""

import re
from typing import NamedTuple

from fxcost.errors import UsageError
from fxcost.hardware.catalogue import DeviceSpec


class DeviceCount(NamedTuple):
    devices: int
    device: DeviceSpec


def parse_cluster(cluster: object) -> DeviceCount:
    """A pair of a number and a device is taken as it is.

    >>> parse_cluster("8 x A100"), parse_cluster("h100*1,024").devices
    (DeviceCount(devices=8, device='A100'), 1024)
    >>> parse_cluster("2 RTX 4090 GPUs"), parse_cluster("rtx4090x2").devices
    (DeviceCount(devices=2, device='RTX 4090'), 2)
    """
    if isinstance(cluster, tuple | list) and len(cluster) == 2:
        return DeviceCount(*cluster)
    number, text = r"(?P<count>[0-9][0-9,_]{0,8})", str(cluster).strip()
    count_first = rf"{number}(?:\s*[x×*]\s*|\s+)(?P<name>\S.*?)(?:\s+gpus?)?"
    count_last = rf"(?P<name>.*\S)\s*(?:(?<![rg]t)x|[×*:])\s*{number}"  # the x of "rtx 4090" multiplies nothing
    for pattern in (count_first, count_last):
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            return DeviceCount(int(re.sub("[,_]", "", match["count"])), re.sub(r"(?<=00)s$", "", match["name"]))
    raise UsageError(f"cluster is {cluster!r}. Give a number of devices and their kind: '64xh100' or '16xmine.toml'.")
