//! A quick pass over a tree before anything is written. It applies the limits, and gives the
//! totals for progress and the facts that choose a transport.

use std::sync::Arc;

use super::{Flow, Limits, Tally, Tree, TreeError, Walk};
use crate::blocking;

impl Tree {
    pub async fn survey(self: &Arc<Self>, limits: Limits) -> Result<Tally, TreeError> {
        let tree = Arc::clone(self);
        blocking::run(move |stop| {
            Walk::counting(&tree, limits, stop).run(|_, _| Ok(Flow::Continue))
        })
        .await
    }
}
