"""Seeded random trees and patterns, and what a tree holds."""

import os
import random
import stat

from rig import run

NAMES = [b"a", b"b", b"ab", b"a.log", b"build", b"B", b"a b", b"[a]", b"%41", b"\xe4", b"\xc3\xa9"]
WORDS = ["a", "b", "build", "*", "**", "*.log", "a*", "?", "??", "[a-b]", "[!a]*", "\\[a]", "a b"]
WORDS += ["[[:upper:]]", "a**", "[]a]", "[", "é", "[b-a]", "a\\", "%41 ", "*[^[:alpha:]]*"]


def seeds(count):
    first = int(os.environ.get("LONGSHORE_TEST_SEED", "1"))
    return range(first, first + count)


def patterns(chance):
    def one():
        path = "/".join(chance.choices(WORDS, k=chance.choice([1, 1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/"]) + path + chance.choice(["", "", "/"])

    return [one() for _ in range(chance.randrange(5))]


def plant(top, seed):
    """It has every kind of entry, sizes around those of a piece, and perhaps a repository."""
    chance, directories, files = random.Random(seed), [os.fsencode(top)], []
    top.mkdir(parents=True)
    for _ in range(chance.randrange(60, 140)):
        path, kind = os.path.join(chance.choice(directories), chance.choice(NAMES)), chance.random()
        if os.path.lexists(path):
            continue
        if kind < 0.25 or len(directories) < 4:
            os.mkdir(path, 0o700 | chance.randrange(0o100))
            directories.append(path)
        elif kind < 0.35:
            os.symlink(chance.choice([b"/etc", b"../..", *NAMES]), path)
        elif kind < 0.38:
            os.mkfifo(path)
        elif kind < 0.45 and files:
            os.link(chance.choice(files), path)
        else:
            with open(path, "wb") as file:
                size = chance.choice([0, 1, 900, 900, 30_000, 65_535, 65_536, 524_288, 600_000])
                file.write(chance.randbytes(size))
            os.chmod(path, 0o400 | chance.randrange(0o10000))
            os.utime(path, (0, chance.randrange(1 << 32)))
            files.append(path)
    if seed % 2:
        run("git", "init", "-q", "--template=", top)
        for directory in chance.sample(directories, 2):
            with open(os.path.join(directory, b".gitignore"), "w") as file:
                print(*patterns(chance), sep="\n", file=file)
    return top


def listing(top):
    """All that a download keeps of each entry."""
    found = {}
    for directory, directories, files in os.walk(top):
        for path in (os.path.join(directory, name) for name in directories + files):
            entry, content = os.lstat(path), None
            if stat.S_ISLNK(entry.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(entry.st_mode):
                with open(path, "rb") as file:
                    content = hash(file.read())
            elif not stat.S_ISDIR(entry.st_mode):
                continue
            mode = entry.st_mode & ~0o6000
            found[os.path.relpath(path, top)] = (mode, int(entry.st_mtime), content)
    return found
