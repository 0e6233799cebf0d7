//! A quick pass over a tree before anything is written. It applies the limits, and gives the
//! totals for progress and the facts that choose a transport.

use std::sync::Arc;

use futures_util::future::try_join_all;
use longshore_messages::Unreadable;
use tokio::sync::Semaphore;

use super::{Flow, Limit, Limits, Share, Tally, Tree, TreeError, TreeErrorKind, Walk};
use crate::blocking;

/// A tree with more entries than this is worth several threads.
const SMALL_TREE_ENTRIES: u64 = 2000;

impl Tree {
    /// Threads beyond the first come from `spare_threads`.
    pub async fn survey(
        self: &Arc<Self>,
        limits: Limits,
        spare_threads: &Semaphore,
    ) -> Result<Tally, TreeError> {
        let small = Limits { files: limits.files.min(SMALL_TREE_ENTRIES), ..limits };
        match self.survey_share(small, Share::WHOLE).await {
            Err(TreeError { kind: TreeErrorKind::Limit(Limit::Files), .. }) => {}
            surveyed => return surveyed,
        }
        // Each walk would decode git's index for itself, and gains nothing from sharing a core.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let wanted = if self.rules.gitignore { 0 } else { cores - 1 };
        let extra: Vec<_> =
            std::iter::from_fn(|| spare_threads.try_acquire().ok()).take(wanted).collect();
        let shares = Share::each_of(1 + extra.len()).map(|share| self.survey_share(limits, share));
        let mut tallies = try_join_all(shares).await?.into_iter();
        let mut tally = tallies.next().unwrap_or_default();
        // A directory has come or gone between the walks, which a single one can bear.
        if tallies.try_for_each(|other| tally.merge(other, self)).is_err() {
            return self.survey_share(limits, Share::WHOLE).await;
        }
        tally.check(limits, self).map(|()| tally)
    }

    async fn survey_share(
        self: &Arc<Self>,
        limits: Limits,
        share: Share,
    ) -> Result<Tally, TreeError> {
        // A fingerprint must leave out what the copy will, and only opening a file shows that.
        let opens_files = self.rules.takes_fingerprint && self.rules.unreadable == Unreadable::Skip;
        let tree = Arc::clone(self);
        blocking::run(move |stop| {
            Walk { tree: &tree, limits, opens_files, share, stop }.run(|_, _| Ok(Flow::Continue))
        })
        .await
    }
}
