"""The evaluation harness in messages/python/examples."""

import json
import sys

import pytest
from rig import CLIENT, IMAGE, REPO, commit_all, run, wait_until, write_files

HARNESS = REPO / "messages/python/examples/evaluate.py"


def patch(old, new):
    return f"--- a/sum.sh\n+++ b/sum.sh\n@@ -1 +1 @@\n-echo $((3 {old} 2))\n+echo $((3 {new} 2))\n"


@pytest.mark.broker
def test_it_grades_every_try_with_only_the_brokers_address(pool, tmp_path):
    repo = write_files(pool.sources / "app", {"sum.sh": "echo $((3 - 2))\n"})
    task = {"repo": str(repo), "commit": commit_all(repo), "image": IMAGE}
    task |= {"setup": "echo 5 > expected", "test": '[ "$(sh sum.sh)" = "$(cat expected)" ]'}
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
    assert [name for name in pool.containers() if "snapshot" not in name] == []
    assert len(HARNESS.read_text().splitlines()) < 50


@pytest.mark.slow
def test_twenty_tasks_with_four_tries_each_run_each_set_up_once_and_leave_nothing(
    new_pool, tmp_path
):
    runs = write_files(tmp_path / "runs", {"log": ""})
    profile = {"HostConfig": {"Binds": [f"{runs}:/runs"]}}
    profiles = write_files(tmp_path / "profiles", {"default.json": json.dumps(profile)})
    pool = new_pool().start_worker("--profiles", profiles, "--max-ttl", "60s")
    repo = write_files(pool.sources / "app", {"sum.sh": "echo $((3 - 2))\n"})
    task = {"repo": str(repo), "commit": commit_all(repo), "image": IMAGE}
    task["patches"] = [patch("-", sign) for sign in "*+/%"]
    with open(tmp_path / "tasks.jsonl", "w") as file:
        for number in range(20):
            setup = f"echo {number} >> /runs/log; echo {number} > /number"
            test = f'[ "$(sh sum.sh) $(cat /number)" = "5 {number}" ]'
            print(json.dumps(task | {"id": number, "setup": setup, "test": test}), file=file)
    lines = run(sys.executable, HARNESS, file.name, env=pool.env | CLIENT).splitlines()

    assert [json.loads(line)["grades"] for line in lines] == [
        ["failed", "passed", "failed", "failed"]
    ] * 20
    assert sorted(map(int, (runs / "log").read_text().split())) == list(range(20))
    wait_until("the leases to end", lambda: not pool.leftovers())
