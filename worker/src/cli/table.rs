//! Listings for people.

use std::time::{Duration, SystemTime};

use longshore_messages::Timestamp;

use crate::printable;

pub(super) fn of<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = rows.map(|row| row.map(printable::text));
    let lines: Vec<_> = std::iter::once(heading.map(str::to_owned)).chain(rows).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let padded = lines.iter().map(|line| {
        let cells = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    });
    padded.collect::<Vec<_>>().join("\n")
}

pub(super) fn lease(expires_at: Option<Timestamp>) -> String {
    match expires_at.map(|end| SystemTime::from(end).elapsed()) {
        None => "none".to_owned(),
        Some(Ok(past)) => format!("{} overdue", roughly(past)),
        Some(Err(ahead)) => format!("{} left", roughly(ahead.duration())),
    }
}

/// The two largest units, such as `2h5m`.
pub(super) fn roughly(time: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(time.as_secs())).to_string();
    exact.split(' ').take(2).collect()
}
