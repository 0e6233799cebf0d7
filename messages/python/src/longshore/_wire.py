"""Names in the broker, and the JSON of jobs and events."""

import json
import re
import uuid
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter

from ._errors import JobTooLarge, LongshoreError
from ._events import Event, Snapshot, Verdict
from ._jobs import Job

EVENTS_EXCHANGE = "longshore.events"
PROGRESS_KINDS = ("started", "progress", "retrying")
MAX_JOB_BYTES = 1 << 20

AnyJob = Job | Mapping[str, Any]
E = TypeVar("E", bound=Event)

_FIELDS = TypeAdapter(dict[str, Any])


def check_pool_name(pool: str) -> str:
    if not re.fullmatch("[a-z0-9_-]{1,64}", pool):
        raise ValueError(f"{pool!r} is no pool name: use 1 to 64 of a-z, 0-9, _ and -")
    return pool


def jobs_queue(pool: str) -> str:
    return f"longshore.jobs.{pool}"


def capacity_queue(pool: str) -> str:
    return f"longshore.delay.{pool}.capacity"


def control_queue(pool: str) -> str:
    return f"longshore.control.{pool}"


def calls_queue(pool: str) -> str:
    return f"longshore.calls.{pool}"


def uploads_queue(pool: str) -> str:
    return f"longshore.calls.{pool}.uploads"


def fields_of(job: AnyJob, *, is_anonymous: bool = False) -> dict[str, Any]:
    """Gives a copy of the job as plain data, with an id, and a name for a new container."""
    if isinstance(job, Job):
        fields = job.model_dump(mode="json", exclude_none=True)
    elif isinstance(job, Mapping):
        fields = _FIELDS.dump_python(dict(job), mode="json", exclude_none=True)
    else:
        raise TypeError(f"a job is a longshore.Job or a dict, not {type(job).__name__}")
    if is_anonymous:
        if not creates(fields):
            raise ValueError(
                "the job needs `create`; for a sandbox that exists, use its snapshot()"
            )
        fields |= {"id": None, "container": None}
    if fields.get("id") is None:
        fields["id"] = uuid.uuid4().hex
    if not isinstance(fields["id"], str):
        raise TypeError(f"a job's id is a str, not {type(fields['id']).__name__}")
    if fields.get("container") is None:
        if not creates(fields):
            raise ValueError("a job needs `create` for a new container, or an existing `container`")
        # The name follows from the id, so that running an id again is running the same job.
        fields["container"] = f"sandbox-{uuid.uuid5(uuid.NAMESPACE_URL, fields['id']).hex[:16]}"
    return fields


def creates(fields: Mapping[str, Any]) -> bool:
    return fields.get("create") is not None


def encode(message: Mapping[str, Any]) -> bytes:
    body = json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode()
    if len(body) > MAX_JOB_BYTES:
        raise JobTooLarge(
            f"the job takes {len(body):,} bytes, and the limit is {MAX_JOB_BYTES:,}. "
            "Keep large content out of the job: save it to a file, and use from_local()"
        )
    return body


def decode(body: bytes, model: type[E]) -> E:
    try:
        envelope = json.loads(body)
        kind = envelope["type"].removeprefix("longshore.import.")
        return model.model_validate({**envelope["data"], "kind": kind, "time": envelope["time"]})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LongshoreError(f"the pool's answer is no event of Longshore's: {error}") from error


def snapshot_in(verdict: Verdict) -> Snapshot:
    if verdict.snapshot_info is None:
        raise LongshoreError(f"the verdict of job {verdict.job_id!r} has no snapshot")
    return verdict.snapshot_info
