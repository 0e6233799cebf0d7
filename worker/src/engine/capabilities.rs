//! What a container's capabilities let it do.

use bollard::models::HostConfig;

/// Whether its root may give files away, and write to and change other users' files.
pub(super) fn allow_root_all_files(host: &HostConfig) -> bool {
    let has_by_default = |capability: &&str| {
        let is_dropped = names(&host.cap_drop, capability) || names(&host.cap_drop, "ALL");
        !is_dropped || is_added(host, capability)
    };
    ["CHOWN", "DAC_OVERRIDE", "FOWNER"].iter().all(has_by_default)
}

pub(super) fn allow_mounts(host: &HostConfig) -> bool {
    is_added(host, "SYS_ADMIN")
}

fn is_added(host: &HostConfig, capability: &str) -> bool {
    host.privileged == Some(true)
        || names(&host.cap_add, capability)
        || (names(&host.cap_add, "ALL") && !names(&host.cap_drop, capability))
}

fn names(list: &Option<Vec<String>>, capability: &str) -> bool {
    let mut listed = list.iter().flatten();
    listed.any(|each| each.to_uppercase().trim_start_matches("CAP_") == capability)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_needs_all_three_file_capabilities_and_a_mount_one_more() {
        let cases: [(&[&str], &[&str], bool, bool); 7] = [
            (&[], &[], true, false),
            (&[], &["ALL"], false, false),
            (&[], &["cap_chown"], false, false),
            (&["CHOWN", "FOWNER", "sys_admin"], &["ALL"], false, true),
            (&["CHOWN", "CAP_FOWNER", "dac_override"], &["ALL"], true, false),
            (&["ALL"], &[], true, true),
            (&["ALL"], &["SYS_ADMIN"], true, false),
        ];
        for (added, dropped, files, mounts) in cases {
            let list = |names: &[&str]| Some(names.iter().map(|&name| name.to_owned()).collect());
            let host =
                HostConfig { cap_add: list(added), cap_drop: list(dropped), ..Default::default() };
            let found = (allow_root_all_files(&host), allow_mounts(&host));
            assert_eq!(found, (files, mounts), "{added:?} {dropped:?}");
        }
    }
}
