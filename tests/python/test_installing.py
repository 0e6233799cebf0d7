"""The two packages, as users install them."""

import os
import sys

import pytest
from rig import IMAGE, REPO, commit_all, run

PROGRAM = f"""
import longshore
job = longshore.Job(
    create=longshore.Create(image={IMAGE!r}, idle=True),
    sources=[longshore.from_local("program.py", "/x")],
)
with longshore.blocking.local() as client, client.sandbox(job) as box:
    output: str = box.exec(["grep", "-m1", "import", "/x"]).stdout
    print(output)
"""
PACKAGES = ["messages/python", "worker"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_they_give_a_working_local_and_bring_their_types(way, tmp_path):
    checkout, python = tmp_path / "checkout", tmp_path / "venv/bin/python"
    checkout.mkdir()
    run(
        "sh",
        "-c",
        'git ls-files -co --exclude-standard | tar -cT - | tar -xC "$0"',
        checkout,
        cwd=REPO,
    )
    commit_all(checkout)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    # What was compiled for an earlier run need not be compiled again.
    building = {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(REPO / "target"))}
    if way == "wheel":
        sources = [checkout / package for package in PACKAGES]
        run(
            python,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "-w",
            tmp_path / "dist",
            *sources,
            env=building,
        )
        requirements = sorted((tmp_path / "dist").iterdir())
        assert [it.name.split("-")[0] for it in requirements] == [
            "longshore_client",
            "longshore_worker",
        ]
    else:
        requirements = [f"git+{checkout.as_uri()}#subdirectory={package}" for package in PACKAGES]
    run(python, "-m", "pip", "install", *requirements, env=building)

    (tmp_path / "program.py").write_text(PROGRAM)
    bare = {"PATH": "/usr/bin:/bin", "LONGSHORE_STATE_DIR": str(tmp_path / "state")}
    assert run(python, "program.py", cwd=tmp_path, env=bare) == "import longshore"
    run("mypy", "--strict", "--python-executable", python, "program.py", cwd=tmp_path)
