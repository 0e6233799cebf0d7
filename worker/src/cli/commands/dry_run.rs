//! `--dry-run`: the same walk as an import's, listed instead of packed.

use longshore_messages::{Job, Method, Route, Source, SourceReport};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    cli::{
        exit::{CliError, CommandResult, Exit},
        output, summary,
    },
    grants::Grants,
    lifecycle::JobError,
    origin, printable,
    tree::{self, Flow, Limits, Omission, Step, Tally, Tree, TreeError, Walk},
};

pub async fn list(jobs: &[Job], limits: Limits, as_json: bool) -> CommandResult {
    let mut exit = Exit::Done;
    for job in jobs {
        match list_job(job, limits, as_json).await {
            Ok(reports) => output::note(format_args!("would send {}", summary::totals(&reports))),
            Err(ListError::Output(error)) => return Err(error),
            Err(ListError::Job(error)) => {
                output::note(format_args!("would fail: {}", error.to_wire()));
                exit = Exit::Failed;
            }
        }
    }
    Ok(exit)
}

enum ListError {
    Job(JobError),
    Output(CliError),
}

impl From<TreeError> for ListError {
    fn from(error: TreeError) -> Self {
        Self::Job(error.into())
    }
}

async fn list_job(
    job: &Job,
    mut limits: Limits,
    as_json: bool,
) -> Result<Vec<SourceReport>, ListError> {
    let mut reports = Vec::new();
    for source in &job.sources {
        let tree = origin::open(source, &Grants::unrestricted()).await;
        let tree = tree.map_err(|error| ListError::Job(error.into()))?;
        let tally = list_source(source, &tree, limits, as_json)?;
        if source.method == Method::Copy {
            tally.warnings(&tree).iter().map(summary::warning).for_each(output::note);
        }
        limits = limits.after(&tally);
        reports.push(tally.report(&tree, &source.dest, Route::Archive));
    }
    Ok(reports)
}

fn list_source(
    source: &Source,
    tree: &Tree,
    limits: Limits,
    as_json: bool,
) -> Result<Tally, ListError> {
    let show = |action: &str, path: &[u8], suffix: &str, reason: Option<&str>| {
        let dest = printable::path(tree::join(source.dest.as_ref(), path));
        let why = reason.map(|reason| format!("  ({reason})")).unwrap_or_default();
        let json = json!({"action": action, "path": printable::path(tree.shown_path(path)), "dest": dest, "reason": reason});
        output::either(as_json, &json, format_args!("{action:5} {dest}{suffix}{why}"))
            .map_err(ListError::Output)
    };
    if source.method == Method::Mount {
        return show("mount", b"", "", None).map(|()| Tally::default());
    }
    let stop = CancellationToken::new();
    Walk { opens_files: true, ..Walk::counting(tree, limits, &stop) }.run(|path, step| {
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
