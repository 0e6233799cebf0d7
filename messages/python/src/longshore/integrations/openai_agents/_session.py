"""The framework's session, on a sandbox of Longshore's."""

import asyncio
import io
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

from agents.sandbox import errors
from agents.sandbox.entries import BaseEntry, LocalDir, Mount
from agents.sandbox.materialization import MaterializationResult, MaterializedFile
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.manifest_application import ManifestApplier
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
)
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

import longshore

from .._holding import MAX_OUTPUT, Held
from . import _workspace
from ._state import LongshoreSandboxSessionState
from ._terminals import Terminal, Terminals

Word = str | Path
Who = str | User | None

MAX_FILE_BYTES = 1 << 30
FAULTS = (longshore.LongshoreError, OSError)


def no_mounts(path: Path) -> Exception:
    return errors.MountConfigError(
        message=f"Longshore mounts no storage, as {path} asks; put the mount into a profile"
    )


class LongshoreSandboxSession(BaseSandboxSession):
    state: LongshoreSandboxSessionState

    def __init__(
        self, state: LongshoreSandboxSessionState, held: Held, base_dir: Path | None
    ) -> None:
        self.state, self.held, self._base_dir = state, held, base_dir
        self._box, self._terminals = held.box, Terminals()
        self._has_root, self._is_shut_down = state.workspace_root_ready, False
        self._ports: dict[int, int] = {}
        self._forwards = AsyncExitStack()

    async def _prepare_backend_workspace(self) -> None:
        """Where the container's user may not make the root, root makes it for that user."""
        root, self._is_shut_down = self.state.manifest.root, False
        script = 'mkdir -p "$1" || echo "$(id -u):$(id -g)"'
        if owner := (await self._box.exec(["sh", "-c", script, "sh", root])).stdout.strip():
            making = ("sh", "-c", 'mkdir -p "$1" && chown "$2" "$1"', "sh", root, owner)
            if not (result := await self.exec(*making, shell=False, user="0")).ok():
                raise errors.ExecNonZeroError(result, command=("mkdir", root))
        self._has_root = True

    async def _shutdown_backend(self) -> None:
        """The sandbox stays until it is deleted, so that it can be resumed."""
        self._is_shut_down, self._ports = True, {}
        await self._forwards.aclose()

    async def running(self) -> bool:
        with suppress(longshore.LongshoreError):
            return not self._is_shut_down and bool(await self._box.exec(["true"]))
        return False

    async def exec(
        self,
        *command: Word,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
    ) -> ExecResult:
        """The base class would switch users with sudo."""
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*words, timeout=timeout, user=user)

    async def _exec_internal(
        self, *command: Word, timeout: float | None = None, user: Who = None
    ) -> ExecResult:
        with _transport(command):
            result = await self._box.exec(
                command, cwd=self._cwd, user=_name(user), timeout=timeout, max_output=MAX_OUTPUT
            )
        if result.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        if result.truncated:
            context = {"reason": f"it printed more than {MAX_OUTPUT} bytes"}
            raise errors.ExecTransportError(command=command, context=context)
        return ExecResult(
            stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code
        )

    @property
    def _cwd(self) -> str | None:
        return self.state.manifest.root if self._has_root else None

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: Word,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Who = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """As in the other backends, `timeout` does not end the command."""
        words = self._prepare_exec_command(*command, shell=shell, user=None)
        wait_ms = clamp_pty_yield_time_ms(_milliseconds(yield_time_s, 10))
        with _transport(command):
            process = await self._box.spawn(
                words, tty=tty, cwd=self._cwd, user=_name(user), merge_streams=True
            )
            number = await self._terminals.add(Terminal(process, has_input=tty))
            if not tty:
                await process.close_input()
            return await self._terminals.update(number, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        terminal = self._terminals[session_id]
        if chars and not terminal.has_input:
            # The framework's tool knows this error by its words.
            raise RuntimeError("stdin is not available for this process")
        wait_ms = resolve_pty_write_yield_time_ms(
            yield_time_ms=_milliseconds(yield_time_s, 0.25), input_empty=not chars
        )
        with _transport(("write_stdin",)):
            with suppress(BrokenPipeError):
                await terminal.process.write(chars)
            return await self._terminals.update(session_id, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.close()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._ports:
            self._ports[port] = await self._forwards.enter_async_context(self._box.forward(port))
        return ExposedPortEndpoint(host="127.0.0.1", port=self._ports[port], tls=False)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """This also follows symlinks, as the Docker backend does."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: Who = None) -> io.IOBase:
        file = await self._validate_path_access(path)
        try:
            data = await self._box.read(file, user=_name(user), max_bytes=MAX_FILE_BYTES)
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except FAULTS as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error
        return io.BytesIO(data)

    async def write(self, path: Path, data: io.IOBase, *, user: Who = None) -> None:
        stream = coerce_write_payload(path=path, data=data).stream
        file = await self._validate_path_access(path, for_write=True)
        with _writing(path):
            await self._box.write(file, await asyncio.to_thread(stream.read), user=_name(user))

    async def persist_workspace(self) -> io.IOBase:
        root, skipped = self.state.manifest.root, self._persist_workspace_skip_relpaths()
        try:
            return await _workspace.pack(self.held, root, skipped)
        except FAULTS as error:
            raise errors.WorkspaceArchiveReadError(path=Path(root), cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        with _writing(Path(self.state.manifest.root)):
            await _workspace.unpack(self.held, self.state.manifest.root, data)

    def _manifest_base_dir(self) -> Path:
        return self._base_dir or super()._manifest_base_dir()

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        return await self._applier().apply_manifest(
            self.state.manifest,
            only_ephemeral=only_ephemeral,
            provision_accounts=provision_accounts,
            base_dir=self._manifest_base_dir(),
        )

    async def _apply_entry_batch(
        self, entries: Sequence[tuple[Path, BaseEntry]], *, base_dir: Path
    ) -> list[MaterializedFile]:
        return await self._applier()._apply_entry_batch(entries, base_dir=base_dir)

    def _applier(self) -> ManifestApplier:
        return ManifestApplier(
            mkdir=lambda path: self.mkdir(path, parents=True),
            exec_checked_nonzero=self._exec_checked_nonzero,
            apply_entry=self._apply_entry,
            max_entry_concurrency=self._max_manifest_entry_concurrency,
        )

    async def _apply_entry(
        self, entry: BaseEntry, dest: Path, base_dir: Path
    ) -> list[MaterializedFile]:
        """A `LocalDir` goes as one tree. Like a `GitRepo`, it then lists no files."""
        if isinstance(entry, Mount):
            raise no_mounts(dest)
        if type(entry) is not LocalDir or entry.src is None:
            return await entry.apply(self, dest, base_dir)
        grants = self.state.manifest.extra_path_grants
        source = entry._resolve_local_dir_src_root(base_dir, source_grants=grants)
        if not source.is_dir():
            raise errors.LocalDirReadError(src=source, context={"reason": "not_a_directory"})
        await self.mkdir(dest, parents=True)
        try:
            await self._box.upload(source, dest.as_posix())
        except longshore.JobFailed as error:
            if error.code.startswith("source_"):
                raise errors.LocalDirReadError(src=source, cause=error) from error
            raise errors.WorkspaceArchiveWriteError(path=dest, cause=error) from error
        await entry._apply_metadata(self, dest)
        return []


def _name(user: Who) -> str | None:
    return user.name if isinstance(user, User) else user


def _milliseconds(seconds: float | None, default: float) -> int:
    return int(1000 * (default if seconds is None else seconds))


@contextmanager
def _transport(command: Sequence[Word]) -> Iterator[None]:
    try:
        yield
    except longshore.LongshoreError as error:
        raise errors.ExecTransportError(command=command, cause=error) from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error
