"""A workspace as the tar that the framework's snapshots hold."""

import asyncio
import io
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, cast

import longshore

from .._holding import Held


async def pack(held: Held, root: str, skipped: Iterable[Path]) -> io.IOBase:
    """A download has no hard links and no special files, which other backends would refuse."""
    exclude = ["/" + re.sub(r"[\\*?[ ]", r"\\\g<0>", path.as_posix()) for path in skipped]
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "workspace")
        await held.box.download(root, copy, exclude=exclude, allow_changes=True)
        return cast(io.IOBase, await asyncio.to_thread(_tar, copy))


def _tar(directory: Path) -> IO[bytes]:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    file = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(directory, ".", filter=without_owner)
    file.seek(0)
    return file


async def unpack(held: Held, root: str, data: io.IOBase) -> None:
    """The worker checks the archive as it does any other, and keeps its symlinks as they are."""
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        await asyncio.to_thread(shutil.copyfileobj, data, file)
        file.flush()
        source = longshore.from_archive(file.name, root, local=True)
        job = longshore.Job(container=held.box.container.id, sources=[source], on_failure="keep")
        await held.client.run(job, pool=held.box.pool)
