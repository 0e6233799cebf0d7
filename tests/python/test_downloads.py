"""Copies out of a sandbox, by the client and by the command."""

import asyncio
import os
import signal
import subprocess

import pytest
import trees
from rig import BINARY, IMAGE, sh, until, write_files

import longshore
from longshore import _download

FAKE_GUEST = "mount --bind /fake /.longshore/$(readlink /.longshore/guest)"


class Refused(Exception):
    pass


def by_command(pool, box):
    async def download(path, local, exclude=(), **limits):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
        flags += [f"--exclude={pattern}" for pattern in exclude]
        command = [BINARY, "download", f"{box.job_id}:{path}", local, *flags]
        done = await asyncio.to_thread(
            subprocess.run, command, env=os.environ | pool.env, capture_output=True, text=True
        )
        if done.returncode:
            assert done.returncode == 1, done.stderr
            raise Refused(done.stderr)

    return download


def ways(pool, box):
    """Each with a directory's name of its own."""
    return {"client": box.download} | ({"command": by_command(pool, box)} if pool.url else {})


@pytest.mark.both
async def test_random_trees_come_back_as_they_went(pool, box, tmp_path):
    for seed in trees.seeds(3):
        tree = trees.plant(tmp_path / str(seed), seed)
        await box.upload(tree, f"/{seed}")
        expected = trees.listing(tree)
        for name, download in ways(pool, box).items():
            # The second time, it meets every earlier entry, of any kind.
            await download(f"/{seed}", tmp_path / name / str(seed))
            assert trees.listing(tmp_path / name / str(seed)) == expected
            await download(f"/{seed}", tmp_path / name / str(seed), exclude=["build/", "*.log"])
            assert trees.listing(tmp_path / name / str(seed)) == expected


async def test_it_selects_counts_and_says_what_it_cannot_read(pool, box, tmp_path):
    script = "mkdir -p /w/build /w/closed /w/sub; cd /w; echo hi >sub/a; touch sub/build build/x a.log suid closed/x; chmod 4755 suid; chmod 0 closed; mkfifo fifo; ln -s /w /link"
    await box.exec(sh(script))
    for name, download in ways(pool, box).items():
        out = write_files(tmp_path / name, {"mine": "kept"})
        result = await download("/link", out, exclude=["build/", "*.log", "/cl*"], user="agent")
        assert sorted(trees.listing(out)) == ["mine", "sub", "sub/a", "sub/build", "suid"]
        assert (out / "suid").stat().st_mode & 0o7777 == 0o755
        assert result in (None, longshore.DownloadResult(files=3, bytes=3, skipped=1))
        await download("/w/sub/a", out)
        await download("w/sub/a", out / "new/name")
        assert (out / "a").read_text() == (out / "new/name").read_text() == "hi\n"

        for error, words, path, options in [
            (PermissionError, "/w/closed", "/w", {"user": "agent"}),
            (FileNotFoundError, "No such file", "/missing", {}),
            (OSError, "(?i)neither", "/w/fifo", {}),
            (longshore.FileTooLarge, "max.bytes", "/w", {"max_bytes": 2}),
            (longshore.FileTooLarge, "max.files", "/w", {"max_files": 2}),
        ]:
            with pytest.raises((error, Refused), match=words):
                await download(path, out / "failed/copy", **options)
            assert not (out / "failed").exists() or os.listdir(out / "failed") == []


async def test_no_write_follows_a_link_of_an_earlier_download(pool, box, tmp_path):
    outside = write_files(tmp_path / "outside", {"file": "precious"})
    links = f"mkdir /1; cd /1; ln -s {outside} dir; ln -s {outside}/file file; ln -s {outside}/new new; mkdir full; touch full/x"
    await box.exec(
        sh(f"{links}; mkdir -p /2/dir /3; cd /2; echo evil | tee dir/file file new /3/full")
    )
    for name, download in ways(pool, box).items():
        out = tmp_path / name
        await download("/1", out)
        assert os.readlink(out / "dir") == str(outside)
        with pytest.raises((OSError, Refused), match="symlink"):
            await download("/2/dir", out / "dir")
        await download("/2", out)
        assert [(out / each).read_text() for each in ("dir/file", "file", "new")] == ["evil\n"] * 3
        with pytest.raises((OSError, Refused), match="not empty"):
            await download("/3", out)
        assert sorted(os.listdir(out)) == ["dir", "file", "full", "new"]
    assert (os.listdir(outside), (outside / "file").read_text()) == (["file"], "precious")


