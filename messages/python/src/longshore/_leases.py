"""Renews and releases sandboxes, and calls off jobs that nobody waits for any more."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from ._broker import Broker, Request
from ._errors import JobFailed, LongshoreError
from ._events import Lease, Verdict
from ._wire import control_queue, decode, encode

log = logging.getLogger("longshore")

# A worker answers a release within about this time, unless its engine hangs.
ANSWER_SECS = 10.0
# When the client closes, it waits this long for the broker to take the last releases.
CLOSE_SECS = 10.0


@dataclass(eq=False)
class Claim:
    """A job, or its sandbox, that must be ended if its caller goes away."""

    job: Request
    # This is `release`, or `cancel` for a job whose container is not the caller's to remove.
    ending: str
    renewer: asyncio.Task[None] | None = None
    container_id: str | None = None
    is_lost: bool = False
    # This is 0 while the container runs.
    exit_code: int = 0


class Leases:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._claims: set[Claim] = set()
        self._endings: dict[asyncio.Task[None], Request] = {}

    async def ask(self, pool: str, job_id: str, message: dict[str, Any]) -> Lease:
        reply = await self._broker.ask(_control(pool, job_id, message))
        lease = decode(reply.body, Lease)
        if lease.error:
            raise JobFailed(decode(reply.body, Verdict))
        return lease

    def claim(self, job: Request, ending: str) -> Claim:
        claim = Claim(job, ending)
        self._claims.add(claim)
        return claim

    def drop(self, claim: Claim) -> None:
        """Leaves the job and its container as they are."""
        self._claims.discard(claim)
        if claim.renewer:
            claim.renewer.cancel()

    def stop_renewing(self, pool: str, job_id: str) -> None:
        for claim in self._claims_on(pool, job_id):
            if claim.renewer:
                claim.renewer.cancel()

    def let_go(self, pool: str, job_id: str) -> bool:
        """Drops the claims on a job's sandbox, and says whether there were any."""
        claims = self._claims_on(pool, job_id)
        for claim in claims:
            self.drop(claim)
        return bool(claims)

    def _claims_on(self, pool: str, job_id: str) -> list[Claim]:
        return [it for it in self._claims if (it.job.pool, it.job.job_id) == (pool, job_id)]

    def note_failure(self, verdict: Verdict) -> None:
        """A failed job may have taken a sandbox of this client's with it."""
        if verdict.container and verdict.compensation in ("removed", "pending"):
            for claim in self._claims:
                claim.is_lost |= claim.container_id == verdict.container.id

    def keep_renewing(self, claim: Claim, ttl_secs: int, lease: Verdict | Lease) -> None:
        if claim in self._claims:
            claim.renewer = asyncio.create_task(self._renew(claim, ttl_secs, lease))

    async def _renew(self, claim: Claim, ttl_secs: int, lease: Verdict | Lease) -> None:
        pool, job_id = claim.job.pool, claim.job.job_id
        while lease.expires_at:
            pause = renewal_pause(lease, ttl_secs)
            await asyncio.sleep(pause)
            request = _control(pool, job_id, {"renew": job_id, "ttl_secs": ttl_secs})
            request.resend_after = min(pause / 2, ANSWER_SECS)
            try:
                lease = decode((await self._broker.ask(request)).body, Lease)
            except LongshoreError as error:
                log.warning("cannot renew the sandbox of job %r: %s", job_id, error)
            stops = (each for each in lease.warnings if each.code == "container_exited")
            exit_code = next((each.exit_code or 0 for each in stops), 0)
            if exit_code and exit_code != claim.exit_code:
                log.warning(
                    "the sandbox of job %r has stopped with exit code %d", job_id, exit_code
                )
            claim.exit_code = exit_code
        claim.is_lost = True
        log.warning("the sandbox of job %r is gone", job_id)

    def end(self, claim: Claim) -> asyncio.Task[None] | None:
        """Releases or cancels in a task of its own, which outlives a caller that is cancelled."""
        # Ending a job that was never sent would only spoil its id.
        is_due = claim in self._claims and claim.job.sends > 0
        self.drop(claim)
        if not is_due:
            return None
        request = _control(claim.job.pool, claim.job.job_id, {claim.ending: claim.job.job_id})
        task = asyncio.create_task(self._deliver(request, has_answer=claim.ending == "release"))
        self._endings[task] = request
        task.add_done_callback(self._endings.pop)
        return task

    async def _deliver(self, request: Request, has_answer: bool) -> None:
        """Once the broker has stored the message, the pool will act on it, now or later."""
        asking = asyncio.create_task(self._broker.ask(request))
        asking.add_done_callback(lambda _: request.is_stored.set())
        try:
            await request.is_stored.wait()
            await asyncio.wait([asking], timeout=ANSWER_SECS if has_answer else 0)
            if asking.done():
                asking.result()
        except LongshoreError as error:
            log.warning("cannot end job %r: %s", request.job_id, error)
        finally:
            asking.cancel()

    async def close(self) -> None:
        """Ends all that is still claimed."""
        for claim in list(self._claims):
            self.end(claim)
        if self._endings:
            await asyncio.wait(self._endings, timeout=CLOSE_SECS)
        if unsent := [
            each.job_id for each in self._endings.values() if not each.is_stored.is_set()
        ]:
            log.warning(
                "the broker did not take the release of %d jobs, such as %r; "
                "their containers stay until their leases end",
                len(unsent),
                unsent[0],
            )
        for task in self._endings:
            task.cancel()


def renewal_pause(lease: Verdict | Lease, ttl_secs: int) -> float:
    """A third of the lease, which the pool may have made shorter than was asked for."""
    # Both times are the worker's, so this machine's clock may be wrong.
    granted = (lease.expires_at - lease.time).total_seconds() if lease.expires_at else ttl_secs
    return max(0.1, min(granted, ttl_secs) / 3)


def _control(pool: str, job_id: str, message: dict[str, Any]) -> Request:
    # This is longer than `_deliver` waits, so an ending is sent again only after a reconnection.
    return Request(pool, control_queue(pool), job_id, encode(message), 1.5 * ANSWER_SECS)
