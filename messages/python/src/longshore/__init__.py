"""Gets ready sandboxes from a Longshore pool, with only the broker's address.

    async with longshore.connect("amqp://broker.example") as client:
        async with client.sandbox(job) as sandbox:
            print(sandbox.container.name)

Code without asyncio uses `longshore.blocking.connect` in the same way.
"""

from . import blocking
from ._client import Client, connect
from ._errors import BrokerError, JobFailed, JobTooLarge, LongshoreError, PoolNotFound, SandboxLost
from ._events import (
    Container,
    Endpoints,
    ErrorInfo,
    Event,
    Lease,
    Owner,
    Progress,
    PublishedPort,
    Sandbox,
    SetupReport,
    SkippedPath,
    SourceReport,
    Verdict,
    WarningInfo,
)
from ._jobs import ArchiveOrigin, Create, FileOrigin, GitOrigin, Job, SetupCommand, Source
from ._pack import pack
from ._sources import from_archive, from_content, from_git, from_path, from_url

__all__ = [
    "ArchiveOrigin",
    "BrokerError",
    "Client",
    "Container",
    "Create",
    "Endpoints",
    "ErrorInfo",
    "Event",
    "FileOrigin",
    "GitOrigin",
    "Job",
    "JobFailed",
    "JobTooLarge",
    "Lease",
    "LongshoreError",
    "Owner",
    "PoolNotFound",
    "Progress",
    "PublishedPort",
    "Sandbox",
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
