//! From an unpacker's words to an error code. Neither the engine nor tar gives anything better.

use longshore_messages::ErrorCode;

use crate::failure::Failure;

const CAUSES: [(&[&str], ErrorCode, &str); 5] = [
    (
        &["no space left on device", "disk quota exceeded", "wrote only ", "short write"],
        ErrorCode::NoSpace,
        "give the container more room, or import less",
    ),
    (
        &[
            "cannot overwrite",
            "file exists",
            "is a directory",
            "not a directory",
            "directory not empty",
        ],
        ErrorCode::DestConflict,
        "a directory and something else have one name; exclude it, or choose another dest",
    ),
    (
        &[
            "read-only",
            "permission denied",
            "operation not permitted",
            "resource busy",
            "cross-device link",
        ],
        ErrorCode::DestNotWritable,
        "choose a dest that can be written, and for `exec` one that the container's user may write",
    ),
    (
        &["file name too long"],
        ErrorCode::LimitExceeded,
        "exclude the long path, or choose a shorter dest",
    ),
    (
        &["cannot be mapped to a host id", "cannot change ownership to uid", "lchown"],
        ErrorCode::OwnerNotFound,
        "choose an owner within the container's range of ids",
    ),
];

/// A failure for what `speaker` said about unpacking into `dest`, if the cause is one we know.
pub(super) fn recognise(speaker: &str, words: &str, dest: &str) -> Option<Failure> {
    let lowercase = words.to_lowercase();
    let (_, code, advice) =
        CAUSES.iter().find(|(signs, ..)| signs.iter().any(|sign| lowercase.contains(sign)))?;
    // The engine says: cannot overwrite directory "/a/b" with non-directory "/a".
    let conflicting =
        words.split_once("cannot overwrite").and_then(|(_, rest)| rest.split('"').nth(1));
    let blamed = conflicting.filter(|path| path.starts_with('/')).unwrap_or(dest);
    Some(
        Failure::new(
            code.clone(),
            format!("{speaker} could not unpack into {dest}: {words}; {advice}"),
        )
        .blaming(blamed),
    )
}
