//! Brings the index of a checkout up to date with its copied files.
//!
//! An index knows a file by its inode and ctime, which no copy keeps. Most of git then compares
//! content, but `apply --index`, `apply --3way` and `diff-index` take the file for changed.

use futures_util::StreamExt;
use longshore_messages::{Job, Owner, SourceReport};

use super::Sandboxes;
use crate::engine::{Command, Container, EngineError, State};

/// Reading a larger tree would cost more than its overlay saves.
const MAX_BYTES: u64 = 256 << 20;
/// A main program of another name may be using git already, and would trip over our lock.
const IDLERS: [&str; 3] = ["sleep", "tail", "cat"];

impl Sandboxes {
    /// This does nothing in a container without git, and no failure matters.
    pub async fn refresh_indexes(
        &self,
        job: &Job,
        container: &Container,
        reports: &[SourceReport],
        owner: Owner,
    ) {
        let sources = job.sources.iter().zip(reports).filter(|(source, report)| {
            source.git.as_ref().is_some_and(|git| git.git_dir != Some(false))
                && report.bytes <= MAX_BYTES
        });
        let tops: Vec<_> = sources.map(|(_, report)| &report.dest).collect();
        let is_idle = job.create.is_none() || IDLERS.iter().any(|name| container.runs(name));
        let may_run = job.transport != longshore_messages::Transport::Archive;
        if tops.is_empty() || container.state != State::Running || !is_idle || !may_run {
            return;
        }
        for top in tops {
            if let Err(error) = self.refresh_index(container, top, owner).await {
                tracing::debug!(%error, "cannot refresh the checkout's index");
            }
        }
    }

    async fn refresh_index(
        &self,
        container: &Container,
        top: &str,
        owner: Owner,
    ) -> Result<(), EngineError> {
        let command = Command {
            words: ["git", "update-index", "-q", "--refresh"].map(String::from).into(),
            user: Some(format!("{}:{}", owner.uid, owner.gid)),
            workdir: Some(top.to_owned()),
            env: Vec::new(),
            reads_input: false,
        };
        let exec_id = self.engine.create_exec(&container.id, command).await?;
        self.engine.start_exec(&exec_id).await?.output.count().await;
        Ok(())
    }
}
