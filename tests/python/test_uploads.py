"""Trees from the producer's machine. They lie outside the worker's source roots."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import threading

import pytest
import trees
import zstandard
from rig import (
    BINARY,
    CLIENT,
    IMAGE,
    commit_all,
    creating,
    peak_kib,
    run,
    sh,
    until,
    wait_until,
    without_privilege,
    write_files,
)

import longshore
from longshore import _cutting, _selection, _upload

MIB = 1 << 20
LISTING = "find . -exec stat -c '%n %F %a %u:%g %Y %h' {} + -type f -exec md5sum {} + -o -type l -exec stat -c %N {} + | sort"


def blobs(top, count, size=MIB):
    top.mkdir()
    for number in range(count):
        (top / str(number)).write_bytes(random.randbytes(size))
    return top


async def assert_arrived(box, tree, dest="/w"):
    sums = sh("md5sum *")
    assert (await box.exec(sums, cwd=dest)).stdout.strip() == run(*sums, cwd=tree)


def submit(pool, *arguments, **options):
    command = [BINARY, "submit", "--json", *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | pool.env, capture_output=True, check=False, **options
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout).get("data")


@pytest.mark.broker
async def test_an_upload_gives_the_tree_and_the_verdict_of_a_path(pool, box, tmp_path):
    def essence(verdict, dest):
        [report] = verdict["sources"]
        names = ["path", "files", "directories", "symlinks", "bytes", "excluded", "skipped"]
        skipped = sorted(each["path"] for each in report["skipped_paths"])
        warnings = [each["code"] for each in verdict["warnings"]]
        return [report[name] for name in names], skipped, warnings, listing(dest)

    def listing(dest):
        return pool.sh(box.container.id, f"cd {dest}; {LISTING} | od -c")

    for seed in trees.seeds(int(os.environ.get("LONGSHORE_TEST_CASES", "6"))):
        tree, chance = trees.plant(tmp_path / str(seed), seed), random.Random(seed)
        exclude, symlinks = trees.patterns(chance), chance.choice(["preserve", "preserve", "skip"])
        flags = [f"--exclude={pattern}" for pattern in exclude]
        flags += ["--gitignore", "--symlinks", symlinks, "--owner", "agent"]

        target = f"{box.container.id}:/{seed}"
        by_path = json.loads(pool.longshore("import", "--json", tree, f"{target}/path", *flags))
        expected = essence(by_path["data"], f"/{seed}/path")
        uploaded = await box.upload(
            tree,
            f"/{seed}/python",
            exclude=exclude,
            gitignore=True,
            symlinks=symlinks,
            owner="agent",
        )
        assert essence(uploaded.model_dump(), f"/{seed}/python") == expected, (seed, exclude)
        submitted = submit(pool, tree, f"{target}/submit", *flags)
        assert essence(submitted, f"/{seed}/submit") == expected, (seed, exclude)
        if symlinks == "preserve":
            assert submitted["sources"][0]["uploaded_bytes"] == 0, "the two cut differently"


def test_exclude_selects_what_it_does_in_the_worker(tmp_path):
    tree = trees.plant(tmp_path / "tree", seed=2)
    lists = [trees.patterns(random.Random(seed)) for seed in trees.seeds(400)]
    sources = [{"path": str(tree), "dest": f"/{n}", "exclude": it} for n, it in enumerate(lists)]
    jobs = "".join(json.dumps({"id": "a", "container": "a", "sources": [it]}) for it in sources)
    theirs = [0] * len(lists)
    for line in run(BINARY, "submit", "--dry-run", "--json", "--job", "-", input=jobs).splitlines():
        entry = json.loads(line)
        theirs[int(entry["dest"].split("/")[1])] += entry["action"] == "send"
    for exclude, count in zip(lists, theirs, strict=True):
        kinds = [it.kind for it in _selection.Selection(tree, exclude, gitignore=False).walk()]
        assert sum(kind in ("enter", "file", "symlink") for kind in kinds) == count, exclude


@pytest.mark.broker
async def test_only_what_the_pool_lacks_travels_and_no_change_is_missed(
    pool, box, new_pool, tmp_path
):
    tree, seen = blobs(tmp_path / "t", 600, 20_000), []
    first = await box.upload(tree, "/w", on_progress=seen.append)
    assert first.sources[0].uploaded_bytes > 12_000_000
    last = [event for event in seen if event.activity == "uploading"][-1]
    assert (last.files, last.total_files, last.bytes, last.total_bytes) == (
        600,
        600,
        12_000_000,
        12_000_000,
    )
    assert (await box.upload(tree, "/w")).sources[0].uploaded_bytes == 0

    before = (tree / "7").stat()
    (tree / "7").write_bytes(random.randbytes(20_000))
    os.utime(tree / "7", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert 20_000 < (await box.upload(tree, "/w")).sources[0].uploaded_bytes < 600_000
    await assert_arrived(box, tree)

    neighbour = new_pool()
    neighbour.env["LONGSHORE_CACHE_DIR"] = f"{pool.env['LONGSHORE_STATE_DIR']}/cache"
    job = creating(sources=[longshore.from_local(tree, "/w", method="overlay")])
    async with neighbour.start_worker().connect() as client:
        reports = [(await client.run(job)).sources[0] for _ in range(2)]
    assert [(it.uploaded_bytes > 12_000_000, it.cached) for it in reports] == [
        (True, False),
        (False, True),
    ]

    await until("an empty cache", lambda: "kept 0" in pool.longshore("cache", "prune"))
    assert os.listdir(f"{neighbour.env['LONGSHORE_CACHE_DIR']}/v1/pieces") == []


@pytest.mark.broker
async def test_pieces_that_are_evicted_before_their_job_runs_are_sent_again(
    pool, box, tmp_path, monkeypatch
):
    tree, evictions = blobs(tmp_path / "t", 3), []
    await box.upload(tree, "/first")

    async def step(self, upload, *data, real=_upload.Sender._step, **fields):
        if "tree" in fields and not evictions:
            evictions.append(await asyncio.to_thread(pool.longshore, "cache", "prune"))
        return await real(self, upload, *data, **fields)

    monkeypatch.setattr(_upload.Sender, "_step", step)
    assert (await box.upload(tree, "/w")).sources[0].uploaded_bytes > 3 * MIB
    await assert_arrived(box, tree)


@pytest.mark.broker
async def test_it_resumes_after_a_cut_or_a_dead_worker_and_holds_up_no_call(pool, relay, tmp_path):
    tree, passed, go_on = blobs(tmp_path / "t", 48), [0], asyncio.Event()

    async def hold_the_bulk(data, connection):
        passed[0] += len(data)
        if connection == 2 and passed[0] > 24 * MIB:
            await go_on.wait()
        return data

    relay.on_bytes = hold_the_bulk
    async with longshore.connect(relay.url, [pool.name]) as client, client.sandbox(IMAGE) as box:
        uploading = asyncio.create_task(box.upload(tree, "/w"))
        await until("half of it", lambda: passed[0] > 24 * MIB)
        assert (await box.exec(["true"])).exit_code == 0
        await client.renew(box.job_id, 300)
        assert not uploading.done()

        pool.stop_workers(signal.SIGKILL)
        relay.cut()
        go_on.set()
        await asyncio.to_thread(pool.start_worker)
        await uploading
        await assert_arrived(box, tree)
    assert passed[0] < 60 * MIB


async def test_the_broker_holds_little_for_a_frozen_worker_and_a_dead_client_fails_its_job(
    new_pool, relay, tmp_path
):
    pool, tree, passed = new_pool(), blobs(tmp_path / "t", 64), [0]
    program = "import longshore, sys\nwith longshore.blocking.connect() as client:\n client.run({'id': 'dies', 'create': {'image': sys.argv[1]}, 'sources': [longshore.from_local(sys.argv[2], '/w')]})"

    async def freeze_at_the_first_piece(data, connection):
        if connection == 2 and not passed[0]:
            pool.workers[0].send_signal(signal.SIGSTOP)
        passed[0] += len(data) if connection == 2 else 0
        return data

    relay.on_bytes = freeze_at_the_first_piece
    env = os.environ | pool.env | CLIENT | {"LONGSHORE_AMQP_URL": relay.url}
    with subprocess.Popen([sys.executable, "-c", program, IMAGE, tree], env=env) as client:
        await until("the job", lambda: pool.queue().message_count == 1)
        assert relay.connections == 1
        await asyncio.to_thread(pool.start_worker, "--stall-timeout", "1s")
        await until("a piece", lambda: passed[0] >= MIB)
        # The client sends a piece again only after several seconds, in which it could have sent all.
        settled = passed[0] + 4 * MIB
        await until("a second copy", lambda: passed[0] >= settled)
        assert passed[0] < 12 * MIB
        client.kill()
    pool.workers[0].send_signal(signal.SIGCONT)
    assert await until("the verdict", lambda: pool.error_code("dies")) == "source_not_found"
    assert pool.containers() == []


@pytest.mark.broker
async def test_what_cannot_be_read_whole_fails_the_job_and_keeps_the_sandbox(
    pool, box, tmp_path, monkeypatch
):
    async def code_of(path):
        with pytest.raises(longshore.JobFailed, match="The container was kept") as failure:
            await box.upload(path, "/w")
        return failure.value.code, failure.value.verdict.error.path

    tree = blobs(tmp_path / "t", 2)
    assert await code_of(tree / "missing") == ("source_not_found", str(tree / "missing"))

    def read(file, size, real=os.read):
        if (
            size == _cutting.LARGEST_BYTES
            and threading.current_thread() is not threading.main_thread()
        ):
            os.utime(file)
        return real(file, size)

    with monkeypatch.context() as patched:
        patched.setattr(os, "read", read)
        patched.setattr(_upload, "PAUSES", (0,))
        assert await code_of(tree) == ("source_changed", str(tree / "0"))
    with monkeypatch.context() as patched:
        spoil = lambda data, _, real=zstandard.compress: real(data[:-1] + bytes([data[-1] ^ 1]))
        patched.setattr(zstandard, "compress", spoil)
        assert await code_of(blobs(tmp_path / "other", 1)) == (
            "checksum_mismatch",
            str(tmp_path / "other"),
        )
    assert (await box.exec(["test", "-e", "/w"])).exit_code == 1


UNREADABLE = """
import longshore, sys
with longshore.blocking.connect() as client:
    box = client.attach(sys.argv[1])
    try:
        box.upload(sys.argv[2], "/w")
    except longshore.JobFailed as failure:
        print(failure.code, failure.verdict.error.path)
    verdict = box.upload(sys.argv[2], "/w", unreadable="skip")
    print(verdict.sources[0].files, verdict.sources[0].skipped, verdict.warnings[0].code)
