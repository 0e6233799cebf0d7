"""Gets ready sandboxes from a Longshore pool, with only the broker's address.

    async with longshore.connect("amqp://broker.example") as client:
        async with client.sandbox("debian:12") as box:
            print((await box.exec(["uname", "-a"])).stdout)

Code without asyncio uses `longshore.blocking.connect` in the same way.
"""

from . import blocking
from ._client import Client, connect
from ._commands import ExecResult
from ._errors import (
    BrokerError,
    CallFailed,
    CommandLost,
    FileTooLarge,
    JobFailed,
    JobTooLarge,
    LongshoreError,
    PoolNotFound,
    SandboxLost,
)
from ._events import (
    Container,
    Endpoints,
    ErrorInfo,
    Event,
    Lease,
    Owner,
    Progress,
    PublishedPort,
    SandboxInfo,
    SetupReport,
    SkippedPath,
    SourceReport,
    Verdict,
    WarningInfo,
)
from ._jobs import ArchiveOrigin, Create, FileOrigin, GitOrigin, Job, SetupCommand, Source
from ._pack import pack
from ._sandbox import Sandbox
from ._sources import from_archive, from_content, from_git, from_path, from_url
from ._spawned import Process

__all__ = [
    "ArchiveOrigin",
    "BrokerError",
    "CallFailed",
    "Client",
    "CommandLost",
    "Container",
    "Create",
    "Endpoints",
    "ErrorInfo",
    "Event",
    "ExecResult",
    "FileOrigin",
    "FileTooLarge",
    "GitOrigin",
    "Job",
    "JobFailed",
    "JobTooLarge",
    "Lease",
    "LongshoreError",
    "Owner",
    "PoolNotFound",
    "Process",
    "Progress",
    "PublishedPort",
    "Sandbox",
    "SandboxInfo",
    "SandboxLost",
    "SetupCommand",
    "SetupReport",
    "SkippedPath",
    "Source",
    "SourceReport",
    "Verdict",
    "WarningInfo",
    "blocking",
    "connect",
    "from_archive",
    "from_content",
    "from_git",
    "from_path",
    "from_url",
    "pack",
]
