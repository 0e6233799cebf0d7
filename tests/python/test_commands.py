"""The seven rules for a command."""

import asyncio
import hashlib
import os
import signal

import pytest
from rig import IMAGE, sh, until

import longshore

# One child has a session of its own, and one has lost its parent.
FAMILY = "setsid sleep 901 & (setsid sleep 902 &); sleep 903 & touch /begun; wait"


async def sleepers(box):
    return (await box.exec(sh("ps -o args | grep '^sleep 9'"))).stdout.splitlines()


async def eventually(box, script):
    await box.exec(sh(f"until {script}; do sleep 0.05; done"), timeout=80)
    assert (await box.exec(sh(script))).exit_code == 0


async def test_a_command_has_its_streams_its_place_its_variables_and_its_user(box):
    pieces = []
    result = await box.exec(
        sh('echo "$PWD $A $(id -u):$(id -g)"; printf "\\377" >&2; exit 3'),
        cwd="tmp",
        env={"A": "a b"},
        user="other",
        on_output=lambda *piece: pieces.append(piece),
    )
    assert (result.exit_code, result.stdout) == (3, "/tmp a b 1001:2000\n")
    assert (result.stderr, result.stderr_bytes) == ("\ufffd", b"\xff")
    assert sorted(pieces) == [("stderr", b"\xff"), ("stdout", result.stdout_bytes)]
    assert not (result.timed_out or result.out_of_memory or result.truncated)
    merged = await box.exec(
        sh("for n in $(seq 99); do echo $n >&$((n%2+1)); done"), merge_streams=True
    )
    assert merged.stdout.split() == [str(number) for number in range(1, 100)]


@pytest.mark.broker
async def test_1_it_runs_once_and_whole_across_lost_answers_connections_and_workers(pool, relay):
    script = "echo ran >> /runs; for n in 1 2 3; do seq $n 3 99999; until [ -e /$n ]; do sleep 0.05; done; done; cat /runs; exit 7"
    async with longshore.connect(relay.url, [pool.name]) as client, client.sandbox(IMAGE) as box:
        await box.exec(["true"])
        relay.deliveries_to_lose, seen = 1, bytearray()
        running = asyncio.create_task(
            box.exec(sh(script), on_output=lambda _, data: seen.extend(data))
        )
        await until("the first part", lambda: b"\n99997\n" in seen)
        relay.cut()
        pool.sh(box.container.id, "touch /1")
        await until("the second part", lambda: b"\n99998\n" in seen)
        pool.stop_workers(signal.SIGKILL)
        pool.sh(box.container.id, "touch /2 /3")
        await asyncio.to_thread(pool.start_worker)
        result = await running
    numbers = "".join(f"{number}\n" for first in (1, 2, 3) for number in range(first, 100_000, 3))
    assert (result.exit_code, result.stdout, seen) == (7, numbers + "ran\n", result.stdout_bytes)


async def test_1_a_killed_guest_gives_no_exit_code_and_the_next_command_gets_a_new_one(pool, box):
    for killing in ("kill -9 -1; sleep 9", "kill -9 $PPID"):
        with pytest.raises(longshore.CommandLost):
            await box.exec(sh(f"echo ran >> /runs; {killing}"))
    pool.docker("restart", box.container.id)
    assert (await box.exec(["cat", "/runs"])).stdout == "ran\nran\n"
    assert (await box.exec(sh("kill -TERM -1; kill -TERM 1; kill 0"))).exit_code == 143


@pytest.mark.parametrize("harm", [["kill"], ["rm", "-f"]])
async def test_2_a_sandbox_that_stops_or_goes_is_lost_also_in_mid_command(pool, client, harm):
    box = await client.attach((await client.run({"create": {"image": IMAGE, "idle": True}})).job_id)
    process = await box.spawn(["sleep", "900"])
    waiting = asyncio.create_task(process.wait())
    await asyncio.to_thread(pool.docker, *harm, box.container.id)
    for call in (waiting, box.exec(["true"]), box.read("/etc/passwd")):
        with pytest.raises(longshore.SandboxLost):
            await call


async def test_3_a_timeout_or_a_cancel_kills_all_that_it_started_and_nothing_else(box):
    await box.exec(sh("sleep 900 >/dev/null 2>&1 &"))
    result = await box.exec(sh(f"echo begun; {FAMILY}"), timeout=2)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, "begun\n")
    assert await sleepers(box) == ["sleep 900"]

    running = asyncio.create_task(box.exec(sh(f"rm /begun; touch /again; {FAMILY}")))
    await eventually(box, "[ -e /again -a -e /begun ]")
    running.cancel()
    await eventually(box, "! ps -o args | grep -q '^sleep 90[123]'")
    assert await sleepers(box) == ["sleep 900"]

    ends = [await box.exec(sh(script), timeout=60) for script in ("exit 124", "kill -USR1 $$")]
    assert [(end.exit_code, end.timed_out) for end in ends] == [(124, False), (138, False)]


