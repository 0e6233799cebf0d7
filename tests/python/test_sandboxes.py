"""A sandbox lives as long as its block, however that ends."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from rig import CLIENT, IMAGE, creating, until, wait_until

import longshore

STUCK = "touch /begun; sleep 1000"


def has_outlived(sandbox):
    return lambda: datetime.now(UTC) > sandbox.expires_at + timedelta(seconds=1.5)


async def test_it_is_renewed_inside_the_block_and_released_after_it(new_pool):
    # The client asks for five minutes, and must notice that it got less.
    pool = new_pool().start_worker("--max-ttl", "5s")
    async with pool.connect() as client:
        async with client.sandbox(creating()) as sandbox:
            await until("the first lease to be over", has_outlived(sandbox))
            assert pool.sh(sandbox.container.name, "cat /work/file") == "hello"
        assert pool.containers() == []

        with pytest.raises(KeyError):
            async with client.sandbox(creating()):
                raise KeyError
        assert pool.containers() == []


async def test_a_cancelled_task_releases_its_sandbox_in_set_up_and_in_the_block(pool, client):
    entered = asyncio.Event()

    async def hold(job):
        async with client.sandbox(job):
            entered.set()
            await asyncio.Future()

    names = [f"{pool.name}-1", f"{pool.name}-2"]
    tasks = [
        asyncio.create_task(hold(creating(STUCK, container=names[0], on_failure="keep"))),
        asyncio.create_task(client.run(creating(STUCK, container=names[1]))),
        asyncio.create_task(hold(creating())),
    ]
    await entered.wait()
    await until("the set-up", lambda: all(pool.has_file(name, "/begun") for name in names))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    await until("the releases", lambda: pool.containers() == [])


async def test_a_timeout_calls_off_a_queued_job_and_spares_a_container_that_is_kept(new_pool):
    pool = new_pool()
    container, source = pool.existing_container(), longshore.from_content("", "/late")
    adding = longshore.Job(id="adds", container=container, sources=[source], on_failure="keep")
    async with pool.connect() as client:
        for job in (creating(id="creates"), adding):
            with pytest.raises(TimeoutError, match=f"job {job.id!r} had no verdict after 0.5 s"):
                await client.run(job, timeout=0.5)
    pool.start_worker()
    for job_id in ("creates", "adds"):
        assert wait_until("a verdict", lambda id=job_id: pool.error_code(id)) == "cancelled"
    assert (len(pool.containers()), pool.sh(container, "ls /late || true")) == (1, "")


async def test_leaving_the_client_ends_what_other_tasks_still_have(pool):
    leave = asyncio.Event()

    async def hold(client):
        async with client.sandbox(creating("touch /begun", container=f"{pool.name}-1")):
            await leave.wait()

    async with pool.connect() as client:
        holding = asyncio.create_task(hold(client))
        running = asyncio.create_task(client.run(creating(STUCK, container=f"{pool.name}-2")))
        names = [f"{pool.name}-1", f"{pool.name}-2"]
        await until("the set-up", lambda: all(pool.has_file(name, "/begun") for name in names))
    await until("the releases", lambda: pool.containers() == [])
    leave.set()
    _, stopped = await asyncio.gather(holding, running, return_exceptions=True)
    assert isinstance(stopped, longshore.LongshoreError)
    with pytest.raises(longshore.BrokerError, match="closed"):
        await client.run(creating())


async def test_a_sandbox_that_is_gone_is_reported(pool, client, caplog):
    job = creating(id="lost", ttl_secs=5)
    with pytest.raises(longshore.SandboxLost, match="'lost'"):
        async with client.sandbox(job) as sandbox:
            pool.docker("rm", "-f", sandbox.container.id)
            await until("a renewal", lambda: "is gone" in caplog.text)
    # The pool repeats its old success for this id.
    with pytest.raises(longshore.SandboxLost, match="new id"):
        async with client.sandbox(job):
            pytest.fail("it gave a sandbox that is gone")


async def test_a_sandbox_that_was_killed_is_reported(pool, client, caplog):
    with pytest.raises(longshore.SandboxLost, match="exit code 137"):
        async with client.sandbox(creating(ttl_secs=5)) as sandbox:
            pool.docker("kill", sandbox.container.id)
            await until("a renewal", lambda: "has stopped" in caplog.text)
    assert pool.containers() == []


async def test_a_second_job_that_fails_removes_the_sandbox_only_if_it_says_so(pool, client):
    def mistyped(sandbox, **fields):
        source = longshore.from_content("", "/work/file/notes")
        return longshore.Job(container=sandbox.container.name, sources=[source], **fields)

    async with client.sandbox(creating()) as sandbox:
        with pytest.raises(longshore.JobFailed, match=r"dest_conflict.*The container was kept"):
            await client.run(mistyped(sandbox))
        assert pool.sh(sandbox.container.name, "cat /work/file") == "hello"

    with pytest.raises(longshore.SandboxLost):
        async with client.sandbox(creating()) as sandbox:
            with pytest.raises(longshore.JobFailed, match="The container was removed"):
                await client.run(mistyped(sandbox, on_failure="remove"))
    assert pool.containers() == []


async def test_a_container_from_run_is_renewed_and_released_by_its_jobs_id(pool, client, caplog):
    verdict = await client.run(creating(ttl_secs=60))
    lease = await client.renew(verdict.job_id, 3600)
    assert lease.expires_at > verdict.expires_at + timedelta(minutes=50)
    with pytest.raises(longshore.JobFailed, match="ttl_secs"):
        await client.renew(verdict.job_id, 0)
    assert (await client.release(verdict.container.name)).compensation == "absent"
    assert (await client.release(verdict.job_id)).compensation == "removed"
    assert pool.containers() == []
    assert caplog.text.count("the job's id rather than the container's name") == 1


def test_the_blocking_form_renews_while_its_threads_block(pool):
    def use(client):
        seen = []
        with client.sandbox(creating(ttl_secs=5), on_progress=seen.append) as sandbox:
            wait_until("the first lease to be over", has_outlived(sandbox))
            return seen[0].kind, pool.sh(sandbox.container.name, "cat /work/file")

    with pool.connect_blocking() as client:
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(use, [client] * 2)) == [("started", "hello")] * 2
        with pytest.raises(longshore.JobFailed):
            client.run(creating("false"))
        assert pool.containers() == []
    with pytest.raises(longshore.BrokerError, match="closed"):
        client.run(creating())


SCRIPT = """
import asyncio, signal, sys, time, longshore
form, image, name, setup, ttl = sys.argv[1:]
job = {"container": name, "create": {"image": image}, "ttl_secs": int(ttl),
       "sources": [longshore.from_content("", "/x")], "setup": [{"command": ["sh", "-c", setup]}]}
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with longshore.connect() as client, client.sandbox(job):
        print("ready", flush=True)
        await asyncio.sleep(1000)
