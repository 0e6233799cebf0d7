//! The archive endpoint: a container's files as the engine sees them.

use std::{io, pin::pin};

use bollard::query_parameters::{
    ContainerArchiveInfoOptions, DownloadFromContainerOptions, UploadToContainerOptions,
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::{Docker, EngineError, Reason, docker::NO_TIMEOUT, error::unless_missing};
use crate::blocking;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PathStat {
    pub is_directory: bool,
    /// Permission bits, with set-uid, set-gid and sticky.
    pub mode: u32,
    pub size: u64,
    pub mtime: String,
    pub link_target: Option<String>,
}

/// What an upload does where a directory and something else have one name.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    Refuse,
    /// Delete what is there, even a directory with all that it holds.
    Replace,
}

impl Docker {
    /// `None` if the path is missing, or the container: the engine does not say which.
    pub async fn stat(&self, id: &str, path: &str) -> Result<Option<PathStat>, EngineError> {
        let options = ContainerArchiveInfoOptions { path: path.to_owned() };
        let stat = unless_missing(
            self.client().await?.get_container_archive_info(id, Some(options)).await,
        )?;
        Ok(stat.map(|stat| {
            // The mode is Go's `FileMode`, which has bits of its own above the permissions.
            let go_bit =
                |bit: u32, unix: u32| if stat.file_mode & (1 << bit) == 0 { 0 } else { unix };
            PathStat {
                is_directory: go_bit(31, 1) == 1,
                mode: stat.file_mode & 0o777
                    | go_bit(23, 0o4000)
                    | go_bit(22, 0o2000)
                    | go_bit(20, 0o1000),
                size: stat.size.unsigned_abs(),
                mtime: stat.modification_time.unwrap_or_default(),
                link_target: Some(stat.link_target)
                    .filter(|target| !target.is_empty() && target != path),
            }
        }))
    }

    /// A tar of what is at `path`, cut off soon after `limit` bytes.
    pub async fn download(
        &self,
        id: &str,
        path: &str,
        limit: usize,
    ) -> Result<Vec<u8>, EngineError> {
        let options = DownloadFromContainerOptions { path: path.to_owned() };
        let mut chunks = pin!(self.client().await?.download_from_container(id, Some(options)));
        let mut archive = Vec::new();
        while archive.len() < limit
            && let Some(chunk) = chunks.try_next().await?
        {
            archive.extend_from_slice(&chunk);
        }
        Ok(archive)
    }

    /// Unpacks a tar in an existing directory. An error in the stream aborts the request, as does
    /// dropping the future; until then the engine holds the container's lock.
    pub async fn upload(
        &self,
        id: &str,
        directory: &str,
        on_conflict: OnConflict,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), EngineError> {
        let options = UploadToContainerOptions {
            path: directory.to_owned(),
            no_overwrite_dir_non_dir: Some((on_conflict == OnConflict::Refuse).to_string()),
            // The owner is in the stream.
            copy_uidgid: Some("false".to_owned()),
        };
        let (client, id) = (self.client().await?.with_timeout(NO_TIMEOUT), id.to_owned());
        let body = bollard::body_try_stream(archive);
        let request = async move { client.upload_to_container(&id, Some(options), body).await };
        let answer = closing_on_drop(request).await?;
        answer.map_err(|error| EngineError::read_with(error, Reason::of_upload))
    }
}

/// Runs a request on a runtime of its own, which ends with this future.
///
/// hyper drives a connection from a background task. When the request is dropped, that task first
/// flushes what it has buffered, so a stalled upload would stay open, and with it the container's
/// lock. Ending the runtime ends the task, and closes the socket.
pub(super) async fn closing_on_drop<T: Send + 'static>(
    request: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    blocking::run(move |dropped| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(dropped.run_until_cancelled(request));
        answer.ok_or(io::ErrorKind::Interrupted.into())
    })
    .await
}