def record(kind, name=b"", content=b"", size=None):
    size = len(content) if size is None else size
    header = _download.HEADER.pack(
        _download.HEADER.size - 4 + len(name), kind, 0o4755, 0, size, len(name)
    )
    return header + name + content + (b"\0" if kind == b"f" else b"")


async def test_a_forged_download_stays_inside_its_target_and_leaves_no_half_file(
    new_pool, tmp_path
):
    pool = new_pool()
    profile = '{"HostConfig": {"CapAdd": ["SYS_ADMIN"], "SecurityOpt": ["apparmor=unconfined"]}}'
    pool.env["LONGSHORE_PROFILES"] = str(write_files(tmp_path, {"default.json": profile}))
    outside = write_files(tmp_path / "outside", {"file": "precious"})
    top, leave, link = record(b"d"), record(b"u"), record(b"l", b"a", os.fsencode(outside))
    evil = record(b"f", b"file", b"evil")
    forgeries = [
        top + record(b"f", b"../outside/file", b"evil") + leave,
        top + record(b"f", os.fsencode(outside / "file"), b"evil") + leave,
        top + record(b"d", b"..") + record(b"d", b"outside") + evil + leave * 3,
        top + link + record(b"d", b"a") + evil + leave * 2,
        top
        + record(b"l", b"a", os.fsencode(outside / "file"))
        + record(b"f", b"a", b"evil")
        + leave,
        top + record(b"f", b"half", b"12", size=9),
        top + record(b"f", b"torn", b"12")[:-1] + b"\1" + leave,
        top + record(b"d", b"deep") * 5000,
        top + record(b"l", b"a", size=1 << 60),
        top + record(b"E", b"a")[:5] + b"\xff" * 20 + b"\0\0\0\1a",
        link,
    ]
    async with pool.start_worker().connect() as client, client.sandbox(IMAGE) as box:
        await box.write("/fake", "#!/bin/sh\ncat $2", mode=0o755)
        for number, forgery in enumerate(forgeries):
            await box.write(f"/{number}", forgery)
        assert (await box.exec(sh(FAKE_GUEST))).exit_code == 0
        for name, download in ways(pool, box).items():
            for number in range(len(forgeries)):
                with pytest.raises((OSError, longshore.CommandLost, Refused)):
                    await download(f"/{number}", tmp_path / name)
                assert not list(tmp_path.glob(".longshore*")) and not (tmp_path / name).exists()
            (tmp_path / name).mkdir()
            await download("/3", tmp_path / name)
            with pytest.raises((longshore.CommandLost, Refused)):
                await download("/5", tmp_path / name)
            assert os.listdir(tmp_path / name) == ["a"]
    assert (os.listdir(outside), (outside / "file").read_text()) == (["file"], "precious")


@pytest.mark.broker
async def test_it_outlasts_its_worker_and_a_cancel_leaves_nothing(pool, box, tmp_path):
    def has_begun():
        return any(path.stat().st_size for path in tmp_path.glob(".longshore-*.part"))

    await box.exec(sh("seq 6000000 > /numbers; truncate -s 1000G /endless"))
    endless = asyncio.create_task(box.download("/endless", tmp_path / "endless"))
    await until("a part", has_begun)
    endless.cancel()
    await asyncio.wait([endless])
    assert not list(tmp_path.glob("*endless*")) and not has_begun()
    await box.exec(sh("while pgrep -f 'guest downloa[d]'; do sleep 0.05; done"))

    copying = asyncio.create_task(box.download("/numbers", tmp_path / "numbers"))
    while not (has_begun() or copying.done()):
        await asyncio.sleep(0)
    pool.stop_workers(signal.SIGKILL)
    await asyncio.to_thread(pool.start_worker)
    await copying
    numbers = subprocess.run(["seq", "6000000"], capture_output=True, check=True).stdout
    assert (tmp_path / "numbers").read_bytes() == numbers
