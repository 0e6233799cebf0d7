"""A function for each origin that a source can have."""

import os
from base64 import b64encode
from pathlib import Path
from typing import TypedDict, Unpack

from ._jobs import (
    ArchiveOrigin,
    FileOrigin,
    GitOrigin,
    Method,
    Source,
    Symlinks,
    Unreadable,
    Upload,
)


class TreeOptions(TypedDict, total=False):
    """The fields of a `Source` that apply to a tree from any origin."""

    method: Method
    exclude: list[str]
    symlinks: Symlinks
    replace: bool


def from_git(
    url: str | os.PathLike[str],
    dest: str,
    *,
    ref: str | None = None,
    depth: int | None = None,
    git_dir: bool | None = None,
    submodules: bool | None = None,
    lfs: bool | None = None,
    **options: Unpack[TreeOptions],
) -> Source:
    """A checkout of `ref`, from a URL or from a repository's path on the worker's host."""
    if options.keys() & {"branch", "tag", "commit"}:
        raise TypeError("from_git() takes a branch, a tag or a commit as ref=")
    origin = GitOrigin(
        url=os.fspath(url), ref=ref, depth=depth, git_dir=git_dir, submodules=submodules, lfs=lfs
    )
    return Source(git=origin, dest=dest, **options)


def from_path(
    path: str | os.PathLike[str],
    dest: str,
    *,
    gitignore: bool | None = None,
    unreadable: Unreadable | None = None,
    into_directory: bool | None = None,
    writable: bool | None = None,
    **options: Unpack[TreeOptions],
) -> Source:
    """A directory or a file on the worker's host. For one on this machine, use `from_local`."""
    return Source(
        path=os.fspath(path),
        dest=dest,
        gitignore=gitignore,
        unreadable=unreadable,
        into_directory=into_directory,
        writable=writable,
        **options,
    )


def from_local(
    path: str | os.PathLike[str],
    dest: str,
    *,
    gitignore: bool | None = None,
    unreadable: Unreadable | None = None,
    into_directory: bool | None = None,
    **options: Unpack[TreeOptions],
) -> Source:
    """A directory or a file on this machine, of any size. It is read when its job runs."""
    if options.get("method") == "mount":
        raise ValueError("from_local() gives a copy or an overlay; for a mount, use from_path()")
    return Source(
        path=str(Path(path).absolute()),
        upload=Upload(),
        dest=dest,
        gitignore=gitignore,
        unreadable=unreadable,
        into_directory=into_directory,
        **options,
    )


def from_archive(
    archive: str | os.PathLike[str] | bytes,
    dest: str,
    *,
    sha256: str | None = None,
    strip_components: int | None = None,
    local: bool = False,
    **options: Unpack[TreeOptions],
) -> Source:
    """What a tar or a zip holds. Give its URL, its bytes, or its path.

    A path is on the worker's host, or with `local` on this machine.
    """
    origin = ArchiveOrigin(sha256=sha256, strip_components=strip_components)
    if local and not isinstance(archive, bytes):
        origin.path = str(Path(archive).absolute())
        return Source(archive=origin, upload=Upload(), dest=dest, **options)
    if isinstance(archive, bytes):
        origin.base64 = b64encode(archive).decode()
    elif isinstance(archive, str) and "://" in archive:
        origin.url = archive
    else:
        origin.path = os.fspath(archive)
    return Source(archive=origin, dest=dest, **options)


def from_content(content: str | bytes, dest: str, *, mode: str | None = None) -> Source:
    """The file `dest`, whose content travels in the job. `mode` is octal, such as `"755"`."""
    if isinstance(content, bytes):
        return Source(file=FileOrigin(base64=b64encode(content).decode(), mode=mode), dest=dest)
    return Source(file=FileOrigin(text=content, mode=mode), dest=dest)


def from_url(url: str, dest: str, *, sha256: str | None = None, mode: str | None = None) -> Source:
    """The file `dest`, which the worker downloads and does not unpack."""
    return Source(file=FileOrigin(url=url, sha256=sha256, mode=mode), dest=dest)
