//! Why a container has stopped, in words that say what to do about it.

use std::fmt;

use longshore_messages::Job;

use crate::{engine::Container, printable};

const LOG_INTRO: &str = ". Its log ends: ";

/// How a container has stopped.
#[derive(Debug)]
pub struct Stop {
    pub exit_code: Option<i64>,
    ran_out_of_memory: bool,
    /// The program of an entrypoint that the job did not choose.
    foreign_entrypoint: Option<String>,
    log: Vec<u8>,
}

impl Stop {
    pub(super) fn of(job: &Job, container: &Container, log: Vec<u8>) -> Self {
        let is_foreign = job
            .create
            .as_ref()
            .is_some_and(|create| create.entrypoint.is_none() && !create.is_idle());
        Self {
            exit_code: container.exit_code,
            ran_out_of_memory: container.ran_out_of_memory,
            foreign_entrypoint: container.entrypoint.first().filter(|_| is_foreign).cloned(),
            log,
        }
    }

    pub fn how(&self) -> String {
        self.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default()
    }
}

/// The advice, and then the log.
impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.foreign_entrypoint {
            _ if self.ran_out_of_memory => {
                f.write_str("it ran out of memory, so raise the limit in its profile")
            }
            Some(program) => write!(
                f,
                "its entrypoint `{}` takes the command as its arguments, so set `create.entrypoint` to [] (--entrypoint \"\") to run the command itself",
                printable::text(program)
            ),
            None => f.write_str("give it a command that keeps running, such as `sleep infinity`, or set `create.idle`"),
        }?;
        match self.log.trim_ascii() {
            [] => Ok(()),
            log => write!(f, "{LOG_INTRO}{}", printable::text(log)),
        }
    }
}

/// An error's message for the worker's own log. What a container prints may hold its secrets.
pub fn without_log(message: &str) -> &str {
    message.split(LOG_INTRO).next().unwrap_or(message)
}
