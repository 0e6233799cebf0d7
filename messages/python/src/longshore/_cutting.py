"""Cuts a tree of this machine into pieces, in the same places as `longshore submit`.

docs/calls.md has the format. Every byte is read and hashed each time, so no change is missed.
"""

import errno
import hashlib
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote_from_bytes

from ._selection import Changed, Entry, Selection, version_of

# Small things share a piece of about this size, which ends where their names say.
# So a change moves no other cut.
USUAL_BYTES = 64 << 10
LARGEST_BYTES = 512 << 10
BATCH_BYTES, BATCH_PIECES = 4 << 20, 256
# What the listing showed is gone, or is now of another kind.
GONE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO, errno.ESTALE)

Piece = tuple[str, int]


class Totals(NamedTuple):
    files: int
    bytes: int


class Batch(NamedTuple):
    pieces: list[tuple[Piece, bytes]]
    # How much has been read up to its end.
    read: Totals


# The totals come first, and the `tree` of the last step comes last.
Part = Totals | Batch | dict[str, Any]


class _Stream:
    def __init__(self, on_piece: Callable[[bytes], None]) -> None:
        self._on_piece = on_piece
        self._open: list[bytes] = []
        self._size = 0

    def add(self, data: bytes, name: bytes, size: int) -> None:
        self._open.append(data)
        self._size += len(data)
        if zlib.crc32(name) % USUAL_BYTES < size or self._size >= LARGEST_BYTES:
            self.close()

    def add_line(self, text: str) -> None:
        line = f"{text}\n".encode()
        self.add(line, line, len(line))

    def close(self) -> None:
        if self._size:
            data, self._open, self._size = b"".join(self._open), [], 0
            self._on_piece(data)


def cut(source: Mapping[str, Any]) -> Iterator[Part]:
    """It raises `OSError`, whose `filename` is the path to blame if there is one."""
    top = Path(source["path"]).resolve(strict=True)
    tolerated = (PermissionError,) if source.get("unreadable") == "skip" else ()
    selection = Selection(
        top,
        source.get("exclude") or [],
        gitignore=bool(source.get("gitignore")),
        global_ignore=source.get("global_ignore") or [],
    )
    found = top.stat()
    if stat.S_ISDIR(found.st_mode):
        try:
            entries = list(selection.walk(tolerated))
        except OSError as error:
            raise Changed(error.filename) if error.errno in GONE else error from None
    elif stat.S_ISREG(found.st_mode):
        entries = [Entry("file", b"", found.st_size)]
    else:
        raise OSError(errno.ENODEV, "it is neither a directory nor a regular file", str(top))
    yield Totals(sum(it.kind == "file" for it in entries), sum(it.size for it in entries))
    cutter = _Cutter(os.fsencode(top), tolerated)
    yield from cutter.run(entries)
    yield cutter.tree | {"excluded": selection.excluded}


class _Cutter:
    def __init__(self, top: bytes, tolerated: tuple[type[OSError], ...]) -> None:
        self._top, self._tolerated = top, tolerated
        self.tree: dict[str, list[Piece]] = {"listing": [], "contents": []}
        self._listing = _Stream(lambda data: self.tree["listing"].append(self._piece(data)))
        self._contents = _Stream(lambda data: self.tree["contents"].append(self._piece(data)))
        self._content = _Stream(self._note_content)
        self._batch: list[tuple[Piece, bytes]] = []
        self._batch_bytes = self._files = self._bytes = 0
        self._links: dict[tuple[int, ...], int] = {}
        # Each entry is reached from its parent, so no symlink that is swapped in can lead outside.
        self._parents: list[int] = []

    def run(self, entries: list[Entry]) -> Iterator[Batch]:
        try:
            for kind, path, _ in entries:
                try:
                    yield from self._add(kind, path)
                except OSError as error:
                    blamed = os.path.join(self._top, path) if path else self._top
                    if isinstance(error, Changed) or error.errno in GONE:
                        raise Changed(blamed) from None
                    raise OSError(error.errno, error.strerror, os.fsdecode(blamed)) from None
                if len(self._batch) >= BATCH_PIECES or self._batch_bytes >= BATCH_BYTES:
                    yield self._take_batch()
        finally:
            for parent in self._parents:
                os.close(parent)
        for stream in (self._content, self._contents, self._listing):
            stream.close()
        yield self._take_batch()

    def _add(self, kind: str, path: bytes) -> Iterator[Batch]:
        own_name = path.rpartition(b"/")[2]
        name = f'"name":"{quote_from_bytes(own_name)}"'
        if kind == "file":
            yield from self._file(own_name, name)
        elif kind == "enter":
            self._parents.append(self._open(own_name, os.O_DIRECTORY))
            self._listing.add_line(f'{{"enter":{{{name},{_fields(os.fstat(self._parents[-1]))}}}}}')
        elif kind == "leave":
            os.close(self._parents.pop())
            self._listing.add_line('"leave"')
        elif kind == "symlink":
            mtime = os.lstat(own_name, dir_fd=self._parents[-1]).st_mtime_ns // 10**9
            target = quote_from_bytes(os.readlink(own_name, dir_fd=self._parents[-1]))
            self._listing.add_line(f'{{"symlink":{{{name},"mtime":{mtime},"target":"{target}"}}}}')
        elif path:
            self._skip(name, "special_file" if kind == "special" else kind)
        else:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def _file(self, own_name: bytes, name: str) -> Iterator[Batch]:
        try:
            file = self._open(own_name)
        except self._tolerated:
            if not own_name:
                raise
            return self._skip(name, "unreadable")
        try:
            found = os.fstat(file)
            left = size = found.st_size
            if size >= USUAL_BYTES:
                self._content.close()
            while left and stat.S_ISREG(found.st_mode):
                if not (data := os.read(file, min(left, LARGEST_BYTES))):
                    break
                self._content.add(data, own_name, size)
                left, self._bytes = left - len(data), self._bytes + len(data)
                if left and self._batch_bytes >= BATCH_BYTES:
                    yield self._take_batch()
            version = version_of(found)
            if left or not stat.S_ISREG(found.st_mode) or version_of(os.fstat(file)) != version:
                raise Changed(own_name)
        finally:
            os.close(file)
        fields = f'{name},{_fields(found)},"size":{size}'
        if found.st_nlink > 1:
            fields += f',"link":{self._links.setdefault(version, len(self._links))}'
        self._listing.add_line(f'{{"file":{{{fields}}}}}')
        self._files += 1

    def _skip(self, name: str, reason: str) -> None:
        self._listing.add_line(f'{{"skipped":{{{name},"reason":"{reason}"}}}}')

    def _open(self, name: bytes, flags: int = 0) -> int:
        flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        return os.open(name, flags, dir_fd=self._parents[-1]) if name else os.open(self._top, flags)

    def _note_content(self, data: bytes) -> None:
        digest, size = self._piece(data)
        self._contents.add_line(f'["{digest}",{size}]')

    def _piece(self, data: bytes) -> Piece:
        piece = hashlib.sha256(data).hexdigest(), len(data)
        self._batch.append((piece, data))
        self._batch_bytes += len(data)
        return piece

    def _take_batch(self) -> Batch:
        batch = Batch(self._batch, Totals(self._files, self._bytes))
        self._batch, self._batch_bytes = [], 0
        return batch


def _fields(found: os.stat_result) -> str:
    return f'"mode":{found.st_mode & 0o7777},"mtime":{found.st_mtime_ns // 10**9}'
