"""The package, as users install it."""

import shutil
import sys

import pytest
from rig import IMAGE, REPO, commit_all, run

PROGRAM = f"""
import longshore
job = longshore.Job(
    create=longshore.Create(image={IMAGE!r}),
    sources=[longshore.from_content("installed", "/x")],
    setup=[longshore.SetupCommand(command=["cat", "/x"])],
)
with longshore.blocking.connect() as client, client.sandbox(job) as sandbox:
    output: str = sandbox.setup[0].stdout
    print(output)
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_runs_a_job_and_brings_its_types(way, pool, tmp_path):
    checkout = tmp_path / "checkout"
    package = shutil.copytree(REPO / "messages/python", checkout / "messages/python")
    commit_all(checkout)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", package)
        [requirement] = (tmp_path / "dist").glob("longshore-*-py3-none-any.whl")
    else:
        requirement = f"git+{checkout.as_uri()}#subdirectory=messages/python"
    run(python, "-m", "pip", "install", requirement)

    (tmp_path / "program.py").write_text(PROGRAM)
    assert run(python, "program.py", cwd=tmp_path, env=pool.env) == "installed"
    run("mypy", "--strict", "--python-executable", python, "program.py", cwd=tmp_path)
