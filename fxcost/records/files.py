"""Reading and writing users' files: bounded, tolerant of encodings, and atomic."""

import contextlib
import io
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from fxcost.errors import FormatError
from fxcost.records.limits import MAX_FILE_BYTES
from fxcost.records.units import format_bytes

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with plain line ends."""
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"Cannot read {path!r}. Give a path.")
    try:
        with open(Path(path).expanduser(), "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if too_large or len(data) > MAX_FILE_BYTES:
        raise FormatError(f"{path} is above the limit of {format_bytes(MAX_FILE_BYTES)}. Check that it is the file.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not UTF-8 text. Check that it is the file, or save it as UTF-8.") from error


def check_writable(path: PathLike) -> None:
    """Raise now what writing to `path` would raise after the work is done."""
    with _draft(path):
        pass


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Replace `path` in one move, so that a reader or an interruption meets the old file or the new."""
    with _draft(path) as (draft, target):
        with open(draft, "wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)


@contextlib.contextmanager
def _draft(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise FormatError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    draft = target.with_name(f".fxcost-{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        yield draft, target
    except OSError as error:
        raise FormatError(f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