if form == "async":
    asyncio.run(main())
signal.signal(signal.SIGTERM, signal.default_int_handler)
with longshore.blocking.connect() as client, client.sandbox(job):
    print("ready", flush=True)
    # Python misses a signal that comes just as a sleep begins, until that sleep ends.
    while True:
        time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("form", "setup", "death", "ttl"),
    [
        ("async", "true", signal.SIGINT, 3600),
        ("async", "true", signal.SIGKILL, 3),
        ("async", STUCK, signal.SIGTERM, 3600),
        ("blocking", "true", signal.SIGINT, 3600),
        ("blocking", "true", signal.SIGTERM, 3600),
        ("blocking", STUCK, signal.SIGINT, 3600),
    ],
)
@pytest.mark.broker
def test_a_program_that_is_interrupted_or_killed_leaves_nothing(pool, form, setup, death, ttl):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, form, IMAGE, pool.name, setup, str(ttl)],
        env=os.environ | pool.env | CLIENT | {"DOCKER_HOST": "unix:///nowhere"},
        stdout=subprocess.PIPE,
        # A shell has its background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as program:
        if setup == STUCK:
            wait_until("the set-up", lambda: pool.has_file(pool.name, "/begun"))
        else:
            assert program.stdout.readline() == b"ready\n"
        program.send_signal(death)
        assert program.wait() != 0
    wait_until("the container to go", lambda: pool.containers() == [])
