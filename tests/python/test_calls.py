"""Files, listings and refusals, and sandboxes that are locked down or hostile."""

import asyncio
import json
import os
import pickle
import signal
import sys
from datetime import UTC, datetime

import pika
import pytest
from rig import CLIENT, IMAGE, REPO, creating, peak_kib, run, sh, until

import longshore
from longshore import _calls

LOCKED_DOWN = {
    "User": "1000:1000",
    "WorkingDir": "/work",
    "HostConfig": {
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "NetworkMode": "none",
        "Memory": 256 << 20,
        "Tmpfs": {"/work": "uid=1000,gid=1000,exec"},
    },
}


def idle(image=IMAGE, **fields):
    return longshore.Create(image=image, idle=True, **fields)


@pytest.fixture
def locked_pool(new_pool, tmp_path):
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/default.json").write_text(json.dumps(LOCKED_DOWN))
    pool = new_pool()
    pool.env["LONGSHORE_PROFILES"] = str(tmp_path / "profiles")
    return pool.start_worker()


async def test_files_are_read_and_written_as_the_user(box):
    data = os.urandom(1_000_000)
    await box.write("tmp/new/deep/file", data, user="agent")
    await box.exec(sh("chmod 710 /tmp/new/deep/file; ln -s new/deep/file /tmp/link"))
    assert await box.read("/tmp/link") == data
    await box.write("/tmp/link", "é")
    await box.write("/secret", "", mode=0o600)
    stats = await box.exec(["stat", "-c", "%u %a %s", "/tmp/new/deep/file", "/secret"])
    assert stats.stdout == "1000 710 2\n0 600 0\n"
    for error, call in [
        (FileNotFoundError, box.read("/missing")),
        (PermissionError, box.read("/secret", user="agent")),
        (PermissionError, box.write("/etc/new/file", data, user="agent")),
        (IsADirectoryError, box.read("/etc")),
        (IsADirectoryError, box.write("/etc", "")),
        (longshore.FileTooLarge, box.read("/tmp/link", max_bytes=1)),
        (longshore.FileTooLarge, box.read("/dev/zero", max_bytes=300_000)),
    ]:
        with pytest.raises(error):
            await call


async def test_an_agents_loop_gets_every_result_once_in_a_locked_down_sandbox(locked_pool):
    source = longshore.from_content("0", "/work/count")
    job = longshore.Job(create=idle(), sources=[source])
    async with locked_pool.connect() as client, client.sandbox(job) as box:
        await box.exec(sh("while :; do echo tick; echo up > served; sleep 0.1; done &"))
        for step in range(1, 101):
            await box.write("count", f"{step}\n")
            running = asyncio.create_task(box.exec(sh("cat count >> log; wc -l < log")))
            if step == 50:
                await asyncio.sleep(0)
                locked_pool.stop_workers(signal.SIGKILL)
                await asyncio.to_thread(locked_pool.start_worker)
                assert (await box.exec(["sleep", "900"], timeout=0.2)).timed_out
            assert (await running).stdout == f"{step}\n"
        assert (await box.read("log")).split() == [b"%d" % step for step in range(1, 101)]
        serving = sh("rm served; until [ -e served ]; do sleep 0.05; done")
        assert (await box.exec(serving, timeout=60)).exit_code == 0
        assert (await box.exec(["id", "-u"], user="root")).stdout == "0\n"


async def test_an_image_needs_no_shell_and_no_accounts(locked_pool):
    job = longshore.Job(create=idle("longshore-test/bare"))
    async with locked_pool.connect() as client, client.sandbox(job) as box:
        await box.write("a/b", "text")
        assert await box.read("/work/a/b") == b"text"
        assert (await box.exec(["sh"])).exit_code == 127


