"""What a child sees of the sandbox that its snapshot was taken of."""

import asyncio
import json
import os
import random
import shlex
from contextlib import AsyncExitStack

import pytest
from rig import IMAGE, sh, write_files

import longshore

# The root, an overlay, an anonymous volume, and another inside the overlay.
TOPS = ["/home", "/work", "/data", "/work/deps"]
NAMES = ["a", "b", "c", "é ü", "-x", "l" * 120]
# Podman rounds the mtimes of what it copies into a volume.
TIMED = "/home" if os.getenv("LONGSHORE_TEST_ENGINE") == "podman" else "/home /work /data"
LISTING = rf"""
    find /home /work /data /bin /etc/group /var -print0 | sort -z >/dev/shm/all
    xargs -0 stat -c '%n|%F|%a|%u:%g|%t,%T|%N' </dev/shm/all
    find {TIMED} ! -type d -print0 | sort -z | xargs -0 -r stat -c '%n|%s|%y'
    find /home /work /data -type f -print0 | sort -z | xargs -0 -r md5sum
"""
LINKS = "find /home /work /data -type f -links +1 -exec stat -c '%d.%i %n' {} +"


@pytest.fixture
def pool_with_volumes(new_pool, tmp_path):
    profile = {"Volumes": {"/data": {}, "/work/deps": {}}, "HostConfig": {"NetworkMode": "none"}}
    profiles = write_files(tmp_path / "profiles", {"default.json": json.dumps(profile)})
    return new_pool().start_worker("--profiles", profiles)


async def output(box, script):
    result = await box.exec(["sh"], input=script, user=0)
    assert result.exit_code == 0, result.stderr
    return result.stdout_bytes.decode(errors="surrogateescape")


async def state(box):
    names_by_inode = {}
    for line in (await output(box, LINKS)).splitlines():
        inode, _, name = line.partition(" ")
        names_by_inode.setdefault(inode, []).append(name)
    links = sorted(sorted(names) for names in names_by_inode.values() if len(names) > 1)
    return (await output(box, LISTING)).splitlines(), links


def changes(rng, count):
    """Many of them fail, which is as good as any other outcome."""

    def path(top):
        return shlex.quote(
            "/".join([top, *rng.choices(NAMES, [6, 6, 3, 1, 1, 1], k=rng.randint(1, 3))])
        )

    lines = []
    for top in rng.choices(TOPS, k=count):
        one, other, word = path(top), path(top), f"{rng.randrange(10_000):04}"
        choices = [
            f"mkdir -p {one}",
            f"mkdir -p $(dirname {one}); echo {word} >{one}",
            f"[ -f {one} ] && echo {word} >>{one}",
            f"rm -rf {one}",
            f"rm -rf {one}; mkdir {one}",
            f"rm -rf {one}; echo {word} >{one}",
            f"mv -T {one} {other}",
            f"mv {one} {top}/swap; mv {other} {one}; mv {top}/swap {other}",
            f"[ -f {one} ] && cp -p {one} /tmp/was && echo {word} >{one} && touch -r /tmp/was {one}",
            f"ln {one} {other}",
            f"ln -s ../../../../{word} {top}/link-{word}",
            f"chmod {rng.choice(['0', '600', '755', '4711', '2775', '1777'])} {rng.choice([one, one, top])}",
            f"chown -h {word}:{rng.randrange(60_000)} {rng.choice([one, one, top])}",
            f"touch -c -d @{rng.randrange(2**31)} {one}",
            f"mkfifo {top}/fifo-{word}",
            f"echo {word} >{top}/$(printf 'odd\\377{word}')",
            f"rm /bin/{rng.choice(['vi', 'wget', 'top', 'nc'])}",
        ]
        lines.append(rng.choice(choices))
    return "exec 2>/dev/null\n" + "\n".join(lines) + "\ntrue"


