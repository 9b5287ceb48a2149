"""The folder of a checkpoint: which files in it are ours, writing them safely, and checking their bytes."""

import contextlib
import dataclasses
import io
import re
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from fxcost.errors import FormatError
from fxcost.runtime.agreement import together
from fxcost.runtime.pieces import TensorBox

_INDEX = ".metadata"
_OUR_DATA = r"__[0-9a-f]{8}_\d+_\d+\.distcp"  # a stamp for each save, the rank, and torch's own count


class _Writer(dcp.FileSystemWriter):
    """Writes new files beside the old, so that the last checkpoint is whole until the index is replaced."""

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self.stamp = uuid.uuid4().hex[:8]
        return [
            dataclasses.replace(plan, storage_data=type(plan.storage_data)(f"__{self.stamp}_{rank}_"))
            for rank, plan in enumerate(super().prepare_global_plan(plans))
        ]

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        for file in Path(self.path).iterdir():
            if re.fullmatch(_OUR_DATA, file.name) and not file.name.startswith(f"__{self.stamp}_"):
                file.unlink()


def write(folder: Path, entries: dict[str, torch.Tensor], device: torch.device) -> None:
    """Every rank calls it, with its own entries."""
    together(lambda: _refuse_foreign_files(folder), device)
    check_shared(folder, device)
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            dcp.save(entries, storage_writer=_Writer(folder))
    except dcp.CheckpointException as error:
        raise _unwritable(folder, cause_of(error)) from error
    finally:
        torch.serialization.set_crc32_options(checksums)


def read_index(folder: Path) -> dcp.Metadata:
    try:
        return dcp.FileSystemReader(folder).read_metadata()
    except Exception as error:
        raise FormatError(f"{folder} is no whole checkpoint ({error}). Give the folder that was saved to.") from error


def checked_pieces(
    folder: Path, index: dcp.Metadata, wanted: Mapping[str, TensorBox | None]
) -> Iterator[tuple[str, torch.Tensor]]:
    """That part of each tensor, or all of it, one at a time. Only the stored chunks that it lies in are read."""
    places = {(item.fqn, tuple(item.offset or ())): where for item, where in index.storage_data.items()}
    for name, box in wanted.items():
        try:
            listed = index.state_dict_metadata[name]
            if not isinstance(listed, dcp.TensorStorageMetadata):
                raise ValueError("it is no tensor")
            box = box or TensorBox.around(listed.size)
            piece, filled = torch.empty(box.sizes, dtype=listed.properties.dtype, device="cpu"), 0
            for stored in (TensorBox(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in listed.chunks):
                if common := box.overlap(stored):
                    chunk = _checked_chunk(folder, places[name, stored.offsets])
                    if (chunk.shape, chunk.dtype) != (stored.sizes, piece.dtype):
                        raise ValueError("it is not what the index lists")
                    if stored == box:
                        piece, filled = chunk, chunk.numel()
                    else:
                        filled += common.within(piece, box).copy_(common.within(chunk, stored)).numel()
            if filled != piece.numel():
                raise ValueError("a part of it is missing")
        except Exception as error:
            raise FormatError(
                f"{folder} is damaged, and no whole checkpoint: cannot read {name} ({error}). Load an earlier one."
            ) from error
        yield name, piece


def _checked_chunk(folder: Path, place: Any) -> torch.Tensor:
    """Each is stored as a zip archive, whose checksums torch writes and does not read."""
    with open(folder / place.relative_path, "rb") as file:
        file.seek(place.offset)
        data = io.BytesIO(file.read(place.length))
    if zipfile.ZipFile(data).testzip():
        raise ValueError("its checksum differs")
    data.seek(0)
    return torch.load(data, "cpu", weights_only=True)


def cause_of(error: dcp.CheckpointException) -> str:
    return str(next(iter(error.failures.values()))[0]).rstrip(".")


def _refuse_foreign_files(folder: Path) -> None:
    """An index is a pickle, so another's is not loaded to tell: ours names our data files."""
    try:
        data = [file.name for file in folder.glob("__*.distcp")]
        foreign = [name for name in data if not re.fullmatch(_OUR_DATA, name)]
        if (folder / _INDEX).exists() and not re.search(_OUR_DATA.encode(), (folder / _INDEX).read_bytes()):
            foreign.append(_INDEX)
        if (folder / f"{_INDEX}.tmp").exists() and not data:  # ours is left only by a save that was cut off
            foreign.append(f"{_INDEX}.tmp")
    except OSError as error:
        raise _unwritable(folder, error.strerror) from error
    if foreign:
        raise FormatError(f"{folder} holds {min(foreign)}, which fxcost did not write. Save to another folder.")


def check_shared(folder: Path, device: torch.device) -> None:
    """Paths cannot tell whether the ranks name one folder, so all look for a file that the first leaves there."""
    leads, names = dist.get_rank() == 0, [f".fxcost-{uuid.uuid4().hex}.tmp"]
    dist.broadcast_object_list(names, 0)
    probe = folder / names[0]
    missing = [each for each in (folder, *folder.parents) if leads and not each.exists()]

    def leave() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
        except OSError as error:
            raise _unwritable(folder, error.strerror) from error

    def find() -> None:
        if not probe.exists():
            raise FormatError(f"{folder} is not the folder that rank 0 saves to. Give all ranks one shared folder.")

    try:
        together(leave if leads else lambda: None, device)
        together(find, device)
        missing.clear()
    finally:
        with contextlib.suppress(OSError):
            if leads:
                probe.unlink(missing_ok=True)
            for each in missing:
                each.rmdir()


def _unwritable(folder: Path, cause: str | None) -> FormatError:
    return FormatError(f"Cannot write {folder}: {cause}. Choose a folder that all ranks can write to.")
