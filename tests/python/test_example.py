"""The evaluation harness in messages/python/examples."""

import json
import sys

import pytest
from rig import CLIENT, IMAGE, REPO, commit_all, run, write_files

HARNESS = REPO / "messages/python/examples/evaluate.py"


def patch(old, new):
    return f"--- a/sum.sh\n+++ b/sum.sh\n@@ -1 +1 @@\n-echo $((3 {old} 2))\n+echo $((3 {new} 2))\n"


@pytest.mark.broker
def test_it_grades_every_try_with_only_the_brokers_address(pool, tmp_path):
    repo = write_files(pool.sources / "app", {"sum.sh": "echo $((3 - 2))\n"})
    task = {"repo": str(repo), "commit": commit_all(repo), "image": IMAGE}
    task["test"] = '[ "$(sh sum.sh)" = 5 ]'
    # A later commit has the fix, and must not be what is graded.
    commit_all(write_files(repo, {"sum.sh": "echo 5\n"}))
    tasks = [
        task | {"id": "solved", "patches": [patch("-", "*"), patch("-", "+"), patch("%", "+")]},
        task | {"id": "unsolved", "patches": [patch("-", "/")]},
        task | {"id": "broken", "commit": "no-such-ref", "patches": [patch("-", "+")]},
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    env = pool.env | CLIENT | {"DOCKER_HOST": "unix:///nowhere"}
    lines = run(sys.executable, HARNESS, tmp_path / "tasks.jsonl", env=env).splitlines()

    results = {each["id"]: (each["solved"], each["grades"]) for each in map(json.loads, lines)}
    assert results["solved"] == (True, ["failed", "passed", "does not apply"])
    assert results["unsolved"] == (False, ["failed"])
    assert "source_not_found" in results["broken"][1][0]
    assert pool.containers() == []
    assert len(HARNESS.read_text().splitlines()) < 50
