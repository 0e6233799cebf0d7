"""The helpers for each origin, against a real worker."""

import base64
import functools
import hashlib
import http.server
import io
import os
import random
import shutil
import socket
import tarfile
import threading

import pytest
from rig import commit_all, creating, run, write_files

import longshore


@pytest.fixture
def web(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def names_in(source):
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(source.archive.base64))) as archive:
        return set(archive.getnames())


async def test_every_origin_arrives(new_pool, web, tmp_path):
    pool = new_pool().start_worker("--allow-url", web)
    tree = write_files(pool.sources / "tree", {"a": "A", "b.log": "B"})
    archive = pool.sources / "tree.tar"
    run("tar", "-C", pool.sources, "-cf", archive, "tree")
    run("cp", archive, tree / "a", tmp_path)
    commit, digest = commit_all(tree), hashlib.sha256(archive.read_bytes()).hexdigest()
    sources = [
        longshore.from_git(tree, "/o/1", ref=commit, method="overlay"),
        longshore.from_path(tree, "/o/2", exclude=["*.log"]),
        longshore.from_archive(archive, "/o/3", strip_components=1),
        longshore.from_archive(f"{web}/tree.tar", "/o/4", strip_components=1, sha256=digest),
        longshore.from_archive(archive.read_bytes(), "/o/5", strip_components=1),
        longshore.from_url(f"{web}/a", "/o/6/a"),
        longshore.from_content("é", "/o/7/a", mode="755"),
        longshore.from_content(b"\xff", "/o/8/a"),
    ]
    job = creating("cat /o/*/a; ls /o/2; stat -c %a /o/7/a", sources=sources)
    async with pool.connect() as client, client.sandbox(job) as sandbox:
        assert sandbox.setup[0].stdout == "AAAAAAé\ufffda\n755\n"
        assert (sandbox.sources[0].commit, sandbox.sources[0].transport) == (commit, "overlay")


async def test_a_packed_directory_arrives_whole_and_its_base_is_reused(client, tmp_path):
    tree = write_files(tmp_path / "t", {"run": "echo ran", "deep/" + "n" * 200: "long"})
    (tree / "run").chmod(0o750)
    os.utime(tree / "run", (0, 1234567890))
    (tree / "empty").mkdir()
    (tree / "link").symlink_to("/etc")
    (tree / "twin").hardlink_to(tree / "run")
    (tree / os.fsdecode(b"\xe4")).write_text("latin")
    os.mkfifo(tree / "fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tree / "s"))
    script = (
        "cd /w; stat -c '%a %Y %h' run; readlink link; ls -d empty; cat deep/* $(printf '\\344')"
    )
    for is_cached in (False, True):
        job = creating(script, sources=[longshore.pack(tree, "/w", method="overlay")])
        async with client.sandbox(job) as sandbox:
            assert sandbox.setup[0].stdout == "750 1234567890 2\n/etc\nempty\nlonglatin"
            [report] = sandbox.sources
            assert {skipped.path for skipped in report.skipped_paths} == {"inline/fifo", "inline/s"}
            assert report.cached == is_cached


def test_packing_leaves_out_what_is_excluded_or_ignored(tmp_path):
    files = ["keep", "build/out", "sub/build", "a.log", "keep.log", ".venv/lib", "sub/tracked.o"]
    tree = write_files(tmp_path, dict.fromkeys(files, ""))
    commit_all(tree)
    run("git", "branch", "build/fix", cwd=tree)
    write_files(tree, {".gitignore": "*.o\ncache/\n", "sub/new.o": "", "cache/x": "", "new": ""})
    exclude = ["build/", "*.log", "!keep.log", "/.venv"]
    names = names_in(longshore.pack(tree, "/w", exclude=exclude, gitignore=True))
    assert ".git/refs/heads/build/fix" in names
    outside_git = {name for name in names if not name.startswith(".git")}
    assert outside_git == {".", "keep", "keep.log", "new", "sub", "sub/build", "sub/tracked.o"}
    assert ".git" not in names_in(longshore.pack(tree, "/w", exclude=[".git"]))


@pytest.mark.both
async def test_a_pack_has_any_size_and_is_what_the_directory_was_then(client, tmp_path):
    tree, blob = write_files(tmp_path / "t", {"code": "small"}), random.randbytes(760 << 10)
    (tree / "blob").write_bytes(blob)
    fitting, second = longshore.pack(tree, "/a"), longshore.pack(tree, "/b")
    (tree / "more").write_bytes(random.randbytes(2 << 20))
    large = longshore.pack(tree, "/c")
    shutil.rmtree(tree)

    async with client.sandbox(creating(sources=[fitting])) as box:
        assert (box.sources[0].path, box.sources[0].files) == ("inline", 2)
    async with client.sandbox(creating(sources=[fitting, second, large])) as box:
        assert [source.files for source in box.sources] == [2, 2, 3]
        assert [await box.read(f"/{name}/blob") for name in "abc"] == [blob] * 3
    with pytest.raises(longshore.JobTooLarge, match=r"limit is 1,048,576.*from_local"):
        await client.run(creating(sources=[longshore.from_content(blob * 2, "/blob")]))


def test_what_cannot_be_packed_is_an_error(tmp_path, monkeypatch):
    write_files(tmp_path, {"file": "", "closed/inside": ""})
    with pytest.raises(FileNotFoundError):
        longshore.pack(tmp_path / "missing", "/w")
    with pytest.raises(NotADirectoryError):
        longshore.pack(tmp_path / "file", "/w")
    with pytest.raises(TypeError, match="list of patterns"):
        longshore.pack(tmp_path, "/w", exclude="*.log")

    # Root may read anything, so the refusal is staged.
    def scandir(path, real=os.scandir):
        if path.endswith(b"closed"):
            raise PermissionError(path)
        return real(path)

    with monkeypatch.context() as patched:
        patched.setattr(os, "scandir", scandir)
        with pytest.raises(PermissionError, match="closed"):
            longshore.pack(tmp_path, "/w")


async def test_a_named_file_goes_inside_a_dest_that_ends_in_a_slash(new_pool, web, tmp_path):
    pool = new_pool().start_worker("--allow-url", web)
    write_files(pool.sources, {"a.txt": "A"})
    write_files(tmp_path, {"b.txt": "B"})
    sources = [
        longshore.from_path(pool.sources / "a.txt", "/in/"),
        longshore.from_url(f"{web}/b.txt", "/in/"),
    ]
    async with pool.connect() as client:
        verdict = await client.run(creating("cat /in/a.txt /in/b.txt", sources=sources))
        assert verdict.setup[0].stdout == "AB"
        with pytest.raises(longshore.JobFailed, match="no name of its own"):
            await client.run(creating(sources=[longshore.from_content("C", "/in/")]))
