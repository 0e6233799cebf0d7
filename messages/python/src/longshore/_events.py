"""What a pool says about a job. Codes are plain strings, since newer workers add to them."""

import re
from datetime import datetime
from typing import Any

from pydantic import Field

from ._jobs import Model


class Container(Model):
    """A container on the pool's engine."""

    id: str
    name: str


class Owner(Model):
    """The user and the group that own the files."""

    uid: int
    gid: int


class ErrorInfo(Model):
    """Why a job or an attempt failed."""

    code: str
    message: str
    path: str | None = None
    exit_code: int | None = None


class WarningInfo(Model):
    """Something that did not fail the job, but that may surprise its producer."""

    code: str
    message: str
    path: str
    exit_code: int | None = None


class SkippedPath(Model):
    """An entry that was left out although no pattern excluded it."""

    path: str
    reason: str


class SourceReport(Model):
    """What arrived from one source."""

    path: str
    dest: str
    transport: str
    files: int
    directories: int
    symlinks: int
    bytes: int
    excluded: int
    skipped: int
    skipped_paths: list[SkippedPath]
    commit: str | None = None
    sha256: str | None = None
    cached: bool | None = None
    uploaded_bytes: int = 0


class SetupReport(Model):
    """How a set-up command ended. `exit_code` is `None` if it was cut off."""

    exit_code: int | None = None
    duration_ms: int
    stdout: str
    stderr: str
    truncated: bool
    out_of_memory: bool = False


class PublishedPort(Model):
    """Where a container's port is open on its host."""

    host_ip: str
    host_port: int


class Endpoints(Model):
    """The container's address in each network, and its published ports."""

    addresses: dict[str, str]
    ports: dict[str, list[PublishedPort]]


class Snapshot(Model):
    """The files of a sandbox at one moment. `Create(snapshot=it.id)` starts another from them."""

    id: str
    job_id: str
    image: str
    prepared: bool
    cached: bool = False
    bytes: int
    made_at: datetime
    expires_at: datetime
    sandboxes: int
    state: str
    left_out: list[str]

    @property
    def pool(self) -> str:
        """The one pool that has it."""
        return pool_of(self.id)


def is_snapshot_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}\.[\w.-]+", text) is not None


def pool_of(snapshot_id: str) -> str:
    return snapshot_id.partition(".")[2]


class Event(Model):
    """The `data` of an event, together with its `kind` and its `time`."""

    kind: str
    time: datetime
    job_id: str
    pool: str
    worker: str
    attempt: int
    metadata: dict[str, Any] | None = None
    container: Container | None = None
    owner: Owner | None = None
    error: ErrorInfo | None = None


class Progress(Event):
    """News of a job that has no verdict yet. Its `kind` is `started`, `progress` or `retrying`."""

    activity: str | None = None
    files: int | None = None
    bytes: int | None = None
    total_files: int | None = None
    total_bytes: int | None = None
    fetched_bytes: int | None = None
    uploaded_bytes: int | None = None


class Verdict(Event):
    """How a job ended. Its `kind` is `succeeded`, `failed` or `rejected`."""

    sources: list[SourceReport] = Field(default_factory=list)
    setup: list[SetupReport] = Field(default_factory=list)
    warnings: list[WarningInfo] = Field(default_factory=list)
    duration_ms: int | None = None
    endpoints: Endpoints | None = None
    expires_at: datetime | None = None
    compensation: str | None = None
    snapshot_info: Snapshot | None = None


class SandboxInfo(Model):
    """A container that a pool has created, or given a lease. Only one that `is_own` takes calls."""

    pool: str
    job_id: str
    container: Container | None = None
    is_own: bool
    age_secs: int
    expires_at: datetime | None = None
    state: str
    labels: dict[str, str]


class Lease(Event):
    """The answer to a renewal or a release. Its `kind` is `renewed` or `released`."""

    expires_at: datetime | None = None
    warnings: list[WarningInfo] = Field(default_factory=list)
    reason: str | None = None
    compensation: str | None = None
