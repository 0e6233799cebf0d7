"""The asynchronous client."""

import asyncio
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from ssl import SSLContext
from typing import Any

from ._amqp import BrokerAddress
from ._broker import Broker, ProgressCallback, Request
from ._calls import Answer, call
from ._commands import Commands
from ._errors import CallFailed, JobFailed, PoolNotFound, SandboxLost
from ._events import Lease, SandboxInfo, Snapshot, Verdict, is_snapshot_id
from ._leases import ANSWER_SECS, Claim, Leases, renewal_pause
from ._pipe import POOL, Child
from ._pools import Pools
from ._sandbox import Route, Sandbox
from ._selection import add_global_rules, obeys_git
from ._session import Address, Incoming
from ._upload import Sender, Uploads, trees_of
from ._wire import AnyJob, creates, decode, encode, fields_of, jobs_queue, snapshot_in

log = logging.getLogger("longshore")

DEFAULT_TTL_SECS = 300
RESEND_AFTER_SECS = 60.0


@asynccontextmanager
async def connect(
    url: str | None = None,
    pools: Sequence[str] | None = None,
    *,
    ssl_context: SSLContext | None = None,
    resend_after: float = RESEND_AFTER_SECS,
) -> AsyncIterator["Client"]:
    """Connects to the broker, and stays connected until the block ends.

    `url` defaults to `LONGSHORE_AMQP_URL`, and then to RabbitMQ on this machine. `pools` defaults
    to `LONGSHORE_POOL`, and then to `["default"]`. A job that has no verdict after `resend_after`
    seconds is sent again, which is harmless.

    It raises `BrokerError` if it cannot connect, and `PoolNotFound` for a mistyped pool. When the
    block ends, unfinished jobs are called off and open sandboxes are released.
    """
    if not resend_after > 0:
        raise ValueError("resend_after must be more than 0 seconds")
    if url is None:
        url = os.environ.get("LONGSHORE_AMQP_URL") or "amqp://127.0.0.1:5672"
    if pools is None:
        pools = [os.environ.get("LONGSHORE_POOL") or "default"]
    async with _client(BrokerAddress(url, ssl_context), pools, resend_after) as client:
        yield client


@asynccontextmanager
async def local(
    *, profiles: str | os.PathLike[str] | None = None, max_sandboxes: int | None = None
) -> AsyncIterator["Client"]:
    """Gives the same client as `connect`, with no broker. It needs Docker on this machine.

    Its worker is a child of this process, and may do whatever this user may. `profiles` is a
    directory of profiles. Jobs wait while this client has `max_sandboxes` containers. Its leased
    sandboxes are removed when the block ends, or when this process dies in any way.
    """
    if max_sandboxes is not None and not max_sandboxes > 0:
        raise ValueError("max_sandboxes must be more than 0, or None")
    flags = [f"--profiles={os.path.abspath(profiles)}"] if profiles is not None else []
    flags += [f"--max-sandboxes={max_sandboxes}"] if max_sandboxes else []
    async with _client(Child(flags), [POOL], RESEND_AFTER_SECS) as client:
        yield client


def has_broker() -> bool:
    """Whether the environment names one."""
    return bool(os.environ.get("LONGSHORE_AMQP_URL"))


def connect_or_local() -> AbstractAsyncContextManager["Client"]:
    """This is `connect()` if `LONGSHORE_AMQP_URL` is set, and otherwise `local()`."""
    return connect() if has_broker() else local()


@asynccontextmanager
async def _client(
    address: Address, pools: Sequence[str], resend_after: float
) -> AsyncIterator["Client"]:
    broker = Broker(address)
    client = Client(broker, Pools(broker, pools), resend_after)
    try:
        await broker.open()
        await client._pools.check()
        yield client
    finally:
        await client._close()


