"""What a worker costs while it only keeps leases, and jobs wait for a place."""

import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from .creating import creating
from .race import Samples
from .rig import IMAGE, Rig, shell

POOL, SANDBOXES, WAITING = "idle", 200, 10_000
# This spans two of the reconciler's listings.
SECONDS = 120


def count_requests(path: Path) -> Counter[str]:
    """Relays the socket at `path` to the engine, and counts what is asked through it."""
    engine = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
    requests: Counter[str] = Counter()

    def pass_on(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if line := re.match(rb"([A-Z]+ )(?:/v[\d.]+)?(/[^? ]*)", data):
                    requests[(line[1] + line[2]).decode()] += 1
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.socket(socket.AF_UNIX) as upstream:
                upstream.connect(engine)
                threading.Thread(target=pass_on, args=(self.request, upstream), daemon=True).start()
                pass_on(upstream, self.request)

    path.unlink(missing_ok=True)
    socketserver.ThreadingUnixStreamServer.request_queue_size = 128
    server = socketserver.ThreadingUnixStreamServer(str(path), Relay)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return requests


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def idle(rig: Rig, _rounds: int) -> Samples:
    """a worker with 200 leased sandboxes and 10,000 jobs that wait for a place"""
    relay, source = rig.scratch / "idle.sock", {"file": {"text": "hello"}}
    requests = count_requests(relay)
    pool = ["--pool", POOL, "--state-dir", str(rig.scratch / "state")]
    flags = [f"--max-sandboxes={SANDBOXES}", f"--allow-image={IMAGE}", "--listen=127.0.0.1:0"]

    def parked() -> int:
        status = json.loads(shell('"$@"', rig.binary, "status", "--json", *pool))
        return int(status["queues"][f"longshore.delay.{POOL}.capacity"]["messages"])

    shell('"$1" declare --pool "$2"', rig.binary, POOL)
    command = [str(rig.binary), "worker", *pool, *flags, "--log-level=error"]
    worker = subprocess.Popen(command, env=os.environ | {"DOCKER_HOST": f"unix://{relay}"})
    with rig.names(SANDBOXES) as names:
        try:
            rig.run([creating(name, source, ttl_secs=3600) for name in names], POOL)
            waiting = [creating(f"waiting-{number}", source) for number in range(WAITING)]
            rig.publish(waiting, POOL, reply=False)
            while parked() < WAITING:
                time.sleep(1)
            requests.clear()
            before = cpu_seconds(worker.pid)
            time.sleep(SECONDS)
            percent = (cpu_seconds(worker.pid) - before) / SECONDS * 100
        finally:
            worker.terminate()
            worker.wait()
    print(f"{percent:.2f}% of a core over {SECONDS} s; it asked the engine {dict(requests)}")
    return {"percent of a core": [percent], "requests": [requests.total()]}
