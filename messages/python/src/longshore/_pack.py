"""Packs a small local directory into a job."""

import gzip
import io
import os
import tarfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ._errors import JobTooLarge
from ._jobs import Source
from ._selection import Selection
from ._sources import from_archive
from ._wire import WAYS_FOR_LARGE_SOURCES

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
    """A directory of this machine, which travels in the job as an archive of up to 765 KiB.

    `exclude` takes patterns in gitignore syntax, and `gitignore` also leaves out what git ignores.
    It raises `JobTooLarge` if the rest does not fit, and `OSError` for what it cannot read.
    """
    if isinstance(exclude, str):
        raise TypeError(f"exclude is a list of patterns: write exclude=[{exclude!r}]")
    top = Path(directory).resolve(strict=True)
    selection = Selection(top, exclude, gitignore=gitignore)
    packed, sizes = _BoundedBuffer(), Counter[str]()
    try:
        # With no time in the header, an unchanged directory gives the same bytes.
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as archive,
        ):
            for name in selection.walk():
                sizes[name.partition("/")[0]] += (top / name).lstat().st_size
                _add(archive, top, name)
    except _Full:
        largest = sizes.most_common(1)[0][0]
        raise JobTooLarge(
            f"{str(top)!r} does not fit into a job, which has room for {MAX_PACKED_BYTES >> 10} "
            f"KiB once compressed. The largest part so far is {largest!r}. Leave things out with "
            f"exclude=[...] or gitignore=True. If it is all needed, {WAYS_FOR_LARGE_SOURCES}"
        ) from None
    source = from_archive(packed.getvalue(), dest)
    source.method, source.replace = method, replace
    return source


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
