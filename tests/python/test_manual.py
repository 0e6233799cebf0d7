"""The commands, programs and jobs of the manual run as they are written."""

import os
import re
import shlex
import subprocess
import tempfile

import pytest
from rig import BINARY, REPO, free_address, run, service, write_files

# The parts `install` and `slow` try the installers, and this file runs the demo itself.
TRIED_ELSEWHERE = ("cargo install", "pip install", "scripts/demo")
END_OF_BLOCK = "=== end of block"


@pytest.fixture(scope="module")
def engine():
    """The manual names its containers, so it gets an engine on which those names are free."""
    directory = tempfile.mkdtemp(prefix="longshore-engine.")
    try:
        env = {"DOCKER_HOST": service("engine", "start", directory)}
        service("images", env=env)
        yield env
    finally:
        service("engine", "remove", directory)


def blocks(page, *languages):
    found = re.findall(
        r"^```(\w+)\n(.*?)^```$", (REPO / page).read_text(), re.MULTILINE | re.DOTALL
    )
    return [
        (language, text)
        for language, text in found
        if language in languages and not text.startswith(TRIED_ELSEWHERE)
    ]


def as_input(command, text):
    return f"{command} <<'END_OF_INPUT'\n{text}END_OF_INPUT\n"


def run_blocks(shell, scripts, **options):
    """Runs the scripts in one shell that stops at an error, and gives the output of each."""
    whole = "set -e; exec 2>&1\n" + "".join(f"{text}echo {END_OF_BLOCK}\n" for text in scripts)
    *outputs, rest = run(*shell, input=whole, **options).split(END_OF_BLOCK)
    assert (len(outputs), rest) == (len(scripts), "")
    return outputs


def assert_shows(output, expected):
    """Each expected line must come, in that order. In a line, `...` stands for anything."""
    lines = iter(output.splitlines())
    for line in expected.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, each) for each in lines), f"no {line!r} in:\n{output}"


def test_the_examples_run_in_the_demos_shell(engine):
    steps = []
    for language, text in blocks("docs/cli.md", "sh", "text"):
        steps.append((text, "") if language == "sh" else (steps.pop()[0], text))
    assert len(steps) == 4
    [(_, program)] = blocks("README.md", "python")
    [(_, job)] = blocks("docs/messages.md", "json")
    [(_, grading), (_, commands)] = blocks("docs/python.md", "python")
    [(_, deleting)] = blocks("docs/sources.md", "sh")
    [(_, branching)] = blocks("docs/snapshots.md", "python")
    steps += [
        (as_input("python3 -", program), "1 test passed"),
        (as_input("longshore submit --job -", job), "  | Hello\nhello-1 succeeded: ..."),
        (as_input("python3 -", grading), "1 test passed\n1 test failed"),
        (as_input("python3 -", commands), "0 b'Ann\\nBo\\n'\n42"),
        (as_input("python3 -", branching), "b'built\\nedited\\n'"),
        (deleting.replace("=default", "=$LONGSHORE_POOL"), "longshore-snapshot-..."),
        ("echo left: $(docker ps -a --format '{{.Names}}' | sort)\n", "left: hello"),
    ]

    outputs = run_blocks([REPO / "scripts/demo", "--shell"], [s for s, _ in steps], env=engine)
    for output, (_, expected) in zip(outputs, steps, strict=True):
        assert_shows(output, expected)
    assert run("docker", "ps", "-aq", env=engine) == ""
    assert run("docker", "volume", "ls", "-q", env=engine) == ""


def test_the_first_worker_serves_its_image_and_cleans_up_as_is_said(engine, new_pool, tmp_path):
    pool = new_pool(docker_host=engine["DOCKER_HOST"])
    pool.docker("tag", "longshore-test/gnu", "debian:12")
    path = f"{BINARY.parent}:{os.environ['PATH']}"
    env = pool.env | {"PATH": path, "LONGSHORE_LISTEN": free_address()}
    place = {"cwd": write_files(tmp_path / "project", {"main.c": ""}), "env": env}
    worker = blocks("docs/operating.md", "sh")[0][1]
    pool.workers.append(
        subprocess.Popen(shlex.split(worker), cwd=place["cwd"], env=os.environ | env)
    )
    scripts = [
        "! longshore submit . box:/etc/passwd --image debian:12 --idle\n",
        "longshore submit . box:/work --id first --image debian:12 --idle\n",
        "docker exec -u 0 box mkdir -p /again/main.c; ! longshore import . box:/again\n",
        "longshore release first\n",
    ]
    outputs = run_blocks(["bash"], scripts, **place)
    assert_shows(outputs[0], "... failed: ... [box was removed]")
    assert_shows(outputs[2], "... failed: dest_conflict: ... [box was kept]")
    assert_shows(outputs[3], "first released: box was removed (requested)")


@pytest.mark.slow
def test_the_demos_tour_shows_a_sandboxs_life(engine):
    output = run("bash", "-c", '"$0" 2>&1', REPO / "scripts/demo", env=engine)
    assert_shows(output, "1 test passed")
    assert "throwaway broker" not in output
    output = run("bash", "-c", '"$0" --pool 2>&1', REPO / "scripts/demo", env=engine)
    assert_shows(
        output,
        "  | 1 test passed\n"
        "second succeeded: ..., from an existing base...\n"
        "third failed: setup_failed: ... was removed]",
    )
    assert run("docker", "ps", "-aq", env=engine) == ""
