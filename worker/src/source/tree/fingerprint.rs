//! Tells one state of a tree from every other. It reads only the files whose times cannot do that.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{Content, Stat, TreeError, TreeErrorKind};

/// File systems stamp a change with the kernel's coarse clock, or with whole pairs of seconds.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// A hash over the selected entries, in any order. A file counts with its ctime, which no writer
/// can put back.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fingerprint {
    sum: u128,
    /// The latest ctime of a file or a symlink.
    last_change: Duration,
}

impl Fingerprint {
    /// `content` is a symlink's target, or the digest of a file whose ctime proves nothing.
    pub(super) fn note(&mut self, path: &[u8], stat: Stat, content: &[u8]) {
        let mut hash = Sha256::new_with_prefix(stat.mode.to_be_bytes());
        // A directory's times are left out, since they also change when an excluded file comes and goes.
        if !stat.kind.is_dir() {
            hash.update(stat.version.to_bytes());
            self.last_change = self.last_change.max(stat.version.ctime());
        }
        let hash = hash.chain_update([0]).chain_update(path);
        let hash = hash.chain_update([0]).chain_update(content).finalize();
        self.sum =
            self.sum.wrapping_add(hash.first_chunk().copied().map_or(0, u128::from_be_bytes));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.sum = self.sum.wrapping_add(other.sum);
        self.last_change = self.last_change.max(other.last_change);
    }

    /// Two edits within one tick of the file system's clock get the same ctime. So the fingerprint
    /// vouches only for content that is read after this wait.
    pub fn time_to_settle(&self) -> Duration {
        let tick = if self.last_change.subsec_nanos() == 0 { COARSE_TICK } else { FINE_TICK };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.last_change.saturating_add(tick).saturating_sub(now).min(tick)
    }
}

pub(super) fn digest(
    mut content: Content<'_>,
    stop: &CancellationToken,
) -> Result<[u8; 32], TreeError> {
    let (mut hash, mut buffer) =
        (Sha256::new(), vec![0; content.remaining().min(64 << 10) as usize]);
    while content.remaining() > 0 {
        if stop.is_cancelled() {
            return Err(content.path.error(TreeErrorKind::Stopped));
        }
        let read = content.read(&mut buffer)?;
        hash.update(&buffer[..read]);
    }
    Ok(hash.finalize().into())
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.sum)
    }
}
