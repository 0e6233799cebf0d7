//! Where a job's time goes.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use strum::{EnumCount, IntoEnumIterator};

use super::metrics;

/// A timed part of a job. The metric's label and the log call this a `stage`.
#[derive(Clone, Copy, strum::EnumCount, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    Identify,
    Fetch,
    Survey,
    Pull,
    #[strum(serialize = "snapshot")]
    Base,
    Create,
    Owner,
    Copy,
    Start,
    Setup,
    #[strum(serialize = "sandbox_snapshot")]
    Snapshot,
    Compensate,
    Publish,
}

/// The microseconds that one run of a job has spent in each phase.
#[derive(Default)]
pub struct Timings([AtomicU64; Phase::COUNT]);

impl Timings {
    /// Runs one phase, and records its time even if it is cut short.
    pub async fn time<T>(&self, phase: Phase, work: impl Future<Output = T>) -> T {
        struct Timer<'a>(&'a Timings, Phase, Instant);

        impl Drop for Timer<'_> {
            fn drop(&mut self) {
                let (stage, elapsed): (&str, _) = (self.1.into(), self.2.elapsed());
                self.0.0[self.1 as usize].fetch_add(elapsed.as_micros() as u64, Relaxed);
                metrics::spent(self.1, elapsed);
                tracing::debug!(stage, ?elapsed, "stage ended");
            }
        }

        let _timer = Timer(self, phase, Instant::now());
        work.await
    }
}

/// For example: `identify=2ms survey=310ms copy=4650ms`.
impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spent = Phase::iter().map(|phase| (phase, self.0[phase as usize].load(Relaxed)));
        let shown =
            spent.filter(|(_, microseconds)| *microseconds > 0).map(|(phase, microseconds)| {
                format!("{}={}ms", <&str>::from(phase), microseconds.div_ceil(1000))
            });
        f.write_str(&shown.collect::<Vec<_>>().join(" "))
    }
}
