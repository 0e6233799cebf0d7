//! Git in a sandbox sees the changes that it sees in a clone.
//!
//! It runs on the very files in the container, since a copy of them has other inodes and ctimes.

use std::fmt::Write;

use fastrand::Rng;
use longshore_tests::*;

use super::{NESTED, Rig};

const SEEDS: u64 = 3;
const STEPS: usize = 14;

/// Both repositories have files of one size, and a tag behind `HEAD`.
const PROJECT: &str = "
    for name in part project; do
        git init -q -b main $name; cd $name; mkdir d
        for file in a b c d/e d/f d/g; do echo $(echo $name $file | sha256sum | cut -c -8) > $file; done
        git add .; git commit -qm one; git tag -am 1.0 1.0; git commit -q --allow-empty -m two; cd ..
    done
    cd project; git submodule -q add ../part part; git commit -qm three";

const FILES: [&str; 12] = [
    "a", "b", "c", "d/e", "d/f", "d/g", "part/a", "part/b", "part/c", "part/d/e", "part/d/f",
    "part/d/g",
];

/// The mounts that lend this host's git to a sandbox, with the served repositories at `/served`.
fn git_mounts(rig: &Rig) -> Vec<String> {
    let root = &rig.web.root;
    root.file("gitconfig", "[safe]\ndirectory = *\n[user]\nname = t\nemail = t@example.invalid\n");
    let git = root.sh("env sh -c 'command -v git'");
    let libraries = root.sh(&format!("ldd {git} | grep -o '/[^ ]*'"));
    let mut mounts: Vec<_> = libraries.lines().map(|path| format!("{path}:{path}:ro")).collect();
    mounts.extend(["git", "git-upload-pack"].map(|name| format!("{git}:/bin/{name}:ro")));
    mounts.push(format!("{}:/served:ro", root.path().display()));
    mounts.push(format!("{}:/etc/gitconfig:ro", root.place("gitconfig").display()));
    mounts
}

fn sandbox_with_git(rig: &Rig, flags: &[&str]) -> Sandbox {
    let mounts = git_mounts(rig);
    let mounts = mounts.iter().flat_map(|mount| ["-v", mount]);
    Sandbox::run(BUSYBOX, &mounts.chain(flags.iter().copied()).collect::<Vec<_>>())
}

/// A script of random changes, which prints what git makes of them. No file changes its size.
fn random_changes(seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    let first_commands = ["", "git status --porcelain\n", "git describe --dirty\n"];
    let mut script = first_commands[seed as usize % first_commands.len()].to_owned();
    let look = "git status --porcelain; git diff HEAD --submodule=diff; git describe --dirty";
    let mut touched = Vec::new();
    for step in 0..STEPS {
        let (file, other) = (rng.choice(FILES).unwrap(), rng.choice(FILES).unwrap());
        // In a clone too, git misses a second edit within a second that puts an old mtime back.
        let is_untouched = !touched.contains(&file);
        let write = format!("echo {step:08} > {file}");
        let line = match rng.u8(..9) {
            _ if file == other => look.to_owned(),
            0 => write,
            1 => format!("mv {other} {file}; echo {step:08} > {other}"),
            2 => format!("mv {file} swap; mv {other} {file}; mv swap {other}"),
            3 | 4 if is_untouched => {
                format!("touch -r {file} /tmp/time; {write}; touch -r /tmp/time {file}")
            }
            5 if is_untouched => format!(
                "touch -r {other} /tmp/time; cat {other} > {file}; touch -r /tmp/time {file}"
            ),
            6 => "git add -A; git -C part add -A".to_owned(),
            _ => look.to_owned(),
        };
        touched.extend([file, other].into_iter().filter(|name| line.contains(&format!(" {name}"))));
        writeln!(script, "{line}").unwrap();
    }
    script + look + "; git add -A; git write-tree; git diff-index --name-status HEAD"
}

