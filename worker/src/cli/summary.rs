//! Events in words.

use indicatif::{HumanBytes, HumanCount};
use longshore_messages::{Compensation, Event, EventKind, SourceReport, Warning};

use super::{
    exit::{CliError, CommandResult, Exit},
    output,
};
use crate::printable;

/// Ends `import` or `submit`: the terminal event as JSON, or as one line and its warnings.
pub(super) fn print_verdict(event: &Event, body: &[u8], as_json: bool) -> CommandResult {
    let exit = Exit::of(event);
    let printed = match (as_json, exit) {
        (true, _) => output::line(String::from_utf8_lossy(body)),
        (false, Exit::Done) => output::line(one_line(event)),
        (false, _) => Ok(()),
    };
    if exit != Exit::Done {
        output::note(one_line(event));
    }
    event.data.warnings.iter().flatten().map(warning).for_each(output::note);
    match printed {
        // The exit status must still tell the verdict.
        Ok(()) | Err(CliError::ClosedPipe) => Ok(exit),
        Err(error) => Err(error),
    }
}

pub(super) fn warning(warning: &Warning) -> String {
    printable::text(format!("warning: {}: {} ({})", warning.path, warning.message, warning.code))
}

pub(super) fn one_line(event: &Event) -> String {
    let (kind, data) = (event.kind(), &event.data);
    let container = data.container.as_ref().map_or("the container", |container| &container.name);
    let details = match (&data.error, &data.sources) {
        (Some(error), _) => match &data.compensation {
            Some(Compensation::Removed) => format!("{error} [{container} was removed]"),
            Some(Compensation::Kept) => format!("{error} [{container} was kept]"),
            Some(Compensation::Pending) => format!("{error} [{container} is still to be removed]"),
            _ => error.to_string(),
        },
        (None, Some(sources)) => {
            let seconds = data.duration_ms.unwrap_or(0) as f64 / 1000.;
            format!("{}, into {container} in {seconds:.2} s", totals(sources))
        }
        (None, None) if data.total_files.is_none() && data.fetched_bytes.is_some() => {
            format!("fetching, {} so far", HumanBytes(data.fetched_bytes.unwrap_or(0)))
        }
        (None, None) if kind == EventKind::Progress => {
            format!(
                "{}, {}",
                count(data.files.unwrap_or(0), "file"),
                HumanBytes(data.bytes.unwrap_or(0))
            )
        }
        (None, None) => format!("attempt {} on {}", data.attempt, data.worker),
    };
    printable::text(format!("{} {kind}: {details}", data.job_id))
}

pub(super) fn totals(sources: &[SourceReport]) -> String {
    let total = |of: fn(&SourceReport) -> u64| sources.iter().map(of).fold(0, u64::saturating_add);
    let mut text = format!(
        "{}, {}",
        count(total(|source| source.files), "file"),
        HumanBytes(total(|source| source.bytes))
    );
    for (number, what) in
        [(total(|source| source.excluded), "excluded"), (total(|source| source.skipped), "skipped")]
    {
        if number > 0 {
            text += &format!(", {} {what}", HumanCount(number));
        }
    }
    text
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}
