//! Events in words.

use indicatif::{HumanBytes, HumanCount};
use longshore_messages::{
    Activity, Compensation, Event, EventData, EventKind, ReleaseReason, Route, SourceReport,
    Warning,
};

use super::{
    exit::{CliError, CommandResult, Exit},
    output,
};
use crate::printable;

/// Ends `import` or `submit`: the terminal event as JSON, or as one line, its warnings, and the
/// output of its set-up commands.
pub(super) fn print_verdict(event: &Event, body: &[u8], as_json: bool) -> CommandResult {
    let exit = Exit::of(event);
    if !as_json {
        setup_output(&event.data).for_each(output::note);
    }
    let printed = match (as_json, exit) {
        (true, _) => output::line(printable::json(body)),
        (false, Exit::Done) => output::line(one_line(event)),
        (false, _) => Ok(()),
    };
    if exit != Exit::Done {
        output::note(one_line(event));
    }
    published_ports(&event.data).filter(|_| !as_json).for_each(output::note);
    event.data.warnings.iter().flatten().map(warning).for_each(output::note);
    match printed {
        // The exit status must still tell the verdict.
        Ok(()) | Err(CliError::ClosedPipe) => Ok(exit),
        Err(error) => Err(error),
    }
}

/// Each line is marked, `|` for stdout and `!` for stderr, so that none can pass for one of ours.
pub(super) fn setup_output(data: &EventData) -> impl Iterator<Item = String> {
    data.setup.iter().flatten().enumerate().flat_map(|(index, report)| {
        let end = report.exit_code.map_or("cut off".to_owned(), |code| format!("exit code {code}"));
        let seconds = report.duration_ms as f64 / 1000.;
        let note = if report.truncated { "; only the end of its output follows" } else { "" };
        let output =
            [('|', &report.stdout), ('!', &report.stderr)].into_iter().flat_map(|(mark, text)| {
                text.lines().map(move |line| {
                    format!("  {mark} {}", printable::text(line.replace('\t', "    ")))
                })
            });
        std::iter::once(format!("setup[{index}]: {end} after {seconds:.2} s{note}")).chain(output)
    })
}

fn published_ports(data: &EventData) -> impl Iterator<Item = String> {
    data.endpoints.iter().flat_map(|endpoints| &endpoints.ports).flat_map(|(port, published)| {
        published.iter().map(move |at| {
            printable::text(format!("{port} is published at {}, port {}", at.host_ip, at.host_port))
        })
    })
}

/// What a job is doing, if the counts of its `progress` event would not tell.
pub(super) fn activity(data: &EventData) -> Option<String> {
    match (data.activity.as_ref()?, data.fetched_bytes) {
        (Activity::Pulling, None) => Some("pulling the image".to_owned()),
        (Activity::Pulling, Some(bytes)) => {
            Some(format!("pulling the image, {} so far", HumanBytes(bytes)))
        }
        (Activity::Uploading, _) if data.total_files.is_none() => {
            Some(format!("uploading, {} so far", HumanBytes(data.uploaded_bytes.unwrap_or(0))))
        }
        (Activity::Waiting, _) => Some("waiting for a free place in the pool".to_owned()),
        (Activity::SettingUp, _) => Some("running the set-up commands".to_owned()),
        (Activity::Snapshotting, _) => Some("taking the snapshot".to_owned()),
        _ => None,
    }
}

fn release(data: &EventData, container: &str) -> String {
    let what = match (&data.compensation, &data.container) {
        (Some(Compensation::Removed), _) => format!("{container} was removed"),
        (Some(Compensation::Pending), _) => format!("{container} is still to be removed"),
        (_, Some(_)) => format!("{container} was gone already"),
        (_, None) if data.reason == Some(ReleaseReason::Requested) && data.attempt == 0 => {
            "it has not begun, and now never will; if you expected a container, check --pool, and give the job's id rather than the container's name".to_owned()
        }
        (_, None) => "the pool has no container for this job".to_owned(),
    };
    let why = data.reason.iter().map(|reason| format!(" ({reason})"));
    what + &why.collect::<String>()
}

pub(super) fn warning(warning: &Warning) -> String {
    // A warning about the whole container has the root as its path.
    let path = if warning.path == "/" { String::new() } else { format!("{}: ", warning.path) };
    printable::text(format!("warning: {path}{} ({})", warning.message, warning.code))
}

pub(super) fn one_line(event: &Event) -> String {
    let (kind, data) = (event.kind(), &event.data);
    let container = data.container.as_ref().map_or("the container", |container| &container.name);
    let details = match (&data.error, &data.sources) {
        _ if kind == EventKind::Released => release(data, container),
        _ if kind == EventKind::Renewed && data.container.is_none() => {
            "its container to come".to_owned()
        }
        _ if kind == EventKind::Renewed => container.to_owned(),
        _ if kind == EventKind::Stopped => {
            let code = data.warnings.iter().flatten().find_map(|warning| warning.exit_code);
            format!(
                "{container}{}",
                code.map(|code| format!(" with exit code {code}")).unwrap_or_default()
            )
        }
        _ if let Some(activity) = activity(data) => activity,
        (Some(error), _) => match &data.compensation {
            Some(Compensation::Removed) => format!("{error} [{container} was removed]"),
            Some(Compensation::Kept) => format!("{error} [{container} was kept]"),
            Some(Compensation::Pending) => format!("{error} [{container} is still to be removed]"),
            _ => error.to_string(),
        },
        _ if let Some(snapshot) = &data.snapshot_info => {
            let how = if snapshot.cached { "was prepared already" } else { "is new" };
            format!("the snapshot {} {how}, with {}", snapshot.id, HumanBytes(snapshot.bytes))
        }
        (None, Some(sources)) => {
            let seconds = data.duration_ms.unwrap_or(0) as f64 / 1000.;
            format!("{}, into {container} in {seconds:.2} s{}", totals(sources), reuse(sources))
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
    let lease = data.expires_at.map(|end| format!(", leased until {end}")).unwrap_or_default();
    printable::text(format!("{} {kind}: {details}{lease}", data.job_id))
}

/// Tells that the overlays needed no copy, which the counts alone would hide.
fn reuse(sources: &[SourceReport]) -> &'static str {
    let overlays = || sources.iter().filter(|source| source.transport == Route::Overlay);
    if overlays().next().is_some() && overlays().all(|source| source.cached == Some(true)) {
        ", from an existing base"
    } else {
        ""
    }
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
    if sources.iter().any(|source| source.uploaded_bytes.is_some()) {
        text += &format!(
            ", {} uploaded",
            HumanBytes(total(|source| source.uploaded_bytes.unwrap_or(0)))
        );
    }
    text
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}
