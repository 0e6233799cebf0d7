"""A snapshot's life, what it passes on, and what is refused."""

import asyncio
import json
import signal

import pytest
from rig import IMAGE, creating, service, sh, until, write_files

import longshore

SECRET = "s3cret-value"


def child_of(snapshot, **fields):
    return longshore.Job(create=longshore.Create(snapshot=snapshot.id, **fields))


async def failure_of(awaitable):
    with pytest.raises(longshore.JobFailed) as raised:
        await awaitable
    return raised.value


def with_profiles(pool, *flags, **profiles):
    files = {f"{name}.json": json.dumps(profile) for name, profile in profiles.items()}
    return pool.start_worker("--profiles", write_files(pool.directory / "profiles", files), *flags)


@pytest.mark.both
async def test_a_child_inherits_the_settings_but_no_secret_and_shares_nothing(
    pool, client, tmp_path
):
    create = longshore.Create(
        image=IMAGE, idle=True, user="agent", workdir="/work", memory="64MiB", network="none"
    )
    create.env, create.labels = {"TOKEN": SECRET}, {"team": SECRET}
    source = longshore.from_local(write_files(tmp_path / "app", {"a": "first"}), "/work")
    async with client.sandbox(longshore.Job(create=create, sources=[source], ttl_secs=77)) as box:
        snapshot = await box.snapshot()
        await box.write("a", "parent")
    assert (snapshot.expires_at - snapshot.made_at).days == 1
    assert (snapshot.image, snapshot.left_out, snapshot.pool) == (IMAGE, [], pool.pool)

    async with (
        client.sandbox(snapshot.id) as one,
        client.sandbox(child_of(snapshot, user="other")) as two,
    ):
        await one.write("a", "one")
        said = [
            (await it.exec(sh("id -un; cat a; echo $TOKEN $PATH"))).stdout.split()
            for it in (one, two)
        ]
        assert said == [["agent", "one/bin"], ["other", "first/bin"]]
        inspected = pool.docker("inspect", two.container.id, f"longshore-snapshot:{snapshot.id}")
        host = json.loads(inspected)[0]["HostConfig"]
        assert (host["Memory"], host["NetworkMode"]) == (64 << 20, "none")
        assert [(it.id, it.sandboxes) for it in await client.snapshots()] == [(snapshot.id, 2)]
    pool.docker("save", "-o", tmp_path / "image", f"longshore-snapshot:{snapshot.id}")
    stored = [
        inspected.encode(),
        *(it.read_bytes() for it in [tmp_path / "image", *tmp_path.rglob("ledger.db*")]),
    ]
    for word in (SECRET, "TOKEN", '"team"'):
        assert not any(word.encode() in each for each in stored), word
    assert box.job_id not in inspected

    await client.remove_snapshot(snapshot)
    assert {it.state for it in await client.snapshots()} <= {"removing"}
    assert (await failure_of(client.run(child_of(snapshot)))).code == "snapshot_not_found"


async def test_what_would_be_wrong_is_refused_and_costs_no_sandbox(new_pool):
    pool = with_profiles(new_pool(), tmpfs={"HostConfig": {"Tmpfs": {"/tmp": ""}}})
    job = longshore.Job(create=longshore.Create(image=IMAGE, idle=True, profile="tmpfs"))
    async with pool.connect() as client, client.sandbox(job) as box:
        for spoil, mend, reason in [
            ("touch /home/.wh.agent", "rm /home/.wh.agent", "/home/.wh.agent would stand for"),
            ("chmod 777 /", "chmod 755 /", "`/` itself"),
        ]:
            await box.exec(sh(spoil))
            failure = await failure_of(box.snapshot())
            assert (failure.code, reason in str(failure)) == ("snapshot_refused", True), failure
            await box.exec(sh(mend))
        await box.exec(sh("touch /tmp/a; echo >> /etc/hosts"))
        assert sorted((await box.snapshot()).left_out) == ["/etc/hosts", "/tmp"]

        await box.upload(write_files(pool.sources, {"a": ""}), "/tmp/loaded")
        assert "copied below /tmp" in str(await failure_of(box.snapshot()))
        foreign = pool.existing_container()
        failure = await failure_of(client.run({"container": foreign, "snapshot": {}}))
        assert (failure.code, failure.verdict.compensation) == ("snapshot_refused", "kept")

        async with client.sandbox(IMAGE) as stopped:
            pool.docker("stop", stopped.container.id)
            with pytest.raises(longshore.SandboxLost, match="not running"):
                await stopped.snapshot()


async def test_a_snapshot_grants_nothing_and_its_children_go_to_its_pool(new_pool):
    pool = with_profiles(new_pool(), small={"HostConfig": {"Memory": 32 << 20}})
    other = new_pool().start_worker("--allow-image", "*")
    job = longshore.Job(create=longshore.Create(image=IMAGE, idle=True, memory="64MiB"))
    async with longshore.connect(pool.url, [pool.name, other.name]) as client:
        snapshot = await client.prepare(job, pool=pool.name)
        for _ in range(2):
            async with client.sandbox(snapshot) as box:
                assert box.pool == pool.name
        elsewhere = await failure_of(client.run(child_of(snapshot), pool=other.name))
        assert (elsewhere.code, pool.name in str(elsewhere)) == ("snapshot_not_found", True)
        [name] = pool.snapshot_images()
        for image in (name, pool.docker("inspect", "-f", "{{.Id}}", name)):
            assert (
                await failure_of(client.run({"create": {"image": image}}, pool=other.name))
            ).code == "not_allowed"
        assert "`create.memory`" in str(
            await failure_of(client.run(child_of(snapshot, profile="small")))
        )

        await asyncio.to_thread(pool.stop_workers, signal.SIGKILL)
        await asyncio.to_thread(pool.start_worker, may_create=False)
        assert (await failure_of(client.run(child_of(snapshot)))).code == "not_allowed"


