//! Faults that tests ask for through `LONGSHORE_FAULT`. A release build has none of this.

#[cfg(debug_assertions)]
pub(super) fn is_set(fault: &str) -> bool {
    std::env::var("LONGSHORE_FAULT").is_ok_and(|wanted| wanted == fault)
}

#[cfg(not(debug_assertions))]
pub(super) fn is_set(_: &str) -> bool {
    false
}

/// Dies by SIGKILL if the fault is `STEP@JOB_ID`.
pub(super) fn crash_at(step: &str, job_id: &str) {
    if cfg!(debug_assertions) && is_set(&format!("{step}@{job_id}")) {
        let _ =
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}