def first_job(pool):
    # Their sizes and mtimes are the same, so only their content tells them apart.
    tree = write_files(
        pool.sources / "tree",
        {f"{x}/{y}/{z}": f"{x}{y}{z}.\n" for x in "ab" for y in "ab" for z in "abc"},
    )
    for file in tree.rglob("*"):
        os.utime(file, (1e9, 1e9))
    sources = [longshore.from_path(tree, dest) for dest in ("/home", "/data")]
    sources.append(longshore.from_path(tree, "/work", method="overlay"))
    return longshore.Job(create=longshore.Create(image=IMAGE, idle=True), sources=sources)


@pytest.mark.parametrize(
    ("seed", "generations"),
    [
        (1, 4),
        pytest.param(2, 36, marks=pytest.mark.slow),
        pytest.param(3, 8, marks=pytest.mark.slow),
    ],
)
async def test_a_child_has_every_random_change_and_none_that_came_later(
    pool_with_volumes, seed, generations
):
    pool, rng = pool_with_volumes, random.Random(seed)
    async with pool.connect() as client, AsyncExitStack() as stack:
        box = await stack.enter_async_context(client.sandbox(first_job(pool)))
        taken = []
        for _ in range(generations):
            await output(box, changes(rng, 120))
            expected, snapshot = await state(box), await box.snapshot()
            assert await state(box) == expected
            await output(box, changes(rng, 30))
            await stack.aclose()
            box = await stack.enter_async_context(client.sandbox(snapshot))
            assert await state(box) == expected, f"generation {len(taken)}"
            taken.append((snapshot, expected))
        await stack.aclose()

        # Neither the children's changes nor the removal of its ancestors has touched one.
        await client.remove_snapshot(taken[0][0].id)
        async with client.sandbox(taken[1][0]) as box:
            assert await state(box) == taken[1][1]


async def test_it_is_of_one_moment_and_a_command_goes_on_through_it(pool_with_volumes):
    counting = "n=0; until [ -e /stop ]; do n=$((n+1)); for top in /home /work /data; do echo $n >>$top/count; done; done; echo $n"
    async with (
        pool_with_volumes.connect() as client,
        client.sandbox(first_job(pool_with_volumes)) as box,
    ):
        command = asyncio.create_task(box.exec(sh(counting)))
        await output(box, "until [ -e /data/count ]; do sleep 0.01; done")
        snapshot = await box.snapshot()
        await box.write("/stop", "")
        total = int((await command).stdout)
        async with client.sandbox(snapshot) as child:
            counts = await output(
                child, "for top in /home /work /data; do tail -n1 $top/count; done"
            )
    first, second, third = map(int, counts.split())
    assert total >= first >= second >= third >= first - 1
    assert snapshot.left_out == ["processes"]


async def test_a_child_can_have_sources_and_a_set_up_of_its_own(pool_with_volumes):
    pool = pool_with_volumes
    tree = write_files(pool.sources / "more", {"new": "new"})
    async with pool.connect() as client:
        parent = first_job(pool)
        parent.sources.append(longshore.from_path(tree, "/second", method="overlay"))
        parent.setup = [longshore.SetupCommand(command=sh("chown 7:8 /second; touch /second/old"))]
        job = longshore.Job(
            create=longshore.Create(snapshot=(await client.prepare(parent)).id),
            sources=[
                longshore.from_path(tree, "/work", method="overlay"),
                longshore.from_path(tree, "/third", method="overlay"),
                longshore.from_path(tree, "/second/copy"),
            ],
            setup=[longshore.SetupCommand(command=["touch", "/third/made"])],
        )
        async with client.sandbox(await client.prepare(job)) as box:
            found = await output(
                box, "stat -c %u:%g /second; find /work /second /third -type f | sort"
            )
    assert found.split() == [
        "7:8",
        "/second/copy/new",
        "/second/new",
        "/second/old",
        "/third/made",
        "/third/new",
        "/work/new",
    ]
