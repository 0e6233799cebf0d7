"""Grades patches, each in a sandbox of its own: python evaluate.py TASKS.jsonl

A line has a task's `id`, `repo`, `commit`, `image`, `setup` and `test` commands, and `patches`.
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import longshore


async def grade(client: longshore.Client, task: dict[str, Any], patch: str) -> str:
    job = longshore.Job(
        create=longshore.Create(image=task["image"], idle=True, workdir="/work"),
        sources=[longshore.from_git(task["repo"], "/work", ref=task["commit"], method="overlay")],
        setup=[longshore.SetupCommand(command=["sh", "-c", task["setup"]])],
    )
    try:
        # The job runs once for all the tries of a task, and not at all on a second run.
        prepared = await client.prepare(job, ttl_secs=3600)
        async with client.sandbox(prepared) as box:
            if (await box.exec(["patch", "-p1"], input=patch)).exit_code:
                return "does not apply"
            tested = await box.exec(["sh", "-c", task["test"]], timeout=600)
            return "failed" if tested.exit_code else "passed"
    except longshore.LongshoreError as failure:
        return f"not graded: {failure}"


async def report(client: longshore.Client, task: dict[str, Any]) -> None:
    grades = await asyncio.gather(*(grade(client, task, patch) for patch in task["patches"]))
    print(json.dumps({"id": task["id"], "solved": "passed" in grades, "grades": grades}))


async def main(tasks: list[dict[str, Any]]) -> None:
    async with longshore.connect_or_local() as client:  # A broker is named in LONGSHORE_AMQP_URL.
        await asyncio.gather(*(report(client, task) for task in tasks))


asyncio.run(main([json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]))
