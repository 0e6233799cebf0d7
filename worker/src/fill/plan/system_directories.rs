//! The directories that an import never gives to its owner, who could then replace the system's
//! files in them.

use std::path::Path;

/// These and everything below them belong to the system.
const TREES: [&str; 18] = [
    "/bin",
    "/boot",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib32",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/sbin",
    "/usr/local/bin",
    "/usr/local/etc",
    "/usr/local/lib",
    "/usr/local/sbin",
];

/// These belong to the system, but a directory in them may be an application's.
const PARENTS: [&str; 24] = [
    "/dev",
    "/dev/shm",
    "/home",
    "/opt",
    "/root",
    "/run",
    "/run/lock",
    "/tmp",
    "/usr",
    "/usr/include",
    "/usr/local",
    "/usr/local/include",
    "/usr/local/libexec",
    "/usr/local/share",
    "/usr/local/src",
    "/usr/share",
    "/usr/src",
    "/var",
    "/var/cache",
    "/var/lib",
    "/var/log",
    "/var/run",
    "/var/spool",
    "/var/tmp",
];

/// The parent of a system directory is one too, or is `/`.
pub(super) fn contains(path: &Path) -> bool {
    TREES.iter().any(|tree| path.starts_with(tree))
        || PARENTS.iter().any(|each| path == Path::new(each))
}

/// Whether a directory is made for root if it is missing. The temporary directories are not, since
/// the container's user could then not use them.
pub fn is_made_for_root(path: &Path) -> bool {
    TREES.iter().chain(&PARENTS).any(|each| path == Path::new(each)) && !path.ends_with("tmp")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn applications_keep_their_usual_places() {
        for path in ["/etc", "/etc/sudoers.d", "/tmp", "/usr/local/bin", "/usr/src"] {
            assert!(contains(Path::new(path)), "{path}");
        }
        for path in ["/workspace", "/usr/src/app", "/var/www", "/home/agent", "/etcetera", "/srv"] {
            assert!(!contains(Path::new(path)), "{path}");
        }
    }

    #[test]
    fn a_walk_can_stop_at_the_first_directory_that_is_not_the_systems() {
        for path in TREES.iter().chain(&PARENTS) {
            let parent = Path::new(path).parent().unwrap();
            assert!(parent == Path::new("/") || contains(parent), "{path}");
        }
    }
}
