"""Writes what a guest prints of a tree. Nothing that it says is trusted.

Every entry is made from its parent's descriptor, and no symlink is followed. In a directory that was
there before, an entry has a temporary name until it is whole. docs/calls.md has the format.
"""

import errno
import os
import stat
import struct
import threading
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ._errors import CommandLost, FileTooLarge
from ._patterns import Excludes

HEADER = struct.Struct(">IcIqQI")
# The byte after a file that was read to its first size. Any other says that it has shrunk.
UNCHANGED, CHANGED = b"\0", b"\2"
MAX_NAME_BYTES, MAX_TARGET_BYTES = 255, 4095
# Each level takes four frames of Python's stack, which has a thousand.
MAX_DEPTH = 200
# The guest's numbers are Linux's, which differ from this system's beyond the first 34.
LINUX_ERRNOS = {36: errno.ENAMETOOLONG, 40: errno.ELOOP, 122: errno.EDQUOT}


@dataclass
class DownloadResult:
    """What has arrived. `skipped` counts the sockets, FIFOs and devices."""

    files: int = 0
    bytes: int = 0
    skipped: int = 0


class _Record(NamedTuple):
    kind: bytes
    mode: int
    mtime_ns: int
    size: int
    name: bytes


class _Parent(NamedTuple):
    descriptor: int
    is_new: bool


# These are sent more bytes whenever they yield.
Reading = Generator[None, bytes, None]


def sandbox_error(number: int, path: str) -> OSError:
    number = LINUX_ERRNOS.get(number, number) if number < 1 << 16 else errno.EIO
    return OSError(number, os.strerror(number), path)


def malformed() -> CommandLost:
    return CommandLost("the sandbox has sent something that is no whole tree")


class Writer:
    """Any thread may call it, but only one at a time does anything."""

    def __init__(
        self,
        path: str,
        local: str,
        exclude: Sequence[str],
        max_bytes: int | None,
        max_files: int,
        allow_changes: bool,
    ) -> None:
        self._sound_endings = (UNCHANGED, CHANGED) if allow_changes else (UNCHANGED,)
        self._path, self._local, self._excludes = path, local, Excludes(exclude)
        self._max_bytes, self._max_files, self._entries = max_bytes, max_files, 0
        self._data, self._at = b"", 0
        self._lock, self._reading = threading.Lock(), self._top()
        next(self._reading)
        self.result, self.is_done = DownloadResult(), False

    def write(self, data: bytes) -> None:
        with self._lock, suppress(StopIteration):
            self._reading.send(data)

    def close(self) -> None:
        """Removes what is half made."""
        with self._lock:
            self._reading.close()

    def _top(self) -> Reading:
        record = yield from self._record()
        local = Path(self._local).absolute()
        is_directory = local.is_dir() and not local.is_symlink()
        if record.kind == b"d" and local.is_symlink():
            reason = "A download follows no symlink, so name the directory that this one leads to"
            raise OSError(errno.ELOOP, reason, self._local)
        if record.kind == b"d" and not is_directory and local.exists():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self._local)
        if record.kind == b"f" and (is_directory or self._local.endswith("/")):
            local /= Path(self._path).name
        if record.kind in b"sl":
            raise OSError(errno.ENODEV, "Neither a directory nor a regular file", self._path)
        if record.kind in b"eE":
            raise sandbox_error(record.mode, self._path)
        is_inside = record.kind == b"d" and is_directory
        above, name = (local, ".") if is_inside else (local.parent, local.name)
        above.mkdir(parents=True, exist_ok=True)
        parent = _Parent(os.open(above, os.O_RDONLY | os.O_DIRECTORY), is_new=False)
        try:
            yield from self._entry(record._replace(name=os.fsencode(name)), b"", parent)
        finally:
            os.close(parent.descriptor)
        self.is_done = True

    def _entry(self, record: _Record, path: bytes, parent: _Parent | None) -> Reading:
        """Without a `parent`, the entry is only read. `path` begins at the top."""
        kind = record.kind
        if kind in b"eE":
            if parent:
                raise sandbox_error(record.mode, _join(self._path, path))
            return
        try:
            if kind == b"f":
                yield from self._file(record, path, parent)
            elif kind == b"d":
                yield from self._directory(record, path, parent)
            elif kind == b"l" and record.size <= MAX_TARGET_BYTES:
                yield from self._symlink(record, parent)
            elif kind == b"s":
                self.result.skipped += parent is not None
            else:
                raise malformed()
        except OSError as error:
            # Python names only the last part, and as bytes.
            if not isinstance(error.filename, str):
                error.filename = _join(self._local, path)
            raise

    def _file(self, record: _Record, path: bytes, parent: _Parent | None) -> Reading:
        if not parent:
            yield from self._copy(record.size + 1, None)
            return
        self.result.files += 1
        self.result.bytes += record.size
        if self._max_bytes is not None and self.result.bytes > self._max_bytes:
            raise FileTooLarge(f"{self._path} has over {self._max_bytes:,} bytes; raise max_bytes")
        with _making(parent, record.name) as name:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            file = os.open(name, flags, 0o600, dir_fd=parent.descriptor)
            try:
                yield from self._copy(record.size, file)
                if (yield from self._take(1)) not in self._sound_endings:
                    reason = "It changed while it was read; stop what writes to it, or exclude it"
                    raise OSError(errno.EBUSY, reason, _join(self._path, path))
                os.fchmod(file, record.mode & 0o1777)
                os.utime(file, ns=(record.mtime_ns, record.mtime_ns))
            finally:
                os.close(file)

    def _symlink(self, record: _Record, parent: _Parent | None) -> Reading:
        target = yield from self._take(record.size)
        if b"\0" in target:
            raise malformed()
        if parent:
            with _making(parent, record.name) as name:
                os.symlink(target, name, dir_fd=parent.descriptor)
                times = (record.mtime_ns, record.mtime_ns)
                os.utime(name, ns=times, dir_fd=parent.descriptor, follow_symlinks=False)

    def _directory(self, record: _Record, path: bytes, parent: _Parent | None) -> Reading:
        if not parent:
            yield from self._content(path, None)
        elif not parent.is_new and _reopens(parent.descriptor, record.name, is_top=not path):
            yield from self._fill(record, path, parent, is_new=False)
        else:
            with _making(parent, record.name) as name:
                os.mkdir(name, 0o700, dir_fd=parent.descriptor)
                yield from self._fill(record._replace(name=name), path, parent, is_new=True)

    def _fill(self, record: _Record, path: bytes, parent: _Parent, is_new: bool) -> Reading:
        directory = _open_directory(parent.descriptor, record.name)
        try:
            yield from self._content(path, _Parent(directory, is_new))
            with suppress(*(() if is_new else (PermissionError,))):
                # The caller's own directory keeps its mode.
                if is_new or path:
                    os.fchmod(directory, record.mode & 0o1777)
                os.utime(directory, ns=(record.mtime_ns, record.mtime_ns))
        finally:
            os.close(directory)

    def _content(self, above: bytes, directory: _Parent | None) -> Reading:
        prefix = above + b"/" if above else b""
        while (record := (yield from self._record())).kind != b"u":
            name, path = record.name, prefix + record.name
            if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
                raise malformed()
            self._entries += 1
            if self._entries > self._max_files:
                raise FileTooLarge(
                    f"{self._path} has over {self._max_files:,} entries; raise max_files"
                )
            if record.kind == b"d" and path.count(b"/") >= MAX_DEPTH:
                raise sandbox_error(36, _join(self._path, path))
            is_wanted = directory and not self._excludes.match(path, record.kind in b"dE")
            yield from self._entry(record, path, directory if is_wanted else None)

    def _record(self) -> Generator[None, bytes, _Record]:
        _, kind, mode, mtime_ns, size, length = HEADER.unpack((yield from self._take(HEADER.size)))
        if length > MAX_NAME_BYTES:
            raise malformed()
        return _Record(kind, mode, mtime_ns, size, (yield from self._take(length)))

    def _take(self, count: int) -> Generator[None, bytes, bytes]:
        while len(self._data) - self._at < count:
            self._data, self._at = self._data[self._at :] + (yield), 0
        self._at += count
        return self._data[self._at - count : self._at]

    def _copy(self, size: int, file: int | None) -> Reading:
        while size:
            if self._at == len(self._data):
                self._data, self._at = (yield), 0
            piece = memoryview(self._data)[self._at : self._at + size]
            count = len(piece) if file is None else os.write(file, piece)
            self._at, size = self._at + count, size - count


