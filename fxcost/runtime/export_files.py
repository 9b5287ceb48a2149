"""Writing an export: the ranks take turns at gathering a file's tensors, and the folder changes once all is written."""

import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from fxcost.errors import FormatError, FxcostError
from fxcost.runtime import checkpoint_files, weight_files
from fxcost.runtime.agreement import together
from fxcost.runtime.exporting import Export, ExportEntry
from fxcost.runtime.pieces import TensorBox
from fxcost.runtime.state import HeldTensor
from fxcost.torch_compat import fsdp


def write(
    folder: Path, export: Export, blanks: Mapping[str, torch.Tensor], held: Sequence[HeldTensor], device: torch.device
) -> None:
    """Every rank calls it. `blanks` give each tensor's shape, and the dtype that it is written in."""
    checkpoint_files.check_shared(folder, device)
    rank, stamps = dist.get_rank(), [uuid.uuid4().hex[:8]]
    dist.broadcast_object_list(stamps, 0)
    draft, pieces = folder / f".fxcost-{stamps[0]}.tmp", _Pieces(blanks, held, device)

    def on_disk(work: Callable[[], object]) -> None:
        together(lambda: _as_our_error(work, folder), device)

    try:
        on_disk(lambda: draft.mkdir(exist_ok=True))
        on_disk(lambda: export.write_configs(draft) if rank == 0 else None)
        for turn in _turns(list(export.files)):
            saves: list[Callable[[], None]] = [lambda: None] * dist.get_world_size()
            for writer, file in enumerate(turn):
                entries = export.files[file]
                saves[writer] = functools.partial(_save, draft / file, entries, pieces.gather(entries, writer))
            on_disk(saves[rank])
        size = sum(blanks[name].nbytes for file in export.files.values() for entry in file for name in entry.names)
        on_disk(lambda: _publish(draft, folder, export, stamps[0], size) if rank == 0 else None)
    finally:
        if rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def _turns(files: list[str]) -> Iterator[list[str]]:
    count = dist.get_world_size()
    return (files[start : start + count] for start in range(0, len(files), count))


def _as_our_error(work: Callable[[], object], folder: Path) -> None:
    from safetensors import SafetensorError

    try:
        work()
    except (OSError, SafetensorError) as error:
        raise FormatError(f"Cannot write {folder}: {error}. Choose a folder with room that all ranks share.") from error


class _Pieces:
    """Which process has which part of each tensor. Of several copies, the leader's counts."""

    def __init__(self, blanks: Mapping[str, torch.Tensor], held: Sequence[HeldTensor], device: torch.device) -> None:
        self._blanks, self._device = blanks, device
        self._own = {name: each.tensor for each in held if each.leads for name in each.names}
        self._boxes: list[dict[str, TensorBox]] = [{}] * dist.get_world_size()
        dist.all_gather_object(self._boxes, {name: TensorBox.of(tensor) for name, tensor in self._own.items()})

    def gather(self, entries: Sequence[ExportEntry], writer: int) -> dict[str, torch.Tensor]:
        """Every rank calls it, and `writer` gets the tensors."""
        rank, wholes = dist.get_rank(), {}
        for name in (name for entry in entries for name in entry.names):
            blank = self._blanks[name]
            if rank == writer:
                wholes[name] = torch.empty(blank.shape, dtype=blank.dtype, device="cpu")
            for holder, box in ((holder, boxes[name]) for holder, boxes in enumerate(self._boxes) if name in boxes):
                if rank not in (holder, writer) or not all(box.sizes):
                    continue
                if rank == holder:
                    piece = fsdp.local(self._own[name]).detach().to(blank.dtype).contiguous()
                else:
                    piece = torch.empty(box.sizes, dtype=blank.dtype, device=self._device)
                    dist.recv(piece.view(-1).view(torch.uint8), holder)
                if rank == writer:
                    box.within(wholes[name]).copy_(piece)
                else:
                    dist.send(piece.view(-1).view(torch.uint8), writer)
        return wholes


def _save(path: Path, entries: Sequence[ExportEntry], tensors: dict[str, torch.Tensor]) -> None:
    """A file cannot hold two tensors on one storage, so each is copied. `tensors` is emptied, to make room."""
    from safetensors.torch import save_file

    last = {name: entry for entry in entries for name in entry.names}
    by_key: dict[str, torch.Tensor] = {}
    for entry in entries:
        by_key |= {key: t.clone(memory_format=torch.contiguous_format) for key, t in entry.convert(tensors).items()}
        for name in (name for name in entry.names if last[name] is entry):
            del tensors[name]
    save_file(by_key, path, {"format": "pt"})
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def _publish(draft: Path, folder: Path, export: Export, stamp: str, size: int) -> None:
    """New shards never take an old one's name, so the folder holds the old model until its index is replaced."""
    renamed: dict[str, str] = {}
    outdated: list[Path] = []
    if export.index_name:
        outdated.append(folder / export.index_name.removesuffix(".index.json"))  # it would be read in the index's place
        with contextlib.suppress(FxcostError):
            listed = weight_files.model_files(folder / export.index_name)
            outdated += [file for file in listed if file.parent == folder and file.suffix == ".safetensors"]
        if any((folder / file).exists() for file in export.files):
            renamed = {file: file.replace("-", f"-{stamp}-", 1) for file in export.files}
        keys = {key: renamed.get(file, file) for file, own in export.files.items() for each in own for key in each.keys}
        index = {"metadata": {"total_size": size}, "weight_map": keys}
        (draft / export.index_name).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    written = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
    for name in sorted(written, key=lambda name: (name not in export.files, name == export.index_name)):
        target = folder / renamed.get(name, name)
        target.parent.mkdir(exist_ok=True)
        os.replace(draft / name, target)
        outdated = [file for file in outdated if file != target]
    for file in outdated:
        file.unlink(missing_ok=True)
