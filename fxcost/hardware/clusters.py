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
    """
    if isinstance(cluster, tuple | list) and len(cluster) == 2:
        return DeviceCount(*cluster)
    number, text = r"(?P<count>[0-9][0-9,_]{0,8})", str(cluster).strip()
    for pattern in (rf"{number}(?:\s*[x×*]\s*|\s+)(?P<name>\S.*)", rf"(?P<name>.*\S)\s*[x×*:]\s*{number}"):
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            return DeviceCount(int(re.sub("[,_]", "", match["count"])), re.sub(r"(?<=00)s$", "", match["name"]))
    raise UsageError(f"cluster is {cluster!r}. Give a number of devices and their kind: '64xh100' or '16xmine.toml'.")
