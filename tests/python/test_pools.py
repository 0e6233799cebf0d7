"""One client, several pools."""

import asyncio
import json
from collections import Counter

import pytest
from rig import creating, service, until

import longshore


def connect(*pools):
    return longshore.connect(pools[0].url, [pool.name for pool in pools])


async def pools_of(client, count):
    async def use():
        async with client.sandbox(creating()) as sandbox:
            return sandbox.pool

    return Counter(await asyncio.gather(*(use() for _ in range(count))))


async def test_new_jobs_avoid_a_pool_with_a_long_queue_and_one_without_workers(new_pool, tmp_path):
    busy, idle, unmanned = new_pool().start_worker("--concurrency", "1"), new_pool(), new_pool()
    jobs = [creating("sleep 1000", id=f"j{n}", container=f"{busy.name}-{n}") for n in range(12)]
    lines = (json.dumps(job.model_dump(exclude_none=True)) for job in jobs)
    (tmp_path / "jobs").write_text("\n".join(lines))
    busy.longshore("submit", "--no-wait", "--job", tmp_path / "jobs")
    idle.start_worker()
    async with connect(busy, idle, unmanned) as client:
        assert await pools_of(client, 4) == {idle.name: 4}


async def test_a_job_waits_for_whichever_pool_gets_a_worker_and_then_keeps_it(new_pool, caplog):
    first, second = new_pool(), new_pool()
    async with connect(first, second) as client:
        running = asyncio.create_task(client.run(creating(id="once")))
        await until("the warnings", lambda: caplog.text.count("has no worker") == 2)
        await asyncio.to_thread(second.start_worker)
        verdict = await running
        await asyncio.to_thread(first.start_worker)
        while first.name not in await pools_of(client, 2):
            pass
        assert [await client.run(creating(id="once")) for _ in range(4)] == [verdict] * 4

        adding = {"container": verdict.container.id, "sources": creating().sources}
        with pytest.raises(ValueError, match="pool=sandbox.pool"):
            await client.run(adding)
        with pytest.raises(ValueError, match="not among"):
            await client.run(adding, pool="another")
        await client.run(adding, pool=verdict.pool)
        assert (await client.release("once")).compensation == "removed"


@pytest.mark.slow
async def test_two_pools_on_two_engines_of_which_one_dies(private_engine, new_pool, caplog):
    docker_host = private_engine("start")
    service("images", env={"DOCKER_HOST": docker_host})
    steady, dying = new_pool().start_worker(), new_pool(docker_host=docker_host).start_worker()
    async with connect(steady, dying) as client:
        assert await pools_of(client, 6) == {steady.name: 3, dying.name: 3}

        gated = creating("touch /begun; until [ -e /go ]; do sleep 0.1; done", container="caught")
        caught = asyncio.create_task(client.run(gated, pool=dying.name))
        await until("the set-up", lambda: dying.has_file("caught", "/begun"))
        await asyncio.to_thread(private_engine, "kill")
        await until("the worker to stop taking jobs", lambda: not dying.queue().consumer_count)
        assert await pools_of(client, 6) == {steady.name: 6}
        assert f"pool {dying.name} has no worker" in caplog.text

        # The job that was caught stays with its pool, and begins again when the engine is back.
        await asyncio.to_thread(private_engine, "start")
        await until("a new attempt", lambda: dying.has_file("caught", "/begun"))
        dying.sh("caught", "touch /go")
        assert (await caught).pool == dying.name
        assert dying.name in await pools_of(client, 6)
    assert (steady.containers(), dying.containers()) == ([], ["caught"])
