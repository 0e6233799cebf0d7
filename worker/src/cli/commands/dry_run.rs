//! `--dry-run`: the same walk as an import's, listed instead of packed.

use longshore_messages::{ErrorCode, Job, Method, Route, Source};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    cli::{
        exit::{CliError, Exit, Outcome},
        output, summary,
    },
    failure::Failure,
    printable,
    source::{self, Flow, Limits, Omission, Roots, Step, Tally, Tree, Walk},
};

pub fn list(jobs: &[Job], limits: Limits, as_json: bool) -> Outcome {
    let mut exit = Exit::Done;
    for job in jobs {
        let (mut reports, mut left) = (Vec::new(), limits);
        let listed = job.sources.iter().try_for_each(|source| {
            let tally = list_source(source, left, as_json)?;
            if source.method == Method::Copy {
                tally.warnings(source).iter().map(summary::warning).for_each(output::note);
            }
            left = left.after(&tally);
            reports.push(tally.report(source, Route::Archive));
            Ok(())
        });
        match listed {
            Ok(()) => output::note(format_args!("would send {}", summary::totals(&reports))),
            Err(Stop::Output(error)) => return Err(error),
            Err(Stop::Source(failure)) => {
                output::note(format_args!("would fail: {failure}"));
                exit = Exit::Failed;
            }
        }
    }
    Ok(exit)
}

enum Stop {
    Source(Failure),
    Output(CliError),
}

fn list_source(source: &Source, limits: Limits, as_json: bool) -> Result<Tally, Stop> {
    let tree = Tree::open(source, &Roots::anywhere()).map_err(Stop::Source)?;
    let show = |action: &str, path: &[u8], suffix: &str, reason: Option<&str>| {
        let dest = printable::path(source::join(source.dest.as_ref(), path));
        let why = reason.map(|reason| format!("  ({reason})")).unwrap_or_default();
        let json = json!({"action": action, "path": printable::path(tree.host_path(path)), "dest": dest, "reason": reason});
        output::either(as_json, &json, format_args!("{action:5} {dest}{suffix}{why}"))
    };
    if source.method == Method::Mount {
        return show("mount", b"", "", None).map(|()| Tally::default()).map_err(Stop::Output);
    }
    let mut unwritten = None;
    let stop = CancellationToken::new();
    let walked =
        Walk { opens_files: true, ..Walk::counting(&tree, limits, &stop) }.run(|path, step| {
            let shown = match step {
                Step::Enter(_) => show("send", path, "/", None),
                Step::File(..) | Step::Symlink(..) => show("send", path, "", None),
                Step::LeftOut(Omission::Excluded) => show("omit", path, "", Some("exclude")),
                Step::LeftOut(Omission::Ignored) => show("omit", path, "", Some("gitignore")),
                Step::LeftOut(Omission::Skipped(reason)) => {
                    show("omit", path, "", Some(reason.as_str()))
                }
                Step::Leave(_) => Ok(()),
            };
            unwritten = shown.err();
            unwritten.as_ref().map_or(Ok(Flow::Continue), |error| {
                Err(Failure::new(ErrorCode::Cancelled, error.to_string()))
            })
        });
    walked.map_err(|failure| unwritten.map_or(Stop::Source(failure), Stop::Output))
}
