"""Inspect's `SandboxEnvironment`, on a sandbox of Longshore's."""

import asyncio
import errno
import shlex
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, overload
from weakref import WeakKeyDictionary

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
)

import longshore

from .._holding import Held, SharedClient
from ._config import Config, job_of

LABELS = {"framework": "inspect_ai"}
# How long sandboxes stay after `--no-sandbox-cleanup`.
KEPT_SECS = 86_400
NOT_RUNNABLE = 126


@dataclass
class _Run:
    """What the tasks of one evaluation share."""

    tasks: int = 0
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    jobs: dict[Config, tuple[str, longshore.Job]] = field(default_factory=dict)
    held: set[Held] = field(default_factory=set)

    async def job(self, config: Config) -> tuple[str, longshore.Job]:
        """This builds an image only once."""
        if config not in self.jobs:
            self.jobs[config] = await job_of(config)
        return self.jobs[config]


_runs = WeakKeyDictionary[asyncio.AbstractEventLoop, _Run]()


def _run() -> _Run:
    try:
        return _runs.setdefault(asyncio.get_running_loop(), _Run())
    except RuntimeError:
        raise RuntimeError("Longshore needs asyncio; unset INSPECT_ASYNC_BACKEND") from None


@sandboxenv(name="longshore")
class LongshoreSandboxEnvironment(SandboxEnvironment):
    """`box` is the client's own sandbox, for what Inspect has no method for."""

    def __init__(self, held: Held) -> None:
        super().__init__()
        self._held, self.box = held, held.box

    @classmethod
    def config_files(cls) -> list[str]:
        compose = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*compose, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> longshore.Job:
        return longshore.Job.model_validate(config)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        run = _run()
        await run.job(config)
        await run.stack.enter_async_context(SharedClient())
        run.tasks += 1

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _run()
        name, shared = await run.job(config)
        job = shared.model_copy(deep=True)
        if job.create:
            job.create.labels = (job.create.labels or {}) | LABELS | {"inspect.task": task_name}
        # A snapshot has no mounts of the host.
        pays = shared.setup and all(source.method != "mount" for source in shared.sources)
        run.held.add(held := await Held.start(job, shared=shared if pays else None))
        return {name: cls(held)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            held = environment.as_type(cls)._held
            _run().held.discard(held)
            await held.release()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        run = _run()
        run.tasks -= 1
        if run.tasks <= 0:
            del _runs[asyncio.get_running_loop()]
            async with run.stack:
                await asyncio.gather(*(_end(held, cleanup) for held in run.held))
            if run.held and not cleanup:
                print("To remove them sooner: inspect sandbox cleanup longshore [ID]")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with longshore.connect_or_local() as client:
            found = await client.sandboxes(labels=LABELS)
            if id is not None:
                found = [
                    it for it in found if id in (it.job_id, it.container and it.container.name)
                ]
            if id is not None and not found:
                raise SystemExit(f"Inspect has no sandbox {id!r} in this pool")
            await asyncio.gather(*(client.release(it.job_id, pool=it.pool) for it in found))
        print(f"Removed {len(found)} of Inspect's sandboxes.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A command runs at most once, whatever `timeout_retry` says."""
        with _as_inspect_expects(*cmd):
            result = await self.box.exec(
                cmd,
                cwd=cwd,
                env=env,
                user=user or None,
                input=input or b"",
                timeout=timeout or None,
                max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            )
        if result.timed_out:
            output = result.stdout + result.stderr
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, truncated_output=output or None)
        denied = f"cannot run {cmd[0]}: Permission denied"
        if result.exit_code == NOT_RUNNABLE and result.stderr.startswith(denied):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_expects(file):
            await self.box.write(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        with _as_inspect_expects(file):
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
            data = await self.box.read(file, user=user, max_bytes=limit)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        box, flags = self.box, ["-it", *(["-u", user] if user else [])]
        command = ["docker", "exec", *flags, box.container.name]
        if longshore.has_broker():
            command = ["longshore", "exec", *flags, "--pool", box.pool, box.job_id, "--"]
        shell = shlex.join([*command, "bash", "-l"])
        return SandboxConnection(type="longshore", command=shell, container=box.container.name)


async def _end(held: Held, cleanup: bool) -> None:
    try:
        if not cleanup:
            lease = await held.client.detach(held.box.job_id, KEPT_SECS, pool=held.box.pool)
            print(f"Sandbox {held.box.container.name} stays until {lease.expires_at:%F %R %Z}.")
    except longshore.SandboxLost:
        print(f"Sandbox {held.box.container.name} is gone.")
    finally:
        await held.release()


@contextmanager
def _as_inspect_expects(*words: str) -> Iterator[None]:
    """Inspect shows these errors to the model. Any other would end the sample."""
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    try:
        yield
    except longshore.FileTooLarge:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit, truncated_output=None) from None
    except (longshore.SandboxLost, longshore.CommandLost) as error:
        raise SandboxUnavailableError(str(error)) from error
