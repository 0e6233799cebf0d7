//! A tree that travels from its producer's machine, in pieces that the pool knows by their content.
//!
//! docs/calls.md has the steps.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ErrorInfo, SkipReason, SkippedPath, Warning, job::is_default};

/// Says that a source's path is on the producer's machine, and that the producer sends its tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `id`")]
#[non_exhaustive]
pub struct Upload {
    /// The producer makes this up, anew for each source of each job.
    pub id: String,
    /// `BOOT_ID:DEVICE:INODE` of the path. A worker that finds the same under a source root reads that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub place: Option<String>,
}

/// One step of an upload. With only `id`, it asks whether the tree is wanted, and shows that its producer lives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UploadStep {
    /// As in the source's `upload`.
    pub id: String,
    /// As in the source's `upload`.
    #[serde(skip_serializing_if = "is_default")]
    pub place: Option<String>,
    /// The source's path.
    #[serde(skip_serializing_if = "is_default")]
    pub path: String,
    /// How many files the tree has, so that one past the pool's limits is refused at once.
    #[serde(skip_serializing_if = "is_default")]
    pub files: u64,
    /// The same for their sizes.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes: u64,
    /// Asks which of these the pool lacks.
    #[serde(skip_serializing_if = "is_default")]
    pub offer: Vec<Piece>,
    /// The raw bytes are these, in this order.
    #[serde(skip_serializing_if = "is_default")]
    pub pieces: Vec<Piece>,
    /// Ends the upload, once the pool has every piece.
    #[serde(skip_serializing_if = "is_default")]
    pub tree: Option<UploadedTree>,
    /// Fails the job with this error.
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<ErrorInfo>,
}

/// The SHA-256 of some bytes, in lower-case hexadecimal, and their number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Piece(pub String, pub u32);

/// A whole tree. It has two streams, and each is its pieces one after another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UploadedTree {
    /// One entry on each line, depth first, with the names of a directory in the order of their bytes.
    pub listing: Vec<Piece>,
    /// One piece on each line. Those pieces hold the content of all files, in the listing's order.
    pub contents: Vec<Piece>,
    /// How many entries the producer has left out by `exclude` or `gitignore`.
    #[serde(skip_serializing_if = "is_default")]
    pub excluded: u64,
    /// For the verdict, if the producer has checked out a commit.
    #[serde(skip_serializing_if = "is_default")]
    pub commit: Option<String>,
    /// For the verdict, if it has read an archive or a file.
    #[serde(skip_serializing_if = "is_default")]
    pub sha256: Option<String>,
    /// For the verdict: how many files of an archive the tree lacks.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped: u64,
    /// A sample of those.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped_paths: Vec<SkippedPath>,
    /// For the verdict: what the producer has found in the origin.
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<Warning>,
}

/// A line of an upload's listing. Names and targets are percent-encoded, and the first name is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "the fields are those of stat")]
pub enum ListedEntry {
    /// A directory. Its entries follow, up to its `leave`.
    Enter { name: String, mode: u32, mtime: i64 },
    /// The end of the last directory that is open.
    Leave,
    /// A regular file. Those with the same `link` are hard links of one another, and each has its content.
    File {
        name: String,
        mode: u32,
        mtime: i64,
        size: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        link: Option<u64>,
    },
    /// A symbolic link.
    Symlink { name: String, mtime: i64, target: String },
    /// An entry that the verdict counts as skipped.
    Skipped { name: String, reason: SkipReason },
}

impl Upload {
    /// One with a new id.
    pub fn new(place: Option<String>) -> Self {
        Self { id: uuid::Uuid::new_v4().simple().to_string(), place }
    }
}

impl UploadStep {
    /// The most bytes that the pieces of one step may have.
    pub const MAX_BYTES: usize = 1 << 20;
    /// The most pieces that one step may offer or send.
    pub const MAX_PIECES: usize = 1024;
}
