//! Downloads from an LFS server, by its batch API. The git-lfs program would follow any address
//! that the server names, past the grant.

use std::{collections::BTreeMap, fs, path::Path};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use super::{Fault, Fetch, Location, Pin, Remote, Store, lfs::Pointer, submodules::settings_in};
use crate::{
    origin::{
        credentials,
        http::{self, Request},
        spool::check_sha256,
    },
    remote_url::RemoteUrl,
    retry::{Retry, Retryable},
};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
/// This is the most that common servers take in one request.
const BATCH_SIZE: usize = 100;
const MAX_ANSWER_BYTES: usize = 4 << 20;
const PARALLEL_DOWNLOADS: usize = 4;

type Headers = BTreeMap<String, String>;

/// An address, and the headers that it wants.
#[derive(Deserialize)]
struct Action {
    href: String,
    header: Option<Headers>,
}

#[derive(Deserialize)]
struct Answer {
    objects: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    oid: String,
    actions: Option<BTreeMap<String, Action>>,
    error: Option<Refusal>,
}

#[derive(Deserialize)]
struct Refusal {
    code: u16,
}

/// Puts the content of these pointers into the store.
pub(super) async fn download(
    fetch: &Fetch<'_>,
    repository: &RemoteUrl,
    git_dir: &Path,
    pin: &Pin,
    store: &Store,
    pointers: &[&Pointer],
) -> Result<(), Fault> {
    let mut remote = Remote::open(fetch, &Location::Remote(repository.clone())).await?;
    let (server, mut headers) = find_server(fetch, &mut remote, repository, git_dir, pin).await?;
    let behind = |fault: Fault| fault.behind(format!("has its LFS files at {server}"));
    let batch_url = server.below("objects/batch").ok_or(Fault::UnusableUrl).map_err(behind)?;
    let scratch = fetch.origins.cache.scratch()?;
    for batch in pointers.chunks(BATCH_SIZE) {
        let mut answer = ask(fetch, &batch_url, &headers, batch).await;
        if answer.as_ref().is_err_and(|fault| matches!(fault.cause(), Fault::LoginRefused(_)))
            && let Some((user, password)) = remote.callers_login(&server).await
        {
            headers.insert("Authorization".to_owned(), credentials::basic(&user, &password));
            answer = ask(fetch, &batch_url, &headers, batch).await;
        }
        let (answer, server) = (answer.map_err(behind)?, (&batch_url, &headers));
        let mut downloads = Vec::new();
        for pointer in batch {
            let object = answer.objects.iter().find(|object| object.oid == pointer.sha256);
            downloads.push(save(fetch, server, object, pointer, scratch.path(), store));
        }
        stream::iter(downloads).buffer_unordered(PARALLEL_DOWNLOADS).try_collect::<()>().await?;
    }
    Ok(())
}

/// Finds the server as git-lfs does: in `.lfsconfig`, by asking over ssh, or below the repository.
async fn find_server(
    fetch: &Fetch<'_>,
    remote: &mut Remote<'_>,
    repository: &RemoteUrl,
    git_dir: &Path,
    pin: &Pin,
) -> Result<(RemoteUrl, Headers), Fault> {
    let unusable = || Fault::UnusableUrl.behind("names an LFS server".to_owned());
    let mut url = repository.clone();
    let settings = settings_in(git_dir, pin, ".lfsconfig").await?;
    if let Some(named) = settings.get("lfs.url").or(settings.get("remote.origin.lfsurl")) {
        let named = String::from_utf8_lossy(named);
        let absolute = RemoteUrl::parse(&named).ok_or_else(unusable)?;
        url = if absolute.is_ssh() { absolute } else { url.follow(&named).ok_or_else(unusable)? };
        if !url.is_ssh() {
            return Ok((url, Headers::new()));
        }
    }
    let path = url.path().trim_end_matches('/');
    let below = format!("{}.git/info/lfs", path.strip_suffix(".git").unwrap_or(path));
    if !url.is_ssh() {
        return Ok((url.with_path(&below), Headers::new()));
    }
    fetch
        .origins
        .allow(&url)
        .map_err(|fault| fault.behind(format!("has its LFS files at {url}")))?;
    let command =
        format!("git-lfs-authenticate '{}' download", url.remote_path().replace('\'', r"'\''"));
    let action = match remote.ssh(&url, &command).await {
        Ok(answer) => serde_json::from_str(&answer).ok(),
        Err(fault) if fault.retry() != Retry::Permanent => return Err(fault),
        Err(_) => None,
    };
    let Action { href, header } = action
        .unwrap_or_else(|| Action { href: format!("https://{}{below}", url.host()), header: None });
    let server = RemoteUrl::parse(&href).filter(|server| !server.is_ssh()).ok_or_else(unusable)?;
    Ok((server, header.unwrap_or_default()))
}

async fn ask(
    fetch: &Fetch<'_>,
    url: &RemoteUrl,
    headers: &Headers,
    pointers: &[&Pointer],
) -> Result<Answer, Fault> {
    let objects: Vec<_> =
        pointers.iter().map(|each| json!({"oid": each.sha256, "size": each.size})).collect();
    let body = json!({"operation": "download", "transfers": ["basic"], "objects": objects});
    let request = Request::post(url, body.to_string().into_bytes())
        .headers([("Accept", MEDIA_TYPE), ("Content-Type", MEDIA_TYPE)])
        .headers(headers);
    serde_json::from_slice(&request.read(fetch, MAX_ANSWER_BYTES).await?)
        .map_err(|_| Fault::Failed("its answer is not that of an LFS server".to_owned()))
}

async fn save(
    fetch: &Fetch<'_>,
    (server, server_headers): (&RemoteUrl, &Headers),
    object: Option<&Object>,
    pointer: &Pointer,
    scratch: &Path,
    store: &Store,
) -> Result<(), Fault> {
    let Some(action) = object.and_then(|object| object.actions.as_ref()?.get("download")) else {
        let code = object.and_then(|object| object.error.as_ref()).map_or(404, |error| error.code);
        let reason = format!("the LFS server answered {code}");
        return Err(http::fault_of_status(code, reason, None).behind(pointer.link()));
    };
    let url = server.follow(&action.href).filter(|url| !url.is_ssh());
    let url = url.ok_or_else(|| Fault::UnusableUrl.behind(pointer.link()))?;
    let login =
        server_headers.iter().filter(|_| url.is_on_server_of(server) && action.header.is_none());
    let request = Request::get(&url)
        .headers(Vec::from_iter(login))
        .headers(action.header.clone().unwrap_or_default());
    let file = scratch.join(&pointer.sha256);
    let saved = request.save(fetch, &file, pointer.size).await.map_err(|fault| match fault {
        Fault::TooLarge(_) => Fault::Failed("it is larger than its pointer says".to_owned()),
        other => other,
    });
    let checked = saved.and_then(|saved| check_sha256(Some(&pointer.sha256), &saved.sha256));
    checked.map_err(|fault| fault.behind(format!("{} at {url}", pointer.link())))?;
    Ok(fs::rename(file, store.lfs_object(&pointer.sha256))?)
}
