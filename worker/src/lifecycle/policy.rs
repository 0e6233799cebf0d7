//! What follows a failed attempt. Nothing here does any I/O.

use std::time::Duration;

use super::{JobError, Wait, record::State};
use crate::retry::{Retry, Retryable};

pub(super) const MAX_ATTEMPTS: u32 = 5;
/// Past this many, an outage costs an attempt after all. The job may be what kills the engine.
const MAX_FREE_OUTAGES: u32 = 5;

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Fail,
    /// Try again later. The attempt counts.
    Retry,
    /// Try again once this has passed. The attempt does not count.
    Wait(Wait),
    /// Hand the job back at once. The attempt does not count.
    Requeue,
}

pub(super) struct Circumstances {
    /// Whether the engine failed to answer at some time during the attempt. An engine that is
    /// stopping or frozen can cause any error.
    pub engine_was_down: bool,
    /// The job's time limit, which also bounds its wait for the worker's resources.
    pub time_limit: Duration,
}

pub(super) fn after(error: &JobError, job: &State, circumstances: &Circumstances) -> Next {
    let Circumstances { engine_was_down, time_limit } = *circumstances;
    match (error, error.retry()) {
        (JobError::Shutdown, _) => Next::Requeue,
        (JobError::Cancelled | JobError::Expired(_), _) => Next::Fail,
        (_, Retry::Shortage) if job.time_waiting_for(Wait::Resources) < time_limit => {
            Next::Wait(Wait::Resources)
        }
        _ if engine_was_down && job.outages < MAX_FREE_OUTAGES => Next::Wait(Wait::Engine),
        _ if job.attempts >= MAX_ATTEMPTS => Next::Fail,
        (_, Retry::Transient) => Next::Retry,
        _ if engine_was_down => Next::Retry,
        _ => Next::Fail,
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{engine::EngineError, lifecycle::Record};

    const LIMIT: Duration = Duration::from_secs(60);

    fn next(error: JobError, attempts: u32, outages: u32, engine_was_down: bool) -> Next {
        let job = State { attempts, outages, ..State::clone(&Record::new("job", Vec::new())) };
        after(&error, &job, &Circumstances { engine_was_down, time_limit: LIMIT })
    }

    #[test]
    fn the_kind_of_fault_decides_what_it_costs() {
        let broken = || JobError::from(EngineError::Broken(String::new()));
        assert_eq!(next(broken(), 4, 0, false), Next::Retry);
        assert_eq!(next(broken(), 5, 0, false), Next::Fail);
        assert_eq!(next(JobError::TimedOut(LIMIT), 1, 0, false), Next::Fail);
        assert_eq!(next(JobError::TimedOut(LIMIT), 5, 0, true), Next::Wait(Wait::Engine));
        assert_eq!(next(JobError::Cancelled, 1, 0, true), Next::Fail);
        assert_eq!(next(JobError::Shutdown, 5, 5, true), Next::Requeue);
    }

    #[test]
    fn a_job_that_kills_the_engine_every_time_ends() {
        assert_eq!(next(JobError::TimedOut(LIMIT), 4, 5, true), Next::Retry);
        assert_eq!(next(JobError::TimedOut(LIMIT), 5, 5, true), Next::Fail);
    }

    #[test]
    fn a_shortage_is_waited_out_for_as_long_as_the_time_limit() {
        let shortage = JobError::from(EngineError::Shortage(String::new()));
        for (waited, expected) in [(LIMIT / 2, Next::Wait(Wait::Resources)), (LIMIT, Next::Fail)] {
            let last_wait = Some((Wait::Resources, SystemTime::now() - waited));
            let job =
                State { attempts: 5, last_wait, ..State::clone(&Record::new("job", Vec::new())) };
            let circumstances = Circumstances { engine_was_down: false, time_limit: LIMIT };
            assert_eq!(after(&shortage, &job, &circumstances), expected);
        }
    }
}