async def test_4_a_command_that_cannot_start_says_why(box):
    await box.write("/plain", "echo")
    await box.write("/lost", "#!/bin/missing\n", mode=0o755)
    cases = [
        (["missing"], {}, 127, "missing"),
        (["missing"], {"user": "agent", "env": {"PATH": "/proc/1/fd:/bin"}}, 127, "missing"),
        (["/lost"], {}, 127, "interpreter"),
        (["/plain"], {}, 126, "denied"),
        (["true"], {"cwd": "/nowhere"}, 126, "/nowhere"),
        (["true"], {"user": "ghost"}, 126, "ghost"),
        (["true", "x" * 200_000], {}, 126, "too long"),
    ]
    for argv, options, exit_code, reason in cases:
        result = await box.exec(argv, **options)
        assert (result.exit_code, result.stdout, reason in result.stderr) == (exit_code, "", True)


async def test_a_user_is_looked_up_at_the_time_of_the_call(box):
    assert (await box.exec(["id"], user="new")).exit_code == 126
    await box.exec(sh("echo new:x:1500:1500::/:/bin/sh >> /etc/passwd"))
    earlier = await box.spawn(sh("read line; id -G"), user="new")
    await box.exec(sh("echo club:x:77:new >> /etc/group"))
    assert (await box.exec(["id", "-G"], user="new")).stdout == "1500 77\n"
    await earlier.write("\n")
    assert (await earlier.wait()).stdout == "1500\n"


async def test_5_a_daemon_neither_delays_the_result_nor_dies_of_it(box):
    daemon = "until [ -e /go ]; do sleep 0.05; done; seq 300000 && touch /survived"
    assert (await box.exec(sh(f"({daemon}) & echo started"))).stdout == "started\n"
    await box.write("/go", "")
    await eventually(box, "[ -e /survived ]")
    await eventually(box, "! ps -o stat | grep -q Z")


async def test_6_the_end_of_long_output_is_kept_and_a_slow_reader_slows_the_command(box):
    result = await box.exec(sh("seq 300000; echo short >&2"), max_output=14)
    assert (result.exit_code, result.truncated) == (0, True)
    assert (result.stdout, result.stderr) == ("299999\n300000\n", "short\n")

    process = await box.spawn(["head", "-c", "8000000", "/dev/zero"])
    await eventually(
        box, "grep -q pipe_w /proc/$(pidof head)/wchan || ps -o stat,comm | grep -q '^S.*head'"
    )
    assert sum([len(data) async for _, data in process.output()]) == 8_000_000
    assert (await process.wait()).exit_code == 0


async def test_7_input_is_bytes_of_any_size_and_arguments_may_total_a_mebibyte(box):
    data = os.urandom(5_000_000)
    assert (await box.exec(["cat"], input=data)).stdout_bytes == data
    assert (await box.exec(["head", "-c", "3"], input=data)).stdout_bytes == data[:3]
    assert (await box.exec(["cat"])).stdout_bytes == b""
    words = ['"\n' * 500] * 1040
    digest = hashlib.md5("".join(words).encode()).hexdigest()
    assert digest in (await box.exec([*sh('printf %s "$@" | md5sum'), "sh", *words])).stdout
    with pytest.raises(ValueError, match="1 MiB"):
        await box.exec(["true", *words, *words])


async def test_a_process_takes_input_signals_and_a_terminal(box):
    async def expect(output, text):
        seen = b""
        while text not in seen:
            seen += (await anext(output))[1]

    shell = await box.spawn(["sh"], tty=True, size=(30, 90))
    output = shell.output()
    await shell.write("stty size\n")
    await expect(output, b"30 90")
    await shell.resize(40, 100)
    await shell.write("stty size; sleep 900\n")
    await expect(output, b"40 100")
    await eventually(box, "pidof sleep")
    await shell.write("\x03")
    await eventually(box, "! ps -o args | grep -q '^sleep 900'")
    await shell.write("exit 5\n")
    assert (await shell.wait()).exit_code == 5
    with pytest.raises(BrokenPipeError):
        await shell.write("late")

    async with await box.spawn(["cat"]) as cat, await box.spawn(["sleep", "901"]) as sleeper:
        await cat.write(b"one")
        await cat.close_input()
        assert (await cat.wait()).stdout == "one"
        await sleeper.kill(signal.SIGTERM)
        assert (await sleeper.wait()).exit_code == 143


async def test_any_number_run_at_once(box):
    waiting = "touch /tmp/$0; until [ -e /go ]; do sleep 0.5; done; echo $0"
    running = asyncio.gather(*(box.exec([*sh(waiting), str(n)]) for n in range(50)))
    await eventually(box, "[ $(ls /tmp | wc -l) = 50 ]")
    await box.write("/go", "")
    assert [result.stdout for result in await running] == [f"{n}\n" for n in range(50)]
