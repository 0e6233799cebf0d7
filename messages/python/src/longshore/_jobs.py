"""Jobs as typed objects. A field that is `None` is not sent, so the pool's default applies."""

import json
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from ._packed import Packed

Method = Literal["copy", "overlay", "mount"]
Symlinks = Literal["preserve", "skip"]
Unreadable = Literal["fail", "skip"]


def _refuse_string(command: object) -> object:
    if isinstance(command, str):
        raise TypeError('a command is a list of words; for a shell, write ["sh", "-c", "..."]')
    return command


Command = Annotated[list[str], BeforeValidator(_refuse_string)]


class Model(BaseModel):
    """Keeps the fields that it does not know, so that it works with newer workers."""

    # An input may be a secret, and validation errors end up in logs.
    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)


class GitOrigin(Model):
    """A commit of a repository."""

    url: str = Field(repr=False)
    ref: str | None = None
    depth: int | None = None
    git_dir: bool | None = None
    submodules: bool | None = None
    lfs: bool | None = None


class ArchiveOrigin(Model):
    """A tar or a zip, given by one of `url`, `path` and `base64`."""

    url: str | None = Field(default=None, repr=False)
    path: str | None = None
    base64: str | None = Field(default=None, repr=False)
    sha256: str | None = None
    strip_components: int | None = None


class FileOrigin(Model):
    """A single file, given by one of `text`, `base64`, `url` and `path`."""

    text: str | None = Field(default=None, repr=False)
    base64: str | None = Field(default=None, repr=False)
    url: str | None = Field(default=None, repr=False)
    path: str | None = None
    sha256: str | None = None
    mode: str | None = None


class Upload(Model):
    """Says that a source's `path` is on this machine. The client fills in `id` for each run."""

    id: str | None = None
    place: str | None = None


class Source(Model):
    """A tree or a file, and its place in the container. `from_git` and its kin make these."""

    dest: str
    path: str | None = None
    git: GitOrigin | None = None
    archive: ArchiveOrigin | None = None
    file: FileOrigin | None = None
    method: Method | None = None
    writable: bool | None = None
    exclude: list[str] | None = None
    gitignore: bool | None = None
    global_ignore: list[str] | None = None
    symlinks: Symlinks | None = None
    unreadable: Unreadable | None = None
    into_directory: bool | None = None
    replace: bool | None = None
    upload: Upload | None = None
    _packed: Packed = PrivateAttr(default_factory=Packed)


class Create(Model):
    """The container that a job creates. Unless it is `idle`, its command must keep it running.

    It has either an `image` or a `snapshot`'s id. With the latter, what is left out here is as
    that snapshot's sandbox had it, apart from `env` and `labels`.
    """

    image: str | None = None
    snapshot: str | None = None
    entrypoint: Command | None = None
    command: Command | None = None
    profile: str | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    user: str | None = None
    workdir: str | None = None
    labels: dict[str, str] | None = None
    idle: bool | None = None
    memory: int | str | None = None
    cpus: float | None = None
    pids: int | None = None
    network: Literal["none"] | None = None


class SetupCommand(Model):
    """A command to run in the new container. With `check=False` it may exit with an error."""

    command: Command
    workdir: str | None = None
    user: str | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    timeout_secs: int | None = None
    check: bool | None = None


class SnapshotRequest(Model):
    """Has a job end with a snapshot. `Sandbox.snapshot` and `Client.prepare` make such jobs."""

    ttl_secs: int | None = None


class Job(Model):
    """What to load into which container.

    The client makes up a missing `id`, and with `create` a missing `container`. It leaves this
    object unchanged, so one such job can be run many times.
    """

    sources: list[Source] = Field(default_factory=list)
    id: str | None = None
    container: str | None = None
    create: Create | None = None
    setup: list[SetupCommand] | None = None
    snapshot: SnapshotRequest | None = None
    owner: str | None = None
    on_failure: Literal["remove", "keep"] | None = None
    timeout_secs: int | None = None
    deadline: AwareDatetime | None = None
    ttl_secs: int | None = None
    transport: Literal["auto", "direct", "exec", "archive", "guest"] | None = None
    start: bool | None = None
    start_first: bool | None = None
    metadata: dict[str, Any] | None = None
    results_queue: bool | None = None
    version: int | None = None

    def __hash__(self) -> int:
        """Inspect uses a sandbox's configuration as a key."""
        return hash(json.dumps(self.model_dump(mode="json"), sort_keys=True))
