//! Whether a container that has just started is about to stop again.

use std::{fs, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Container, Docker, EngineError};
use crate::blocking;

/// The engine learns about 10 ms after a start that the container's command has ended at once.
const SETTLE: Duration = Duration::from_millis(25);
/// On a busy host it takes longer. This bounds the wait for a container that shows signs of that.
const LONGEST_SETTLE: Duration = Duration::from_secs(2);
/// The kernel gives the first PID namespace this number.
const HOSTS_PID_NAMESPACE: &str = "pid:[4026531836]";

impl Docker {
    pub(super) async fn settled(&self, id: &str) -> Result<Option<Container>, EngineError> {
        let began = Instant::now();
        loop {
            let is_late_enough = began.elapsed() >= SETTLE;
            let Some(now) = self.find(id).await? else { return Ok(None) };
            let is_over =
                now.exit_code.is_some() || now.is_idle() || began.elapsed() > LONGEST_SETTLE;
            if is_over || (is_late_enough && self.has_settled(&now).await?) {
                return Ok(Some(now));
            }
            sleep(SETTLE).await;
        }
    }

    async fn has_settled(&self, container: &Container) -> Result<bool, EngineError> {
        if self.is_local() && !self.has_own_kernel(container).await? {
            let seen = container.clone();
            if let Some(has_settled) = blocking::run(move |_| are_processes_settled(&seen)).await {
                return Ok(has_settled);
            }
        }
        // Without an init, the start itself fails for a program that is missing.
        if !container.has_init {
            return Ok(true);
        }
        for path in container.program_paths.iter().rev() {
            match self.stat(&container.id, path).await {
                Ok(None) => {}
                Ok(Some(found)) if found.is_directory || found.mode & 0o111 == 0 => {}
                _ => return Ok(true),
            }
        }
        Ok(false)
    }
}

pub fn is_in_hosts_pid_namespace() -> bool {
    fs::read_link("/proc/self/ns/pid").is_ok_and(|link| link.as_os_str() == HOSTS_PID_NAMESPACE)
}

/// Whether a container that has just started is past the point where it may fail at once: each of
/// its processes sleeps, or has done some work. `None` if they cannot be seen from here.
fn are_processes_settled(container: &Container) -> Option<bool> {
    const MAX_PROCESSES: usize = 64;
    /// A tick is 10 ms.
    const WORK_TICKS: u64 = 5;
    let first = container.pid;
    let Ok(groups) = fs::read_to_string(format!("/proc/{first}/cgroup")) else {
        return is_in_hosts_pid_namespace().then_some(false);
    };
    fs::metadata(format!("/proc/{first}/task/{first}/children")).ok()?;
    groups.contains(&container.id).then_some(())?;
    let (mut pids, mut index) = (vec![container.pid], 0);
    while let Some(&pid) = pids.get(index).filter(|_| index < MAX_PROCESSES) {
        let read =
            |name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        let (stat, children) = (read("stat"), read(&format!("task/{pid}/children")));
        // The name comes before the last bracket, and may hold anything.
        let fields: Vec<_> = stat.rsplit(") ").next()?.split(' ').collect();
        let ticks: u64 =
            fields.iter().skip(11).take(2).filter_map(|it| it.parse::<u64>().ok()).sum();
        if ticks >= WORK_TICKS && !stat.contains("(runc:") {
            return Some(true);
        }
        let is_at_rest = fields[0] == "S" || (fields[0] == "Z" && index > 0);
        if !is_at_rest || stat.contains("(runc:") {
            return Some(false);
        }
        pids.extend(children.split(' ').filter_map(|pid| pid.parse::<u32>().ok()));
        index += 1;
    }
    Some(pids.len() > usize::from(container.has_init))
}
