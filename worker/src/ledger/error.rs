//! How the ledger fails.

use std::{
    io,
    path::{Path, PathBuf},
};

use rusqlite::ErrorCode;

use super::{FILE_NAME, Holder, writer};
use crate::printable;

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("cannot use the state directory {}: {cause}; give --state-dir a writable directory with free space, on a local disk", printable::path(.directory))]
    Unusable { directory: PathBuf, cause: String },
    #[error("there is no ledger in {}; give the --state-dir of the pool's workers", printable::path(.0))]
    Missing(PathBuf),
    #[error("the ledger {} is damaged or is not a ledger ({cause}), and was left as it is; restore it from a backup, or move it away to start without the memory of past jobs", printable::path(.file))]
    Damaged { file: PathBuf, cause: String },
    #[error("the ledger {} has version {found}, from a newer Longshore (this one knows version {known}), and was left as it is; upgrade Longshore", printable::path(.file))]
    Newer { file: PathBuf, found: u32, known: usize },
    #[error("the ledger is locked by {}; if that process is frozen, resume or kill it", .0.as_ref().map_or("another process".to_owned(), Holder::to_string))]
    Locked(Option<Holder>),
}

impl LedgerError {
    pub fn from_io(directory: &Path, error: &io::Error) -> Self {
        Self::Unusable { directory: directory.to_owned(), cause: error.to_string() }
    }

    pub(super) fn from_sqlite(directory: &Path, error: &rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => Self::Locked(writer::of(directory)),
            // Without a code, a stored value was not what it should be.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => {
                Self::Damaged { file: directory.join(FILE_NAME), cause: error.to_string() }
            }
            Some(_) => Self::Unusable { directory: directory.to_owned(), cause: error.to_string() },
        }
    }
}
