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
        let (files, bytes) = (HumanCount(data.files.unwrap_or(0)), data.bytes.unwrap_or(0));
        let is_urgent = data.activity == Some(Activity::Waiting);
        let verb = if data.activity == Some(Activity::Uploading) { "uploading, " } else { "" };
        match (data.total_files.zip(data.total_bytes), data.fetched_bytes) {
            _ if let Some(activity) = summary::activity(data) => {
                self.draw(&data.job_id, activity, None, is_urgent)
            }
            (Some((total_files, total_bytes)), _) => {
                let message = format!("{verb}{files}/{} files", HumanCount(total_files));
                self.draw(&data.job_id, message, Some((bytes, total_bytes)), is_urgent);
            }
            (None, Some(fetched)) => {
                self.show_text(&data.job_id, format!("fetching, {} so far", HumanBytes(fetched)))
            }
            (None, None) => {}
        }
    }

    pub fn show_text(&mut self, subject: &str, message: String) {
        self.draw(subject, message, None, false);
    }

    /// What `is_urgent` is said only once, and so does not wait for its turn.
    fn draw(&mut self, subject: &str, message: String, bytes: Option<(u64, u64)>, is_urgent: bool) {
        if self.is_quiet {
            return;
        }
        if !self.bar.is_hidden() {
            let style = ProgressStyle::with_template(if bytes.is_some() { BAR } else { SPINNER });
            self.bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            let (done, total) = bytes.unwrap_or_default();
            self.bar.set_length(total);
            self.bar.set_message(message);
            self.bar.set_position(done);
            return;
        }
        let amount =
            bytes.map(|(done, total)| format!(", {}/{}", HumanBytes(done), HumanBytes(total)));
        let line = format!("{subject}: {message}{}", amount.unwrap_or_default());
        if (is_urgent || self.last_line_at.elapsed() >= LINE_INTERVAL) && line != self.last_line {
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
