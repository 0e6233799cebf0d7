//! What runs in the sandbox that a helper reads.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, SystemTime},
};

use crate::{capture::GUEST_DIRECTORY, protocol::IDLERS};

const TICK: Duration = Duration::from_millis(10);

/// Each by its number, apart from this one.
pub struct Processes(BTreeMap<u32, Process>);

struct Process {
    name: String,
    is_guest: bool,
    started_at: SystemTime,
}

impl Processes {
    pub fn list() -> Self {
        let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
        let uptime = uptime.split(' ').next().and_then(|seconds| seconds.parse().ok());
        let booted_at = SystemTime::now() - Duration::from_secs_f64(uptime.unwrap_or(0.));
        let describe = |entry: fs::DirEntry| {
            let pid = entry
                .file_name()
                .to_str()?
                .parse()
                .ok()
                .filter(|pid| *pid != std::process::id())?;
            // A zombie has no program.
            let is_guest = entry.path().join("exe").read_link().ok()?.starts_with(GUEST_DIRECTORY);
            let stat = fs::read(entry.path().join("stat")).ok()?;
            // The name stands in brackets, and may hold anything.
            let stat = String::from_utf8_lossy(&stat);
            let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
            let ticks = fields.split(' ').nth(19)?.parse::<f64>().ok()?;
            Some((
                pid,
                Process {
                    name: name.to_owned(),
                    is_guest,
                    started_at: booted_at + TICK.mul_f64(ticks),
                },
            ))
        };
        Self(fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe).collect())
    }

    /// Whether there is more than the guests, and a main program that only waits.
    pub fn are_at_work(&self) -> bool {
        let is_idle = self.0.get(&1).is_some_and(|first| first.is_guest);
        let others = self.0.values().filter(|process| !process.is_guest);
        match Vec::from_iter(others.map(|process| process.name.as_str()))[..] {
            [] => false,
            [main] | ["docker-init" | "podman-init", main] => is_idle || !IDLERS.contains(&main),
            _ => true,
        }
    }

    /// A time after the engine had set the container up, and before its first command.
    pub fn first_guest_at(&self) -> Option<SystemTime> {
        self.0.range(2..).filter(|(_, it)| it.is_guest).map(|(_, it)| it.started_at).min()
    }
}
