//! An operator's profile: the start of a create request.

use std::{collections::HashMap, path::Path};

use bollard::models::ContainerCreateBody;

/// The engine's own create request, as the operator wrote it.
#[derive(Clone, Default, serde::Serialize)]
pub struct Profile(pub(super) ContainerCreateBody);

/// These leave out serde's own words, which may quote a secret.
#[derive(Debug, thiserror::Error)]
pub enum InvalidProfile {
    #[error("line {line}, column {column} is not valid JSON")]
    Malformed { line: usize, column: usize },
    #[error("`{0}` must be given once, and be {kind}", kind = kind_of(.0))]
    WrongValue(String),
    #[error("`{0}` is not a field of the engine's create request; check its spelling and case")]
    UnknownField(String),
}

/// The engine takes plain numbers where `docker run` takes a unit, so that is the usual mistake.
fn kind_of(field: &str) -> &'static str {
    match field.rsplit('.').next().unwrap_or_default() {
        "Memory" | "MemorySwap" | "MemoryReservation" | "ShmSize" | "SizeBytes" => {
            "a whole number of bytes, such as 2147483648 for 2 GiB"
        }
        "NanoCpus" => "a whole number of billionths of a CPU, such as 1500000000 for 1.5",
        "CpuPeriod" | "CpuQuota" => "a whole number of microseconds",
        "Interval" | "Timeout" | "StartPeriod" => "a whole number of nanoseconds",
        "StopTimeout" => "a whole number of seconds",
        "PidsLimit" => "a whole number of processes, or -1 for no limit",
        _ => "of the type that the engine's create request has there, as `docker inspect` shows it",
    }
}

impl Profile {
    /// Refuses unknown fields, because ignoring a misspelt one would weaken every sandbox.
    pub fn parse(json: &[u8]) -> Result<Self, InvalidProfile> {
        let json = json.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(json);
        serde_json::from_slice::<serde::de::IgnoredAny>(json).map_err(|error| {
            InvalidProfile::Malformed { line: error.line(), column: error.column() }
        })?;
        let value = &mut serde_json::Deserializer::from_slice(json);
        let mut unknown = None;
        let mut note_unknown = |path: serde_ignored::Path<'_>| {
            unknown.get_or_insert_with(|| path.to_string().replace("?.", ""));
        };
        let body = serde_ignored::Deserializer::new(value, &mut note_unknown);
        let body = serde_path_to_error::deserialize(body)
            .map_err(|error| InvalidProfile::WrongValue(error.path().to_string()))?;
        unknown.map_or(Ok(Self(body)), |field| Err(InvalidProfile::UnknownField(field)))
    }

    /// Whether it mounts something at exactly this path.
    pub fn has_mount_at(&self, path: &str) -> bool {
        let Some(host) = &self.0.host_config else { return false };
        let binds = host.binds.iter().flatten().filter_map(|bind| bind.split(':').nth(1));
        let mounts = host.mounts.iter().flatten().filter_map(|mount| mount.target.as_deref());
        let tmpfs = host.tmpfs.iter().flat_map(HashMap::keys).map(String::as_str);
        binds.chain(mounts).chain(tmpfs).any(|point| Path::new(point) == Path::new(path))
    }

    /// Whether it limits the disk space of a container's root, which a volume would get around.
    pub fn limits_storage(&self) -> bool {
        self.0
            .host_config
            .iter()
            .flat_map(|host| &host.storage_opt)
            .any(|options| !options.is_empty())
    }

    /// Whether it chooses a user namespace, in which a base's owners could be wrong.
    pub fn chooses_user_namespace(&self) -> bool {
        self.0.host_config.iter().flat_map(|host| &host.userns_mode).any(|mode| !mode.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_field_in_a_profile_is_named() {
        let error = Profile::parse(br#"{"HostConfig": {"Memry": 1}}"#).err().unwrap();
        assert!(
            matches!(error, InvalidProfile::UnknownField(field) if field == "HostConfig.Memry")
        );
    }
}
