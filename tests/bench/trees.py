"""The trees to import, and the check that one has arrived."""

import os
from functools import cache
from pathlib import Path

from .rig import DEST, shell

LINUX_ARCHIVE = "/usr/src/linux-source-6.1.tar.xz"

# Run by the same busybox on the host and in the container.
SIZES = "find . ! -type d -exec stat -c '%s %a %Y %n' {} + | sort | md5sum"
CONTENT = "find . -type f -exec md5sum {} + | sort | md5sum"
# Two checkouts of one commit differ in their times, and inside `.git`.
CHECKOUT = "find . -name .git -prune -o ! -type d -exec stat -c '%s %a %n' {} + | sort | md5sum"
STRANGERS = "find . \\( ! -user 1000 -o ! -group 1000 \\) | head -n 1"


def linux(scratch: Path) -> Path:
    tree = scratch / "linux-source-6.1"
    if not tree.exists():
        shell('tar -C "$1" -xf "$2"', scratch, LINUX_ARCHIVE)
    return tree


def generated(scratch: Path, files: int, size: int) -> Path:
    """Random files of one size, a hundred to a directory."""
    tree = scratch / f"generated-{files}-{size}"
    for index in range(0 if tree.exists() else files):
        directory = tree / str(index // 10_000) / str(index // 100)
        directory.mkdir(parents=True, exist_ok=True)
        with open(directory / str(index), "wb") as file:
            file.writelines(
                os.urandom(min(1 << 20, size - offset)) for offset in range(0, size, 1 << 20)
            )
    return tree


def commit(tree: Path, bare: Path) -> None:
    """Makes a packed, bare repository with the tree as its one commit."""
    if not bare.exists():
        script = """git init -q --bare "$2"; export GIT_DIR=$2; cd "$1"
            git --work-tree . -c core.bigFileThreshold=1 add -f .
            git --work-tree . -c user.name=bench -c user.email=bench@example.invalid commit -qm tree"""
        shell(script, tree, bare)


@cache
def on_host(tree: Path, check: str) -> str:
    return shell('cd "$1"; busybox sh -c "$2"', tree, check)


def verify(container: str, tree: Path, content: bool, owner: bool, empty: bool = False) -> None:
    checks = [SIZES, *([CONTENT] if content else [])]
    expected = "".join(on_host(tree, check) for check in checks)
    script = "; ".join([f"cd {DEST}", *checks, *([STRANGERS] if owner else [])])
    script += f"; rm -r {DEST}" if empty else ""
    found = shell('docker exec -u 0 "$1" sh -c "$2"', container, script)
    assert found == expected, f"{tree.name} did not arrive whole: {found!r}"


def verify_checkout(container: str, clone: Path) -> None:
    found = shell('docker exec -u 0 "$1" sh -c "$2"', container, f"cd {DEST}; {CHECKOUT}")
    assert found == on_host(clone, CHECKOUT), f"the checkout did not arrive whole: {found!r}"


def warm(tree: Path) -> None:
    shell('tar -C "$1" -c . | cat > /dev/null; sync', tree)


def chill(tree: Path) -> None:
    """Drops this tree's content from the page cache, and leaves the rest of the machine alone."""
    shell("sync")
    for directory, _, names in os.walk(tree):
        for path in (Path(directory, name) for name in names):
            if not path.is_symlink():
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
