//! A quick pass over every source before anything is written: it applies the limits, and gives
//! the totals for progress and the sizes that choose a transport.

use std::sync::Arc;

use longshore_messages::{Job, Method};

use super::{Policy, blocking};
use crate::{
    failure::Failure,
    progress::Progress,
    source::{Flow, Tally, Tree, Walk},
};

pub(super) struct Surveyed {
    pub tree: Arc<Tree>,
    /// Empty for a mount.
    pub tally: Tally,
}

pub(super) async fn all(
    job: &Job,
    policy: &Policy,
    progress: &Progress,
) -> Result<Vec<Surveyed>, Failure> {
    let (sources, roots, mut limits) = (job.sources.clone(), policy.roots.clone(), policy.limits);
    let surveyed: Vec<_> = blocking::run(move |stop| {
        let survey = |source| {
            let tree = Arc::new(Tree::open(&source, &roots)?);
            let tally = match source.method {
                Method::Mount => Tally::default(),
                _ => Walk::counting(&tree, limits, stop).run(|_, _| Ok(Flow::Continue))?,
            };
            limits = limits.after(&tally);
            Ok(Surveyed { tree, tally })
        };
        sources.into_iter().map(survey).collect()
    })
    .await?;
    let total = |count: fn(&Tally) -> u64| {
        surveyed.iter().fold(0, |sum, each: &Surveyed| count(&each.tally).saturating_add(sum))
    };
    progress.counted(total(|tally| tally.files), total(|tally| tally.bytes));
    Ok(surveyed)
}
