"""Keeps what `pack` has read, for a job that turns out not to have room for it."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

import zstandard

from ._attachment import Attachment
from ._cutting import Part

MEMORY_BYTES = 1 << 20


class Packed(Attachment):
    """It is no field of its source, so a pickled copy is empty, and has no `path`."""

    def __init__(self, path: str | None = None, parts: Iterable[Part] = ()) -> None:
        self.path = path
        self._extents: list[tuple[int, int]] = []
        if path is not None:
            self._lock = threading.Lock()
            self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for part in parts:
                start, data = self._file.tell(), zstandard.compress(pickle.dumps(part), 1)
                self._extents.append((start, self._file.write(data)))

    def parts(self) -> Iterator[Part]:
        for start, length in self._extents:
            with self._lock:
                self._file.seek(start)
                data = self._file.read(length)
            yield pickle.loads(zstandard.decompress(data))
