//! A job's limits for its container, which can only tighten those of the profile.

use bollard::models::{ContainerCreateBody, HostConfig};
use longshore_messages::Create;

use super::{Profile, usage::ResourceLimits};

/// Enough for a parallel build, and few enough that a fork bomb leaves the host its own.
pub(super) const DEFAULT_PROCESS_LIMIT: i64 = 4096;
const DEFAULT_CPU_PERIOD: i64 = 100_000;

impl Profile {
    /// The field in which `create` asks for more than this allows, and the most that it may ask for.
    pub fn exceeded_by(&self, create: &Create) -> Option<(&'static str, f64)> {
        let mut host = self.0.host_config.clone().unwrap_or_default();
        host.pids_limit.get_or_insert(DEFAULT_PROCESS_LIMIT);
        let (most, number) = (ResourceLimits::from(&host), |count: u64| count as f64);
        let limits = [
            ("memory", create.memory.map(number), most.memory_bytes.map(number)),
            ("cpus", create.cpus, most.cores),
            ("pids", create.pids.map(f64::from), most.processes.map(number)),
        ];
        limits
            .into_iter()
            .find_map(|(field, wanted, most)| (wanted? > most?).then_some((field, most?)))
    }
}

pub(super) fn tighten(body: &mut ContainerCreateBody, create: &Create) {
    let host = body.host_config.get_or_insert_default();
    if let Some(bytes) = create.memory.map(u64::cast_signed) {
        // Left to itself, the engine would grant as much again in swap.
        let swap = host
            .memory_swap
            .zip(host.memory)
            .map_or(0, |(both, memory)| both.saturating_sub(memory).max(0));
        (host.memory, host.memory_swap) = (Some(bytes), Some(bytes.saturating_add(swap)));
        host.memory_reservation = host.memory_reservation.map(|reserved| reserved.min(bytes));
    }
    // The engine takes only one of its two ways to limit CPUs.
    match create.cpus {
        Some(cpus) if host.cpu_quota.or(host.cpu_period).is_some_and(|value| value > 0) => {
            let period = host.cpu_period.filter(|period| *period > 0).unwrap_or(DEFAULT_CPU_PERIOD);
            host.cpu_quota = Some((cpus * period as f64) as i64);
        }
        Some(cpus) => host.nano_cpus = Some((cpus * 1e9).round() as i64),
        None => {}
    }
    host.pids_limit = create.pids.map(i64::from).or(host.pids_limit);
    if create.network.is_some() {
        let network_mode = Some("none".to_owned());
        *host = HostConfig {
            network_mode,
            port_bindings: None,
            publish_all_ports: None,
            links: None,
            ..host.clone()
        };
        body.networking_config = None;
    }
}
