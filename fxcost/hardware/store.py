"""The store of measurements: one JSON file, which can be copied to the machine that does the planning."""

import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from fxcost.errors import FormatError, FxcostWarning, UsageError
from fxcost.hardware.device import Device
from fxcost.hardware.host import cache_folder
from fxcost.records import codec
from fxcost.records.files import PathLike, check_writable, write_atomically
from fxcost.records.measurements import MeasurementSet, MeasurementsRecord

_LOCK_SECONDS = 60


class Store:
    """`where` is "auto" for the user's cache, or a path."""

    def __init__(self, where: PathLike) -> None:
        if not isinstance(where, str | os.PathLike):
            raise UsageError(f"measurements must be 'auto', a path or None, not {where!r}.")
        self._is_cache = where == "auto"
        self.path = cache_folder() / "measurements.json" if self._is_cache else Path(where).expanduser()

    def current(self, device: Device) -> Mapping[str, float]:
        """What was measured on `device` with this release of torch, by op signature."""
        key = (device.hardware, torch_release())
        return next((each.seconds for each in self._sets() if (each.hardware, each.torch) == key), {})

    def for_planning(self, device: Device) -> Mapping[str, float]:
        """`current`, except that a file given by name must exist, and may come from another release of torch."""
        if self._is_cache:
            return self.current(device)
        if not self.path.exists():
            raise FormatError(f"There is no measurements file {self.path}. Write one with `fxcost measure -o`.")
        if seconds := self.current(device):
            return seconds
        sets = self._sets()
        if others := [each for each in sets if each.hardware == device.hardware]:
            newest = max(others, key=lambda each: [int(part[:9]) for part in re.findall(r"[0-9]+", each.torch)])
            problem = f"{self.path} was measured with torch {newest.torch}, whose kernels may differ from this one's."
            warnings.warn(problem, FxcostWarning, stacklevel=2)
            return newest.seconds
        held = "; ".join(sorted({each.hardware for each in sets})) or "nothing"
        problem = f"{self.path} holds nothing for {device.hardware}, so its times are estimates. It holds: {held}."
        warnings.warn(problem, FxcostWarning, stacklevel=2)
        return {}

    def prepare(self) -> None:
        """Raise now what `add` would raise after the measuring is done."""
        if self._is_cache:
            make_folder(self.path.parent)
        check_writable(self.path)
        self._sets()

    def add(self, device: Device, seconds: Mapping[str, float]) -> None:
        """Merge `seconds` into the file. Other writers wait their turn, and readers never meet half a file."""
        from filelock import FileLock

        self.prepare()
        key, path = (device.hardware, torch_release()), self.path.resolve()
        try:
            with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
                sets = {(each.hardware, each.torch): each.seconds for each in self._sets(fresh=True)}
                sets[key] = {**sets.get(key, {}), **seconds}
                record = MeasurementsRecord(tuple(MeasurementSet(*name, sets[name]) for name in sorted(sets)))
                write_atomically(path, codec.dumps(record))
        except OSError as error:
            raise FormatError(f"Cannot lock {self.path}: {error} Stop its other writer, or give another.") from error

    def _sets(self, *, fresh: bool = False) -> tuple[MeasurementSet, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        try:
            read = _read.__wrapped__ if fresh else _read
            return read(self.path, (status.st_ino, status.st_mtime_ns, status.st_size)).sets
        except FormatError as error:
            if not self._is_cache:
                raise
            raise FormatError(f"{error} It is only a cache: delete it, or give measurements=None.") from error


@functools.lru_cache(maxsize=4)
def _read(path: Path, _stamp: tuple[int, ...]) -> MeasurementsRecord:
    return codec.read(path, MeasurementsRecord)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FormatError(f"Cannot make {folder}: {error.strerror}. Set XDG_CACHE_HOME to another folder.") from error


def torch_release() -> str:
    """As in 2.14.1: a CPU build and a CUDA build of one release share their measurements."""
    import torch

    return str(torch.__version__).partition("+")[0]
