import asyncio
import io
import json
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import Dir, File, LocalDir
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshotSpec
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from images import DEBIAN
from rig import wait_until, write_files

from longshore.integrations.openai_agents import (
    LongshoreSandboxClient,
    LongshoreSandboxClientOptions,
)

OPTIONS = LongshoreSandboxClientOptions(image=DEBIAN, exposed_ports=(8000,), network_mode="none")
pytestmark = pytest.mark.usefixtures("no_leak")


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = write_files(tmp_path / "app", {"run": "#!/bin/sh\necho ran", "deep/er/file": "text"})
    (app / "run").chmod(0o755)
    (app / "link").symlink_to("deep/er/file")
    (app / "outside").symlink_to("/etc/passwd")
    return app


@asynccontextmanager
async def running(client, making):
    session = await making
    try:
        async with session:
            yield session
    finally:
        await client.delete(session)


def new(manifest=None, **options):
    client = LongshoreSandboxClient()
    return running(client, client.create(options=OPTIONS, manifest=manifest, **options))


async def said(session, script, **options):
    result = await session.exec(script, **options)
    assert result.ok(), result.stderr
    return result.stdout.decode()


@pytest.mark.quick
async def test_a_scripted_model_uses_a_local_dir_and_a_terminal(app):
    def type_into_it(call):
        number = int(re.search(r"session ID (\d+)", call.input[-1]["output"])[1])
        keys = {"session_id": number, "chars": "21\n", "yield_time_ms": 20_000}
        return [function_call("write_stdin", keys, call_id="3")]

    asking = {"cmd": "test -t 0 && read n && echo $((2 * n))", "tty": True, "yield_time_ms": 0}
    model = ScriptedModel(
        [
            [function_call("exec_command", {"cmd": "cd app; ./run; cat link"}, call_id="1")],
            [function_call("exec_command", asking, call_id="2")],
            ModelStep(responder=type_into_it),
            [assistant_message("done")],
        ]
    )
    manifest = Manifest(entries={"app": LocalDir(src=app)})
    agent = SandboxAgent(name="a", model=model, default_manifest=manifest, capabilities=[Shell()])
    sandbox = SandboxRunConfig(
        client=LongshoreSandboxClient(), options=OPTIONS, snapshot=NoopSnapshotSpec()
    )
    result = await Runner.run(agent, "Go.", run_config=RunConfig(sandbox=sandbox))
    first, _, last = [it.output for it in result.new_items if it.type == "tool_call_output_item"]
    assert first.endswith("ran\ntext")
    assert "exited with code 0" in last and last.endswith("42\r\n")


async def test_commands_and_files(app):
    entries = {"in": Dir(children={"app": LocalDir(src=Path("app")), "f": File(content=b"f")})}
    async with new(Manifest(entries=entries, environment=Environment(value={"A": "b"}))) as session:
        assert (
            await said(session, "echo $A $PWD $(readlink in/app/outside)")
            == "b /workspace /etc/passwd\n"
        )
        assert await said(session, "whoami", user="root") == "root\n"
        await session.write(Path("new/file"), io.BytesIO(b"\0\xff"))
        assert (await session.read(Path("new/file"))).read() == b"\0\xff"
        assert (await session.read(Path("in/app/link"))).read() == b"text"
        assert {Path(it.path).name for it in await session.ls("in")} == {"app", "f"}
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("in/app/outside"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("in/f"), io.BytesIO(b""), user="nobody")
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 60", timeout=0.2)
        assert await session.running()
    assert not await session.running()


async def test_an_exposed_port_is_reached_until_its_terminal_ends(app):
    async with new(Manifest(entries={"app": LocalDir(src=app)})) as session:
        update = await session.pty_exec_start("python -um http.server", yield_time_s=0)
        seen = update.output
        while b"Serving" not in seen:
            seen += (await session.pty_write_stdin(session_id=update.process_id, chars="")).output
        url = (await session.resolve_exposed_port(8000)).url_for("http") + "app/link"
        assert await asyncio.to_thread(lambda: urllib.request.urlopen(url).read()) == b"text"
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8001)
        await session.pty_terminate_all()
        await said(session, "while pgrep -x python; do sleep 0.1; done", timeout=60)
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=update.process_id, chars="x")


async def test_a_workspace_is_persisted_and_resumed_in_a_new_sandbox(app, tmp_path):
    entries = {"app": LocalDir(src=app), "[tmp]": File(content=b"new", ephemeral=True)}
    snapshot = LocalSnapshotSpec(base_path=tmp_path / "snapshots")
    listing = "find app big -printf '%p %y %m %l %u\\n' | sort; md5sum big"
    async with new(Manifest(entries=entries), snapshot=snapshot) as session:
        await said(session, "head -c 3M /dev/urandom > big; rm app/run; echo old > '[tmp]'")
        await said(session, "ln big app/hard; mkfifo pipe; mkdir app/empty")
        before = await said(session, listing)

    client = LongshoreSandboxClient()
    saved = json.dumps(client.serialize_session_state(session.state))
    state = client.deserialize_session_state(json.loads(saved))
    async with running(client, client.resume(state)) as resumed:
        assert resumed.state.container_id != session.state.container_id
        assert await said(resumed, listing) == before
        assert await said(resumed, "cat '[tmp]'") == "new"


async def test_a_sandbox_that_is_still_there_is_resumed_as_it_is(pool):
    client = LongshoreSandboxClient()
    async with await client.create(options=OPTIONS) as session:
        await said(session, "echo kept > file")
    other = LongshoreSandboxClient()
    state = other.deserialize_session_state(client.serialize_session_state(session.state))
    async with running(other, other.resume(state)) as resumed:
        assert await said(resumed, "cat file") == "kept\n"
        assert len(pool.containers()) == 1
    await client.delete(session)


async def test_what_cannot_be_served_is_refused(app, tmp_path):
    grant = SandboxPathGrant(path="/data", host_path=str(tmp_path))
    with pytest.raises(ValueError, match="host_path"):
        await new(Manifest(extra_path_grants=(grant,))).__aenter__()
    with pytest.raises(errors.LocalDirReadError):
        await new(Manifest(entries={"etc": LocalDir(src=Path("/etc"))})).__aenter__()
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        async with new() as session:
            await session.hydrate_workspace(io.BytesIO(b"no tar"))


FORGETFUL = f"""
import asyncio, sys
from longshore.integrations.openai_agents import *

async def main():
    options = LongshoreSandboxClientOptions(image={DEBIAN!r})
    await (await LongshoreSandboxClient().create(options=options)).start()
    print(flush=True)
    await asyncio.sleep(float(sys.argv[1]))

asyncio.run(main())
"""


@pytest.mark.parametrize("death", [None, signal.SIGINT, signal.SIGKILL])
def test_a_session_that_is_never_deleted_goes_with_its_program(pool, death):
    command = [sys.executable, "-c", FORGETFUL, "600" if death else "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        if death:
            process.send_signal(death)
    if death == signal.SIGKILL:
        wait_until("its removal", lambda: not pool.containers())
    assert pool.containers() == []
