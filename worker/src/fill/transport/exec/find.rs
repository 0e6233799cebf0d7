//! Deletes with the image's `find`, `rm` and `rmdir`.
//!
//! Like tar, they get no more privilege than the container's user has, and paths only as arguments.

use std::path::{Path, PathBuf};

use longshore_messages::Owner;

use super::{diagnostics, image_tar, output};
use crate::{
    call::Transcript,
    engine::{Engine, EngineError, Privilege},
    fill::transport::{Destination, Transfer, TransportError, entries::Kind},
};

/// A search for what is left ends with this path, so that output which was cut does not pass for none.
const LAST_PATH: &str = "/dev/null";
const OPEN_DIRECTORIES: [&str; 10] =
    ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";"];
// Some builds of busybox lack `-delete`. Names are printed so that a long run does not look like a stall.
const DELETE_FILES: [&str; 9] = ["!", "-type", "d", "-print", "-exec", "rm", "-f", "{}", "+"];
const DELETE_DIRECTORIES: [&str; 7] = ["-type", "d", "-print", "-exec", "rmdir", "{}", "+"];
const REMOVE_FILES: &[&str] = &["rm", "-f", "--"];
const REMOVE_DIRECTORIES: &[&str] = &["rmdir", "--"];

/// Whether these are the words of a command that some import started to delete in its destination.
pub(super) fn is_deleting_command(words: &[String]) -> bool {
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let empties = words.ends_with(&DELETE_FILES) || words.ends_with(&DELETE_DIRECTORIES);
    (empties && matches!(words[..], ["find", _, "-xdev", ..]))
        || words.starts_with(REMOVE_FILES)
        || words.starts_with(REMOVE_DIRECTORIES)
}

pub(in crate::fill::transport) async fn empty_dest(
    transfer: &Transfer<'_>,
) -> Result<(), TransportError> {
    let (facts, commands) = (transfer.facts, Commands::for_dest(&transfer.facts.dest));
    let privilege = facts.container.privilege;
    let mut said = String::new();
    for user in users(transfer) {
        if privilege != Privilege::Root {
            run(transfer, user, &commands.open_directories).await?;
        }
        let files = run(transfer, user, &commands.delete_files).await?;
        let directories = run(transfer, user, &commands.delete_directories).await?;
        // Those also fail for a mount that they may not enter, so only a second look can tell.
        let left = run(transfer, user, &commands.list_what_is_left).await?;
        if left.exit_code == Some(0) && left.stdout.kept == format!("{LAST_PATH}\n").as_bytes() {
            return Ok(());
        }
        if diagnostics::was_cut_short(&left) {
            return Err(EngineError::Broken("`find` gave no answer".to_owned()).into());
        }
        let complaining = [&files, &directories].into_iter().find(|run| run.stderr.bytes > 0);
        said = output::excerpt(complaining.unwrap_or(&left));
    }
    Err(TransportError::NotEmptied {
        by: "the image's `find`",
        path: facts.dest.path.clone(),
        said,
    })
}

/// A directory that is not empty stays, and that is no error.
pub(in crate::fill::transport) async fn delete(
    transfer: &Transfer<'_>,
    paths: &[String],
    kind: Kind,
) -> Result<(), TransportError> {
    let program = if kind == Kind::Directory { REMOVE_DIRECTORIES } else { REMOVE_FILES };
    let words = program.iter().map(|word| (*word).to_owned()).chain(paths.iter().cloned());
    let (words, mut said) = (Vec::from_iter(words), String::new());
    for user in users(transfer) {
        let transcript = run(transfer, user, &words).await?;
        let status = transcript.exit_code;
        if status == Some(0) || (status == Some(1) && kind == Kind::Directory && user.is_none()) {
            return Ok(());
        }
        said = output::excerpt(&transcript);
    }
    Err(TransportError::NotDeleted(paths.first().cloned().unwrap_or_default().into(), said))
}

/// A root without capabilities can delete only its own files, so the owner has a turn too.
fn users(transfer: &Transfer<'_>) -> impl Iterator<Item = Option<Owner>> + use<> {
    let (privilege, owner) = (transfer.facts.container.privilege, transfer.facts.owner);
    let as_owner = privilege == Privilege::RootWithoutCapabilities && owner.uid != 0;
    as_owner.then_some(Some(owner)).into_iter().chain([None])
}

/// It returns only once the command has ended, since one that ran on would delete the new files.
async fn run(
    transfer: &Transfer<'_>,
    user: Option<Owner>,
    words: &[String],
) -> Result<Transcript, EngineError> {
    let mut process =
        transfer.engine.spawn(transfer.container_id, image_tar::command(words, user)).await?;
    let mut said = output::transcript();
    let note_progress = |_: &Transcript| {
        transfer.progress.beat();
        true
    };
    said.follow(&mut process, note_progress).await.map(|()| said)
}

struct Commands {
    open_directories: Vec<String>,
    delete_files: Vec<String>,
    delete_directories: Vec<String>,
    list_what_is_left: Vec<String>,
}

impl Commands {
    /// `-xdev` keeps `find` out of other file systems, also those that the engine does not know of.
    /// A mount of the same file system has to be named.
    fn for_dest(dest: &Destination) -> Self {
        let mounts: Vec<PathBuf> =
            dest.mounts_below.iter().map(|below| dest.path.join(&below.mount.path)).collect();
        let (mut prune, mut spare) = (Vec::new(), Vec::new());
        let mut leave_alone = |pattern: String| spare.extend(["!".into(), "-path".into(), pattern]);
        leave_alone(pattern(&dest.path));
        for mount in &mounts {
            prune.extend(["-path".into(), pattern(mount), "-prune".into(), "-o".into()]);
            leave_alone(pattern(mount) + "/*");
            mount
                .ancestors()
                .take_while(|way| *way != dest.path)
                .map(pattern)
                .for_each(&mut leave_alone);
        }
        let top = dest.path.to_string_lossy();
        let command = |paths: &[&str], tests: &[&[String]], action: &[&str]| {
            let tests = tests.iter().copied().flatten().map(String::as_str);
            let words = ["find"].iter().chain(paths).copied().chain(["-xdev"]).chain(tests);
            words.chain(action.iter().copied()).map(str::to_owned).collect()
        };
        Self {
            open_directories: command(&[&top], &[&prune], &OPEN_DIRECTORIES),
            delete_files: command(&[&top], &[&prune], &DELETE_FILES),
            // `-prune` has no effect beside `-depth`.
            delete_directories: command(
                &[&top],
                &[&["-depth".to_owned()], &spare],
                &DELETE_DIRECTORIES,
            ),
            list_what_is_left: command(&[&top, LAST_PATH], &[&prune, &spare], &["-print"]),
        }
    }
}

/// The pattern that matches this path and no other.
fn pattern(path: &Path) -> String {
    let escape =
        |character| "\\*?[]".contains(character).then_some('\\').into_iter().chain([character]);
    path.to_string_lossy().chars().flat_map(escape).collect()
}
