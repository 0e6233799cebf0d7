//! `--dry-run`: the same fetch and the same walk as an import's, listed instead of packed.

use std::{sync::Arc, time::Duration};

use longshore_messages::{Job, Method, Route};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    cli::{
        exit::{CliError, CommandResult, Exit},
        output, signals, summary,
    },
    fill::{Loader, Surveyed},
    job::JobError,
    printable,
    source::{
        origin::Origins,
        tree::{self, Flow, Limits, Omission, Step, Tally, TreeError, Walk},
    },
};

pub struct DryRun {
    pub origins: Origins,
    pub limits: Limits,
    pub stall_timeout: Duration,
    pub as_json: bool,
    /// With this, it shows the plan for each existing container too.
    pub loader: Option<Loader>,
}

enum ListError {
    Job(JobError),
    Output(CliError),
}

impl From<TreeError> for ListError {
    fn from(error: TreeError) -> Self {
        Self::Job(JobError::Fill(error.into()))
    }
}

impl DryRun {
    pub async fn run(&self, jobs: &[Job]) -> CommandResult {
        // An interruption must unwind, so that what was fetched is deleted.
        let (interrupted, mut exit) = (signals::interruption()?, Exit::Done);
        for job in jobs {
            match interrupted.run_until_cancelled(self.show(job, &interrupted)).await {
                _ if interrupted.is_cancelled() => {
                    return Err(CliError::unavailable("interrupted"));
                }
                Some(Err(ListError::Output(error))) => return Err(error),
                Some(Err(ListError::Job(error))) => {
                    output::note(format_args!("would fail: {}", error.to_wire()));
                    exit = Exit::Failed;
                }
                _ => {}
            }
        }
        Ok(exit)
    }

    async fn show(&self, job: &Job, stop: &CancellationToken) -> Result<(), ListError> {
        let (mut sources, mut reports, mut limits) = (Vec::new(), Vec::new(), self.limits);
        for (index, source) in job.sources.iter().enumerate() {
            let opened = self
                .origins
                .open(source, limits, self.stall_timeout)
                .await
                .map_err(|error| ListError::Job(JobError::Fill(error.into())))?;
            let mut each = Surveyed::new(index, source, Arc::new(opened));
            each.tally = list_source(&each, limits, self.as_json, stop)?;
            let Surveyed { dest, opened, tally, .. } = &each;
            if source.method != Method::Mount {
                let warnings = opened.warnings.iter().cloned().chain(tally.warnings(&opened.tree));
                warnings.for_each(|warning| output::note(summary::warning(&warning)));
            }
            limits = limits.after(tally);
            reports.push(tally.report(&opened.tree, dest, Route::Archive));
            sources.push(each);
        }
        output::note(format_args!("would send {}", summary::totals(&reports)));

        for source in job.sources.iter().filter(|source| source.method == Method::Overlay) {
            let dest = printable::path(&source.dest);
            output::note(format_args!(
                "plan for {dest}: an overlay, which is sent only if it has no base yet"
            ));
        }
        let Some(loader) = self.loader.as_ref().filter(|_| job.create.is_none()) else {
            return Ok(());
        };
        match loader.preview(job, &sources).await {
            Ok(plans) => plans.iter().for_each(|(dest, plan)| {
                output::note(printable::text(format!("plan for {dest}: {plan}")));
            }),
            Err(error) => output::note(format_args!(
                "no plan as things are now: {}",
                JobError::Fill(error).to_wire()
            )),
        }
        Ok(())
    }
}

fn list_source(
    each: &Surveyed<'_>,
    limits: Limits,
    as_json: bool,
    stop: &CancellationToken,
) -> Result<Tally, ListError> {
    let (source, tree) = (each.source, &each.opened.tree);
    let show = |action: &str, path: &[u8], suffix: &str, reason: Option<&str>| {
        let dest = printable::path(tree::join(each.dest.as_ref(), path));
        let why = reason.map(|reason| format!("  ({reason})")).unwrap_or_default();
        let json = json!({"action": action, "path": printable::path(tree.shown_path(path)), "dest": dest, "reason": reason});
        output::either(as_json, &json, format_args!("{action:5} {dest}{suffix}{why}"))
            .map_err(ListError::Output)
    };
    if source.method == Method::Mount {
        return show("mount", b"", "", None).map(|()| Tally::default());
    }
    Walk { opens_files: true, ..Walk::counting(tree, limits, stop) }.run(|path, step| {
        match step {
            Step::Enter(_) => show("send", path, "/", None)?,
            Step::File(..) | Step::Symlink(..) => show("send", path, "", None)?,
            Step::LeftOut(Omission::Excluded) => show("omit", path, "", Some("exclude"))?,
            Step::LeftOut(Omission::Ignored) => show("omit", path, "", Some("gitignore"))?,
            Step::LeftOut(Omission::Skipped(reason)) => {
                show("omit", path, "", Some(reason.as_str()))?
            }
            Step::Leave(_) => {}
        }
        Ok(Flow::Continue)
    })
}
