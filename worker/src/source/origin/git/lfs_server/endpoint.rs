//! Finds a repository's LFS server as git-lfs does: in `.lfsconfig`, by asking over ssh, or below
//! the repository.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;

use crate::{
    retry::{Retry, Retryable},
    source::{
        origin::{
            Fault, Fetch,
            git::{Pin, Remote, diagnostics, submodules::settings_in},
        },
        url::RemoteUrl,
    },
};

pub(super) type Headers = BTreeMap<String, String>;

/// An address, and the headers that it wants.
#[derive(Default, Deserialize)]
pub(super) struct Action {
    #[serde(default)]
    pub href: String,
    pub header: Option<Headers>,
}

pub(super) struct Endpoint {
    pub url: RemoteUrl,
    pub headers: Headers,
    /// The repository whose ssh server has named it.
    pub named_by: Option<RemoteUrl>,
}

impl Endpoint {
    pub async fn find(
        fetch: &Fetch<'_>,
        remote: &mut Remote<'_>,
        repository: &RemoteUrl,
        git_dir: &Path,
        pin: &Pin,
    ) -> Result<Self, Fault> {
        let settings = settings_in(git_dir, pin, ".lfsconfig").await?;
        let url = match settings.get("lfs.url").or(settings.get("remote.origin.lfsurl")) {
            Some(named) => {
                let named = String::from_utf8_lossy(named);
                let absolute = RemoteUrl::parse(&named).ok_or_else(unusable)?;
                let url =
                    if absolute.is_ssh() { Some(absolute) } else { repository.follow(&named) };
                url.ok_or_else(unusable)?
            }
            None if repository.is_ssh() => repository.clone(),
            None => repository.with_path(&usual_path(repository)),
        };
        if !url.is_ssh() {
            return Ok(Self { url, headers: Headers::new(), named_by: None });
        }
        let allowed = fetch.origins.allow(&url);
        allowed.map_err(|fault| fault.behind(format!("has its LFS files at {url}")))?;
        Self::ask_over_ssh(remote, url).await
    }

    /// What a server leaves unsaid is guessed.
    pub async fn ask_over_ssh(remote: &mut Remote<'_>, url: RemoteUrl) -> Result<Self, Fault> {
        let command = format!("git-lfs-authenticate {} download", as_word(&url.remote_path()));
        let action: Option<Action> = match remote.ssh(&url, &command).await {
            Ok(answer) => serde_json::from_str(&answer).ok(),
            Err(fault) if diagnostics::lacks_command(&fault) => None,
            Err(fault) if fault.retry() == Retry::Permanent => None,
            Err(fault) => return Err(fault),
        };
        let has_answered = action.is_some();
        let Action { mut href, header } = action.unwrap_or_default();
        if href.is_empty() {
            href = format!("https://{}{}", url.host(), usual_path(&url));
        }
        Ok(Self {
            url: RemoteUrl::parse(&href).filter(|server| !server.is_ssh()).ok_or_else(unusable)?,
            headers: header.unwrap_or_default(),
            named_by: has_answered.then_some(url),
        })
    }
}

fn usual_path(repository: &RemoteUrl) -> String {
    let path = repository.path().trim_end_matches('/');
    format!("{}.git/info/lfs", path.strip_suffix(".git").unwrap_or(path))
}

/// git-lfs never quotes the path, and servers that are no shell, such as gitolite, refuse quotes.
/// So it gets them only if a shell would read something into it.
fn as_word(path: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_~".contains(c);
    if !path.is_empty() && path.chars().all(is_plain) {
        path.to_owned()
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}

fn unusable() -> Fault {
    Fault::UnusableUrl.behind("names an LFS server".to_owned())
}