"""


@pytest.mark.broker
async def test_an_unreadable_entry_fails_the_job_unless_it_is_to_be_skipped(pool, box, tmp_path):
    tree = write_files(tmp_path / "t", {"open": "", "closed/inside": "", "secret": ""})
    for name in ("closed", "secret"):
        (tree / name).chmod(0)
    command = without_privilege(sys.executable, "-c", UNREADABLE, box.job_id, tree)
    said = await asyncio.to_thread(run, *command, env=pool.env | CLIENT)
    assert said == f"source_unreadable {tree}/closed\n1 2 unreadable_skipped"
    command = without_privilege(BINARY, "submit", tree, f"{box.container.id}:/w")
    done = await asyncio.to_thread(
        subprocess.run, command, env=os.environ | pool.env, capture_output=True
    )
    assert (done.returncode, b"source_unreadable" in done.stdout + done.stderr) == (1, True)


async def test_limits_hold_and_a_listing_that_lies_writes_nothing(new_pool, tmp_path, monkeypatch):
    def listed(*entries, content=b""):
        def cut(_):
            cutter = _cutting._Cutter(b"", ())
            for entry in entries:
                cutter._listing.add_line(json.dumps(entry))
            cutter._content.add(content, b"", 0)
            yield from cutter.run([])
            yield cutter.tree

        return cut

    def enter(name):
        return {"enter": {"name": name, "mode": 0o755, "mtime": 0}}

    def file(name, size=0):
        return {"file": {"name": name, "mode": 0o644, "mtime": 0, "size": size}}

    link = {"symlink": {"name": "a", "mtime": 0, "target": "/etc"}}
    cases = [
        (listed(enter(""), link, enter("a"), file("planted"), "leave", "leave"), "bad_archive"),
        (listed(enter(""), file("..%2Fplanted"), "leave"), "bad_archive"),
        (listed(enter(""), enter(".."), file("planted"), "leave", "leave"), "bad_archive"),
        (listed(enter(""), file("a")), "bad_archive"),
        (listed(enter(""), file("a", 2), "leave", content=b"1"), "bad_archive"),
        (listed(enter(""), file("a", 1), "leave", content=b"12"), "bad_archive"),
        (listed(), "bad_archive"),
        (listed(enter(""), *map(file, "abcd"), "leave"), "limit_exceeded"),
    ]
    pool = new_pool().start_worker("--max-files", "3", "--max-bytes", "1MiB")
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(1 << 40)
    async with pool.connect() as client, client.sandbox(IMAGE) as box:
        for path, flag in [(tmp_path / "huge", "bytes"), (blobs(tmp_path / "t", 4, 1), "files")]:
            with pytest.raises(longshore.JobFailed, match=f"limit_exceeded.*--max-{flag}"):
                await box.upload(path, "/w")
        for cut, code in cases:
            monkeypatch.setattr(_upload, "cut", cut)
            with pytest.raises(longshore.JobFailed, match=code):
                await box.upload(tmp_path, "/w")
        assert (await box.exec(sh("ls -d /w /planted /etc/planted"))).stdout == ""


FLAT = """
import longshore, resource, sys
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
with longshore.blocking.connect() as client:
    box, before = client.attach(sys.argv[1]), peak()
    box.upload(sys.argv[2], "/big")
    print(box.download("/big", sys.argv[2]).bytes, peak() - before)
