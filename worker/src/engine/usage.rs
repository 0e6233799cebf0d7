//! How much of its limits a running container has left.

use std::pin::pin;

use bollard::{models::HostConfig, query_parameters::StatsOptions};
use futures_util::TryStreamExt;

use super::{Container, Docker, EngineError};

/// The limits that the operator set. `None` means that there is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceLimits {
    pub memory_bytes: Option<u64>,
    pub processes: Option<u64>,
    pub cores: Option<f64>,
}

impl From<&HostConfig> for ResourceLimits {
    fn from(host: &HostConfig) -> Self {
        let set = |value: Option<i64>| value.filter(|value| *value > 0).map(i64::unsigned_abs);
        let period = set(host.cpu_period).unwrap_or(100_000);
        let by_quota = set(host.cpu_quota).map(|quota| quota as f64 / period as f64);
        Self {
            memory_bytes: set(host.memory),
            processes: set(host.pids_limit),
            cores: set(host.nano_cpus).map(|nanos| nanos as f64 / 1e9).or(by_quota),
        }
    }
}

impl Docker {
    /// The container's limits, less what it uses now. Use that the engine does not report counts
    /// as the whole limit.
    pub async fn headroom(&self, container: &Container) -> Result<ResourceLimits, EngineError> {
        let limits = container.limits;
        if limits.memory_bytes.is_none() && limits.processes.is_none() {
            return Ok(limits);
        }
        let options = StatsOptions { stream: false, one_shot: true };
        let mut samples = pin!(self.client().await?.stats(&container.id, Some(options)));
        let sample = samples.try_next().await?.unwrap_or_default();
        let memory = sample.memory_stats.unwrap_or_default();
        // The kernel drops this part of the page cache before it kills anything.
        let counters = memory.stats.unwrap_or_default();
        let cache = counters.get("total_inactive_file").or(counters.get("inactive_file"));
        let memory_used = memory.usage.map(|used| used.saturating_sub(*cache.unwrap_or(&0)));
        let processes = sample.pids_stats.and_then(|pids| pids.current);
        let left = |limit: Option<u64>, used: Option<u64>| {
            limit.map(|limit| limit.saturating_sub(used.unwrap_or(limit)))
        };
        Ok(ResourceLimits {
            memory_bytes: left(limits.memory_bytes, memory_used),
            processes: left(limits.processes, processes),
            cores: limits.cores,
        })
    }
}
