//! The name by which events, locks and labels know a process: its host's, and its number.

use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};

pub fn own() -> String {
    format!("{}-{}", host(), std::process::id())
}

/// `None` for a process on another host.
pub fn is_running(name: &str) -> Option<bool> {
    let (_, pid) = name.rsplit_once('-').filter(|(its_host, _)| *its_host == host())?;
    let pid = pid.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw)?;
    Some(test_kill_process(pid) != Err(Errno::SRCH))
}

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
