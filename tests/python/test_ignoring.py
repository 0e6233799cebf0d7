"""The client leaves out what the command line leaves out, and both obey the caller's git."""

import base64
import io
import tarfile

import pytest
from rig import BINARY, creating, run, write_files

import longshore

FILES = ["a.env", "B.ENV", "kept.env", "tracked.env", "odd [*].env", "top", "x.o", "Icon\r"]
FILES += ["logs/only.env", "sub/top", "sub/c.env"]
SETTINGS = {
    "default file": "mkdir -p .config/git; cp rules .config/git/ignore",
    "condition": "git config -f more core.excludesFile '~/rules'; "
    "git config --global includeIf.gitdir:nested/.path more",
    "case": "git config --global core.excludesFile '~/rules'; "
    "git config --global core.ignoreCase true",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = write_files(tmp_path / "home", {"rules": "\ufeff*.env\r\n# No\n\n/top\nIcon\r\r\n"})
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return home


def plant(top):
    """A plain directory that holds a repository, with an ignored directory and a nested one."""
    for place in ("", "app/", "app/out/", "app/nested/"):
        files = dict.fromkeys(FILES, "")
        write_files(top / place, files | {".gitignore": "!kept.env\n*.o\nout/\n"})
    script = "git init -q; git add -f tracked.env out/tracked.env; git init -q nested"
    run("sh", "-ec", script, cwd=top / "app")
    return top


def outside_git(names):
    return {name for name in names if name != "." and ".git" not in name.split("/")}


@pytest.mark.parametrize("setting", SETTINGS)
async def test_pack_a_path_an_upload_and_import_select_the_same(pool, client, home, setting):
    top = plant(pool.sources / "top")
    run("sh", "-ec", SETTINGS[setting], cwd=home)
    places = [top, top / "app", top / "app/sub", top / "app/out"]
    sources = [longshore.from_path(p, f"/path/{i}", gitignore=True) for i, p in enumerate(places)]
    sources += [longshore.from_local(p, f"/up/{i}", gitignore=True) for i, p in enumerate(places)]
    async with client.sandbox(creating(sources=sources)) as sandbox:
        box = sandbox.container.name

        def found(dest):
            listing = pool.sh(box, f"cd {dest}; find . | tr '\\r' '^'")
            return outside_git(name.removeprefix("./") for name in listing.split("\n"))

        for index, place in enumerate(places):
            run(BINARY, "import", "--gitignore", place, f"{box}:/import/{index}")
            packed = base64.b64decode(longshore.pack(place, "/w", gitignore=True).archive.base64)
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                names = outside_git(name.replace("\r", "^") for name in archive.getnames())
            assert names == found(f"/path/{index}") == found(f"/import/{index}"), place
            assert names == found(f"/up/{index}"), place
        nested = found("/path/0/app/nested") - {"B.ENV"}
        assert nested == {".gitignore", "kept.env", "logs", "sub", "sub/top"}


def test_a_rule_that_git_cannot_read_is_an_error(home, tmp_path):
    tree = write_files(tmp_path / "tree", {".env": ""})
    (tree / ".gitignore").symlink_to(home / "rules")
    with pytest.raises(OSError, match=r"\.gitignore"):
        longshore.pack(tree, "/w", gitignore=True)


async def test_the_worker_names_a_rule_of_a_path_that_cannot_be_read(pool, client, home):
    run("sh", "-ec", SETTINGS["condition"], cwd=home)
    tree = write_files(pool.sources / "tree", {".env": ""})
    (tree / ".gitignore").symlink_to(home / "rules")
    with pytest.raises(longshore.JobFailed, match=r"source_unreadable.*tree/\.gitignore"):
        await client.run(creating(sources=[longshore.from_path(tree, "/w", gitignore=True)]))
