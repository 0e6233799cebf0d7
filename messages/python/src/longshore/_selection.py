"""Which entries of a local directory travel."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from . import _git


class Selection:
    def __init__(self, top: Path, exclude: Sequence[str], *, gitignore: bool) -> None:
        self._top, self._gitignore = top, gitignore
        self._patterns = GitIgnoreSpec.from_lines(exclude)
        # As in the worker, `build/` must not take the branch `build/fix` out of a repository.
        self._patterns_for_git = GitIgnoreSpec.from_lines(
            pattern for pattern in exclude if ".git" in pattern.lstrip("!").split("/")
        )
        # What git ignores in the top, and in each nested repository that `walk` has entered.
        self.ignored: dict[Path, set[str]] = {}

    def walk(self, tolerated: tuple[type[OSError], ...] = ()) -> Iterator[str]:
        """Raises for a directory that it or git cannot read, unless that error is `tolerated`."""
        yield "."
        unread = [("", set[str]())]
        while unread:
            parent, ignored = unread.pop()
            directory, entries = self._top / parent, []
            with suppress(*tolerated):
                with os.scandir(directory) as found:
                    entries = sorted((e.name, e.is_dir(follow_symlinks=False)) for e in found)
                if self._gitignore and (not parent or _git.begins_repository(directory)):
                    ignored = {parent + name for name in _git.ignored_in(directory)}
                    self.ignored[directory] = ignored
            patterns = self._patterns_for_git if ".git" in parent.split("/") else self._patterns
            for name, is_directory in entries:
                spelling = f"{parent}{name}/" if is_directory else parent + name
                if spelling not in ignored and not patterns.match_file(spelling):
                    yield parent + name
                    if is_directory:
                        unread.append((spelling, ignored))


def obeys_git(source: object) -> bool:
    """Whether the worker applies git's rules to this source of a job."""
    return (
        isinstance(source, dict)
        and source.get("gitignore") is True
        and bool(source.get("path") or source.get("archive"))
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
