"""A worker with default settings, a producer for it, and fresh containers."""

import json
import os
import platform
import subprocess
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import docker
import pika

from .web import WebServer

IMAGE = "longshore-test/gnu"
USER = "agent"
DEST = "/workspace"
JOBS_QUEUE = "longshore.jobs.default"

Job = dict[str, Any]


def shell(script: str, *arguments: object) -> str:
    """Runs `script` with `arguments` as $1, $2 and so on."""
    command = ["bash", "-o", "pipefail", "-ec", script, "bash", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def job(container: str, source: Path | Job, **fields: object) -> Job:
    """`source` is a path, or the fields of another origin."""
    origin = {"path": str(source)} if isinstance(source, Path) else source
    sources = [{**origin, "dest": DEST}]
    return {"id": str(uuid.uuid4()), "container": container, "sources": sources, **fields}


class Rig:
    def __init__(self, binary: Path, scratch: Path) -> None:
        self.binary, self.scratch = binary, scratch
        self.engine = docker.from_env(version="auto", timeout=3600)
        # Without heartbeats, since a peer may keep this thread busy for minutes.
        url = os.environ["LONGSHORE_AMQP_URL"] + "?heartbeat=0"
        self.channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
        self.inbox = str(self.channel.queue_declare("", exclusive=True).method.queue)
        self.replies = self.channel.consume(self.inbox, auto_ack=True, inactivity_timeout=1800)
        self.web = WebServer(scratch)
        self.declare()

    def declare(self) -> None:
        subprocess.run([self.binary, "declare"], check=True, stdout=subprocess.DEVNULL)

    def __enter__(self) -> Self:
        self.start_worker()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_worker()

    def start_worker(self) -> None:
        flags = ["--source-root", self.scratch, "--state-dir", self.scratch / "state"]
        flags += ["--allow-url", self.web.url]
        quiet = ["--listen", "127.0.0.1:0", "--log-level", "error"]
        self.worker = subprocess.Popen([self.binary, "worker", *map(str, flags), *quiet])

    def stop_worker(self) -> None:
        self.worker.terminate()
        self.worker.wait()

    def restart_worker(self) -> None:
        """Resets its peak memory."""
        self.stop_worker()
        self.start_worker()

    def empty_cache(self) -> None:
        script = '"$1" cache prune --state-dir "$2"'
        while "kept 0" not in shell(script, self.binary, self.scratch / "state"):
            time.sleep(0.1)

    def peak_memory_mib(self) -> float:
        status = Path(f"/proc/{self.worker.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def publish(self, jobs: list[Job], reply: bool = True) -> None:
        properties = pika.BasicProperties(delivery_mode=2, reply_to=self.inbox if reply else None)
        for each in jobs:
            self.channel.basic_publish("", JOBS_QUEUE, json.dumps(each), properties)

    def run(self, jobs: list[Job]) -> None:
        """From publishing the first job to the last verdict."""
        self.publish(jobs)
        self.await_success(len(jobs))

    def await_success(self, count: int) -> None:
        for _ in range(count):
            event = json.loads(next(self.replies)[2] or "{}")
            assert event.get("type") == "longshore.import.succeeded", event

    def queued(self) -> int:
        return self.channel.queue_declare(JOBS_QUEUE, passive=True).method.message_count or 0

    @contextmanager
    def containers(self, count: int = 1) -> Iterator[list[str]]:
        """Running, with a user whose name has to be looked up."""

        def start(_: int) -> str:
            labels = {"longshore.managed": "true"}
            options = {"user": USER, "labels": labels, "network_mode": "none", "detach": True}
            return str(self.engine.containers.run(IMAGE, **options).id)

        with ThreadPoolExecutor(4) as pool:
            ids = list(pool.map(start, range(count)))
            try:
                yield ids
            finally:
                list(pool.map(lambda id: self.engine.api.remove_container(id, force=True), ids))

    def describe(self) -> str:
        info = self.engine.info()
        return (
            f"{os.cpu_count()} cores, {info['MemTotal'] >> 30} GiB, Linux {platform.release()}, "
            f"engine {info['ServerVersion']} on {info['Driver']}"
        )