async def test_a_jobs_limits_only_tighten_the_profiles(locked_pool):
    tight = longshore.Job(create=idle(memory="32m", cpus=0.5, pids=64, network="none"))
    async with locked_pool.connect() as client:
        async with client.sandbox(tight) as box:
            [shown] = json.loads(locked_pool.docker("inspect", box.container.id))
            limits = [shown["HostConfig"][key] for key in ("Memory", "NanoCpus", "PidsLimit")]
            assert limits == [32 << 20, 500_000_000, 64]
            hog = await box.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"])
            assert (hog.exit_code, hog.out_of_memory) == (137, True)
            assert not (await box.exec(sh("kill -9 $$"))).out_of_memory
        for field, value in (("memory", "1g"), ("pids", 5000)):
            with pytest.raises(longshore.JobFailed, match=f"not_allowed.*create.{field}"):
                await client.run(longshore.Job(create=idle(**{field: value})))


@pytest.mark.both
async def test_another_client_finds_lists_and_uses_what_the_pool_holds(pool, client):
    command = sh("echo out; echo err >&2; exec sleep 900")
    create = longshore.Create(image=IMAGE, command=command, labels={"team": "a"})
    began = datetime.now(UTC)
    good = await client.run(longshore.Job(create=create))
    with pytest.raises(longshore.JobFailed) as failure:
        await client.run(creating("false"))

    def use_blocking():
        with pool.connect_blocking() as other:
            box, seen = other.attach(good.job_id), []
            box.write("/file", "text")
            box.exec(["cat", "/file"], on_output=lambda *piece: seen.append(piece))
            with box.spawn(["cat"]) as cat:
                cat.write(box.read("/file"))
                seen.append(next(cat.output()))
            assert seen == [("stdout", b"text")] * 2
            assert sorted(box.logs().split()) == ["err", "out"]
            assert pickle.loads(pickle.dumps(box)) == box
            return other.sandboxes(labels={"team": "a"}), other.sandboxes(labels={"team": "b"})

    [listed], nothing = await asyncio.to_thread(use_blocking)
    assert (listed.job_id, listed.state, listed.pool, nothing) == (
        good.job_id,
        "running",
        pool.pool,
        [],
    )
    assert await client.jobs(since=began) == [failure.value.verdict, good]
    assert await client.jobs(failed=False) == [good]
    assert await client.jobs(since=datetime.now(UTC)) == []


@pytest.mark.broker
async def test_a_call_that_nobody_may_serve_says_so(pool, client, box, new_pool, monkeypatch):
    source = longshore.from_content("", "/file")
    filled = await client.run(
        longshore.Job(container=pool.existing_container(), sources=[source], ttl_secs=600)
    )
    with pytest.raises(longshore.CallFailed, match="only on containers that the pool has created"):
        await (await client.attach(filled.job_id)).exec(["true"])

    async with new_pool().start_worker().connect() as neighbour:
        with pytest.raises(longshore.CallFailed, match="no verdict"):
            await neighbour.attach(box.job_id)
        with pytest.raises(
            longshore.JobFailed, match="container_not_managed.*a sandbox of the pool"
        ):
            await neighbour.run(longshore.Job(container=box.container.id, sources=[source]))

    monkeypatch.setattr(_calls, "PATIENCE_SECS", 1)
    async with new_pool().connect() as deserted:
        with pytest.raises(longshore.CallFailed, match="no worker"):
            await deserted.sandboxes()


async def test_a_guest_serves_no_other_user_and_no_other_container(pool, client):
    def ask(container, user, address):
        relay = ["/.longshore/guest", "relay", "", "/", address]
        return pool.sh(
            container,
            "sleep 1 | " + " ".join(f"'{word}'" for word in relay) + " 2>&1 | head -c 15",
            user,
        )

    async with client.sandbox(IMAGE) as box:
        sockets = (await box.exec(["cat", "/proc/net/unix"])).stdout
        address = sockets.partition("@longshore-")[2].split()[0]
        [volume] = json.loads(pool.docker("inspect", box.container.id))[0]["Mounts"]
        sharing = [
            "--network",
            f"container:{box.container.id}",
            "-v",
            f"{volume['Name']}:/.longshore:ro",
        ]
        neighbour = pool.existing_container(*sharing)
        askers = [(box.container.id, "0"), (box.container.id, "1000"), (neighbour, "0")]
        said = await asyncio.gather(*(asyncio.to_thread(ask, *asker, address) for asker in askers))
        assert [text == "longshore-guest" for text in said] == [True, False, False]
        assert (await box.exec(["touch", "/.longshore/planted"])).exit_code != 0


