//! Gets one commit from a server, and finds out how much of its history came.

use std::{collections::BTreeSet, fs, io, path::Path, sync::atomic::AtomicU64};

use super::{Fault, GitCause, Pin, Remote, diagnostics, program::Program, store::read_commits};

/// This is git's own number for all history.
const UNLIMITED_DEPTH: u32 = i32::MAX as u32;
pub(super) const FETCH: [&str; 5] =
    ["fetch", "--progress", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"];

/// Fetches the commit into `git_dir`, in the cheapest way that the server allows.
pub(super) async fn receive(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    pin: &Pin,
    depth: u32,
) -> Result<(), Fault> {
    let is_refused = |result: &Result<(), Fault>, cause| {
        result.as_ref().is_err_and(|fault| diagnostics::is(fault, cause))
    };
    let by_id = fetch_refs(remote, git_dir, depth, vec![pin.commit.clone()]).await;
    let is_old_server = is_refused(&by_id, GitCause::OldServer);
    if !is_old_server && !is_refused(&by_id, GitCause::UnknownRef) {
        return by_id;
    }
    let missing = || Fault::NoSuchRef(pin.commit.clone());
    if let Some(name) = &pin.name {
        let by_name =
            fetch_refs(remote, git_dir, depth, vec![format!("+{name}:refs/wanted")]).await;
        match by_name {
            Ok(()) if commit_at(git_dir, "refs/wanted").await == Some(pin.commit.clone()) => {
                return Ok(());
            }
            _ if is_refused(&by_name, GitCause::UnknownRef) => return Err(missing()),
            _ if is_refused(&by_name, GitCause::OldServer) => {}
            other => other?,
        }
    } else if !is_old_server {
        return Err(missing());
    }
    // The commit is the tip of no ref, so only the whole history can bring it. That is then cut here.
    let everything = ["+refs/heads/*:refs/all/heads/*", "+refs/tags/*:refs/all/tags/*"];
    let mut refspecs: Vec<_> = everything.map(str::to_owned).into();
    refspecs.extend(pin.name.iter().map(|name| format!("+{name}:refs/wanted")));
    let mut whole = fetch_refs(remote, git_dir, 0, refspecs.clone()).await;
    if is_refused(&whole, GitCause::OldServer) && fs::remove_file(git_dir.join("shallow")).is_ok() {
        // A server of plain files cannot deepen a history, so git must not know of those that it has.
        fs::remove_dir_all(git_dir.join("refs/heads"))?;
        whole = fetch_refs(remote, git_dir, 0, refspecs).await;
    }
    whole?;
    commit_at(git_dir, &pin.commit).await.ok_or_else(missing)?;
    if depth > 0 {
        let git = Program::git(git_dir).env("GIT_ALLOW_PROTOCOL", "file").args(FETCH);
        git.args([format!("--depth={depth}")]).args([git_dir]).args([&pin.commit]).run().await?;
    }
    Ok(())
}

async fn fetch_refs(
    remote: &mut Remote<'_>,
    git_dir: &Path,
    depth: u32,
    refspecs: Vec<String>,
) -> Result<(), Fault> {
    let extent = match depth {
        0 if git_dir.join("shallow").exists() => format!("--depth={UNLIMITED_DEPTH}"),
        // The server's own history may be cut off.
        0 => "--update-shallow".to_owned(),
        _ => format!("--depth={depth}"),
    };
    remote.run(Some(git_dir), &[&FETCH[..], &[&extent]].concat(), &refspecs, |_| Ok(())).await
}

/// The commit that a name or an id leads to, if the repository has it.
async fn commit_at(git_dir: &Path, name: &str) -> Option<String> {
    let git = Program::git(git_dir).args(["rev-parse", "--verify", &format!("{name}^{{commit}}")]);
    git.text().await.ok()
}

/// Of all the commits at which the repository's history is cut off, those that `pin` reaches.
pub(super) async fn boundary_of(git_dir: &Path, pin: &Pin) -> Result<Vec<String>, Fault> {
    if commit_at(git_dir, &pin.commit).await.as_ref() != Some(&pin.commit) {
        return Err(Fault::NoSuchRef(pin.commit.clone()));
    }
    let shallow: BTreeSet<_> = match read_commits(&git_dir.join("shallow")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        commits => commits?.into_iter().collect(),
    };
    let mut boundary = Vec::new();
    let roots = Program::git(git_dir).args(["rev-list", "--max-parents=0", &pin.commit, "--"]);
    let note = |line: &[u8]| {
        boundary.extend(shallow.get(&*String::from_utf8_lossy(line)).cloned());
        Ok(())
    };
    roots.records(b'\n', &AtomicU64::default(), note).await.map_err(diagnostics::blame_store)?;
    Ok(boundary)
}

pub(super) async fn has_fewer_commits(
    git_dir: &Path,
    pin: &Pin,
    depth: u32,
) -> Result<bool, Fault> {
    if depth <= 1 {
        return Ok(depth == 0);
    }
    let count =
        Program::git(git_dir).args(["rev-list", "--count", &pin.commit, "--"]).text().await?;
    Ok(count.parse().is_ok_and(|count: u32| count < depth))
}
