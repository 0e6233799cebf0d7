//! Downloads from an LFS server, by its batch API. The git-lfs program would follow any address
//! that the server names, past the grant.

mod endpoint;

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use self::endpoint::{Action, Endpoint};
use super::{Fault, Fetch, Location, Pin, Remote, Store, lfs::Pointer};
use crate::source::{
    origin::http::{self, Download, Request},
    url::RemoteUrl,
};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
/// This is the most that common servers take in one request.
const BATCH_SIZE: usize = 100;
const MAX_ANSWER_BYTES: usize = 4 << 20;
const PARALLEL_DOWNLOADS: usize = 4;
/// Links expire, so new ones are asked for, until this many sets in a row have brought nothing.
const MAX_FRUITLESS_ROUNDS: u32 = 3;

#[derive(Deserialize)]
struct Answer {
    objects: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    oid: String,
    actions: Option<BTreeMap<String, Action>>,
    error: Option<ObjectError>,
}

#[derive(Deserialize)]
struct ObjectError {
    code: u16,
    message: Option<String>,
}

/// A file that is still to come.
struct Wanted<'a> {
    pointer: &'a Pointer,
    download: Download,
    /// Why its last link did not work.
    refusal: Option<Fault>,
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
    let mut endpoint = Endpoint::find(fetch, &mut remote, repository, git_dir, pin).await?;
    let scratch = fetch.origins.cache.scratch()?;
    for batch in pointers.chunks(BATCH_SIZE) {
        let mut wanted = Vec::new();
        for &pointer in batch {
            let file = scratch.path().join(&pointer.sha256);
            let download =
                Download::new(&fetch.origins.cache, file, pointer.size, Some(&pointer.sha256));
            wanted.push(Wanted { pointer, download, refusal: None });
        }
        let mut fruitless = 0;
        while !wanted.is_empty() {
            let before = standing(&wanted);
            let answer = ask_with_login(fetch, &mut remote, &mut endpoint, &wanted).await?;
            wanted = save_all(fetch, &endpoint, &answer, wanted, store).await?;
            fruitless = if standing(&wanted) == before { fruitless + 1 } else { 0 };
            if fruitless >= MAX_FRUITLESS_ROUNDS
                && let Some(refusal) = wanted.iter_mut().find_map(|file| file.refusal.take())
            {
                return Err(refusal);
            }
        }
    }
    Ok(())
}

