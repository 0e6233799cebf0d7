"""`prepare` runs a job once, and again only if something has changed."""

import asyncio
import json

import pytest
from rig import IMAGE, creating, until, write_files

import longshore

GATED = "touch /begun; until [ -e /go ]; do sleep 0.05; done"


async def preparer_of(pool):
    def running():
        return [name for name in pool.containers() if pool.has_file(name, "/begun")]

    [name] = await until("the set-up", running)
    return name


async def until_waiting(pool, count):
    def waiting():
        jobs = json.loads(pool.longshore("status", "--json"))["waiting"]
        return [job["waiting_for"] for job in jobs] == ["preparation"] * count

    await until("the others to wait", waiting)


async def test_many_callers_share_one_run_and_hold_neither_a_slot_nor_a_place(new_pool):
    pool = new_pool().start_worker("--concurrency", "2", "--max-sandboxes", "2")
    job = creating(GATED + '; exit "$(cat /go)"', id="one", container="name")
    async with pool.connect() as client:
        for exit_code in (3, 0):
            callers = asyncio.gather(
                *(client.prepare(job) for _ in range(6)), return_exceptions=True
            )
            name = await preparer_of(pool)
            await until_waiting(pool, 5)
            async with client.sandbox(IMAGE):
                pool.sh(name, f"echo {exit_code} >/tmp/go; mv /tmp/go /go")
                results = await callers
            if exit_code:
                assert [(it.code, it.verdict.setup[0].exit_code) for it in results] == [
                    ("setup_failed", 3)
                ] * 6
        assert len({it.id for it in results}) == 1
        assert sorted(it.cached for it in results) == [False] + [True] * 5
        async with client.sandbox(IMAGE), client.sandbox(IMAGE):
            assert (await client.prepare(job)).id == results[0].id


@pytest.mark.broker
async def test_a_waiting_caller_takes_over_from_one_that_is_cancelled(pool, client):
    first = asyncio.create_task(client.prepare(creating(GATED)))
    name = await preparer_of(pool)
    second = asyncio.create_task(client.prepare(creating(GATED)))
    await until_waiting(pool, 1)
    first.cancel()
    await until("the first to go", lambda: name not in pool.containers())
    pool.sh(await preparer_of(pool), "touch /go")
    assert not (await second).cached


@pytest.mark.both
async def test_whatever_could_change_the_content_gives_a_new_snapshot(pool, tmp_path):
    profile = pool.directory / "profiles/default.json"
    if pool.pool != "local":
        write_files(profile.parent, {profile.name: "{}"})
        pool.stop_workers()
        pool.start_worker("--profiles", profile.parent)
    tree, image = write_files(tmp_path / "tree", {"a": "1"}), f"{IMAGE}:{pool.name}"
    job = creating("true", sources=[longshore.from_local(tree, "/work")])
    job.create = longshore.Create(image=image, idle=True, env={"A": "1"})
    changes = [
        lambda: pool.docker("tag", IMAGE, image),
        lambda: write_files(tree, {"a": "2"}),
        lambda: pool.docker("tag", "longshore-test/gnu", image),
        lambda: job.setup[0].command.append("more"),
        lambda: job.create.env.update(A="2"),
        lambda: profile.write_text(json.dumps(json.loads(profile.read_text()) | {"Env": ["B=1"]})),
    ]
    async with pool.connect() as client:
        for number, change in enumerate(changes):
            change()
            snapshot = await client.prepare(job)
            assert not snapshot.cached, number
            job.metadata = job.create.labels = {"run": str(number)}
            assert (await client.prepare(job)).id == snapshot.id, number
    pool.docker("rmi", image)


async def test_all_clients_take_one_preparation_to_the_same_pool(new_pool):
    pools = [new_pool().start_worker() for _ in range(2)]

    async def prepare():
        async with longshore.connect(pools[0].url, [pool.name for pool in pools]) as client:
            return (await client.prepare(creating("true"))).id

    assert len(set(await asyncio.gather(*(prepare() for _ in range(5))))) == 1
