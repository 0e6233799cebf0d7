import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import inspect_ai
import pytest
from images import DEBIAN
from inspect_ai.log import read_eval_log
from inspect_ai.util import SandboxUnavailableError
from inspect_task import doubling
from rig import run, sh, wait_until, write_files

import longshore
from longshore.integrations.inspect_ai import LongshoreSandboxEnvironment as Provider

INSPECT = Path(sys.executable).with_name("inspect")
HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("no_leak")


def evaluate(task, directory, **options):
    [log] = inspect_ai.eval(task, log_dir=str(directory), display="none", **options)
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return log


def command(directory, *arguments):
    task = ["inspect_task.py", "-T", f"image={DEBIAN}", "-T", "samples=2"]
    return [INSPECT, "eval", *task, "--log-dir", directory, "--display", "none", *arguments]


@asynccontextmanager
async def sample(config):
    await Provider.task_init("task", config)
    try:
        yield await Provider.sample_init("task", config, {})
    finally:
        await Provider.task_cleanup("task", config, True)


def settings(pool, environment, template):
    return pool.docker("inspect", "-f", template, environment.box.container.id)


@pytest.mark.quick
def test_an_evaluation_with_files_and_a_set_up_scores(tmp_path):
    evaluate(doubling(DEBIAN, samples=2), tmp_path)


def test_twenty_samples_run_at_once(pool, tmp_path):
    def release_all():
        wait_until("all", lambda: len(pool.containers()) == 20)
        for container in pool.containers():
            wait_until("its set-up", lambda it=container: pool.has_file(it, "twice"))
            pool.sh(container, "touch /tmp/go")

    waiting = "until [ -e /tmp/go ]; do sleep 0.5; done; cat twice"
    with ThreadPoolExecutor() as threads:
        releasing = threads.submit(release_all)
        log = evaluate(doubling(DEBIAN, command=waiting), tmp_path, max_samples=20)
        releasing.result()
    assert len(log.samples) == 20


def test_a_job_is_a_configuration_and_comes_back_from_the_log(tmp_path):
    app = write_files(tmp_path / "app", {"show": "cat twice"})
    job = longshore.Job(
        create=longshore.Create(image=DEBIAN, idle=True),
        sources=[longshore.from_local(app, "/app")],
    )
    log = evaluate(doubling(job, samples=2, command="sh /app/show"), tmp_path)
    assert read_eval_log(log.location).eval.sandbox.config == job


def test_sandboxes_that_are_kept_go_with_the_cleanup_command(pool, tmp_path):
    run(*command(tmp_path, "--no-sandbox-cleanup"), cwd=HERE)
    first, second = pool.containers()
    assert pool.sh(first, "cat twice").startswith("<")
    run(INSPECT, "sandbox", "cleanup", "longshore", first)
    assert pool.containers() == [second]
    assert "Removed 1" in run(INSPECT, "sandbox", "cleanup", "longshore")
    assert pool.containers() == []


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGKILL])
def test_nothing_stays_when_inspect_dies(pool, tmp_path, death):
    hanging = command(tmp_path, "-T", "command=touch /tmp/began; sleep 600")
    with subprocess.Popen(hanging, cwd=HERE) as process:
        wait_until(
            "both", lambda: sum(pool.has_file(it, "/tmp/began") for it in pool.containers()) == 2
        )
        process.send_signal(death)
    assert death == signal.SIGKILL or pool.containers() == []


async def test_an_image_gets_no_network_and_faults_are_ones_that_the_model_sees(pool):
    async with sample(DEBIAN) as environments:
        environment = environments["default"]
        assert settings(pool, environment, "{{.HostConfig.NetworkMode}}") == "none"
        assert (await environment.exec(sh("/etc/passwd"))).returncode == 126
        assert (await environment.exec(["missing"])).returncode == 127
        with pytest.raises(ValueError, match="embedded null byte"):
            await environment.exec(["echo", "\0"])
        with pytest.raises(TimeoutError) as late:
            await environment.exec(sh("echo begun; sleep 60"), timeout=1)
        assert late.value.truncated_output == "begun\n"
        assert environment.box.container.name in (await environment.connection()).container
        pool.docker("kill", environment.box.container.id)
        with pytest.raises(SandboxUnavailableError):
            await environment.exec(["true"])


