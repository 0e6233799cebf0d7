//! Notices when an import runs out of time, passes its deadline, or stalls.

use std::time::{Duration, Instant};

use humantime::format_duration;
use longshore_messages::{ErrorCode, Job, Timestamp};

use super::Policy;
use crate::{failure::Failure, progress::Progress};

const TICK: Duration = Duration::from_millis(100);

/// Never returns while all is well.
pub(super) async fn overrun(job: &Job, policy: &Policy, progress: &Progress) -> Failure {
    let limit = job.timeout_secs.map_or(policy.job_timeout, Duration::from_secs);
    let began = Instant::now();
    let (mut pulse, mut moved) = (None, began);
    loop {
        if let Some(deadline) = job.deadline.filter(|deadline| *deadline <= Timestamp::now()) {
            let message = format!(
                "the deadline {deadline} has passed; if the job is still wanted, send it with a new id and deadline"
            );
            return Failure::new(ErrorCode::Expired, message);
        }
        if began.elapsed() >= limit {
            let message = format!(
                "the import took longer than {}; import less, or raise `timeout_secs`",
                format_duration(limit)
            );
            return Failure::new(ErrorCode::Timeout, message);
        }
        let now = progress.pulse();
        if now.is_none() || now != pulse {
            (pulse, moved) = (now, Instant::now());
        } else if moved.elapsed() >= policy.stall_timeout {
            let stalled_for = format_duration(policy.stall_timeout);
            let message = format!(
                "the upload stalled: nothing moved for {stalled_for}; check the engine, and the source's disk"
            );
            return Failure::new(ErrorCode::Timeout, message);
        }
        tokio::time::sleep(TICK).await;
    }
}
