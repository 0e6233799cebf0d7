"""What only `local()` has. Most other tests run with it too."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from rig import CLIENT, IMAGE, commit_all, creating, run, until, wait_until, write_files

import longshore

HOLDING = """
import os, sys, time, longshore
image, name = sys.argv[1:]
with longshore.blocking.local() as client:
    client.run({"container": name + "-kept", "create": {"image": image, "idle": True}})
    with client.sandbox({"container": name, "create": {"image": image, "idle": True}}):
        # This child has the pipe too, and outlives its parent.
        print(os.fork() or time.sleep(1000), flush=True)
        client.run({"container": name + "-unready", "create": {"image": image, "idle": True},
                    "setup": [{"command": ["sleep", "1000"]}]})
"""


def workers_of(parent):
    return [int(pid) for pid in run("pgrep", "-P", parent, "-x", "longshore").split()]


@pytest.mark.parametrize("victims", ["program", "group", "group and worker"])
async def test_a_killed_program_loses_its_leased_sandboxes_and_no_other_does(local_pool, victims):
    pool, name = local_pool, local_pool.name
    command = [sys.executable, "-c", HOLDING, IMAGE, name]
    async with pool.connect() as client, client.sandbox(IMAGE) as box:
        with subprocess.Popen(
            command, env=os.environ | CLIENT, stdout=subprocess.PIPE, process_group=0
        ) as program:
            try:
                await until("the set-up", lambda: pool.has_file(f"{name}-unready", "/"))
                if victims == "group and worker":
                    os.killpg(program.pid, signal.SIGSTOP)
                    os.kill(*workers_of(program.pid), signal.SIGKILL)
                (os.kill if victims == "program" else os.killpg)(program.pid, signal.SIGKILL)
                if victims == "group and worker":
                    async with pool.connect():
                        pass
                left = sorted([box.container.name, f"{name}-kept"])
                await until("the removals", lambda: sorted(pool.containers()) == left)
            finally:
                os.killpg(program.pid, signal.SIGKILL)
        assert (await box.exec(["true"])).exit_code == 0
        [kept] = [it for it in await client.sandboxes() if it.job_id != box.job_id]
        assert (await (await client.attach(kept.job_id)).exec(["true"])).exit_code == 0
        assert (await client.release(kept.job_id)).compensation == "removed"
    assert pool.containers() == []


async def test_programs_share_a_cache_but_not_their_places(local_pool, tmp_path):
    tree = write_files(tmp_path / "tree", {"a": "A"})
    commit_all(tree)
    job = creating(sources=[longshore.from_git(tree, "/git"), longshore.from_local(tree, "/own")])
    async with longshore.local(max_sandboxes=1) as one, longshore.local(max_sandboxes=1) as other:
        async with one.sandbox(job) as first, other.sandbox(job) as second:
            assert [box.sources[0].cached for box in (first, second)] == [False, True]
            assert (first.sources[1].uploaded_bytes, await second.read("/own/a")) == (0, b"A")
            seen = []
            waiting = asyncio.create_task(one.run(creating(ttl_secs=900), on_progress=seen.append))
            await until("the wait", lambda: seen)
            assert seen[0].activity == "waiting"
        await waiting
    assert local_pool.containers() == []


async def test_a_worker_that_dies_is_started_again_and_an_id_is_free_for_the_next_program(
    local_pool,
):
    for _ in range(2):
        async with longshore.local() as client, client.sandbox(creating(id="same")) as box:
            cat = await box.spawn(["cat"])
            os.kill(*workers_of(os.getpid()), signal.SIGKILL)
            await cat.write("still here")
            await cat.close_input()
            assert (await cat.wait()).stdout == "still here"
    assert local_pool.containers() == []


def test_a_failure_spares_a_container_that_has_not_opted_in(local_pool):
    own = local_pool.docker("run", "-d", "--network=none", "--label", local_pool.label, IMAGE)
    sources = [longshore.from_content("", "/etc/passwd/x")]
    with longshore.blocking.local() as client:
        for container, fate in [(own, "kept"), (local_pool.existing_container(), "removed")]:
            with pytest.raises(longshore.JobFailed, match=f"The container was {fate}"):
                client.run(longshore.Job(container=container, sources=sources))


@pytest.mark.parametrize(
    ("variable", "words"),
    [("DOCKER_HOST", "engine"), ("PATH", "longshore-worker"), ("LONGSHORE_PROFILES", "nowhere")],
)
async def test_what_keeps_it_from_starting_is_said_at_once(
    local_pool, monkeypatch, variable, words
):
    monkeypatch.setenv(variable, "unix:///nowhere")
    with pytest.raises(longshore.BrokerError, match=f"cannot start the local worker: .*{words}"):
        async with longshore.local():
            pytest.fail("it started")
    monkeypatch.undo()


def test_it_needs_no_root_and_no_home(local_pool):
    frames = b'{"queue":"jobs","correlation_id":"1","bytes":%d}\n%s'
    job = b'{"id":"a","container":"%s","ttl_secs":900,"create":{"image":"%s","idle":true,"labels":{"test":"%s"}}}'
    job %= (local_pool.name.encode(), IMAGE.encode(), local_pool.name.encode())
    socket = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o1777)
        run("sh", "-c", 'cp "$(command -v longshore)" "$0"', scratch)
        user = {
            "user": 65534,
            "group": os.stat(socket.removeprefix("unix://")).st_gid,
            "extra_groups": [],
        }
        env = {"HOME": "/nonexistent", "TMPDIR": scratch, "DOCKER_HOST": socket}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            [f"{scratch}/longshore", "local"], env=env, **user, **pipes
        ) as worker:
            worker.stdin.write(frames % (len(job), job))
            worker.stdin.flush()
            while b"import.succeeded" not in (said := worker.stdout.read1()):
                assert said and b"import.failed" not in said, said
            assert local_pool.containers() == [local_pool.name]
        assert worker.returncode == 0
    wait_until("the removal", lambda: local_pool.containers() == [])
