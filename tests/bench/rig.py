"""Two pools of one worker each, a producer for them, and fresh containers."""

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
# The two workers have default settings, and only the first has --allow-direct.
GRANTED, PLAIN = "granted", "plain"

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


def jobs_queue(pool: str) -> str:
    return f"longshore.jobs.{pool}"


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
        for pool in (GRANTED, PLAIN):
            shell('"$1" declare --pool "$2"', self.binary, pool)

    def __enter__(self) -> Self:
        self.start_workers()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_workers()

    def start_workers(self) -> None:
        flags = ["--source-root", self.scratch, "--state-dir", self.scratch / "state"]
        flags += ["--allow-url", self.web.url, "--allow-image", "longshore-test/*"]
        flags += ["--listen", "127.0.0.1:0", "--log-level", os.getenv("BENCH_LOG", "error")]
        self.workers = {
            pool: subprocess.Popen([self.binary, "worker", "--pool", pool, *map(str, flags), *own])
            for pool, own in ((GRANTED, ["--allow-direct"]), (PLAIN, []))
        }
        while not all(self.depth(pool).consumer_count for pool in self.workers):
            time.sleep(0.05)

    def stop_workers(self) -> None:
        for worker in self.workers.values():
            worker.terminate()
            worker.wait()

    def restart_workers(self) -> None:
        """Resets their peak memory."""
        self.stop_workers()
        self.start_workers()

    def empty_cache(self) -> None:
        script = '"$1" cache prune --state-dir "$2"'
        while "kept 0" not in shell(script, self.binary, self.scratch / "state"):
            time.sleep(0.1)

    def remove_bases(self) -> None:
        for pool in self.workers:
            shell(
                'docker volume ls -qf "$1" | xargs -r docker volume rm -f',
                f"label=longshore.pool={pool}",
            )

    def peak_memory_mib(self, pool: str) -> float:
        status = Path(f"/proc/{self.workers[pool].pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def publish(self, jobs: list[Job], pool: str, reply: bool = True) -> None:
        properties = pika.BasicProperties(delivery_mode=2, reply_to=self.inbox if reply else None)
        for each in jobs:
            self.channel.basic_publish("", jobs_queue(pool), json.dumps(each), properties)

    def run(self, jobs: list[Job], pool: str = GRANTED, **report: object) -> None:
        """From publishing the first job to the last verdict, whose source must match `report`."""
        self.publish(jobs, pool)
        for _ in jobs:
            event = json.loads(next(self.replies)[2] or "{}")
            assert event.get("type") == "longshore.import.succeeded", event
            assert report.items() <= event["data"]["sources"][0].items(), event

    def depth(self, pool: str) -> Any:
        return self.channel.queue_declare(jobs_queue(pool), passive=True).method

    @contextmanager
    def names(self, count: int = 1) -> Iterator[list[str]]:
        """For containers that are yet to be made. They are removed afterwards."""
        names = [f"bench-{uuid.uuid4()}" for _ in range(count)]
        try:
            yield names
        finally:
            shell('docker rm -f -v "$@" 2>/dev/null', *names)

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
