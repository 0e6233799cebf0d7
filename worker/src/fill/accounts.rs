//! From a user's and a group's name to their numbers, as the container's own files give them.

use std::{
    io::Read,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hashlink::LruCache;
use longshore_messages::Owner;

use super::access::Access;
use crate::{
    blocking,
    engine::{Container, Docker, MountKind, PathStat},
    fill::rootfs::Rootfs,
    sandbox::SandboxError,
};

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_CACHED: usize = 1024;

/// The third and fourth field of a line: a uid and gid, or a group's gid alone.
type Ids = (u32, Option<u32>);

/// How a container's `/etc/passwd` and `/etc/group` are read.
#[derive(Clone, Copy)]
pub enum Passwd<'a> {
    FromHost(&'a Arc<Rootfs>),
    ThroughEngine,
    /// The same, for a container that was just created and has had nothing written to it.
    OfNewContainer,
}

impl<'a> From<&'a Access> for Passwd<'a> {
    fn from(access: &'a Access) -> Self {
        access.as_ref().map_or(Self::ThroughEngine, Self::FromHost)
    }
}

pub struct Accounts {
    engine: Docker,
    /// Reading a file costs older engines as much as a small upload.
    answers: Mutex<LruCache<CacheKey, Ids>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    /// The id of the container that the answer holds for, or of the image if it holds for all.
    /// Root in a sandbox can edit the file and put back its size and mtime, so an answer is shared
    /// only if the file was certainly the image's own.
    scope: String,
    file: &'static str,
    stat: PathStat,
    name: String,
}

impl Accounts {
    pub fn new(engine: Docker) -> Self {
        Self { engine, answers: Mutex::new(LruCache::new(MAX_CACHED)) }
    }

    fn answers(&self) -> MutexGuard<'_, LruCache<CacheKey, Ids>> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Resolves `USER[:GROUP]` as `docker exec --user` does: a number needs no entry, and a user
    /// without one has the group 0.
    pub async fn look_up(
        &self,
        container: &Container,
        spec: &str,
        passwd: Passwd<'_>,
    ) -> Result<Owner, SandboxError> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let missing = |kind, name: &str, file| SandboxError::NoSuchAccount {
            kind,
            name: name.to_owned(),
            file,
        };
        let number = if user.is_empty() { Some(0) } else { user.parse().ok() };
        let (uid, own_gid) = match number {
            Some(uid) if uid == 0 || !group.is_empty() => (uid, None),
            _ => {
                let without_entry = number.or((user == "root").then_some(0)).map(|uid| (uid, None));
                let entry = self.entry(container, PASSWD, user, passwd).await?;
                entry.or(without_entry).ok_or_else(|| missing("user", user, PASSWD))?
            }
        };
        let gid = match group.parse() {
            Ok(gid) => gid,
            Err(_) if group.is_empty() => own_gid.unwrap_or(0),
            Err(_) => {
                let entry = self.entry(container, GROUP, group, passwd).await?;
                let gid = entry.map(|(gid, _)| gid).or((group == "root").then_some(0));
                gid.ok_or_else(|| missing("group", group, GROUP))?
            }
        };
        Ok(Owner { uid, gid })
    }

    async fn entry(
        &self,
        container: &Container,
        file: &'static str,
        name: &str,
        passwd: Passwd<'_>,
    ) -> Result<Option<Ids>, SandboxError> {
        let Passwd::FromHost(rootfs) = passwd else {
            let is_fresh = matches!(passwd, Passwd::OfNewContainer);
            return self.entry_through_engine(container, file, name, is_fresh).await;
        };
        let rootfs = Arc::clone(rootfs);
        match blocking::run(move |_| rootfs.read(file, MAX_FILE_BYTES as u64 + 1)).await {
            // A security module may refuse this process what it allows the engine.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                self.entry_through_engine(container, file, name, false).await
            }
            Err(error) => Err(SandboxError::AccountFileUnreadable(file, error)),
            Ok(Some(content)) if content.len() > MAX_FILE_BYTES => {
                Err(SandboxError::AccountFileTooLarge(file))
            }
            Ok(content) => Ok(find(&String::from_utf8_lossy(&content.unwrap_or_default()), name)),
        }
    }

    async fn entry_through_engine(
        &self,
        container: &Container,
        file: &'static str,
        name: &str,
        is_fresh: bool,
    ) -> Result<Option<Ids>, SandboxError> {
        let mut path = file.to_owned();
        let mut stat = self.engine.stat(&container.id, file).await?;
        if let Some(target) = stat.as_ref().and_then(|stat| stat.link_target.as_ref()) {
            path = if target.starts_with('/') { target.clone() } else { format!("/etc/{target}") };
            stat = self.engine.stat(&container.id, &path).await?;
        }
        let Some(stat) = stat.filter(|stat| !stat.is_directory) else { return Ok(None) };
        if stat.size > MAX_FILE_BYTES as u64 {
            return Err(SandboxError::AccountFileTooLarge(file));
        }
        let key = |scope: &str| CacheKey {
            scope: scope.to_owned(),
            file,
            stat: stat.clone(),
            name: name.to_owned(),
        };
        let cached = |scope: &str| self.answers().get(&key(scope)).copied();
        if let Some(ids) = cached(&container.id).or_else(|| cached(&container.image_id)) {
            return Ok(Some(ids));
        }

        let archive = self.engine.download(&container.id, &path, 2 * MAX_FILE_BYTES).await?;
        let content =
            only_file(&archive, stat.size).ok_or(SandboxError::AccountFileChanged(file))?;
        let Some(ids) = find(&String::from_utf8_lossy(&content), name) else { return Ok(None) };
        // This is checked after the download, so that a change during it shows.
        let is_images_own = path == file
            && container.mounts.iter().all(|mount| mount.kind == MountKind::Tmpfs)
            && (is_fresh || container.has_unchanged_etc_file(file.trim_start_matches("/etc/")));
        let scope = if is_images_own { &container.image_id } else { &container.id };
        self.answers().insert(key(scope), ids);
        Ok(Some(ids))
    }
}

/// The content of the archive's first entry, if it has the expected size.
fn only_file(archive: &[u8], size: u64) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    tar::Archive::new(archive).entries().ok()?.next()?.ok()?.read_to_end(&mut content).ok()?;
    (content.len() as u64 == size).then_some(content)
}

/// The first line with this name, or, if `name` is a number, with this id.
fn find(content: &str, name: &str) -> Option<Ids> {
    let number: Option<u32> = name.parse().ok();
    content.lines().find_map(|line| {
        let mut fields = line.trim().split(':');
        let (found_name, id) = (fields.next()?, fields.nth(1)?.parse().ok()?);
        let matches = number.map_or(found_name == name, |number| number == id);
        matches.then(|| (id, fields.next().and_then(|gid| gid.parse().ok())))
    })
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn the_first_matching_line_wins_and_broken_ones_are_passed_over() {
        let passwd =
            "junk\nagent:x:none:1\nagent:x:1000:1001::/:/bin/sh\r\nagent:x:7:7\nstaff:x:50:";
        assert_eq!(find(passwd, "agent"), Some((1000, Some(1001))));
        assert_eq!(find(passwd, "7"), Some((7, Some(7))));
        assert_eq!(find(passwd, "staff"), Some((50, None)));
        assert_eq!(find(passwd, "age"), None);
    }
}
