//! Progress on stderr: a bar on a terminal, and now and then a plain line anywhere else.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use longshore_messages::EventData;

use super::output;

const LINE_INTERVAL: Duration = Duration::from_millis(900);
const BAR: &str = "{wide_bar:.cyan/blue} {msg}, {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

pub(super) struct Meter {
    bar: ProgressBar,
    is_quiet: bool,
    last_line: Instant,
}

impl Meter {
    /// Shows nothing until the first [`Self::show`].
    pub fn new(is_quiet: bool) -> Self {
        let style =
            ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::no_length().with_style(style),
            is_quiet,
            last_line: Instant::now(),
        }
    }

    /// Takes the data of a `progress` event.
    pub fn show(&mut self, data: &EventData) {
        let (Some(total_files), Some(total_bytes), false) =
            (data.total_files, data.total_bytes, self.is_quiet)
        else {
            return;
        };
        let bytes = data.bytes.unwrap_or(0);
        let files =
            format!("{}/{} files", HumanCount(data.files.unwrap_or(0)), HumanCount(total_files));
        if !self.bar.is_hidden() {
            self.bar.set_length(total_bytes);
            self.bar.set_message(files);
            self.bar.set_position(bytes);
        } else if self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            output::note(format_args!(
                "{}: {files}, {}/{}",
                data.job_id,
                HumanBytes(bytes),
                HumanBytes(total_bytes)
            ));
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
