"""Makes sandboxes, loads trees into them, runs commands there, and gets files back.

    async with longshore.local() as client:  # or longshore.connect("amqp://broker.example")
        async with client.sandbox("debian:12") as box:
            print((await box.exec(["uname", "-a"])).stdout)

Code without asyncio uses `longshore.blocking` in the same way.
"""

from . import blocking
from ._client import Client, connect, connect_or_local, has_broker, local
from ._commands import ExecResult
from ._download import DownloadResult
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
    Snapshot,
    SourceReport,
    Verdict,
    WarningInfo,
)
from ._jobs import (
    ArchiveOrigin,
    Create,
    FileOrigin,
    GitOrigin,
    Job,
    SetupCommand,
    SnapshotRequest,
    Source,
    Upload,
)
from ._pack import pack
from ._sandbox import Sandbox
from ._sources import from_archive, from_content, from_git, from_local, from_path, from_url
from ._spawned import Process

__all__ = [
    "ArchiveOrigin",
    "BrokerError",
    "CallFailed",
    "Client",
    "CommandLost",
    "Container",
    "Create",
    "DownloadResult",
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
    "Snapshot",
    "SnapshotRequest",
    "Source",
    "SourceReport",
    "Upload",
    "Verdict",
    "WarningInfo",
    "blocking",
    "connect",
    "connect_or_local",
    "from_archive",
    "from_content",
    "from_git",
    "from_local",
    "from_path",
    "from_url",
    "has_broker",
    "local",
    "pack",
]
