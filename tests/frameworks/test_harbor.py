import asyncio
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from images import DEBIAN
from rig import run, until, wait_until, write_files

from longshore.integrations.harbor import LongshoreEnvironment

HARBOR = Path(sys.executable).with_name("harbor")
pytestmark = pytest.mark.usefixtures("no_leak")

CHECK = """#!/bin/bash
[ "$(cat /home/agent/answer)" = 42 ] && [ "$(ls /sys/class/net)" = lo ]
echo $((1 - $?)) > /logs/verifier/reward.txt
"""


def trial(directory, solution="echo 42 > answer", image=f'docker_image = "{DEBIAN}"', **files):
    files |= {
        "task.toml": f'[environment]\n{image}\ncpus = 1\nmemory_mb = 256\nnetwork_mode = "no-network"',
        "instruction.md": "Answer.",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": CHECK,
    }
    task = write_files(directory / "task", files)
    (task / "environment").mkdir(exist_ok=True)
    ours = ["--env", "longshore.integrations.harbor:LongshoreEnvironment"]
    return [HARBOR, "run", "-p", task, "-a", "oracle", *ours, "-o", directory / "jobs", "-q"]


def reward(directory):
    [file] = directory.glob("jobs/*/*/result.json")
    result = json.loads(file.read_text())
    assert result["exception_info"] is None
    return result["verifier_result"]["rewards"]["reward"]


def environment(directory, policy=None, mounts=None, **config):
    return LongshoreEnvironment(
        environment_dir=directory / "environment",
        environment_name="task",
        session_id="trial",
        trial_paths=TrialPaths(directory / "trial"),
        task_env_config=EnvironmentConfig(docker_image=DEBIAN, **config),
        network_policy=NetworkPolicy(**policy or {}),
        mounts=mounts,
    )


@asynccontextmanager
async def started(directory, **options):
    made = environment(directory, **options)
    await made.start(force_build=False)
    try:
        yield made
    finally:
        await made.stop(delete=True)


@pytest.mark.parametrize(("answer", "earned"), [(42, 1), (41, 0)])
def test_an_oracle_earns_its_reward_only_if_it_is_right(tmp_path, answer, earned):
    run(*trial(tmp_path, f"echo {answer} > answer"))
    assert reward(tmp_path) == earned


def test_a_dockerfile_is_built_only_with_no_broker(pool, tmp_path):
    files = {"environment/Dockerfile": f"FROM {DEBIAN}\nCOPY right /", "environment/right": "42"}
    command = trial(tmp_path, "cp /right answer", image="", **files)
    if pool.opener == "local":
        before = set(pool.docker("images", "-q", "longshore-build").split())
        run(*command)
        pool.docker("rmi", *set(pool.docker("images", "-q", "longshore-build").split()) - before)
        assert reward(tmp_path) == 1
    else:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "builds no images" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGKILL])
def test_nothing_stays_when_harbor_dies(pool, tmp_path, death):
    with subprocess.Popen(trial(tmp_path, "touch /tmp/began; sleep 600")) as process:
        wait_until("it", lambda: any(pool.has_file(it, "/tmp/began") for it in pool.containers()))
        process.send_signal(death)
    assert death == signal.SIGKILL or pool.containers() == []


@pytest.mark.quick
async def test_limits_hold_and_files_travel_as_with_docker_cp(pool, tmp_path):
    write_files(tmp_path, {"environment/data/a": "a", "b": "b"})
    limits = {"cpus": 0.5, "memory_mb": 64, "policy": {"network_mode": "no-network"}}
    async with started(tmp_path, env={"A": "1"}, **limits) as box:
        template = "{{with .HostConfig}}{{.NetworkMode}} {{.Memory}} {{.NanoCpus}}{{end}}"
        assert (
            pool.docker("inspect", "-f", template, *pool.containers()) == "none 67108864 500000000"
        )
        await box.upload_file(tmp_path / "b", "/home/agent/data")
        done = await box.exec("echo $A; stat -c %U . data/b >&2; cat data/*; exit 3")
        assert (done.stdout, done.return_code) == ("1\nagent\nroot\nab", 3)
        await box.download_dir("/home/agent/data", tmp_path / "out/data")
        await box.download_file("/etc/shadow", tmp_path / "out/as/root")
    assert (tmp_path / "out/data/a").read_text() == "a"
    assert (tmp_path / "out/as/root").read_text().startswith("root:")


async def test_a_task_may_work_in_the_root_and_have_a_log_that_grows(tmp_path):
    (write_files(tmp_path / "environment", {"data/a": "a"}) / "link").symlink_to("data/a")
    async with started(tmp_path, workdir="/") as box:
        assert (await box.exec("readlink link; cat link")).stdout == "data/a\na"
        await box.exec(
            "cd /tmp; head -c 5M /dev/zero > log; while sleep 0.005; do echo; done >> log &"
        )
        await box.download_dir("/tmp", tmp_path / "out")
    assert (tmp_path / "out/log").stat().st_size >= 5 << 20


async def test_a_phase_that_is_cancelled_kills_its_command(pool, tmp_path):
    async with started(tmp_path) as box:
        [container], heard = pool.containers(), asyncio.Queue()
        with box.scoped_output_callback(lambda text, _: heard.put(text)):
            phase = asyncio.create_task(box.exec("echo begun; sleep 600 & sleep 601"))
        assert await heard.get() == "begun\n"
        phase.cancel()
        await until("the kill", lambda: "sleep 60" not in pool.docker("top", container))
        with pytest.raises(RuntimeError, match="timed out"):
            await box.exec("sleep 60", timeout_sec=1)


def test_what_cannot_be_enforced_is_refused(tmp_path):
    with pytest.raises(ValueError, match="allowlist"):
        environment(tmp_path, {"network_mode": "allowlist", "allowed_hosts": ["a.example"]})
    with pytest.raises(RuntimeError, match="GPU"):
        environment(tmp_path, gpus=1)
    with pytest.raises(ValueError, match="mounts"):
        environment(tmp_path, mounts=[{"type": "bind", "source": "/a", "target": "/b"}])
    write_files(tmp_path, {"environment/docker-compose.yaml": "services: {db: {image: x}}"})
    with pytest.raises(ValueError, match="Compose"):
        environment(tmp_path)


@pytest.mark.quick
async def test_trials_share_one_upload_of_a_large_environment(pool, tmp_path):
    write_files(tmp_path / "environment", {".hidden": "h", "data/big": "x" * (16 << 20)})
    async with (
        started(tmp_path, workdir="/tmp") as first,
        started(tmp_path, workdir="/tmp") as second,
    ):
        await first.exec("rm -r data")
        said = await second.exec(
            "stat -c '%a %u' .; cat .hidden; wc -c < data/big; ls -d /.longshore*"
        )
        assert said.stdout.split() == ["1777", "0", f"h{16 << 20}", "/.longshore"]
        async with pool.connect() as client:
            assert [it.sandboxes for it in await client.snapshots()] == [2]
