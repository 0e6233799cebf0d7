"""This runs in an environment of its own, with the openai-agents that Strix pins."""

import asyncio
import json
import sys
import urllib.request
from pathlib import Path

import pytest
from images import DEBIAN
from rig import commit_all, run, write_files
from strix.runtime import session_manager

from longshore.integrations import strix

pytestmark = pytest.mark.usefixtures("no_leak")

# Like Strix's own image, it starts a server before its command.
DOCKERFILE = f"""FROM {DEBIAN}
ENTRYPOINT ["sh", "-c", "python -m http.server -d /workspace 48080 & exec \\"$@\\"", "sh"]
"""
IMAGE = "longshore-test/strix"
NET_ADMIN_AND_RAW = 0x3000


@pytest.fixture(autouse=True)
def backend(pool):
    profile = json.loads((strix.PROFILES / "strix.json").read_text())
    profile["Labels"] = {"test": pool.name}
    # A private engine has no bridge, and so no gateway.
    if "bridge" not in pool.docker("network", "ls"):
        del profile["HostConfig"]["ExtraHosts"]
    write_files(pool.directory, {"profiles/strix.json": json.dumps(profile)})
    run("docker", "build", "-q", "-t", IMAGE, "-", input=DOCKERFILE)
    strix.register()
    yield
    pool.docker("rmi", "-f", IMAGE)


@pytest.mark.quick
async def test_its_own_set_up_loads_a_repository(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("STRIX_SANDBOX_MEM_LIMIT", "256m")
    repository = write_files(tmp_path / "app", {"main.py": "print()"})
    (repository / "link").symlink_to("main.py")
    commit = commit_all(repository)
    bundle = await session_manager.create_or_reuse(
        "scan",
        image=IMAGE,
        local_sources=[{"source_path": str(repository), "workspace_subdir": "app"}],
        extra_files=[{"workspace_path": "/workspace/notes", "content": "hello"}],
    )
    try:
        session = bundle["session"]
        result = await session.exec("cd app; git rev-parse HEAD; git status -s; cat ../notes")
        assert result.stdout.decode() == f"{commit}\nhello"
        bounds = await session.exec("awk '/CapBnd/ {print $2}' /proc/self/status")
        assert int(bounds.stdout, 16) & NET_ADMIN_AND_RAW == NET_ADMIN_AND_RAW
        assert pool.docker("inspect", "-f", "{{.HostConfig.Memory}}", *pool.containers()) == str(
            256 << 20
        )

        listening = "until grep -q :BBD0 /proc/net/tcp*; do sleep 0.1; done"
        assert (await session.pty_exec_start(listening, yield_time_s=30)).exit_code == 0
        url = (await session.resolve_exposed_port(48080)).url_for("http") + "app/link"
        assert await asyncio.to_thread(lambda: urllib.request.urlopen(url).read()) == b"print()"
        await session.hydrate_workspace(await session.persist_workspace())
        assert (await session.read(Path("app/link"))).read() == b"print()"
    finally:
        await session_manager.cleanup("scan")
    assert pool.containers() == []


async def test_a_setting_that_only_a_profile_can_make_is_refused(monkeypatch):
    monkeypatch.setenv("STRIX_DOCKER_SANDBOX_NETWORK", "inner")
    with pytest.raises(ValueError, match="STRIX_DOCKER_SANDBOX_NETWORK belongs into the profile"):
        await session_manager.create_or_reuse("scan", image=IMAGE, local_sources=[])


def test_the_launcher_takes_strixs_arguments():
    assert "--target" in run(sys.executable, "-m", "longshore.integrations.strix", "--help")
