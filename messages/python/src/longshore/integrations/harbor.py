"""An environment for Harbor.

harbor run -p TASK -a oracle --env longshore.integrations.harbor:LongshoreEnvironment
"""

import asyncio
import codecs
import posixpath
from itertools import accumulate
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_upload_environment_dir,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from pydantic import Field

import longshore

from ._building import Unsupported, build, require_own_engine
from ._holding import MAX_OUTPUT, Held

# As with Harbor's Docker environment, the image's entrypoint runs.
COMMAND = ["sh", "-c", "sleep infinity"]
ROOT = "0:0"
STAGE = "/.longshore-environment"
# Below 16 MiB or 1,000 files, an upload is quicker than taking a snapshot.
SNAPSHOT_PAYS_FROM = 16 << 20
SMALLEST_FILE = SNAPSHOT_PAYS_FROM // 1000
INSTEAD_OF_BUILDING = "name it as docker_image in task.toml"


class RuntimeRequestError(RuntimeError):
    """Harbor knows this name for a fault of the sandbox's, after which it gives no reward."""


class LongshoreOptions(EnvironmentOptions):
    profile: str | None = Field(default=None, description="One of the pool's profiles.")


class LongshoreEnvironment(BaseEnvironment):
    options_model = LongshoreOptions
    options: LongshoreOptions
    _held: Held | None = None

    @staticmethod
    def type() -> str:
        return "longshore"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        image = self.task_env_config.docker_image
        require_agent_environment_definition(self.environment_dir, docker_image=image)
        if (compose := self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Unsupported(
                f"Longshore makes one container for a task, and cannot apply the Compose file "
                f"{compose} with its services; use Harbor's Docker environment for this task"
            )
        if self._host_mounts:
            raise Unsupported("Longshore takes no mounts from Harbor; put them into a profile")
        if not image:
            require_own_engine(self.environment_dir / DOCKERFILE_NAME, INSTEAD_OF_BUILDING)

    async def start(self, force_build: bool) -> None:
        memory_mb = self._effective_memory_mb
        create = longshore.Create(
            image=await self._image(force_build),
            command=COMMAND,
            profile=self.options.profile,
            env=self._startup_env(),
            labels={"framework": "harbor", "harbor.session": self.session_id},
            cpus=self._effective_cpus,
            memory=memory_mb << 20 if memory_mb else None,
            network="none" if self._network_disabled else None,
        )
        await self.stop(delete=True)
        shared = await asyncio.to_thread(self._shared_set_up, create)
        self._held = await Held.start(longshore.Job(create=create), shared=shared)
        if not self._held.is_prepared:
            await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    def _shared_set_up(self, create: longshore.Create) -> longshore.Job | None:
        """All that is known to be the same for every trial is the upload of `environment/`."""
        directory, config = self.environment_dir, self.task_env_config
        is_uploaded = should_upload_environment_dir(directory, docker_image=config.docker_image)
        if not (self._enable_environment_dir_upload and is_uploaded and _is_large(directory)):
            return None
        # The directory that gets the files keeps its owner, and may be the root.
        moving = f'mkdir -p "$0" && shopt -s dotglob && cp -a {STAGE}/* "$0" && rm -rf {STAGE}'
        return longshore.Job(
            # The entrypoint runs in each trial, and so must not run here.
            create=longshore.Create(image=create.image, profile=create.profile, idle=True),
            sources=[longshore.from_local(directory, STAGE)],
            owner=ROOT,
            setup=[
                longshore.SetupCommand(
                    command=["bash", "-c", moving, config.workdir or "."], user=ROOT
                )
            ],
        )

    async def _image(self, force_build: bool) -> str:
        image, directory = self.task_env_config.docker_image, self.environment_dir
        if image and should_use_prebuilt_docker_image(
            directory, docker_image=image, force_build=force_build
        ):
            return image
        require_own_engine(directory / DOCKERFILE_NAME, INSTEAD_OF_BUILDING)
        return await build(directory / DOCKERFILE_NAME, directory)

    async def stop(self, delete: bool) -> None:
        """`delete` is about images, which stay. The container always goes, as with Docker."""
        held, self._held = self._held, None
        if held:
            await held.release()

    @property
    def _box(self) -> longshore.Sandbox:
        if self._held is None:
            raise RuntimeError("the environment is not running")
        return self._held.box

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        listener = self._output_callback()
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        async def pass_on(_stream: str, data: bytes) -> None:
            if listener and (text := decoder.decode(data, final=not data)):
                await listener(text, "stdout")

        try:
            result = await self._box.exec(
                ["bash", "-c", command],
                cwd=cwd or self.task_env_config.workdir,
                env=self._merge_env(env),
                user=self._resolve_user(user),
                timeout=timeout_sec or None,
                on_output=pass_on,
                max_output=MAX_OUTPUT,
                merge_streams=True,
            )
        except (longshore.CallFailed, longshore.CommandLost) as error:
            raise RuntimeRequestError(str(error)) from error
        await pass_on("stdout", b"")
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if result.truncated:
            self.logger.warning("only the last %d bytes of a command's output are kept", MAX_OUTPUT)
        output = result.stdout + result.stderr
        return ExecResult(stdout=output or None, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._box.upload(source_path, _rooted(target_path), into_directory=True, owner=ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """As with `docker cp`, the files are root's, and a directory that exists keeps its owner."""
        box, target = self._box, _rooted(target_dir)
        if posixpath.normpath(target) == "/":
            return await self._upload_into_root(Path(source_dir))
        before = await box.exec(["stat", "-L", "-c", "%u:%g", target], user=ROOT)
        await box.upload(source_dir, target, owner=ROOT)
        if before.exit_code == 0 and (owner := before.stdout.strip()) != ROOT:
            restored = await box.exec(["chown", owner, target], user=ROOT)
            if restored.exit_code:
                raise RuntimeError(f"cannot give {target} back to its owner: {restored.stderr!r}")

    async def _upload_into_root(self, directory: Path) -> None:
        """No job may have the root as its `dest`."""
        for entry in sorted(directory.iterdir()):
            if not entry.is_symlink():
                await self._box.upload(entry, f"/{entry.name}", owner=ROOT)
                continue
            linking = ["ln", "-sfn", "--", entry.readlink(), f"/{entry.name}"]
            if (linked := await self._box.exec(list(map(str, linking)), user=ROOT)).exit_code:
                raise RuntimeError(f"cannot make the link /{entry.name}: {linked.stderr!r}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.download_dir(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).parent.mkdir(parents=True, exist_ok=True)
        await self._box.download(_rooted(source_dir), target_dir, user=ROOT, allow_changes=True)


def _is_large(directory: Path) -> bool:
    sizes = accumulate(max(path.lstat().st_size, SMALLEST_FILE) for path in directory.rglob("*"))
    return any(size >= SNAPSHOT_PAYS_FROM for size in sizes)


def _rooted(path: str) -> str:
    """`docker cp` takes every path from the root."""
    return "/" + str(path).lstrip("/")
