"""Turns each form of a sandbox's configuration into a job, or refuses it."""

import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ComposeConfig,
    SandboxEnvironmentConfigType,
    is_compose_yaml,
    is_dockerfile,
    parse_compose_yaml,
)
from inspect_ai.util._sandbox.environment import sandbox_prebuilt

import longshore

from .._building import Unsupported, build, require_own_engine

Config = SandboxEnvironmentConfigType | None

# Inspect's Docker provider uses these two when a task says nothing.
DEFAULT_IMAGE = "python:3.12-bookworm"
COMMAND = ["tail", "-f", "/dev/null"]
# The keys of a service that are fields of `Create`.
FIELDS = {
    "image": "image",
    "working_dir": "workdir",
    "user": "user",
    "cpus": "cpus",
    "mem_limit": "memory",
    "pids_limit": "pids",
}
# Values that ask for what every sandbox gets.
GIVEN: dict[str, list[object]] = {
    "init": [True],
    "network_mode": ["bridge"],
    "pull_policy": ["missing", "if_not_present"],
    "restart": ["no"],
    "x-default": [True, False],
    "x-local": [True, False],
}


async def job_of(config: Config) -> tuple[str, longshore.Job]:
    """Also gives the sandbox's name. Sample files may use that of a Compose file's service."""
    name = "default"
    match config:
        case longshore.Job(create=longshore.Create(), id=None, container=None):
            return name, config
        case longshore.Job():
            raise Unsupported(
                "each sample gets a sandbox of its own, so the job needs `create`, and must "
                "have neither `id` nor `container`"
            )
        case ComposeConfig():
            name, create = await _from_compose(config, Path(), "the Compose configuration")
        case str() if is_compose_yaml(config) or config.endswith((".yaml", ".yml")):
            name, create = await _from_compose(
                parse_compose_yaml(config), Path(config).parent, config
            )
        case str() if is_dockerfile(config):
            image = await _build(Path(config), Path(config).parent)
            create = longshore.Create(image=image, command=COMMAND, network="none")
        case str() | None:
            create = longshore.Create(image=config or DEFAULT_IMAGE, idle=True, network="none")
        case _:
            raise Unsupported(
                f"a {type(config).__name__} is no configuration of Longshore's; give an image's "
                "name, a longshore.Job, a Dockerfile or a Compose file"
            )
    return name, longshore.Job(create=create)


async def _build(dockerfile: Path, context: Path) -> str:
    if sandbox_prebuilt():
        raise Unsupported(f"--sandbox-prebuilt needs the name of the image that {dockerfile} makes")
    require_own_engine(dockerfile, 'name it in sandbox=("longshore", IMAGE)')
    return await build(dockerfile, context)


async def _from_compose(
    compose: ComposeConfig, directory: Path, what: str
) -> tuple[str, longshore.Create]:
    def refuse(reason: str) -> Unsupported:
        return Unsupported(
            f"Longshore cannot serve {what}: {reason}. Describe the sandbox with a longshore.Job "
            'and a profile, or use sandbox="docker"'
        )

    rest = compose.model_dump(by_alias=True, exclude_none=True)
    services = rest.pop("services")
    if len(services) != 1:
        raise refuse(f"it has {len(services)} services, and a sandbox is one container")
    if "$" in repr(services):
        raise refuse("it has a `$`, and variables are not filled in")
    [(name, service)] = services.items()
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
    fields = {key: limits.pop(key) for key in ("cpus", "memory") if key in limits}
    fields |= {field: service.pop(key) for key, field in FIELDS.items() if key in service}
    for key in {"command", "entrypoint"} & service.keys():
        words = service.pop(key)
        fields[key] = shlex.split(words) if isinstance(words, str) else words
    if service.get("network_mode") == "none":
        fields["network"] = service.pop("network_mode")
    fields["env"] = _variables(service.pop("environment", {}))
    if None in fields["env"].values():
        raise refuse("a variable in `environment` has no value")
    # A sandbox is removed at once, which is within any such period.
    service.pop("stop_grace_period", None)
    building = service.pop("build", None)
    building = {"context": building} if isinstance(building, str) else building
    if building is not None:
        context = directory / building.pop("context", ".")
        dockerfile = context / building.pop("dockerfile", "Dockerfile")
        rest["build"] = building
    rest |= {key: value for key, value in service.items() if value not in GIVEN.get(key, [])}
    if unserved := _keys(rest):
        raise refuse(f"it sets {', '.join(unserved)}")
    if building is not None and not (sandbox_prebuilt() and "image" in fields):
        fields["image"] = await _build(dockerfile, context)
    if "image" not in fields:
        raise refuse("its service has neither `image` nor `build`")
    return name, longshore.Create(**fields)


def _variables(given: list[str] | dict[str, str | None]) -> dict[str, str | None]:
    if isinstance(given, dict):
        return given
    entries = (entry.partition("=") for entry in given)
    return {name: value if sign else None for name, sign, value in entries}


def _keys(fields: dict[str, Any], prefix: str = "") -> list[str]:
    """What is left, apart from the mappings that have been emptied."""
    found = []
    for key, value in fields.items():
        is_emptied = key in ("build", "deploy", "resources", "limits")
        found += _keys(value, f"{prefix}{key}.") if is_emptied else [f"`{prefix}{key}`"]
    return found
