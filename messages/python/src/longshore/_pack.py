"""Reads a local directory at once."""

import gzip
import io
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ._cutting import cut
from ._jobs import Source
from ._packed import Packed
from ._selection import Selection
from ._sources import from_archive, from_local

# In base64 this takes all of a job but 4 KiB.
MAX_PACKED_BYTES = 765 << 10


def pack(
    directory: str | os.PathLike[str],
    dest: str,
    *,
    exclude: Sequence[str] = (),
    gitignore: bool = False,
    method: Literal["copy", "overlay"] | None = None,
    replace: bool | None = None,
) -> Source:
    """A directory of this machine, as it is now. It travels in its job if it fits there.

    `exclude` takes patterns in gitignore syntax, and `gitignore` also leaves out what git ignores.
    It raises `OSError` for what it cannot read.
    """
    top = Path(directory).resolve(strict=True)
    selection = Selection(top, exclude, gitignore=gitignore)
    local = from_local(top, dest, exclude=list(exclude), gitignore=gitignore)
    try:
        source = from_archive(_archive(top, selection), dest)
    except _Full:
        source = local
    source.method, source.replace = method, replace
    source._packed = Packed(local.path, cut(local.model_dump()))
    return source


def _archive(top: Path, selection: Selection) -> bytes:
    packed = _BoundedBuffer()
    # With no time in the header, an unchanged directory gives the same bytes.
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for entry in selection.walk():
            if entry.kind != "leave":
                _add(archive, top, os.fsdecode(entry.path) or ".")
    return packed.getvalue()


class _Full(Exception):
    pass


class _BoundedBuffer(io.BytesIO):
    """Stops the packing as soon as the result cannot fit."""

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        written = super().write(data)
        if self.tell() > MAX_PACKED_BYTES:
            raise _Full
        return written


def _add(archive: tarfile.TarFile, top: Path, name: str) -> None:
    entry: tarfile.TarInfo | None = archive.gettarinfo(top / name, name)
    if entry is None:
        # Tar has no type for a socket. As a FIFO, it is skipped and counted in the verdict.
        entry = tarfile.TarInfo(name)
        entry.type = tarfile.FIFOTYPE
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    if entry.isfile():
        with open(top / name, "rb") as content:
            archive.addfile(entry, content)
    else:
        archive.addfile(entry)
