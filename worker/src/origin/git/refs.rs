//! Which commit a ref names.

use longshore_messages::GitOrigin;
use serde::{Deserialize, Serialize};

use super::{Fault, Remote};

const HEAD: &str = "HEAD";

/// A resolved ref. A job keeps it, so that each of its attempts loads the same commit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub commit: String,
    /// The ref's full name, unless the job gave a commit.
    pub name: Option<String>,
}

impl Pin {
    /// The pin of a job that names its commit by its id.
    pub(in crate::origin) fn written_in(git: &GitOrigin) -> Option<Self> {
        git.reference.as_deref().and_then(Self::of_commit)
    }

    pub(super) fn of_commit(id: &str) -> Option<Self> {
        let is_id = matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| Self { commit: id.to_ascii_lowercase(), name: None })
    }
}

pub(super) async fn resolve(
    remote: &mut Remote<'_>,
    reference: Option<&str>,
) -> Result<Pin, Fault> {
    let reference = reference.unwrap_or(HEAD);
    // As in `git clone`, a branch wins over a tag of the same name.
    let names = match reference == HEAD || reference.starts_with("refs/") {
        true => vec![reference.to_owned()],
        false => vec![format!("refs/heads/{reference}"), format!("refs/tags/{reference}")],
    };
    // An annotated tag is listed a second time, with the commit that it points to.
    let patterns: Vec<_> =
        names.iter().flat_map(|name| [format!("{name}^{{}}"), name.clone()]).collect();
    let mut command = vec!["ls-remote", "--symref"];
    if names.iter().all(|name| name.starts_with("refs/heads/") || name.starts_with("refs/tags/")) {
        // With these the server leaves out the other refs, of which it may have very many.
        command.extend(["--heads", "--tags"]);
    }

    let (mut ids, mut branch) = (vec![None; patterns.len()], None);
    let note = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        let Some((value, name)) = line.split_once('\t') else { return Ok(()) };
        match (value.strip_prefix("ref: "), patterns.iter().position(|pattern| pattern == name)) {
            (Some(target), _) if name == HEAD => branch = Some(target.to_owned()),
            (None, Some(place)) => ids[place] = Pin::of_commit(value),
            _ => {}
        }
        Ok(())
    };
    remote.run(None, &command, &patterns, note).await?;
    let found = ids.into_iter().enumerate().find_map(|(place, pin)| Some((place, pin?)));
    let (place, pin) = found.ok_or_else(|| match reference {
        HEAD => Fault::NoCommits,
        name => Fault::NoSuchRef(name.to_owned()),
    })?;
    let name = if reference == HEAD { branch } else { names.get(place / 2).cloned() };
    // The name of `HEAD`'s branch is the server's word, and goes into the sandbox's `.git`.
    let is_plain = |name: &String| {
        name.starts_with("refs/") && !name.contains(|c: char| c.is_control() || " :*".contains(c))
    };
    Ok(Pin { name: name.filter(is_plain), ..pin })
}
