//! Which commit a ref names.

use longshore_messages::GitOrigin;
use serde::{Deserialize, Serialize};

use super::{
    Fault, Options, Remote,
    listing::{self, HEAD, Ref, TAGS},
};

/// A resolved ref. A job keeps it, so that each of its attempts loads the same commit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub commit: String,
    /// The ref's full name, unless the job gave a commit.
    pub name: Option<String>,
    /// Whether the repository's `HEAD` names that ref.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_default_branch: bool,
    /// A hash of all the repository's tags, if they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tags: Option<String>,
}

impl Pin {
    /// The pin of a job that names its commit by its id, and so spares the server a request.
    /// A repository on this host is asked for its tags all the same.
    pub(in crate::source::origin) fn written_in(git: &GitOrigin) -> Option<Self> {
        git.reference.as_deref().filter(|_| !git.url.starts_with('/')).and_then(Self::of_commit)
    }

    pub(super) fn of_commit(id: &str) -> Option<Self> {
        let is_id = matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| Self { commit: id.to_ascii_lowercase(), ..Self::default() })
    }

    /// The short name of its ref, if that is a branch.
    pub(super) fn branch(&self) -> Option<&str> {
        self.name.as_deref()?.strip_prefix("refs/heads/")
    }
}

pub(super) async fn resolve(remote: &mut Remote<'_>, git: &GitOrigin) -> Result<Pin, Fault> {
    let reference = git.reference.as_deref().unwrap_or(HEAD);
    // As in `git clone`, a branch wins over a tag of the same name.
    let mut names = match reference == HEAD || reference.starts_with("refs/") {
        true => vec![reference.to_owned()],
        false => vec![format!("refs/heads/{reference}"), format!("{TAGS}{reference}")],
    };
    names.retain(|name| listing::is_ref_name(name.as_bytes()));
    let wants_tags = Options::of(git).has_git_dir;
    let mut prefixes: Vec<_> = names.iter().map(String::as_str).collect();
    prefixes.extend(wants_tags.then_some(TAGS));

    let mut commits = vec![None; names.len()];
    let note = |listed: &Ref| {
        if let Some(place) = names.iter().position(|name| name.as_bytes() == listed.name) {
            commits[place] = Some(listed.peeled.clone());
        }
        Ok(())
    };
    let listing = listing::list(remote, &prefixes, note).await?;
    let tags = wants_tags.then_some(listing.tags);
    if let Some(pin) = Pin::of_commit(reference) {
        return Ok(Pin { tags, ..pin });
    }
    let found = names.into_iter().zip(commits).find_map(|(name, commit)| Some((name, commit?)));
    let (name, commit) = found.ok_or_else(|| match reference {
        HEAD => Fault::NoCommits,
        name => Fault::NoSuchRef(name.to_owned()),
    })?;
    let name = if reference == HEAD { listing.default_branch.clone() } else { Some(name) };
    let is_default_branch = name.is_some() && name == listing.default_branch;
    Ok(Pin { commit, name, is_default_branch, tags })
}