async def test_a_compose_file_with_one_service_is_served(pool, tmp_path):
    compose = f"""services:
      box:
        image: {DEBIAN}
        command: sleep 'infinity'
        init: true
        working_dir: /tmp
        environment: [A=b=c]
        network_mode: none
        mem_limit: 0.5gb
        deploy: {{resources: {{limits: {{cpus: '0.5'}}}}}}"""
    async with sample(
        str(write_files(tmp_path, {"compose.yaml": compose}) / "compose.yaml")
    ) as made:
        assert (await made["box"].exec(sh("echo $A $PWD"))).stdout == "b=c /tmp\n"
        limits = "{{with .HostConfig}}{{.NetworkMode}} {{.Memory}} {{.NanoCpus}}{{end}}"
        assert settings(pool, made["box"], limits) == "none 536870912 500000000"


@pytest.mark.parametrize(
    ("compose", "reason"),
    [
        ("services: {a: {image: x}, b: {image: x}}", "2 services"),
        (
            "services: {a: {image: x, privileged: true, volumes: ['/:/host']}}",
            "`volumes`, `privileged`",
        ),
        ("services: {a: {image: x, network_mode: host}}", "`network_mode`"),
        ("services: {a: {image: x}}\nnetworks: {default: {internal: true}}", "`networks`"),
        (
            "services: {a: {image: x, deploy: {resources: {reservations: {cpus: 1}}}}}",
            "reservations",
        ),
        ("services: {a: {build: {context: ., no_cache: true}}}", "`build.no_cache`"),
        ("services: {a: {image: '${IMAGE}'}}", "variables"),
        ("services: {a: {image: x, environment: [TOKEN]}}", "no value"),
    ],
)
async def test_no_part_of_a_compose_file_is_ignored(tmp_path, compose, reason):
    file = write_files(tmp_path, {"compose.yaml": compose}) / "compose.yaml"
    with pytest.raises(ValueError, match=reason):
        await Provider.task_init("task", str(file))


async def test_a_dockerfile_is_built_only_with_no_broker(pool, tmp_path):
    files = {"Dockerfile": f"FROM {DEBIAN}\nCOPY built /built", "built": "yes"}
    dockerfile = str(write_files(tmp_path, files) / "Dockerfile")
    if pool.opener == "connect":
        with pytest.raises(ValueError, match="builds no images"):
            await Provider.task_init("task", dockerfile)
        return
    async with sample(dockerfile) as environments:
        assert await environments["default"].read_file("/built") == "yes"
        image = settings(pool, environments["default"], "{{.Config.Image}}")
    pool.docker("rmi", image)


@pytest.mark.parametrize(
    ("more", "runs"),
    [pytest.param("", 1, marks=pytest.mark.quick), ("sleep 900 &", 3), ("touch /dev/shm/a", 3)],
)
async def test_a_set_up_runs_once_unless_a_snapshot_would_lack_some_of_it(pool, more, runs):
    drawing = longshore.SetupCommand(
        command=sh(f"cat /proc/sys/kernel/random/uuid > /tmp/drawn; {more}")
    )
    job = longshore.Job(create=longshore.Create(image=DEBIAN, idle=True), setup=[drawing])
    async with sample(job) as first:
        second = await Provider.sample_init("task", job, {})
        drawn = {await each["default"].read_file("/tmp/drawn") for each in (first, second)}
        assert (
            settings(pool, second["default"], '{{index .Config.Labels "inspect.task"}}') == "task"
        )
        third = await Provider.sample_init("task", job, {})
        assert len(drawn | {await third["default"].read_file("/tmp/drawn")}) == runs
    async with pool.connect() as client:
        assert [it for it in await client.snapshots() if it.state == "ready"] == []


async def test_a_snapshot_that_has_gone_is_prepared_again(pool):
    job = longshore.Job(
        create=longshore.Create(image=DEBIAN, idle=True),
        setup=[longshore.SetupCommand(command=["touch", "/tmp/made"])],
    )
    async with sample(job), pool.connect() as client:
        for snapshot in await client.snapshots():
            await client.remove_snapshot(snapshot.id)
        later = await Provider.sample_init("task", job, {})
        assert await later["default"].read_file("/tmp/made") == ""