#[test]
fn random_changes_look_the_same_in_a_copy_an_overlay_and_a_clone() {
    let (rig, profiles) = (Rig::new(), Tree::empty());
    rig.web.root.sh(PROJECT);
    let host = json!({"NetworkMode": "none", "Binds": git_mounts(&rig)});
    profiles.file("default.json", json!({"HostConfig": host}).to_string());
    let profiles = profiles.path().to_str().unwrap();
    let _worker = rig.worker(&["--allow-image", BUSYBOX, "--profiles", profiles]);
    let git = json!({"url": rig.web.at("project"), "depth": 0, "submodules": true});
    let clone = "git clone -q /served/project /clone; git clone -q /served/part /clone/part
                 git -C /clone config submodule.part.url /served/part";

    let first_seed = std::env::var("LONGSHORE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    for seed in first_seed..first_seed + SEEDS {
        let (sandbox, changes) = (Sandbox::reserve(), random_changes(seed));
        let changes_in = |top| shell(&format!("set -e; cd {top}\n{changes}"));
        let sources = json!([
            {"git": git, "dest": "/overlay", "method": "overlay"},
            {"git": git, "dest": "/copy"},
        ]);
        let setup =
            [changes_in("/copy"), changes_in("/overlay"), shell(clone), changes_in("/clone")];
        let job = creating(&sandbox).with("sources", sources).with("setup", setup.to_vec());
        let verdict = rig.pool.run(&job);
        assert_eq!(verdict.assert_succeeded()["transport"], "overlay");
        let said = |index| verdict.text(&format!("/data/setup/{index}/stdout"));
        assert!(said(3).contains("1.0-2-g"), "{}", said(3));
        assert_eq!(said(0), said(3), "in a copy, with seed {seed}:\n{changes}");
        assert_eq!(said(1), said(3), "in an overlay, with seed {seed}:\n{changes}");
    }
    let engine = Engine::default();
    engine.command(&["volume", "rm", "-f"]).args(engine.volumes_of(&rig.pool.name)).run();
}

#[test]
fn an_edit_that_keeps_the_mtime_is_seen_in_the_very_second_of_the_copy() {
    let rig = Rig::new();
    let sandbox = sandbox_with_git(&rig, &[]);
    // If the copy ends in a later second than it wrote its files, it needs no hook and leaves none.
    wait_until("a copy that is quick enough", || {
        import(rig.web.at("app"), &sandbox, "/work", &["--replace"]).assert_succeeded();
        !sandbox.sh("ls /work/.git/hooks").is_empty()
    });
    // The first `touch` leaves the file as a copy from the cache does: old, with a new ctime.
    let script = "cd /work; age() { touch -t 202001010000 src/n; }
                  age; git status -s; git status -s; echo 9 > src/n; age; git status -s";
    assert_eq!(sandbox.sh(script), " M src/n");
    wait_until("the hook to delete itself", || {
        sandbox.sh("cd /work; git update-index --force-write-index; ls .git/hooks").is_empty()
    });
    assert_eq!(sandbox.sh("cd /work; git status -s"), " M src/n");
}

#[test]
fn files_from_lfs_are_unchanged_until_they_change_and_come_back_without_git_lfs() {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    let sandbox = sandbox_with_git(&rig, &["--tmpfs", "/data:noexec"]);
    import(rig.web.at("lib"), &sandbox, "/data/lib", &["--lfs"]).assert_succeeded();
    let script = "cd /data/lib; exec 2>&1
        git reset -q --hard; cmp big.bin /served/big; touch big.bin small.bin; git status -s
        echo edited; echo x | dd of=big.bin conv=notrunc 2>/dev/null; git status -s
        echo stashed; git stash -q; cmp big.bin /served/big; git status -s
        echo moved; mv big.bin other.bin; git add -A; git status -s";
    assert_eq!(sandbox.sh(script), "edited\n M big.bin\nstashed\nmoved\nR  big.bin -> other.bin");
}

#[test]
fn a_patch_applies_to_the_index_at_once() {
    let (rig, profiles, created) = (Rig::new(), Tree::empty(), Sandbox::reserve());
    let host = json!({"NetworkMode": "none", "Binds": git_mounts(&rig)});
    profiles.file("default.json", json!({"HostConfig": host}).to_string());
    let mut creating = longshore(&["import", "--image", BUSYBOX, "--profiles"]);
    let target = format!("{}:/work", created.name);
    creating.arg(profiles.path()).args([rig.web.at("app"), target]).run().ok();
    let existing = sandbox_with_git(&rig, &[]);
    import(rig.web.at("app"), &existing, "/work", &[]).assert_succeeded();

    let patch = r#"printf -- '--- a/src/n\n+++ b/src/n\n@@ -1 +1 @@\n-%s\n+new\n' "$(cat src/n)""#;
    for sandbox in [created, existing] {
        let script = format!("cd /work; {patch} | git apply --index; git status -s");
        assert_eq!(sandbox.sh(&script), "M  src/n");
    }
}