"""


@pytest.mark.broker
async def test_nobodys_memory_grows_with_a_files_size(pool, box, tmp_path):
    with open(tmp_path / "big", "wb") as big:
        block = random.randbytes(MIB)
        big.writelines(b"%d%s" % (number, block) for number in range(150))
    size, before = (tmp_path / "big").stat().st_size, peak_kib(pool.workers[0].pid)
    command = [sys.executable, "-c", FLAT, box.job_id, tmp_path / "big"]
    arrived, growth = (await asyncio.to_thread(run, *command, env=pool.env | CLIENT)).split()
    (tmp_path / "big").unlink()
    assert (int(arrived), int(growth) < 90) == (size, True), growth
    assert peak_kib(pool.workers[0].pid) - before < 64 << 10


@pytest.mark.broker
def test_submit_loads_the_callers_tree_in_any_form_and_never_another(pool, tmp_path):
    box = pool.existing_container()
    tree = write_files(tmp_path / "t", {"name": "mine"})
    (tree / "blob").write_bytes(random.randbytes(MIB))
    commit, digest = commit_all(tree), run("sha256sum", tree / "blob").split()[0]
    with tarfile.open(tmp_path / "t.tar", "w") as archive:
        archive.add(tree, "t")
    with open(tmp_path / "t.tar", "rb") as stdin:
        reports = [
            submit(pool, f"{tree}#main", f"{box}:/git"),
            submit(pool, "--unpack", tmp_path / "t.tar", f"{box}:/tar", "--strip-components=1"),
            submit(pool, "-", f"{box}:/stdin", "--strip-components=1", stdin=stdin),
            submit(
                pool, "--as-file", tree / "blob", f"{box}:/as/", f"--sha256={digest}", "--mode=700"
            ),
            submit(pool, tree / "blob", f"{box}:/one/"),
        ]
    assert (reports[0]["sources"][0]["commit"], reports[3]["sources"][0]["sha256"]) == (
        commit,
        digest,
    )
    sums = pool.sh(box, "cd /; sha256sum git/blob tar/blob stdin/blob as/blob one/blob | cut -c-64")
    assert (sums.split(), pool.sh(box, "stat -c %a /as/blob")) == ([digest] * 5, "700")
    wrong = submit(pool, "--as-file", tree / "blob", f"{box}:/x", f"--sha256={'0' * 64}")
    assert wrong["error"]["code"] == "checksum_mismatch"

    # The worker has another directory at the same path.
    theirs = write_files(pool.sources / "t", {"name": "theirs"})
    assert "uploaded_bytes" not in submit(pool, theirs, f"{box}:/same")["sources"][0]

    def submit_mine(*flags):
        hiding = ["unshare", "-rm", *sh('mount --bind "$0" "$1"; shift; exec "$@"'), tree, theirs]
        run(*hiding, BINARY, "submit", theirs, *flags, env=pool.env)

    submit_mine(f"{box}:/waited")
    submit_mine(f"{box}:/ahead", "--no-wait", "--id=ahead")
    wait_until("the verdict", lambda: pool.status("ahead").get("event"))
    assert pool.sh(box, "cat /same/name /waited/name /ahead/name") == "theirsminemine"

    pool.stop_workers()
    submit_mine(f"{box}:/lost", "--no-wait", "--id=lost")
    submit(pool, theirs, f"{box}:/later", "--no-wait", "--id=later")
    pool.start_worker()
    assert wait_until("the verdict", lambda: pool.error_code("lost")) == "source_not_found"
    wait_until("the other job", lambda: pool.has_file(box, "/later/name"))
    assert not pool.has_file(box, "/lost")


@pytest.mark.broker
async def test_submit_resumes_after_a_cut(pool, box, relay, tmp_path):
    tree, passed = blobs(tmp_path / "t", 24), [0]

    async def cut_halfway(data, _):
        passed[0] += len(data)
        if passed[0] - len(data) < 12 * MIB <= passed[0]:
            relay.cut()
        return data

    relay.on_bytes = cut_halfway
    target = f"{box.container.id}:/w"
    await asyncio.to_thread(pool.longshore, "submit", tree, target, "--amqp-url", relay.url)
    await assert_arrived(box, tree)
    assert relay.connections == 4


async def test_an_archive_of_this_machine_is_unpacked_by_the_worker(client, tmp_path):
    write_files(tmp_path, {"top/kept": "text", "top/left": ""})
    run("tar", "-czf", "all.tgz", "top", cwd=tmp_path)
    options = {"local": True, "strip_components": 1, "exclude": ["left"]}
    source = longshore.from_archive(tmp_path / "all.tgz", "/work", **options)
    async with client.sandbox(creating(sources=[source])) as box:
        assert (await box.exec(sh("grep -r . /work; ls /work"))).stdout == "/work/kept:text\nkept\n"
    source.archive.sha256 = "0" * 64
    with pytest.raises(longshore.JobFailed, match="checksum_mismatch"):
        await client.run(creating(sources=[source]))
