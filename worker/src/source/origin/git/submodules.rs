//! What a commit says about its submodules, in `.gitmodules`.

use std::{collections::BTreeMap, path::Path, sync::atomic::AtomicU64};

use super::{
    Fault, Location, Origins, Pin,
    local::{LocalRepository, without_dots},
    program::Program,
};
use crate::{
    blocking,
    source::{tree::Roots, url::RemoteUrl},
};

pub(super) const MAX_SUBMODULES: usize = 2000;
const MAX_SETTINGS_BYTES: usize = 1 << 20;
/// However short a setting is, it takes memory.
const SMALLEST_SETTING_BYTES: usize = 32;

/// A directory that stands for a commit of another repository.
pub(super) struct Gitlink {
    pub path: Vec<u8>,
    pub pin: Pin,
}

pub(super) struct Submodule {
    pub name: String,
    pub path: Vec<u8>,
    url: String,
    /// Whether `git clone --recurse-submodules` would check it out.
    pub is_wanted: bool,
}

impl Submodule {
    /// The grants are still to be checked. `upstream` is where a local parent was cloned from.
    pub fn location(
        &self,
        origins: &Origins,
        parent: &Location,
        upstream: Option<&str>,
    ) -> Result<Location, Fault> {
        // As in git, a relative URL is read from the parent's own origin if it has one.
        let base = upstream.map_or(Ok(parent.clone()), |url| named_by(parent, url));
        if self.url.starts_with("./") || self.url.starts_with("../") {
            return match base? {
                Location::Local(base) => Ok(Location::Local(without_dots(&base.join(&self.url)))),
                Location::Remote(base) => remote(base.below(&self.url)),
            };
        }
        Ok(match (named_by(parent, &self.url)?, base) {
            // Its authors use ssh. A worker that may not reaches the same server as for the parent.
            (Location::Remote(url), Ok(Location::Remote(base)))
                if url.is_ssh()
                    && !base.is_ssh()
                    && url.host() == base.host()
                    && origins.allow(&url).is_err() =>
            {
                Location::Remote(base.with_path(url.path()))
            }
            (named, _) => named,
        })
    }
}

/// A repository from elsewhere never gets to name a path on this host.
fn named_by(parent: &Location, url: &str) -> Result<Location, Fault> {
    let path = url.strip_prefix("file://").unwrap_or(url);
    match parent {
        Location::Local(parent) if path.starts_with(['/', '.']) => {
            Ok(Location::Local(without_dots(&parent.join(path))))
        }
        _ => remote(RemoteUrl::parse(url)),
    }
}

fn remote(url: Option<RemoteUrl>) -> Result<Location, Fault> {
    url.map(|url| Location::Remote(url.without_query())).ok_or(Fault::UnusableUrl)
}

/// The `origin` of a repository on this host.
pub(super) async fn upstream(roots: &Roots, parent: &Location) -> Result<Option<String>, Fault> {
    let (Location::Local(path), roots) = (parent.clone(), roots.clone()) else { return Ok(None) };
    blocking::run(move |_| LocalRepository::find(&roots, &path)?.setting("remote.origin.url")).await
}

/// What `.gitmodules` says about these gitlinks.
pub(super) async fn declared(
    git_dir: &Path,
    pin: &Pin,
    gitlinks: &[Gitlink],
) -> Result<Vec<Submodule>, Fault> {
    let settings = settings_in(git_dir, pin, ".gitmodules").await?;
    let submodules = settings.iter().filter_map(|(key, path)| {
        let name = key.strip_prefix("submodule.")?.strip_suffix(".path")?;
        gitlinks.iter().find(|gitlink| gitlink.path == *path)?;
        let setting = |key| settings.get(&format!("submodule.{name}.{key}"));
        Some(Submodule {
            name: name.to_owned(),
            path: path.clone(),
            url: String::from_utf8_lossy(setting("url")?).into_owned(),
            is_wanted: setting("update").is_none_or(|how| how != b"none"),
        })
    });
    Ok(submodules.collect())
}

/// The settings in a file of the commit that has the form of git's config. It may be missing.
pub(super) async fn settings_in(
    git_dir: &Path,
    pin: &Pin,
    file: &str,
) -> Result<BTreeMap<String, Vec<u8>>, Fault> {
    let (mut settings, mut bytes) = (BTreeMap::new(), 0);
    if !git_dir.with_file_name(file).symlink_metadata().is_ok_and(|found| found.is_file()) {
        return Ok(settings);
    }
    let unusable = || Fault::Failed(format!("its `{file}` is malformed or larger than 1 MiB"));
    let note = |record: &[u8]| {
        let mut halves = record.splitn(2, |&byte| byte == b'\n');
        let key = String::from_utf8_lossy(halves.next().unwrap_or_default()).into_owned();
        settings.insert(key, halves.next().unwrap_or_default().to_vec());
        bytes += record.len().max(SMALLEST_SETTING_BYTES);
        if bytes > MAX_SETTINGS_BYTES { Err(unusable()) } else { Ok(()) }
    };
    let blob = format!("{}:{file}", pin.commit);
    let git =
        Program::git(git_dir).args(["config", "--no-includes", "-z", "--list", "--blob", &blob]);
    git.records(0, &AtomicU64::default(), note).await.map_err(|fault| match fault {
        Fault::Git(_) => unusable(),
        other => other,
    })?;
    Ok(settings)
}
