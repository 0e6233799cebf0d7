//! A list of entries of a tree, in a file, so that it takes no memory and outlasts a crash.
//!
//! Each record begins with a NUL and ends with a mark that no path holds. So one that a full disk
//! has cut short is never taken for another path.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, Write},
    path::Path,
};

use crate::source::tree::Step;

pub struct EntryList(File);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Directory,
    /// A file or a symlink.
    Other,
}

impl Kind {
    /// `None` unless the step brings an entry.
    pub(super) fn of(step: &Step<'_>) -> Option<Self> {
        match step {
            Step::Enter(_) => Some(Self::Directory),
            Step::File(..) | Step::Symlink(..) => Some(Self::Other),
            Step::Leave(_) | Step::LeftOut(_) => None,
        }
    }

    pub(super) fn mark(self) -> &'static [u8] {
        match self {
            Self::Directory => b"//d",
            Self::Other => b"//f",
        }
    }
}

impl EntryList {
    /// It keeps what the file holds already.
    pub fn at(path: &Path) -> io::Result<Self> {
        File::options().read(true).append(true).create(true).open(path).map(Self)
    }

    pub fn temporary() -> io::Result<Self> {
        tempfile::tempfile().map(Self)
    }

    /// This is one write, so several threads may add at once.
    pub(super) fn add(&self, path: &[u8], kind: Kind) -> io::Result<()> {
        (&self.0).write_all(&[b"\0", path, kind.mark()].concat())
    }

    /// The paths of one kind. Nothing may be added until they are all read.
    pub(super) fn paths(
        &self,
        kind: Kind,
    ) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
        let mut file = self.0.try_clone()?;
        file.rewind()?;
        let path_in = move |record: Vec<u8>| record.strip_suffix(kind.mark()).map(<[u8]>::to_vec);
        Ok(BufReader::new(file).split(0).filter_map(move |record| record.map(path_in).transpose()))
    }
}
