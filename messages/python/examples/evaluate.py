"""Grades patches, each in a sandbox of its own: python evaluate.py TASKS.jsonl

A line has a task's `id`, `repo`, `commit`, `image`, `test` command and `patches`, one for each try.
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import longshore


async def grade(client: longshore.Client, task: dict[str, Any], patch: str) -> str:
    apply = ["patch", "-p1", "-i", "/tmp/try.patch"]
    job = longshore.Job(
        create=longshore.Create(image=task["image"], command=["sleep", "86400"], workdir="/work"),
        sources=[
            # All the tries of a task share one snapshot of its commit.
            longshore.from_git(task["repo"], "/work", ref=task["commit"], method="overlay"),
            longshore.from_content(patch, "/tmp/try.patch"),
        ],
        setup=[
            longshore.SetupCommand(command=apply),
            longshore.SetupCommand(command=["sh", "-c", task["test"]], check=False),
        ],
        timeout_secs=600,
    )
    try:
        async with client.sandbox(job) as sandbox:
            return "passed" if sandbox.setup[1].exit_code == 0 else "failed"
    except longshore.JobFailed as failure:
        is_bad_patch = failure.code == "setup_failed" and failure.verdict.setup[0].exit_code == 1
        return "does not apply" if is_bad_patch else f"not graded: {failure}"


async def report(client: longshore.Client, task: dict[str, Any]) -> None:
    grades = await asyncio.gather(*(grade(client, task, patch) for patch in task["patches"]))
    print(json.dumps({"id": task["id"], "solved": "passed" in grades, "grades": grades}))


async def main(tasks: list[dict[str, Any]]) -> None:
    async with longshore.connect() as client:  # The broker's address is in LONGSHORE_AMQP_URL.
        await asyncio.gather(*(report(client, task) for task in tasks))


asyncio.run(main([json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]))
