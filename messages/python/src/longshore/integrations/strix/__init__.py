"""Runs Strix with Longshore as its backend. It takes the arguments of `strix`.

python -m longshore.integrations.strix --target ./app
"""

import importlib
import os
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession
from strix.runtime.backends import register_backend

import longshore

from .._building import Unsupported
from ..openai_agents import LongshoreSandboxClient, LongshoreSandboxClientOptions

NAME = "longshore"
PROFILES = Path(__file__).parent / "profiles"
# Strix's image has an entrypoint that starts its proxy, and then runs this.
COMMAND = ["tail", "-f", "/dev/null"]
LIMITS = {
    "STRIX_SANDBOX_MEM_LIMIT": "memory",
    "STRIX_SANDBOX_CPUS": "cpus",
    "STRIX_SANDBOX_PIDS_LIMIT": "pids",
}
LABELS = {"STRIX_RUN_ID": "strix-run-id", "STRIX_RUN_TYPE": "strix-run-type"}
FOR_THE_PROFILE = (
    "STRIX_DOCKER_SANDBOX_DEVICES",
    "STRIX_DOCKER_SANDBOX_NETWORK",
    "STRIX_SANDBOX_LOG_MAX_FILE",
    "STRIX_SANDBOX_LOG_MAX_SIZE",
    "STRIX_SANDBOX_SHM_SIZE",
)


def main() -> None:
    register()
    print("Longshore copies local sources, so no edit will reach your disk.", file=sys.stderr)
    command: Any = importlib.import_module("strix.interface.main")
    if longshore.has_broker():
        # Strix would insist on an engine of its own, and pull the image there.
        command.check_docker_installed = command.pull_docker_image = lambda: None
    command.main()


def register() -> None:
    """Call this before Strix reads its settings."""
    register_backend(NAME, backend)
    os.environ["STRIX_RUNTIME_BACKEND"] = NAME


async def backend(
    *,
    image: str,
    manifest: Manifest,
    exposed_ports: tuple[int, ...],
    bind_mounts: list[dict[str, Any]] | None = None,
) -> tuple[LongshoreSandboxClient, SandboxSession]:
    """Gives a client, and a session that has been started."""
    unserved = [name for name in FOR_THE_PROFILE if os.environ.get(name)]
    if unserved := unserved + (["a bind mount"] if bind_mounts else []):
        raise Unsupported(f"with Longshore, {unserved[0]} belongs into the profile `strix`")
    options = LongshoreSandboxClientOptions(
        image=image,
        exposed_ports=exposed_ports,
        command=COMMAND,
        profile="strix",
        labels={"framework": "strix"} | _settings(LABELS),
        **_settings(LIMITS),
    )
    # The user has named the sources, wherever they are.
    client = LongshoreSandboxClient(connect=_connect, base_dir=Path("/"))
    session = await client.create(options=options, manifest=manifest)
    try:
        await session.start()
    except BaseException:
        await client.delete(session)
        raise
    return client, session


def _connect() -> AbstractAsyncContextManager[longshore.Client]:
    if longshore.has_broker():
        return longshore.connect()
    return longshore.local(profiles=os.environ.get("LONGSHORE_PROFILES") or PROFILES)


def _settings(names: dict[str, str]) -> dict[str, Any]:
    values = {field: os.environ.get(variable, "").strip() for variable, field in names.items()}
    return {field: value for field, value in values.items() if value}
