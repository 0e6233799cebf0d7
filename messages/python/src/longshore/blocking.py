"""The client for code without asyncio. It has the methods and the arguments of `longshore.Client`.

A thread in the background keeps the connection and renews the leases, so the calling code may block
for as long as it likes. Any number of threads can share one client, but each process needs its own.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from datetime import datetime
from ssl import SSLContext

from . import _client
from ._blocking_sandbox import Process, Sandbox
from ._broker import ProgressCallback
from ._events import Lease, SandboxInfo, Snapshot, Verdict
from ._loop import Loop
from ._wire import AnyJob

__all__ = ["Client", "Process", "Sandbox", "connect", "connect_or_local", "local"]


def connect(
    url: str | None = None,
    pools: Sequence[str] | None = None,
    *,
    ssl_context: SSLContext | None = None,
    resend_after: float = _client.RESEND_AFTER_SECS,
) -> AbstractContextManager["Client"]:
    """Connects to the broker, as `longshore.connect` does."""
    return _around(_client.connect(url, pools, ssl_context=ssl_context, resend_after=resend_after))


def local(
    *, profiles: str | os.PathLike[str] | None = None, max_sandboxes: int | None = None
) -> AbstractContextManager["Client"]:
    """Needs no broker, as `longshore.local`."""
    return _around(_client.local(profiles=profiles, max_sandboxes=max_sandboxes))


def connect_or_local() -> AbstractContextManager["Client"]:
    """This is `connect()` if `LONGSHORE_AMQP_URL` is set, and otherwise `local()`."""
    return _around(_client.connect_or_local())


@contextmanager
def _around(manager: AbstractAsyncContextManager[_client.Client]) -> Iterator["Client"]:
    loop = Loop()
    try:
        with loop.enter(manager) as client:
            yield Client(loop, client)
    finally:
        loop.stop()


class Client:
    """Get one from `connect` or `local`. A progress callback runs on the client's own thread."""

    def __init__(self, loop: Loop, client: _client.Client) -> None:
        self._loop, self._client = loop, client

    def run(
        self,
        job: AnyJob,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Runs a job, and gives its verdict if it succeeded. Otherwise it raises `JobFailed`."""
        running = self._client.run(job, pool=pool, on_progress=on_progress, timeout=timeout)
        return self._loop.call(running)

    @contextmanager
    def sandbox(
        self,
        job: AnyJob | str | Snapshot,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Iterator[Sandbox]:
        """Runs a job as `run` does, and keeps its container until the block ends in any way."""
        manager = self._client.sandbox(job, pool=pool, on_progress=on_progress, timeout=timeout)
        with self._loop.enter(manager) as sandbox:
            yield Sandbox._around(sandbox, self._loop)

    def prepare(
        self,
        job: AnyJob,
        *,
        ttl_secs: int | None = None,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """Gives a snapshot of the job's sandbox, and runs the job only if the pool has none."""
        preparing = self._client.prepare(
            job, ttl_secs=ttl_secs, pool=pool, on_progress=on_progress, timeout=timeout
        )
        return self._loop.call(preparing)

    def snapshots(self, *, pool: str | None = None) -> list[Snapshot]:
        """Lists the pools' snapshots."""
        return self._loop.call(self._client.snapshots(pool=pool))

    def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """No more sandboxes start from it, and it goes with the last that uses it."""
        self._loop.call(self._client.remove_snapshot(snapshot))

    def renew(self, job_id: str, ttl_secs: int, *, pool: str | None = None) -> Lease:
        """Makes the job's container end in `ttl_secs`. It raises `SandboxLost` if that is gone."""
        return self._loop.call(self._client.renew(job_id, ttl_secs, pool=pool))

    def detach(self, job_id: str, ttl_secs: int, *, pool: str | None = None) -> Lease:
        """Lets a sandbox outlive its block and this program, for `ttl_secs`."""
        return self._loop.call(self._client.detach(job_id, ttl_secs, pool=pool))

    def release(self, job_id: str, *, pool: str | None = None) -> Lease:
        """Removes the job's container now. A job that has no verdict yet fails as `cancelled`."""
        return self._loop.call(self._client.release(job_id, pool=pool))

    def attach(self, job_id: str, *, pool: str | None = None) -> Sandbox:
        """Gives the sandbox of a job that anyone has run. This neither renews nor releases it."""
        return Sandbox._around(self._loop.call(self._client.attach(job_id, pool=pool)), self._loop)

    def sandboxes(
        self, *, labels: Mapping[str, str] | None = None, pool: str | None = None
    ) -> list[SandboxInfo]:
        """Lists what the pools hold, or only the containers that have all these labels."""
        return self._loop.call(self._client.sandboxes(labels=labels, pool=pool))

    def jobs(
        self, *, failed: bool | None = None, since: datetime | None = None, pool: str | None = None
    ) -> list[Verdict]:
        """Lists the latest verdicts, newest first."""
        return self._loop.call(self._client.jobs(failed=failed, since=since, pool=pool))
