"""What a session is made from, and what is saved of it."""

from typing import Literal

from agents.sandbox.session.sandbox_client import BaseSandboxClientOptions
from agents.sandbox.session.sandbox_session_state import SandboxSessionState
from pydantic import ConfigDict, Field


class LongshoreSandboxClientOptions(BaseSandboxClientOptions):
    """The first four are as in `DockerSandboxClientOptions`, and the rest as in `longshore.Create`.

    With a `command`, the image's entrypoint runs. Without one, the sandbox is idle.
    """

    model_config = ConfigDict(extra="forbid")

    type: Literal["longshore"] = "longshore"
    image: str
    exposed_ports: tuple[int, ...] = ()
    network_mode: Literal["none"] | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    command: list[str] | None = None
    profile: str | None = None
    user: str | None = None
    memory: int | str | None = None
    cpus: float | None = None
    pids: int | None = None


class LongshoreSandboxSessionState(SandboxSessionState):
    type: Literal["longshore"] = "longshore"
    options: LongshoreSandboxClientOptions
    job_id: str
    container_id: str
