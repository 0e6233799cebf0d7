//! Whether a container that has just started is about to stop again.

use std::fs;

use super::{NoAccess, is_in_hosts_pid_namespace, process::Process};
use crate::engine::Container;

/// Whether a container that has just started is past the point where it may fail at once: each of
/// its processes sleeps, or has done some work. `None` if they cannot be seen from here.
pub fn has_settled(container: &Container) -> Option<bool> {
    const MAX_PROCESSES: usize = 64;
    /// A tick is 10 ms.
    const WORK_TICKS: u64 = 5;
    match Process::of_container(container.pid, &container.id) {
        Err(NoAccess::Ended) if is_in_hosts_pid_namespace() => return Some(false),
        first => first.ok()?.read(&format!("task/{}/children", container.pid)).ok()?,
    };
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