@pytest.mark.broker
async def test_it_outlasts_its_lease_only_while_it_is_used(pool, client):
    sources = [longshore.from_path(write_files(pool.sources, {"a": ""}), "/work", method="overlay")]
    async with client.sandbox(creating("touch /work/b", sources=sources)) as box:
        long, short = await box.snapshot(ttl_secs=60), await box.snapshot(ttl_secs=2)
    async with client.sandbox(short) as child:
        async with client.sandbox(long):
            renewed = (await client.snapshots())[0]
        assert renewed.expires_at > long.expires_at
        brief = await child.snapshot(ttl_secs=3)
        await until(
            "a later lease to end", lambda: not any(brief.id in it for it in pool.snapshot_images())
        )
        async with client.sandbox(short) as second:
            assert await second.read("/work/b") == b""
    await client.remove_snapshot(long.id)
    await until("all to go", lambda: not pool.leftovers())
    assert {it.state for it in await client.snapshots()} <= {"removing"}


async def test_only_a_prepared_snapshot_makes_way_for_a_new_one(new_pool):
    pool = new_pool().start_worker("--snapshot-size", "2500KiB")
    mebibyte = "head -c 1048576 /dev/urandom > /big"
    async with pool.connect() as client, client.sandbox(creating(mebibyte)) as box:
        prepared, first = await client.prepare(creating(mebibyte)), await box.snapshot()
        async with client.sandbox(prepared):
            assert (await failure_of(box.snapshot())).code == "no_space"
        second = await box.snapshot()
        assert (await failure_of(box.snapshot())).code == "no_space"
        assert [it.id for it in await client.snapshots() if it.state == "ready"] == [
            first.id,
            second.id,
        ]
        # It is refused before any of it is read.
        await box.exec(["truncate", "-s", "1000G", "/big"])
        assert "larger than" in str(await failure_of(box.snapshot()))
        await until("the evicted one to go", lambda: len(pool.snapshot_images()) == 2)


@pytest.mark.broker
@pytest.mark.parametrize("part", ["image", "volumes"])
async def test_one_that_is_pruned_is_not_found_and_is_prepared_again(pool, client, part):
    sources = [longshore.from_path(write_files(pool.sources, {"a": ""}), "/work", method="overlay")]
    job = creating("touch /work/b", sources=sources, on_failure="keep")
    snapshot = await client.prepare(job)
    await asyncio.to_thread(pool.stop_workers)
    if part == "image":
        pool.docker("rmi", "-f", pool.docker("inspect", "-f", "{{.Id}}", *pool.snapshot_images()))
    else:
        pool.docker("rm", *pool.containers())
        pool.docker(
            "volume", "rm", *pool.docker("volume", "ls", "-qf", f"label={pool.label}").split()
        )
    await asyncio.to_thread(pool.start_worker)
    failure = await failure_of(
        client.run(child_of(snapshot).model_copy(update={"on_failure": "keep"}))
    )
    assert (failure.code, failure.verdict.compensation) == ("snapshot_not_found", "absent")
    again = await client.prepare(job)
    async with client.sandbox(again) as box:
        assert (await box.exec(["ls", "/work"])).stdout.split() == ["a", "b"]
    assert [it.id for it in await client.snapshots()] == [again.id]


@pytest.mark.broker
async def test_first_commands_that_meet_the_pause_do_not_freeze_the_sandbox(box):
    async def first_command(user):
        await asyncio.sleep(user % 10 / 100)
        return (await box.exec(["id", "-u"], user=user)).stdout

    snapshot, *said = await asyncio.gather(box.snapshot(), *map(first_command, range(2000, 2010)))
    assert list(map(int, said)) == list(range(2000, 2010))
    assert snapshot.state == "ready"


@pytest.mark.slow
async def test_a_restart_of_the_engine_loses_none(private_engine, new_pool):
    docker_host = private_engine("start")
    service("images", env={"DOCKER_HOST": docker_host})
    pool = new_pool(docker_host=docker_host).start_worker()
    sources = [
        longshore.from_path(write_files(pool.sources, {"a": "1"}), "/work", method="overlay")
    ]
    async with pool.connect() as client:
        snapshot = await client.prepare(
            creating("printf 2 >/work/b; printf 3 >/c", sources=sources)
        )
        for action in ("kill", "stop"):
            await asyncio.to_thread(private_engine, action)
            await asyncio.to_thread(private_engine, "start")
            async with client.sandbox(snapshot) as box:
                assert (await box.exec(["cat", "/work/a", "/work/b", "/c"])).stdout == "123"