def _join(top: str, path: bytes) -> str:
    return os.path.join(top, os.fsdecode(path)) if path else top


def _open_directory(parent: int, name: bytes) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _reopens(parent: int, name: bytes, is_top: bool) -> bool:
    """Says whether there is such a directory. An earlier download may have closed it."""
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISDIR(mode) and not is_top and mode & 0o700 != 0o700:
        os.chmod(name, stat.S_IMODE(mode) | 0o700, dir_fd=parent)
    return stat.S_ISDIR(mode)


@contextmanager
def _making(parent: _Parent, name: bytes) -> Iterator[bytes]:
    """Gives the name to make. That then replaces anything but a directory that has content."""
    if parent.is_new:
        yield name
        return
    at, partial = parent.descriptor, f".longshore-{uuid.uuid4().hex}.part".encode()
    try:
        yield partial
        try:
            os.rename(partial, name, src_dir_fd=at, dst_dir_fd=at)
        except (NotADirectoryError, IsADirectoryError) as error:
            (os.rmdir if error.errno == errno.EISDIR else os.unlink)(name, dir_fd=at)
            os.rename(partial, name, src_dir_fd=at, dst_dir_fd=at)
    except BaseException:
        with suppress(OSError):
            _remove(at, partial)
        raise


def _remove(parent: int, name: bytes) -> None:
    """Unlike `shutil.rmtree`, this also removes directories that their owner may not write."""
    if not _reopens(parent, name, is_top=False):
        return os.unlink(name, dir_fd=parent)
    directory = _open_directory(parent, name)
    try:
        for each in os.listdir(directory):
            _remove(directory, os.fsencode(each))
    finally:
        os.close(directory)
    return os.rmdir(name, dir_fd=parent)