class Client:
    """Runs any number of jobs at a time. Get one from `connect` or `local`."""

    def __init__(self, broker: Broker, pools: Pools, resend_after: float) -> None:
        self._broker, self._pools, self._resend_after = broker, pools, resend_after
        self._leases, self._commands = Leases(broker), Commands(broker)
        self._uploads = Uploads(broker)

    @property
    def is_local(self) -> bool:
        """Whether it has come from `local`."""
        return self._broker.is_local

    async def run(
        self,
        job: AnyJob,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Verdict:
        """Runs a job, and gives its verdict if it succeeded. Otherwise it raises `JobFailed`.

        The container stays afterwards. To have it removed, use `sandbox` instead.

        If the task is cancelled or `timeout` seconds pass, the job is cancelled too, and a
        container that it created is removed. With several pools, a job for an existing container
        must name that container's `pool`.
        """
        return await self._run(job, fields_of(job), pool, on_progress, timeout)

    @asynccontextmanager
    async def sandbox(
        self,
        job: AnyJob | str | Snapshot,
        *,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[Sandbox]:
        """Runs a job as `run` does, and keeps its container until the block ends in any way.

        The container has a lease of the job's `ttl_secs`, or else of five minutes, which is
        renewed in the background. So the pool removes it even if this process is killed.
        If the client learns that the container is gone or was killed, the block's end raises
        `SandboxLost`. An image's name stands for a job that creates an idle container of it,
        and a snapshot or its id for one that starts from that.
        """
        job = job.id if isinstance(job, Snapshot) else job
        if isinstance(job, str):
            create = {"snapshot": job} if is_snapshot_id(job) else {"image": job, "idle": True}
            job = {"create": create}
        fields = fields_of(job)
        if creates(fields) and "snapshot" in fields:
            raise ValueError("a job with `create` and `snapshot` leaves no sandbox; use prepare()")
        if fields.get("ttl_secs") is None:
            fields["ttl_secs"] = DEFAULT_TTL_SECS
        claim = None
        try:
            async with _time_limit(timeout, fields["id"]):
                claim, reply = await self._submit(job, fields, "release", pool, on_progress)
                sandbox = self._handle(reply.body)
                claim.container_id = sandbox.container.id
                lease: Sandbox | Lease = sandbox
                # Such a verdict may be old, and its lease nearly or wholly over.
                age = time.monotonic() - claim.job.made_at
                if reply.is_repeated or age > renewal_pause(sandbox, fields["ttl_secs"]):
                    lease = await self.renew(sandbox.job_id, fields["ttl_secs"], pool=sandbox.pool)
            self._leases.keep_renewing(claim, fields["ttl_secs"], lease)
            yield sandbox
        finally:
            if claim and (ending := self._leases.end(claim)):
                await asyncio.wait([ending], timeout=ANSWER_SECS)
        if claim.is_lost:
            raise _lost(sandbox.job_id)
        if claim.exit_code > 128:
            raise SandboxLost(
                f"the container of job {sandbox.job_id!r} was killed, with exit code "
                f"{claim.exit_code}: someone stopped it, or it ran out of memory"
            )

    async def prepare(
        self,
        job: AnyJob,
        *,
        ttl_secs: int | None = None,
        pool: str | None = None,
        on_progress: ProgressCallback | None = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """Runs a job with `create`, takes a snapshot of its sandbox, and removes that.

        The job does not run if the pool has a snapshot from the same image, profile, content,
        commands and `env`, or while another caller's is making one. Its `id` and `container` are
        not used. The snapshot stays for `ttl_secs` after each use, by default the job's or a day.
        The pool may evict it sooner, so call this again after `snapshot_not_found`.
        """
        fields = fields_of(job, is_anonymous=True)
        fields.setdefault("snapshot", {})
        if ttl_secs is not None:
            fields["snapshot"] = {"ttl_secs": ttl_secs}
        return snapshot_in(await self._run(job, fields, pool, on_progress, timeout))

    async def snapshots(self, *, pool: str | None = None) -> list[Snapshot]:
        """Lists the pools' snapshots."""
        answers = await self._ask_each(pool, {"call": "snapshots"})
        listed = (answer.fields.get("snapshots", []) for answer in answers.values())
        return [Snapshot(**fields) for each in listed for fields in each]

    async def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """No more sandboxes start from it, and it goes with the last that uses it.

        One that is gone already is no error.
        """
        snapshot_id = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
        fields = {"call": "remove_snapshot", "snapshot": snapshot_id}
        await call(self._broker, self._pools.of_snapshot(snapshot_id), fields)

    async def renew(self, job_id: str, ttl_secs: int, *, pool: str | None = None) -> Lease:
        """Makes the job's container end in `ttl_secs`. It raises `SandboxLost` if that is gone."""
        return await self._renew(job_id, pool, ttl_secs=ttl_secs)

    async def detach(self, job_id: str, ttl_secs: int, *, pool: str | None = None) -> Lease:
        """Lets a sandbox outlive its block and this program, for `ttl_secs`."""
        lease = await self._renew(job_id, pool, ttl_secs=ttl_secs, detach=True)
        if self._leases.let_go(lease.pool, job_id):
            # A renewal of the block's may have come in between, with its shorter time.
            return await self._renew(job_id, pool, ttl_secs=ttl_secs, detach=True)
        return lease

    async def _renew(self, job_id: str, pool: str | None, **fields: object) -> Lease:
        message = {"renew": job_id} | fields
        lease = await self._leases.ask(self._pools.home(job_id, pool), job_id, message)
        if lease.kind != "renewed":
            raise _lost(job_id)
        return lease

    async def release(self, job_id: str, *, pool: str | None = None) -> Lease:
        """Removes the job's container now. A job that has no verdict yet fails as `cancelled`."""
        pool = self._pools.home(job_id, pool)
        self._leases.stop_renewing(pool, job_id)
        lease = await self._leases.ask(pool, job_id, {"release": job_id})
        if lease.container is None and lease.attempt == 0:
            log.warning(
                "job %r has not begun in pool %s, and now never will; if you expected a container, "
                "give the job's id rather than the container's name",
                job_id,
                pool,
            )
        return lease

    async def attach(self, job_id: str, *, pool: str | None = None) -> Sandbox:
        """Gives the sandbox of a job that anyone has run. This neither renews nor releases it."""
        pools = self._pools.names(job_id, pool)
        failure: Exception = CallFailed(
            "no_sandbox",
            f"job {job_id!r} has no verdict with a container in {' or '.join(pools)}; give the "
            "job's id rather than the container's name, and wait until it has ended",
        )
        for name in pools:
            try:
                answer = await call(self._broker, name, {"call": "status", "job_id": job_id})
            except CallFailed as error:
                failure = error
                continue
            if (status := json.loads(answer.data)) and status["event"] and status["container"]:
                return self._handle(json.dumps(status["event"]).encode())
        raise failure

    async def sandboxes(
        self, *, labels: Mapping[str, str] | None = None, pool: str | None = None
    ) -> list[SandboxInfo]:
        """Lists what the pools hold, or only the containers that have all these labels."""
        answers = await self._ask_each(pool, {"call": "sandboxes", "labels": dict(labels or {})})
        return [
            SandboxInfo(pool=name, **fields)
            for name, answer in answers.items()
            for fields in answer.fields.get("sandboxes", [])
        ]

    async def jobs(
        self, *, failed: bool | None = None, since: datetime | None = None, pool: str | None = None
    ) -> list[Verdict]:
        """Lists the latest verdicts, newest first: up to 1,000 or 4 MiB from each pool."""
        earliest = since.astimezone().isoformat() if since else None
        answers = await self._ask_each(pool, {"call": "jobs", "failed": failed, "since": earliest})
        if any(answer.fields.get("truncated") for answer in answers.values()):
            log.warning("there are more verdicts than one listing holds; the oldest are left out")
        lines = (line for answer in answers.values() for line in answer.data.splitlines())
        verdicts = [decode(line, Verdict) for line in lines]
        return sorted(verdicts, key=lambda verdict: verdict.time, reverse=True)

    async def _ask_each(self, pool: str | None, fields: dict[str, Any]) -> dict[str, Answer]:
        pools = self._pools.names(requested=pool)
        answers = await asyncio.gather(*(call(self._broker, name, fields) for name in pools))
        return dict(zip(pools, answers, strict=True))

    def _handle(self, verdict: bytes) -> Sandbox:
        sandbox = decode(verdict, Sandbox)
        sandbox._route = Route(self._commands, self.run)
        return sandbox

    async def _run(
        self,
        job: AnyJob,
        fields: dict[str, Any],
        pool: str | None,
        on_progress: ProgressCallback | None,
        timeout: float | None,
    ) -> Verdict:
        ending = "release" if creates(fields) else "cancel"
        async with _time_limit(timeout, fields["id"]):
            claim, reply = await self._submit(job, fields, ending, pool, on_progress)
        self._leases.drop(claim)
        return decode(reply.body, Verdict)

    async def _submit(
        self,
        job: AnyJob,
        fields: dict[str, Any],
        ending: str,
        pool: str | None,
        on_progress: ProgressCallback | None,
    ) -> tuple[Claim, Incoming]:
        """Gives the reply of a job that succeeded, and a claim that the caller must settle."""
        trees, sources = trees_of(job, fields, self._broker.is_local), fields.get("sources")
        for source in filter(obeys_git, sources if isinstance(sources, list) else []):
            await asyncio.to_thread(add_global_rules, source)
        # The verdict comes as a reply, so a copy in the results queue would only fill the broker.
        if fields.get("results_queue") is None:
            fields["results_queue"] = False
        body, job_id = encode(fields), fields["id"]
        pool = await self._pools.assign(fields, pool)
        request = Request(pool, jobs_queue(pool), job_id, body, self._resend_after, on_progress)
        claim, sender = self._leases.claim(request, ending), Sender(self._uploads, request, trees)
        request.on_upload = sender.answer if trees else None
        try:
            reply = await self._broker.ask(request)
            verdict = decode(reply.body, Verdict)
        except PoolNotFound:
            self._leases.drop(claim)
            raise
        except BaseException:
            self._leases.end(claim)
            raise
        finally:
            sender.stop()
            self._pools.note_answer(pool)
        if verdict.kind != "succeeded":
            self._leases.drop(claim)
            self._leases.note_failure(verdict)
            raise JobFailed(verdict)
        return claim, reply

    async def _close(self) -> None:
        if not self._broker.process.is_this_one():
            return
        try:
            await asyncio.gather(self._commands.close(), self._leases.close())
        finally:
            await self._broker.close()


@asynccontextmanager
async def _time_limit(timeout: float | None, job_id: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise TimeoutError(
            f"job {job_id!r} had no verdict after {timeout} s, and was called off. That includes "
            "its time in the queue; to limit only the work, set timeout_secs in the job"
        ) from None


def _lost(job_id: str) -> SandboxLost:
    return SandboxLost(
        f"the container of job {job_id!r} is gone: someone removed it, or its lease ended. "
        "For a new one, run the job under a new id"
    )
