"""Lost replies, lost connections, and brokers that restart or allow little."""

import asyncio
import logging
import re

import pytest
from rig import REPO, creating, until, wait_until

import longshore

GATED = "echo ran >> /runs; until [ -e /go ]; do sleep 0.1; done; cat /runs"


@pytest.mark.broker
async def test_a_lost_reply_is_asked_for_again(pool, relay):
    relay.deliveries_to_lose = 1
    async with (
        longshore.connect(relay.url, [pool.name], resend_after=1) as client,
        client.sandbox(creating("echo ran >> /runs")) as sandbox,
    ):
        assert pool.sh(sandbox.container.name, "cat /runs") == "ran"
    assert (relay.deliveries_to_lose, relay.connections, pool.containers()) == (0, 1, [])


@pytest.mark.broker
async def test_a_verdict_and_a_release_outlast_a_lost_connection(pool, relay):
    entered = asyncio.Event()

    async def hold(client):
        async with client.sandbox(creating()):
            entered.set()
            await asyncio.Future()

    async with longshore.connect(relay.url, [pool.name], resend_after=3600) as client:
        holding = asyncio.create_task(hold(client))
        running = asyncio.create_task(client.run(creating(GATED, id="cut", container=pool.name)))
        await entered.wait()
        await until("the set-up", lambda: pool.has_file(pool.name, "/runs"))
        relay.is_down = True
        relay.cut()
        holding.cancel()
        pool.sh(pool.name, "touch /go")
        await until("the verdict", lambda: pool.status("cut").get("event"))
        relay.is_down = False
        assert (await running).setup[0].stdout == "ran\n"
        await until("the release", lambda: pool.containers() == [pool.name])
        await asyncio.wait([holding])


@pytest.mark.slow
async def test_jobs_and_leases_outlast_a_broker_that_crashes(private_broker, new_pool):
    pool, seen = new_pool(private_broker("start")).start_worker(), []
    # RabbitMQ 3.10 loses a queue declared a moment before a crash. A clean stop saves the queues.
    private_broker("stop")
    private_broker("start")
    async with pool.connect(resend_after=3600) as client, client.sandbox(creating()) as held:
        gated = creating(GATED, container=pool.name)
        running = asyncio.create_task(client.run(gated, on_progress=seen.append))
        await until("the set-up", lambda: pool.has_file(pool.name, "/runs"))
        await asyncio.to_thread(private_broker, "kill")
        meanwhile = asyncio.create_task(client.run(creating(container=f"{pool.name}-2")))
        await asyncio.to_thread(private_broker, "start")
        seen.clear()
        await until("progress on the new connection", lambda: seen)
        pool.sh(pool.name, "touch /go")
        assert (await running).setup[0].stdout == "ran\n"
        await meanwhile
        assert held.container.name in pool.containers()
    assert sorted(pool.containers()) == [pool.name, f"{pool.name}-2"]


@pytest.mark.slow
async def test_the_manuals_least_permissions_are_enough(private_broker, new_pool, caplog):
    caplog.set_level(logging.WARNING)
    pool = new_pool(private_broker("start")).start_worker()
    manual = (REPO / "docs/security.md").read_text()
    least = re.findall("'(.*)'", manual.partition("set_permissions producer")[2])[:3]
    private_broker("ctl", "add_user", "producer", "secret")
    private_broker("ctl", "set_permissions", "producer", *least)
    url = pool.url.replace("guest:guest", "producer:secret")
    async with (
        longshore.connect(url, [pool.name]) as client,
        client.sandbox(creating(), on_progress=pytest.fail),
    ):
        assert "without progress events" in caplog.text
    assert pool.containers() == []
    with pytest.raises(longshore.PoolNotFound):
        async with longshore.connect(url, ["mistyped"]) as client:
            await client.run(creating())

    private_broker("ctl", "set_permissions", "producer", least[0], "^$", least[2])
    async with longshore.connect(url, [pool.name]) as client:
        with pytest.raises(longshore.BrokerError, match="ACCESS_REFUSED.*permissions"):
            await client.run(creating())


async def test_a_lost_reply_does_not_queue_behind_other_jobs(new_pool, relay):
    pool = new_pool().start_worker("--concurrency", "1")
    first, second = f"{pool.name}-1", f"{pool.name}-2"

    async def hold(client):
        async with client.sandbox(creating(GATED, id="first", container=first, ttl_secs=20)):
            return pool.containers()

    async with longshore.connect(relay.url, [pool.name], resend_after=3600) as client:
        holding = asyncio.create_task(hold(client))
        await until("the set-up", lambda: pool.has_file(first, "/runs"))
        blocking = asyncio.create_task(client.run(creating(GATED, container=second)))
        await until("a backlog", lambda: pool.queue().message_count)
        relay.is_down = True
        relay.cut()
        pool.sh(first, "touch /go")
        await until("the next job to take the slot", lambda: pool.has_file(second, "/runs"))
        relay.is_down = False
        assert first in await asyncio.wait_for(holding, 60)
        pool.sh(second, "touch /go")
        await blocking
    assert pool.queue("results").message_count == 0


async def test_a_verdict_that_comes_after_its_lease_gives_no_sandbox(pool, client):
    async def hold(client):
        async with client.sandbox(creating(GATED, container=pool.name, ttl_secs=1)):
            pytest.fail("it gave a sandbox that is gone")

    holding = asyncio.create_task(hold(client))
    await until("the set-up", lambda: pool.has_file(pool.name, "/runs"))
    pool.sh(pool.name, "touch /go")
    # This stops the client's loop, so the verdict lies unread until the container is gone.
    wait_until("the lease's end", lambda: pool.containers() == [])
    with pytest.raises(longshore.SandboxLost):
        await holding
