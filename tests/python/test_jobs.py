"""Connecting, `run`, and progress."""

import asyncio
import logging
import traceback

import pytest
from rig import creating, until

import longshore


async def test_a_typed_job_and_a_dict_get_their_verdicts(pool, client):
    typed = creating("cat /work/file", metadata={"try": 1})
    first, second = await asyncio.gather(client.run(typed), client.run(typed))
    assert (first.kind, first.pool, first.metadata) == ("succeeded", pool.pool, {"try": 1})
    assert (first.setup[0].stdout, first.sources[0].bytes) == ("hello", 5)
    assert sorted(pool.containers()) == sorted([first.container.name, second.container.name])

    plain = {"container": first.container.name, "sources": [{"file": {"text": "x"}, "dest": "/x"}]}
    await client.run(plain)
    assert pool.sh(first.container.name, "cat /x") == "x"
    assert "id" not in plain and typed.id is None


async def test_running_an_id_again_gives_the_same_verdict(pool, client):
    job = creating(id="again")
    assert await client.run(job) == await client.run(job)
    assert len(pool.containers()) == 1


async def test_a_failure_and_a_rejection_raise_with_their_codes(pool, client):
    with pytest.raises(longshore.JobFailed, match="setup_failed") as failure:
        await client.run(creating("echo broken >&2; exit 3"))
    verdict = failure.value.verdict
    assert (failure.value.code, verdict.compensation) == ("setup_failed", "removed")
    assert (verdict.setup[0].exit_code, verdict.setup[0].stderr) == (3, "broken\n")
    assert ".verdict.setup[0].stderr" in "".join(traceback.format_exception(failure.value))

    for invalid, hint in [(creating(on_falure="keep"), "on_failure"), (creating(id="a b"), "id")]:
        with pytest.raises(longshore.JobFailed, match=hint) as rejection:
            await client.run(invalid)
        assert (rejection.value.code, rejection.value.verdict.kind) == ("invalid_job", "rejected")
    assert pool.containers() == []


async def test_a_newcomers_mistakes_are_told_what_to_write(client):
    with pytest.raises(TypeError, match='"sh", "-c"'):
        longshore.SetupCommand(command="sh test.sh")
    with pytest.raises(TypeError, match='"sh", "-c"'):
        longshore.Create(image="any", command="sleep 1")
    with pytest.raises(TypeError, match="ref="):
        longshore.from_git("/repo", "/work", branch="main")
    with pytest.raises(ValueError, match="`create`.*`container`"):
        await client.run(longshore.Job(sources=[longshore.from_content("", "/x")]))


@pytest.mark.both
async def test_progress_reaches_its_own_jobs_callback_and_a_broken_one_does_no_harm(
    pool, client, caplog
):
    seen = []

    async def note(event):
        seen.append(event)

    waiting = creating("until [ -e /go ]; do sleep 0.1; done", id="a.b", container=pool.name)
    running = asyncio.create_task(client.run(waiting, on_progress=note))
    await client.run(creating(id="a"), on_progress=lambda _: 1 / 0)
    await until("progress", lambda: any(event.activity == "setting_up" for event in seen))
    pool.sh(pool.name, "touch /go")
    await running
    assert (seen[0].kind, {event.job_id for event in seen}) == ("started", {"a.b"})
    assert "ZeroDivisionError" in caplog.text


async def test_a_mistyped_pool_is_an_error_before_any_job(new_pool):
    pool = new_pool()
    with pytest.raises(longshore.PoolNotFound, match="'defualt'"):
        async with longshore.connect(pool.url, [pool.name, "defualt"]):
            pytest.fail("it connected")
    for pools, hint in [("ab", "list of names"), ([], "at least one"), (["A b"], "no pool name")]:
        with pytest.raises((TypeError, ValueError), match=hint):
            async with longshore.connect(pool.url, pools):
                pytest.fail("it connected")


async def test_a_wrong_address_is_an_error_at_once_and_shows_no_password(new_pool, caplog):
    caplog.set_level(logging.DEBUG)
    url, secret = new_pool().url, "hunter" + "2"
    wrong = {
        url.replace("guest@", f"{secret}@"): "cannot use the broker at 127.0.0.1.*REFUSED",
        url.replace("%2f", "no-vhost"): "cannot use the broker.*refused the vhost",
        f"amqp://me:{secret}@127.0.0.1:1": "cannot use the broker at 127.0.0.1:1",
        f"amqp://me:{secret}/x@127.0.0.1": "write / as %2f",
        f"me:{secret}@127.0.0.1": "must look like",
    }
    for address, hint in wrong.items():
        with pytest.raises((longshore.BrokerError, ValueError), match=hint) as error:
            async with longshore.connect(address):
                pytest.fail("it connected")
        assert secret not in "".join(traceback.format_exception(error.value))
    ours = [each.getMessage() for each in caplog.records if each.levelno > logging.DEBUG]
    assert secret not in str(ours)


async def test_a_thousand_jobs_at_a_time_share_one_connection(new_pool, relay):
    pool = new_pool()
    containers = [pool.existing_container() for _ in range(2)]

    async def attempt(client, number):
        # Most name no real container, since a thousand copies would only test the engine.
        container = containers[number // 100 % 2] if number % 100 == 0 else f"none-{number}"
        source = longshore.from_content("", f"/got/{number}")
        try:
            verdict = await client.run(
                longshore.Job(container=container, sources=[source], metadata={"n": number})
            )
        except longshore.JobFailed as failure:
            verdict = failure.verdict
        return verdict.metadata["n"], verdict.kind

    async with longshore.connect(relay.url, [pool.name]) as client:
        attempts = asyncio.gather(*(attempt(client, number) for number in range(1000)))
        await until("all to be queued", lambda: pool.queue().message_count == 1000)
        await asyncio.to_thread(pool.start_worker, may_create=False)
        expected = [(n, "failed" if n % 100 else "succeeded") for n in range(1000)]
        assert await attempts == expected
    assert relay.connections == 1
    assert pool.sh(containers[1], "ls /got").split() == ["100", "300", "500", "700", "900"]