async def test_a_stopped_guest_costs_its_own_callers_an_error_and_others_nothing(pool, client):
    async with client.sandbox(IMAGE) as hostile, client.sandbox(IMAGE) as other:
        stopping = asyncio.create_task(hostile.exec(sh("touch /begun; kill -STOP -1; sleep 900")))
        await until("the stop", lambda: pool.has_file(hostile.container.id, "/begun"))
        writes = [asyncio.create_task(hostile.write(f"/{n}", bytes(1 << 20))) for n in range(40)]
        await other.write("/file", bytes(1 << 20))
        assert not stopping.done()
        with pytest.raises(longshore.CommandLost):
            await stopping
        await asyncio.gather(*writes, return_exceptions=True)
        assert (await hostile.exec(["true"])).exit_code == 0


@pytest.mark.broker
async def test_a_sandbox_that_forges_its_guests_replies_costs_the_worker_no_memory(pool, box):
    await box.exec(["true"])
    before = peak_kib(pool.workers[0].pid)
    # One frame claims 4 GiB, and the others are no replies.
    for start in (r"\377\377\377\377", r"\0\0\0\1"):
        relay = "/proc/$(pgrep -nf 'guest rela[y]')/fd/1"
        forge = f"(printf '{start}'; head -c 50m /dev/zero) > {relay}; echo done"
        assert (await box.exec(sh(forge))).stdout == "done\n"
    assert peak_kib(pool.workers[0].pid) - before < 16 << 10


@pytest.mark.broker
async def test_the_manuals_call_gets_the_manuals_answer(pool, box):
    page = (REPO / "docs/calls.md").read_text()
    call, expected = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("json", "text"))

    def ask(fields):
        with pika.BlockingConnection(pika.URLParameters(pool.url)) as connection:
            channel = connection.channel()
            inbox = channel.queue_declare("", exclusive=True).method.queue
            body = json.dumps(fields | {"job_id": box.job_id})
            properties = pika.BasicProperties(reply_to=inbox)
            channel.basic_publish("", f"longshore.calls.{pool.name}", body, properties)
            return next(channel.consume(inbox, inactivity_timeout=60))[2].decode()

    def parse(answer):
        line, _, data = answer.partition("\n")
        fields = json.loads(line)
        return fields.pop("end", {}) | fields | {"duration_ms": 0}, data

    command = json.loads(call) | json.loads(ask({"call": "hello"}))
    # The first answer may come before the command's end, and a repeat runs nothing.
    await until("the answer", lambda: parse(ask(command)) == parse(expected))
    assert json.loads(ask({"call": "command"}))["error"]["code"] == "invalid_call"


@pytest.mark.both
async def test_a_forwarded_port_carries_bytes_both_ways_with_no_network(client):
    job = longshore.Job(create=longshore.Create(image=IMAGE, idle=True, network="none"))
    async with client.sandbox(job) as box, box.forward(7000) as port:

        async def exchange(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(data)
            writer.write_eof()
            try:
                return await reader.read()
            finally:
                writer.close()

        assert await exchange(b"") == b""
        listening = "nc -ll -p 7000 -e cat & until netstat -ltn | grep -q 7000; do sleep 0.05; done"
        await box.exec(sh(listening))
        sent = [os.urandom(size) for size in (1, 1 << 20)]
        assert await asyncio.gather(*map(exchange, sent)) == sent
    with pytest.raises(ConnectionRefusedError):
        await exchange(b"")


@pytest.mark.both
async def test_a_detached_sandbox_outlives_its_block_and_its_client(pool):
    async with pool.connect() as client, client.sandbox(IMAGE) as box:
        await client.detach(box.job_id, 600)
    async with pool.connect() as client:
        await client.renew(box.job_id, 600)
    async with pool.connect() as client:
        assert (await (await client.attach(box.job_id)).exec(["true"])).exit_code == 0
        await client.release(box.job_id)
    assert pool.containers() == []


def test_importing_the_client_imports_no_integration():
    program = "import sys, longshore; print([m for m in sys.modules if 'integrations' in m])"
    assert run(sys.executable, "-c", program, env=CLIENT) == "[]"
