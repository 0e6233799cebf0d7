"""Packs a small local directory into a job."""

import gzip
import io
import os
import subprocess
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pathspec import GitIgnoreSpec

from ._errors import JobTooLarge
from ._jobs import Source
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
    selection = _Selection(exclude, _ignored_by_git(top) if gitignore else set())
    packed, sizes = _BoundedBuffer(), Counter[str]()
    try:
        # With no time in the header, an unchanged directory gives the same bytes.
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as archive,
        ):
            for name in _walk(top, selection):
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


class _Selection:
    def __init__(self, patterns: Sequence[str], ignored: set[str]) -> None:
        self._ignored = ignored
        self._patterns = GitIgnoreSpec.from_lines(patterns)
        # As in the worker, `build/` must not take the branch `build/fix` out of a repository.
        self._patterns_for_git = GitIgnoreSpec.from_lines(
            pattern for pattern in patterns if ".git" in pattern.lstrip("!").split("/")
        )

    def leaves_out(self, name: str, is_directory: bool) -> bool:
        is_in_git = ".git" in name.split("/")[:-1]
        patterns = self._patterns_for_git if is_in_git else self._patterns
        spelling = f"{name}/" if is_directory else name
        return spelling in self._ignored or patterns.match_file(spelling)


def _ignored_by_git(top: Path) -> set[str]:
    """Gives names relative to `top`. Those of directories end in a slash."""
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]
    listing = subprocess.run([*command, "--directory"], cwd=top, capture_output=True, check=False)
    if listing.returncode != 0:
        reason = listing.stderr.decode(errors="replace").strip()
        raise OSError(f"gitignore=True needs a git repository, and git says: {reason!r}")
    return {os.fsdecode(name) for name in listing.stdout.split(b"\0")}


def _walk(top: Path, selection: _Selection) -> Iterator[str]:
    """Unlike `os.walk`, this raises for a directory that it cannot read."""
    yield "."
    unread = [""]
    while unread:
        parent = unread.pop()
        with os.scandir(top / parent) as listing:
            entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
        for name, is_directory in entries:
            if not selection.leaves_out(parent + name, is_directory):
                yield parent + name
                if is_directory:
                    unread.append(f"{parent}{name}/")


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
