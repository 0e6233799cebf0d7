"""The manual's tables, flags and links agree with the schemas, the program and the client."""

import inspect
import json
import re

import pytest
from rig import BINARY, REPO, run

import longshore

PAGES = [REPO / "README.md", *REPO.glob("docs/*.md")]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# These belong to docker, git, cargo, systemd's tools, the frameworks and the scripts.
OTHERS_FLAGS = {
    *(
        "--all",
        "--build",
        "--ek",
        "--env",
        "--filter",
        "--index",
        "--locked",
        "--max-samples",
        "--name",
    ),
    *("--no-sandbox-cleanup", "--now", "--path", "--root", "--scale", "--shell", "--system"),
}


def names_in(title, column=0):
    """What is in backticks in one column of the table that has this first heading."""
    [rows] = re.findall(rf"^\| {re.escape(title)} \|.*\n\|-.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE)
    cells = [row.split("|")[1 + column] for row in rows.splitlines()]
    return re.findall("`([^`]+)`", " ".join(cells))


def schema(name):
    return json.loads((REPO / f"messages/schemas/{name}.schema.json").read_text())


@pytest.mark.parametrize(
    ("message", "titles"),
    [
        ("job", "Job Create SetupCommand Source GitOrigin ArchiveOrigin FileOrigin"),
        ("event", "EventData ErrorCode WarningCode"),
        ("call", "CallKind"),
        ("answer", "CallErrorCode"),
    ],
)
def test_a_table_has_each_field_or_code_once(message, titles):
    whole = schema(message)
    for title in titles.split():
        part = whole if title == whole["title"] else whole["definitions"][title]
        words = [each["const"] for each in part.get("oneOf", []) if "const" in each]
        assert sorted(names_in(title)) == sorted(
            words or part.get("examples") or part["properties"]
        )


def test_every_flag_and_command_exists():
    commands = re.findall(r"^  ([a-z]+)  ", run(BINARY, "--help"), re.MULTILINE)
    helps = "".join(run(BINARY, "help", command) for command in commands)
    flags = r"(?<![\w-])--[a-z][a-z-]+"
    assert set(re.findall(flags, MANUAL)) - set(re.findall(flags, helps)) - OTHERS_FLAGS == set()
    assert set(re.findall(r"(?:`|^)longshore ([a-z]+)", MANUAL, re.MULTILINE)) <= set(commands)


def test_the_runbook_has_every_metric():
    source = (REPO / "worker/src/telemetry/metrics.rs").read_text()
    assert set(names_in("About", 1)) == set(re.findall('"longshore_([a-z_]+)"', source))


@pytest.mark.parametrize(
    ("title", "owner"),
    [
        ("Function", longshore),
        ("[Source](sources.md)", longshore),
        ("Method", longshore.Client),
        ("Method of a sandbox", longshore.Sandbox),
    ],
)
def test_the_clients_functions_take_the_arguments_that_are_shown(title, owner):
    for shown in names_in(title):
        name, *arguments = re.findall(r"\w+", shown)
        assert set(arguments) <= set(inspect.signature(getattr(owner, name)).parameters), shown


def anchors(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [*PAGES, REPO / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"
