//! What a sandbox's `.git` has besides its index: its config, its history and its refs.
//!
//! The config leaves git's checks for changed files as they are in a clone. A copy gives each
//! file a new inode and ctime, so git compares the content of every file once. Any setting that
//! spares it this also hides a file that is replaced by another of the same size and mtime.

use std::{fs, io, path::Path};

use super::{
    Fault, Location, Pin, Tags,
    layout::{self, Config},
    program::Program,
};

const FIRST_SECOND_HOOK: &str = include_str!("scripts/post-index-change.sh");

pub(super) fn config(location: &Location, pin: &Pin) -> Config {
    let core = [("fileMode", "true"), ("bare", "false"), ("logAllRefUpdates", "true")];
    let origin =
        [("url", &*location.origin_url()), ("fetch", "+refs/heads/*:refs/remotes/origin/*")];
    let config = Config::for_commit(&pin.commit)
        .section("core", None, &core)
        // On a `noexec` mount git would remark on our hook at every turn.
        .section("advice", None, &[("ignoredHook", "false")])
        .section("remote", Some("origin"), &origin);
    match pin.branch().zip(pin.name.as_deref()) {
        Some((branch, name)) => {
            config.section("branch", Some(branch), &[("remote", "origin"), ("merge", name)])
        }
        None => config,
    }
}

/// Packs what the commit reaches into the repository's own objects, and sets its refs. Gives the
/// size of the pack. Git is running in this repository meanwhile, so files appear whole.
pub(super) async fn write_history(git_dir: &Path, pin: &Pin, tags: &Tags) -> Result<u64, Fault> {
    let (commit, unfinished) = (&pin.commit, git_dir.join("unfinished"));
    // Even an empty list is written, to replace that of an earlier import to the same place.
    layout::copy(&tags.file(), &unfinished)?;
    fs::rename(&unfinished, git_dir.join("packed-refs"))?;
    // Without a window git reuses the deltas that it has, and looks for no new ones. A tag goes
    // along only if its commit does, so no tag can bring a later one.
    let packing = ["--revs", "--include-tag", "--quiet", "--window=0", "--delta-base-offset"];
    let packs = git_dir.join("objects/pack");
    let git = Program::git(git_dir).args(["pack-objects"]).args(packing).args([packs.join("pack")]);
    git.input(format!("{commit}\n")).run().await?;

    let mut head = commit.clone();
    if let Some(branch) = pin.branch() {
        let (own, tracking) =
            (format!("refs/heads/{branch}"), format!("refs/remotes/origin/{branch}"));
        let updates = format!("update {own} {commit}\nupdate {tracking} {commit}\n");
        Program::git(git_dir).args(["update-ref", "--stdin"]).input(updates).run().await?;
        if pin.is_default_branch && branch.split('/').next() != Some("HEAD") {
            layout::write(&git_dir.join("refs/remotes/origin/HEAD"), format!("ref: {tracking}\n"))?;
        }
        head = format!("ref: {own}");
    }
    layout::write(&unfinished, head + "\n")?;
    fs::rename(unfinished, git_dir.join("HEAD"))?;
    Ok(fs::read_dir(packs)?.map(|file| Ok(file?.metadata()?.len())).sum::<io::Result<_>>()?)
}

/// Cuts the repository loose from the store. No git may run in it on this host afterwards.
pub(super) fn finish(git_dir: &Path, config: &Config) -> io::Result<()> {
    config.write(git_dir)?;
    layout::write_script(&git_dir.join("hooks/post-index-change"), FIRST_SECOND_HOOK)?;
    fs::remove_file(git_dir.join(layout::ALTERNATES))
}
