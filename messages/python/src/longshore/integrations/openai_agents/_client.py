"""Makes, resumes and deletes sessions."""

import uuid
from contextlib import suppress
from pathlib import Path

from agents.sandbox.entries import Mount
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import Dependencies, Instrumentation, SandboxSession
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.sandbox_session_state import SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

import longshore

from .._building import Unsupported
from .._holding import Held, Opener
from ._session import LongshoreSandboxSession, no_mounts
from ._state import LongshoreSandboxClientOptions, LongshoreSandboxSessionState


class LongshoreSandboxClient(BaseSandboxClient[LongshoreSandboxClientOptions]):
    """`connect` opens Longshore's own client, which the sessions of one event loop then share.

    A manifest's local sources must lie in `base_dir`, which by default is the current directory.
    """

    backend_id = "longshore"

    def __init__(
        self,
        *,
        connect: Opener = longshore.connect_or_local,
        base_dir: Path | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._connect, self._base_dir = connect, base_dir
        self._instrumentation, self._dependencies = instrumentation, dependencies
        self._held: dict[str, Held] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: LongshoreSandboxClientOptions,
    ) -> SandboxSession:
        session_id = uuid.uuid4()
        state = LongshoreSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=manifest or Manifest(),
            exposed_ports=options.exposed_ports,
            options=options,
            job_id=session_id.hex,
            container_id="",
        )
        return self._session(state, await self._hold(state))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Takes over the state's sandbox if that still runs, and otherwise makes a new one."""
        if not isinstance(state, LongshoreSandboxSessionState):
            raise TypeError(f"a session of the type {state.type!r} is not Longshore's")
        state.assert_path_grants_rebound()
        # Running a job again gives its first verdict, and renews its lease.
        with suppress(longshore.SandboxLost, longshore.JobFailed):
            held = self._held.get(state.job_id) or await self._hold(state)
            await held.box.exec(["true"])
            return self._session(state, held)
        await self._release(state.job_id)
        state.job_id = uuid.uuid4().hex
        return self._session(state, await self._hold(state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        inner = session._inner
        if not isinstance(inner, LongshoreSandboxSession):
            raise TypeError("this session is not Longshore's")
        try:
            await inner.shutdown()
        finally:
            self._held.pop(inner.held.box.job_id, None)
            await inner.held.release()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, LongshoreSandboxSessionState)

    async def _hold(self, state: LongshoreSandboxSessionState) -> Held:
        _check(state.manifest)
        options = state.options
        create = longshore.Create(
            image=options.image,
            command=options.command,
            profile=options.profile,
            user=options.user,
            memory=options.memory,
            cpus=options.cpus,
            pids=options.pids,
            idle=options.command is None,
            network=options.network_mode,
            labels={"framework": "openai_agents"} | options.labels,
            env=await state.manifest.environment.resolve(),
        )
        job = longshore.Job(id=state.job_id, create=create)
        self._held[state.job_id] = await Held.start(job, self._connect)
        return self._held[state.job_id]

    async def _release(self, job_id: str) -> None:
        if held := self._held.pop(job_id, None):
            await held.release()

    def _session(self, state: LongshoreSandboxSessionState, held: Held) -> SandboxSession:
        is_same = state.container_id == held.box.container.id
        state.container_id = held.box.container.id
        state.workspace_root_ready &= is_same
        inner = LongshoreSandboxSession(state, held, self._base_dir)
        inner._set_start_state_preserved(is_same)
        return self._wrap_session(inner, instrumentation=self._instrumentation)


def _check(manifest: Manifest) -> None:
    for path, entry in manifest.iter_entries():
        if isinstance(entry, Mount):
            raise no_mounts(path)
    for grant in manifest.extra_path_grants:
        if grant.host_path is not None:
            raise Unsupported(
                f"Longshore mounts no host_path, as the grant for {grant.path} asks; use a "
                "LocalDir, or put the mount into a profile"
            )
