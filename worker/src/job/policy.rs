//! What follows a failed attempt. Nothing here does any I/O.

use std::time::Duration;

use super::{JobError, Record, WaitReason};
use crate::{
    clock::Time,
    retry::{Retry, Retryable},
};

/// Past this many, an outage costs an attempt after all. The job may be what kills the engine.
const MAX_FREE_OUTAGES: u32 = 5;

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Fail,
    /// Try again later. The attempt counts.
    Retry,
    /// Try again once this has passed. The attempt does not count.
    Wait(WaitReason),
    /// Hand the job back at once. The attempt does not count.
    Requeue,
}

#[derive(Default)]
pub(super) struct Circumstances {
    /// Whether the engine failed to answer at some time during the attempt. An engine that is
    /// stopping or frozen can cause any error.
    pub engine_was_down: bool,
    /// Whether a disk was full, and unused bases or prepared snapshots have gone since.
    pub has_made_room: bool,
    pub max_attempts: u32,
    /// The job's time limit, which also bounds its wait for the worker's resources.
    pub time_limit: Duration,
    pub now: Time,
}

pub(super) fn after(error: &JobError, job: &Record, circumstances: &Circumstances) -> Next {
    let Circumstances { engine_was_down, has_made_room, max_attempts, time_limit, now } =
        *circumstances;
    let is_short = has_made_room || error.retry() == Retry::Shortage;
    match error {
        JobError::Aborted => Next::Requeue,
        JobError::Cancelled | JobError::Expired(_) | JobError::Unreadable => Next::Fail,
        _ if max_attempts == 1 => Next::Fail,
        _ if is_short && job.time_waiting_for(WaitReason::Resources, now) < time_limit => {
            Next::Wait(WaitReason::Resources)
        }
        _ if engine_was_down && job.outages() < MAX_FREE_OUTAGES => Next::Wait(WaitReason::Engine),
        _ if job.attempts() >= max_attempts => Next::Fail,
        _ if engine_was_down || error.retry() == Retry::Transient => Next::Retry,
        _ => Next::Fail,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::engine::EngineError;

    const LIMIT: Duration = Duration::from_secs(60);

    fn next(error: JobError, record: Value, engine_was_down: bool) -> Next {
        let (max_attempts, time_limit, now) = (5, LIMIT, Time(100_000));
        let circumstances =
            Circumstances { engine_was_down, max_attempts, time_limit, now, ..Default::default() };
        after(&error, &serde_json::from_value(record).unwrap(), &circumstances)
    }

    #[test]
    fn the_kind_of_fault_decides_what_it_costs() {
        let broken = || JobError::from(EngineError::Broken(String::new()));
        assert_eq!(next(broken(), json!({"attempts": 4}), false), Next::Retry);
        assert_eq!(next(broken(), json!({"attempts": 5}), false), Next::Fail);
        assert_eq!(next(JobError::TimedOut(LIMIT), json!({}), false), Next::Fail);
        assert_eq!(
            next(JobError::TimedOut(LIMIT), json!({"attempts": 5}), true),
            Next::Wait(WaitReason::Engine)
        );
        assert_eq!(next(JobError::Cancelled, json!({}), true), Next::Fail);
        assert_eq!(
            next(JobError::Aborted, json!({"attempts": 5, "outages": 5}), true),
            Next::Requeue
        );
    }

    #[test]
    fn a_job_that_kills_the_engine_every_time_ends() {
        for (attempts, expected) in [(4, Next::Retry), (5, Next::Fail)] {
            let record = json!({"attempts": attempts, "outages": 5});
            assert_eq!(next(JobError::TimedOut(LIMIT), record, true), expected);
        }
    }

    #[test]
    fn a_shortage_is_waited_out_for_as_long_as_the_time_limit() {
        for (since, expected) in [(70_000, Next::Wait(WaitReason::Resources)), (40_000, Next::Fail)]
        {
            let record = json!({"attempts": 5, "wait": {"reason": "resources", "since": since}});
            assert_eq!(next(EngineError::Shortage(String::new()).into(), record, false), expected);
        }
    }
}