/// This changes whenever a download gets further.
fn standing(wanted: &[Wanted<'_>]) -> (usize, u64) {
    (wanted.len(), wanted.iter().map(|file| file.download.furthest()).sum())
}

/// If the server refuses, this gets a new login and asks once more. One from ssh expires too.
async fn ask_with_login(
    fetch: &Fetch<'_>,
    remote: &mut Remote<'_>,
    endpoint: &mut Endpoint,
    wanted: &[Wanted<'_>],
) -> Result<Answer, Fault> {
    let answer = ask(fetch, endpoint, wanted).await;
    if !answer.as_ref().is_err_and(|fault| matches!(fault.cause(), Fault::LoginRefused(_))) {
        return answer;
    }
    if let Some(repository) = endpoint.named_by.clone().filter(|_| !endpoint.headers.is_empty()) {
        *endpoint = Endpoint::ask_over_ssh(remote, repository).await?;
    } else if let Some((user, password)) = remote.callers_login(&endpoint.url).await {
        endpoint.url = endpoint.url.with_login(&user, &password);
    } else {
        return answer;
    }
    ask(fetch, endpoint, wanted).await
}

async fn ask(
    fetch: &Fetch<'_>,
    endpoint: &Endpoint,
    wanted: &[Wanted<'_>],
) -> Result<Answer, Fault> {
    let behind = |fault: Fault| fault.behind(format!("has its LFS files at {}", endpoint.url));
    let url = batch_url(endpoint).map_err(behind)?;
    let object = |file: &Wanted<'_>| json!({"oid": file.pointer.sha256, "size": file.pointer.size});
    let objects: Vec<_> = wanted.iter().map(object).collect();
    let body = json!({"operation": "download", "transfers": ["basic"], "objects": objects});
    let request = Request::post(&url, MEDIA_TYPE, body.to_string().into_bytes())
        .for_lfs(endpoint.named_by.as_ref().unwrap_or(&url), &endpoint.headers);
    let answer = request.read(fetch, MAX_ANSWER_BYTES).await.map_err(behind)?;
    serde_json::from_slice(&answer)
        .map_err(|_| behind(Fault::Failed("its answer is not that of an LFS server".to_owned())))
}

fn batch_url(endpoint: &Endpoint) -> Result<RemoteUrl, Fault> {
    endpoint.url.below("objects/batch").ok_or(Fault::UnusableUrl)
}

/// Gives the files that need new links. Once a link is refused, those not yet begun are left too.
async fn save_all<'a>(
    fetch: &Fetch<'_>,
    endpoint: &Endpoint,
    answer: &Answer,
    wanted: Vec<Wanted<'a>>,
    store: &Store,
) -> Result<Vec<Wanted<'a>>, Fault> {
    let has_expired = &AtomicBool::new(false);
    let mut saving = Vec::new();
    for mut file in wanted {
        saving.push(async move {
            if has_expired.load(Relaxed) {
                return Ok::<_, Fault>(Some(file));
            }
            file.save(fetch, endpoint, answer, store).await?;
            has_expired.fetch_or(file.refusal.is_some(), Relaxed);
            Ok(file.refusal.is_some().then_some(file))
        });
    }
    let left = stream::iter(saving).buffer_unordered(PARALLEL_DOWNLOADS);
    Ok(left.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

impl Wanted<'_> {
    /// A fault that a new link may mend is noted, and not returned.
    async fn save(
        &mut self,
        fetch: &Fetch<'_>,
        endpoint: &Endpoint,
        answer: &Answer,
        store: &Store,
    ) -> Result<(), Fault> {
        let (pointer, server) = (self.pointer, batch_url(endpoint)?);
        let action = answer.action_for(pointer).map_err(|fault| fault.behind(pointer.link()))?;
        let url = server.follow(&action.href).filter(|url| !url.is_ssh());
        let url = url.ok_or_else(|| Fault::UnusableUrl.behind(pointer.link()))?;
        let inherited = endpoint.headers.iter().filter(|_| url.is_on_server_of(&server));
        let headers = Vec::from_iter(inherited.chain(action.header.iter().flatten()));
        let request = Request::get(&url).for_lfs(&server, headers);

        self.refusal = None;
        let Err(fault) = self.download.save(fetch, &request).await else {
            return Ok(fs::rename(self.download.path(), store.lfs_object(&pointer.sha256))?);
        };
        let link = format!("{} at {url}", pointer.link());
        match fault.cause() {
            Fault::TooLarge(_) => {
                Err(Fault::Failed("it is larger than its pointer says".to_owned()).behind(link))
            }
            // Stores answer an expired link with 400, 401, 403, 404 or 410.
            Fault::LoginRefused(_) | Fault::NotFound(_) | Fault::Failed(_) => {
                self.refusal = Some(fault.behind(link));
                Ok(())
            }
            _ => Err(fault.behind(link)),
        }
    }
}

impl Answer {
    fn action_for(&self, pointer: &Pointer) -> Result<&Action, Fault> {
        let object = self.objects.iter().find(|object| object.oid == pointer.sha256);
        let action = object.and_then(|object| object.actions.as_ref()?.get("download"));
        action.ok_or_else(|| match object.and_then(|object| object.error.as_ref()) {
            Some(error) => http::fault_of_answer(error.code, error.message.as_deref(), None),
            None => Fault::NotFound("the LFS server gives no link to it".to_owned()),
        })
    }
}
