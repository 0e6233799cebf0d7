"""Real pools, engines and brokers for the tests of the Python client."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pika

import longshore

REPO = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target")) / "debug/longshore"
CLIENT = {"PYTHONPATH": str(REPO / "messages/python/src")}
IMAGE = "longshore-test/busybox"
PATIENCE_SECS = 90


def run(*command, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def service(name, *arguments, env=None):
    return run(REPO / "scripts/services" / name, *arguments, env=env)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def commit_all(directory):
    run("git", "init", "-q", "-b", "main", cwd=directory)
    run("git", "add", "-A", cwd=directory)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "-qm", "all", cwd=directory)
    return run("git", "rev-parse", "HEAD", cwd=directory)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


async def until(what, condition):
    """Waits on another thread, so that the client goes on working."""
    return await asyncio.to_thread(wait_until, what, condition)


def sh(script):
    return ["sh", "-c", script]


def creating(*setup, **fields):
    """A job for a new container, with these shell scripts as its set-up."""
    fields.setdefault("sources", [longshore.from_content("hello", "/work/file")])
    commands = [longshore.SetupCommand(command=sh(script)) for script in setup]
    return longshore.Job(create=longshore.Create(image=IMAGE), setup=commands, **fields)


class Pool:
    def __init__(self, url, directory, docker_host=None):
        self.url, self.name = url, f"py-{uuid.uuid4().hex[:12]}"
        self.directory = directory / self.name
        self.sources = self.directory / "sources"
        self.sources.mkdir(parents=True)
        self.env = {"LONGSHORE_AMQP_URL": url, "LONGSHORE_POOL": self.name}
        self.env["LONGSHORE_STATE_DIR"] = str(self.directory / "state")
        self.env |= {"DOCKER_HOST": docker_host} if docker_host else {}
        self.workers = []
        # What verdicts call the pool, and the label that its containers have.
        self.pool, self.label = self.name, f"longshore.pool={self.name}"
        # How a program that has `env` gets its client.
        self.opener = "connect"
        self.prepare()

    def prepare(self):
        self.longshore("declare")

    def longshore(self, *arguments):
        return run(BINARY, *arguments, env=self.env)

    def docker(self, *arguments):
        return run("docker", *arguments, env=self.env)

    def connect(self, **options):
        return longshore.connect(self.url, [self.name], **options)

    def connect_blocking(self):
        return longshore.blocking.connect(self.url, [self.name])

    def start_worker(self, *flags, may_create=True):
        flags += ("--listen", free_address(), "--source-root", self.sources)
        flags += ("--shutdown-grace", "1s")
        flags += ("--allow-image", "longshore-test/*") if may_create else ()
        with open(self.directory / "log", "a") as log:
            command = [BINARY, "worker", *flags]
            self.workers.append(subprocess.Popen(command, env=os.environ | self.env, stderr=log))
        wait_until("a worker", lambda: self.queue().consumer_count == len(self.workers))
        return self

    def stop_workers(self, death=signal.SIGTERM):
        while self.workers:
            worker = self.workers.pop()
            worker.send_signal(death)
            worker.wait()

    def queue(self, kind="jobs"):
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            queue = f"longshore.{kind}.{self.name}"
            return connection.channel().queue_declare(queue, passive=True).method

    def status(self, job_id):
        """What the ledger says of a job, or nothing."""
        command = [BINARY, "status", job_id, "--json"]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, check=False)
        return json.loads(done.stdout) if done.returncode == 0 else {}

    def error_code(self, job_id):
        verdict = self.status(job_id).get("event") or {}
        return verdict.get("data", {}).get("error", {}).get("code")

    def containers(self):
        return self.docker("ps", "-af", f"label={self.label}", "--format", "{{.Names}}").split()

    def existing_container(self, *flags):
        labels = ["--label", "longshore.managed=true", "--label", self.label]
        return self.docker("run", "-d", *(flags or ["--network", "none"]), *labels, IMAGE)

    def sh(self, container, script, user="0"):
        return self.docker("exec", "-u", user, container, *sh(script))

    def has_file(self, container, path):
        command = ["docker", "exec", container, "test", "-e", path]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, check=False)
        return done.returncode == 0

    def snapshot_images(self):
        listed = self.docker("images", "--format", "{{.Repository}}:{{.Tag}}").split()
        return [it for it in listed if "longshore-snapshot:" in it and it.endswith(f".{self.pool}")]

    def leftovers(self):
        """All that the pool has in the engine, apart from the bases of overlays."""
        volumes = self.docker("volume", "ls", "-q", "--filter", f"label={self.label}").split()
        bases = ("longshore-tree-", "longshore-snapshot-")
        return (
            self.containers()
            + self.snapshot_images()
            + [it for it in volumes if not it.startswith(bases)]
        )

    def remove_snapshots(self):
        if images := self.snapshot_images():
            self.docker("rmi", *images)

    def close(self):
        self.stop_workers()
        print((self.directory / "log").read_text() if (self.directory / "log").exists() else "")
        if containers := self.containers():
            self.docker("rm", "-f", "-v", *containers)
        self.remove_snapshots()
        label = f"label=longshore.pool={self.name}"
        if volumes := self.docker("volume", "ls", "-q", "--filter", label).split():
            self.docker("volume", "rm", *volumes)


class LocalPool(Pool):
    """What `local()` uses, once `env` is this process's."""

    def __init__(self, directory):
        super().__init__("", directory)

    def prepare(self):
        self.pool, self.label, self.opener = "local", f"test={self.name}", "local"
        profile = json.dumps({"Labels": {"test": self.name}})
        write_files(self.directory, {"profiles/default.json": profile})
        self.env = {
            "LONGSHORE_STATE_DIR": str(self.directory / "state"),
            "LONGSHORE_PROFILES": str(self.directory / "profiles"),
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
        }

    def remove_snapshots(self):
        """Other programs' have the same labels, so only the ledger tells them apart."""
        if list(self.directory.glob("state/local/*/ledger.db")):
            listed = json.loads(self.longshore("snapshots", "--local", "--json"))
            if ids := [snapshot["id"] for snapshot in listed]:
                self.longshore("snapshots", "--local", "remove", *ids)

    def connect(self, **options):
        return longshore.local(**options)

    def connect_blocking(self):
        return longshore.blocking.local()


def without_privilege(*command):
    """Root may read anything otherwise."""
    dropping = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    return [*(dropping if os.geteuid() == 0 else []), *command]


def peak_kib(process_id):
    return int(Path(f"/proc/{process_id}/status").read_text().partition("VmHWM:")[2].split()[0])
