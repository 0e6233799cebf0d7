"""Which entries of a local directory travel."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import _git
from ._patterns import Excludes


class Changed(OSError):
    """An entry has changed while it was read. `filename` names it."""

    def __init__(self, path: str | bytes) -> None:
        super().__init__(0, "changed while it was read", os.fsdecode(path))


class Entry(NamedTuple):
    """`path` begins at the top, whose own is empty. A directory's entries come before its `leave`."""

    kind: Literal["enter", "leave", "file", "symlink", "special", "unreadable"]
    path: bytes
    size: int = 0


def version_of(found: os.stat_result) -> tuple[int, ...]:
    """The ctime changes even if a writer puts the old mtime back."""
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class Selection:
    def __init__(
        self,
        top: Path,
        exclude: Sequence[str],
        *,
        gitignore: bool,
        global_ignore: Sequence[str] = (),
    ) -> None:
        self._top, self._excludes = os.fsencode(top), Excludes(exclude)
        self._gitignore, self._global_ignore = gitignore, global_ignore
        self.excluded = 0
        # What git ignores in the top, and in each nested repository that `walk` has entered.
        self.ignored: dict[Path, set[str]] = {}

    def walk(self, tolerated: tuple[type[OSError], ...] = ()) -> Iterator[Entry]:
        """Goes depth first, in the order of the names' bytes.

        It raises for a directory that it or git cannot read, unless that error is `tolerated`.
        """
        unread = [(Entry("enter", b""), frozenset[bytes]())]
        while unread:
            entry, ignored = unread.pop()
            if entry.kind == "enter":
                try:
                    inside, ignored = self._list(entry.path, ignored)
                except tolerated:
                    entry = Entry("unreadable", entry.path)
                else:
                    unread.append((Entry("leave", entry.path), ignored))
                    unread += [(each, ignored) for each in reversed(inside)]
            yield entry

    def _list(self, path: bytes, ignored: frozenset[bytes]) -> tuple[list[Entry], frozenset[bytes]]:
        directory, prefix = os.path.join(self._top, path), path + b"/" if path else b""
        # The dot fails unless the directory can be entered too.
        before = version_of(os.stat(os.path.join(directory, b".")))
        with os.scandir(directory) as listing:
            found = {each.name: each for each in listing}
        if version_of(os.stat(directory)) != before:
            raise Changed(directory)
        if self._gitignore and (not path or b".git" in found):
            repository = Path(os.fsdecode(directory))
            if not path or _git.begins_repository(repository):
                names = _git.ignored_in(repository, self._global_ignore)
                self.ignored[repository] = {os.fsdecode(prefix) + name for name in names}
                ignored = frozenset(map(os.fsencode, self.ignored[repository]))
        entries = []
        for name, each in sorted(found.items()):
            own, is_directory = prefix + name, each.is_dir(follow_symlinks=False)
            if own + b"/" * is_directory in ignored or self._excludes.match(own, is_directory):
                self.excluded += 1
            elif is_directory:
                entries.append(Entry("enter", own))
            elif each.is_file(follow_symlinks=False):
                entries.append(Entry("file", own, each.stat(follow_symlinks=False).st_size))
            else:
                entries.append(Entry("symlink" if each.is_symlink() else "special", own))
        return entries, ignored


def obeys_git(source: object) -> bool:
    """Whether the worker applies git's rules to this source of a job."""
    return (
        isinstance(source, dict)
        and source.get("gitignore") is True
        and bool(source.get("path") or source.get("archive"))
        and source.get("upload") is None
    )


def add_global_rules(source: dict[str, Any]) -> None:
    """Puts the rules that only this machine's git knows into a source that the worker reads."""
    # An archive, or a path that only the worker has, lies in none of this machine's repositories.
    is_here = os.path.isdir(source.get("path") or "")
    top = Path(source["path"]).resolve() if is_here else Path("/")
    settings = _git.global_settings(top)
    if patterns := _read_patterns(settings.ignore_file):
        source["global_ignore"] = patterns + list(source.get("global_ignore") or [])
    if is_here and (settings.ignores_case or settings.has_conditions):
        exclude = list(source.get("exclude") or [])
        source["exclude"] = exclude + _ignored_by_git_alone(top, exclude, settings.ignore_file)


def _ignored_by_git_alone(top: Path, exclude: list[str], ignore_file: Path) -> list[str]:
    """A job has one global file and no `core.ignoreCase`. Where that falls short, it gets names."""
    selection = Selection(top, exclude, gitignore=True)
    # A worker may be able to read what this user cannot, and fails the job if it cannot either.
    for _ in selection.walk(tolerated=(OSError,)):
        pass
    names: list[str] = []
    for repository, ignored in selection.ignored.items():
        settings = _git.global_settings(repository)
        if settings.ignores_case or settings.ignore_file != ignore_file:
            names += sorted(ignored)
    return ["/" + _for_a_job(re.sub(r"[\\*?[ ]", r"\\\g<0>", name)) for name in names]


def _read_patterns(file: Path) -> list[str]:
    try:
        text = file.read_bytes().decode("utf-8-sig", "surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return []
    # The usual rule for macOS's folder icons has a carriage return, alone or in brackets.
    lines = re.split("\r?\n", text.replace("[\r]", "[[:cntrl:]]"))
    return [_for_a_job(line) for line in lines if line and not line.startswith("#")]


def _for_a_job(pattern: str) -> str:
    """A pattern in a job is one line of UTF-8, so a class stands for any other byte."""
    return re.sub("[\udc80-\udcff]", "[! -~]", re.sub("[\r\n]", "[[:cntrl:]]", pattern))
