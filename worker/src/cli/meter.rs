//! Progress on stderr: a bar on a terminal, and now and then a plain line anywhere else.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use longshore_messages::{Activity, EventData};

use super::{output, summary};

const LINE_INTERVAL: Duration = Duration::from_millis(900);
const BAR: &str = "{wide_bar:.cyan/blue} {msg}, {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
const SPINNER: &str = "{spinner} {msg}";

pub(super) struct Meter {
    bar: ProgressBar,
    is_quiet: bool,
    last_line: String,
    last_line_at: Instant,
}

impl Meter {
    /// Shows nothing until the first [`Self::show`].
    pub fn new(is_quiet: bool) -> Self {
        Self {
            bar: ProgressBar::no_length(),
            is_quiet,
            last_line: String::new(),
            last_line_at: Instant::now(),
        }
    }

    /// Takes the data of a `progress` event.
    pub fn show(&mut self, data: &EventData) {
        let bytes = data.bytes.unwrap_or(0);
        let (template, message, amount) =
            match (data.total_files.zip(data.total_bytes), data.fetched_bytes) {
                _ if self.is_quiet => return,
                _ if let Some(activity) = summary::activity(data) => {
                    (SPINNER, activity, String::new())
                }
                (Some((total_files, total_bytes)), _) => {
                    let files = HumanCount(data.files.unwrap_or(0));
                    let amount = format!(", {}/{}", HumanBytes(bytes), HumanBytes(total_bytes));
                    (BAR, format!("{files}/{} files", HumanCount(total_files)), amount)
                }
                (None, Some(fetched)) => {
                    (SPINNER, format!("fetching, {} so far", HumanBytes(fetched)), String::new())
                }
                (None, None) => return,
            };
        if !self.bar.is_hidden() {
            let style = ProgressStyle::with_template(template);
            self.bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            self.bar.set_length(data.total_bytes.unwrap_or(0));
            self.bar.set_message(message);
            self.bar.set_position(bytes);
            return;
        }
        // A job that waits says so only once.
        let is_due = self.last_line_at.elapsed() >= LINE_INTERVAL
            || data.activity == Some(Activity::Waiting);
        let line = format!("{}: {message}{amount}", data.job_id);
        if is_due && line != self.last_line {
            output::note(&line);
            (self.last_line, self.last_line_at) = (line, Instant::now());
        }
    }

    /// Keeps whatever `print` writes clear of the bar.
    pub fn around<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
