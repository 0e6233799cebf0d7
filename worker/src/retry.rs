//! What every layer's error says about itself: whether trying again can help.

use std::io;

use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Another attempt would fail in the same way.
    Permanent,
    /// The fault may pass, so another attempt is worth making.
    Transient,
    /// The worker lacks descriptors, memory or temporary space. That is not the job's fault.
    Shortage,
}

pub trait Retryable {
    fn retry(&self) -> Retry;
}

/// Whether a system call failed because this process or its host has run out of something.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
    )
}
