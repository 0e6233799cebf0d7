//! A quick pass over a tree before anything is written. It applies the limits, and gives the
//! totals for progress and the facts that choose a transport.

use std::sync::Arc;

use futures_util::future::try_join_all;
use longshore_messages::Unreadable;

use super::{Limit, Limits, Share, SpareStreams, Tally, Tree, TreeError, TreeErrorKind, Walk};
use crate::blocking;

/// A tree with more entries than this is worth several threads.
const SMALL_TREE_ENTRIES: u64 = 2000;

impl Tree {
    pub async fn survey(
        self: &Arc<Self>,
        limits: Limits,
        spare: &SpareStreams,
    ) -> Result<Tally, TreeError> {
        // Each walk would decode git's index for itself.
        if self.rules.gitignore {
            return self.survey_share(limits, Share::WHOLE).await;
        }
        let small = Limits { files: limits.files.min(SMALL_TREE_ENTRIES), ..limits };
        match self.survey_share(small, Share::WHOLE).await {
            Err(TreeError { kind: TreeErrorKind::Limit(Limit::Files), .. }) => {}
            surveyed => return surveyed,
        }
        // These walks never wait, so they gain nothing from sharing a core.
        let extra = spare.take(std::thread::available_parallelism().map_or(1, usize::from) - 1);
        let shares = Share::each_of(1 + extra.len()).map(|share| self.survey_share(limits, share));
        match Tally::sum(try_join_all(shares).await?, limits, self) {
            // A directory has come or gone between the walks, which a single one can bear.
            Err(TreeError { kind: TreeErrorKind::Changed, .. }) => {
                self.survey_share(limits, Share::WHOLE).await
            }
            sum => sum,
        }
    }

    async fn survey_share(
        self: &Arc<Self>,
        limits: Limits,
        share: Share,
    ) -> Result<Tally, TreeError> {
        // A fingerprint must leave out what the copy will, and only opening a file shows that.
        let opens_files = self.rules.takes_fingerprint && self.rules.unreadable == Unreadable::Skip;
        let tree = Arc::clone(self);
        blocking::run(move |stop| Walk { tree: &tree, limits, opens_files, share, stop }.tally())
            .await
    }
}
