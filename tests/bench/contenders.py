"""The ways to get a tree into a container."""

import io
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .rig import DEST, GRANTED, PLAIN, USER, Rig, job, shell

PARALLEL = 8


@dataclass(frozen=True)
class Contender:
    name: str
    # Loads the tree into each of the containers.
    load: Callable[[Rig, list[str], Path], None]
    sets_owner: bool = False
    delivers: bool = True


def longshore(name: str, pool: str, **fields: object) -> Contender:
    """The granted pool must take `direct`, or its figure would be another transport's."""
    expected = {"transport": "direct"} if pool == GRANTED else {}

    def load(rig: Rig, containers: list[str], tree: Path) -> None:
        rig.run([job(container, tree, **fields) for container in containers], pool, **expected)

    return Contender(name, load, sets_owner=True)


def peer(name: str, *steps: Callable[[Rig, str, Path], object], delivers: bool = True) -> Contender:
    def load(rig: Rig, containers: list[str], tree: Path) -> None:
        with ThreadPoolExecutor(PARALLEL) as pool:
            list(pool.map(lambda id: [step(rig, id, tree) for step in steps], containers))

    return Contender(name, load, sets_owner=chown in steps, delivers=delivers)


def command(script: str) -> Callable[[Rig, str, Path], object]:
    """A script with the container as $1 and the tree as $2."""
    return lambda _, container, tree: shell(script, container, tree)


def archive_of(paths: list[tuple[Path, Path]], recursive: bool) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, name in paths:
            archive.add(path, str(name), recursive)
    return buffer.getvalue()


def upload_from_memory(rig: Rig, container: str, tree: Path) -> None:
    rig.engine.api.put_archive(container, "/", archive_of([(tree, Path(DEST))], True))


def upload_each_file(rig: Rig, container: str, tree: Path) -> None:
    for file in filter(Path.is_file, tree.rglob("*")):
        name = DEST / file.relative_to(tree)
        rig.engine.api.put_archive(container, "/", archive_of([(file, name)], False))


copy = command(f'docker cp -q "$2" "$1:{DEST}"')
chown = command(f'docker exec -u 0 "$1" chown -R {USER}:{USER} {DEST}')
PACK = f'tar -b 512 --transform "s,^[.],.{DEST},S" -C "$2" -c . | docker exec -i -u 0 "$1"'

# It writes beside the tree. The entries of the second level are shared among four commands.
PARALLEL_COPY = """mkdir "$2.copy"; cd "$2"
    find . -maxdepth 1 -mindepth 1 -type d -printf "$2.copy/%p\\0" | xargs -0 mkdir
    find . -maxdepth 2 -mindepth 1 \\( ! -type d -o -path './*/*' \\) -print0 |
        xargs -0 -P 4 -n 16 cp -a --parents -t "$2.copy" """

DIRECT = longshore("longshore, direct", GRANTED)
WITHOUT_GRANT = longshore("longshore, without the grant", PLAIN)
ARCHIVE = longshore("longshore, transport archive", PLAIN, transport="archive")
HOST_COPY = peer("on the host: cp -a", command('cp -a "$2" "$2.copy"'), delivers=False)
HOST_PARALLEL_COPY = peer("on the host: cp -a, in parallel", command(PARALLEL_COPY), delivers=False)
DOCKER_CP = peer("docker cp", copy)
IN_MEMORY = peer("docker-py in memory, chown -R", upload_from_memory, chown)
BARE_UPLOAD = peer("one bare upload", upload_from_memory)
PER_FILE = peer("one upload per file", upload_each_file)
PIPE = peer("tar | docker exec tar", command(f"{PACK} tar -b 512 -x -C /"))
