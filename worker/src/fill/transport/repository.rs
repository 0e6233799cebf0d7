//! A copy of a repository over an earlier one.
//!
//! A merge alone would leave files that outrank the new ones. A loose ref wins over a packed one,
//! so after a `git gc` at the source, the sandbox would stay on its old commit.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use super::{EntryList, Transfer, TransportError, entries::Kind};
use crate::{
    blocking,
    source::tree::{Content, Flow, Limits, MAX_PATH_BYTES, Step, Walk},
};

/// These say what is staged, where history ends, and what the next commit is made of.
const STATE_FILES: [&str; 6] =
    ["index", "shallow", "MERGE_HEAD", "MERGE_MSG", "CHERRY_PICK_HEAD", "REVERT_HEAD"];
/// No repository lies in these directories of another.
const LEAVES: [&[u8]; 4] = [b"objects", b"refs", b"logs", b"lfs"];

impl Transfer<'_> {
    /// Call this after the copy. It deletes no object, and no ref that only the container has.
    pub async fn delete_outdated_git_files(&self) -> Result<(), TransportError> {
        let tree = Arc::clone(self.tree);
        let outdated = blocking::run(move |stop| {
            let list = EntryList::temporary().map_err(TransportError::List)?;
            let top_is_git = tree.is_git_directory();
            let walk = Walk { opens_files: true, ..Walk::counting(&tree, Limits::NONE, stop) };
            walk.run(|path, step| {
                let start = path.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1);
                let (directory, name) = path.split_at(start);
                let is_in_git =
                    top_is_git || directory.split(|&byte| byte == b'/').any(|it| it == b".git");
                let add = |name: &[u8]| list.add(&[directory, name].concat(), Kind::Other);
                match step {
                    _ if !is_in_git => Ok(()),
                    Step::Enter(_) if LEAVES.contains(&name) => return Ok(Flow::Prune),
                    Step::File(..) if name == b"HEAD" => {
                        STATE_FILES.iter().try_for_each(|file| add(file.as_bytes()))
                    }
                    Step::File(_, Some(content)) if name == b"packed-refs" => {
                        for_each_ref(content, add)
                    }
                    _ => Ok(()),
                }
                .map(|()| Flow::Continue)
                .map_err(|error| {
                    error.downcast().map_or_else(TransportError::List, TransportError::Tree)
                })
            })?;
            Ok::<_, TransportError>(list)
        });
        self.delete_unless_in_tree(&outdated.await?).await
    }
}

/// Each line of `packed-refs` that matters is `ID NAME`. The file is the user's, so a name that
/// could lead out of `refs` is passed over.
fn for_each_ref(content: Content<'_>, each: impl Fn(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut lines, mut line) = (BufReader::new(Reader(content)), Vec::new());
    while lines.by_ref().take(MAX_PATH_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
        let name = line.trim_ascii_end().split(|&byte| byte == b' ').nth(1).unwrap_or_default();
        let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
        if name.starts_with(b"refs/") && name.split(|&byte| byte == b'/').all(is_plain) {
            each(name)?;
        }
        line.clear();
    }
    Ok(())
}

struct Reader<'a>(Content<'a>);

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.remaining() == 0 { Ok(0) } else { self.0.read(buffer).map_err(io::Error::other) }
    }
}
