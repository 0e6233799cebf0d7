"""Asks this machine's git what it ignores. The command line and the worker follow the same rules."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# A hook has these set for its own repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_LIST_IGNORED = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")


class GlobalSettings(NamedTuple):
    """What git has in a directory, beside the config of the repository itself."""

    ignore_file: Path
    ignores_case: bool
    has_conditions: bool


def global_settings(directory: Path) -> GlobalSettings:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    files = _global_values(directory, "--path", "--get-all", "core.excludesFile") or [str(default)]
    flags = _global_values(directory, "--bool", "--get-all", "core.ignoreCase")
    conditions = _global_values(directory, "--name-only", "--get-regexp", r"^includeif\.")
    file = (_work_tree(directory) or directory) / (files[-1] or os.devnull)
    return GlobalSettings(file, flags[-1:] == ["true"], bool(conditions))


def begins_repository(directory: Path) -> bool:
    return (directory / ".git").is_file() or (directory / ".git/HEAD").exists()


def ignored_in(directory: Path, global_ignore: Sequence[str] = ()) -> set[str]:
    """Gives names relative to `directory`, where those of directories end in a slash.

    Git does not look into nested repositories, so each of them needs a call of its own.
    """
    work_tree = _work_tree(directory)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as patterns:
        print(*global_ignore, sep="\n", file=patterns, flush=True)
        listing = ("ls-files", f"--exclude-from={patterns.name}", *_LIST_IGNORED)
        if work_tree is None:
            names = _ignored_without_rules_above(directory, listing, tracked=[])
        elif work_tree != directory and _git(directory, "check-ignore", "--no-index", "."):
            # Whoever sends an ignored directory wants its content.
            tracked = _git(directory, "ls-files", "-z")
            names = _ignored_without_rules_above(directory, listing, tracked)
        else:
            names = _git(directory, *listing)
    # Git also lists a directory that merely holds nothing else than ignored entries.
    return set(names) - {"./", *(f"{os.path.dirname(name.rstrip('/'))}/" for name in names)}


def _work_tree(directory: Path) -> Path | None:
    return next(filter(begins_repository, [directory, *directory.parents]), None)


def _ignored_without_rules_above(
    directory: Path, listing: Sequence[str], tracked: list[str]
) -> list[str]:
    """Asks a stand-in repository, whose work tree begins at `directory`."""
    own = _git(directory, "config", "-z", "--show-scope", "--bool", "core.ignoreCase")
    settings = ["-c", f"core.excludesFile={global_settings(directory).ignore_file}"]
    settings += ["-c", f"core.ignoreCase={own == ['local', 'true']}"]
    with tempfile.TemporaryDirectory() as scratch:
        _git(Path(scratch), "init", "--quiet", "--bare", "--template=", "--object-format=sha1")
        places = (f"--git-dir={scratch}", "--work-tree=.")
        entries = "".join(f"100644 {_EMPTY_BLOB}\t{name}\0" for name in tracked)
        _git(directory, *places, "update-index", "-z", "--index-info", stdin=entries)
        return _git(directory, *places, *settings, *listing)


def _global_values(directory: Path, *query: str) -> list[str]:
    try:
        words = _git(directory, "config", "-z", "--show-scope", *query)
    except FileNotFoundError:
        # Without git, nothing is set.
        return []
    entries = zip(words[::2], words[1::2], strict=True)
    return [value for scope, value in entries if scope not in ("local", "worktree")]


def _git(directory: Path, *arguments: str, stdin: str = "") -> list[str]:
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    # The monitor is a program that the tree's own config may name.
    done = subprocess.run(
        ["git", "-C", directory, "-c", "core.fsmonitor=", *arguments],
        env=env | {"LC_ALL": "C"},
        input=os.fsencode(stdin),
        capture_output=True,
        check=False,
    )
    # 1 means that nothing was found. Git only warns of a rule that it cannot read, but that rule
    # may be all that keeps a secret here.
    if done.returncode not in (0, 1) or b"unable to access" in done.stderr:
        reason = done.stderr.decode(errors="replace").strip()
        raise OSError(
            f"cannot tell what git ignores in {str(directory)!r}, since git says {reason!r}. "
            "Repair that, or use exclude=[...] in place of gitignore=True"
        )
    return os.fsdecode(done.stdout).removesuffix("\0").split("\0") if done.stdout else []
