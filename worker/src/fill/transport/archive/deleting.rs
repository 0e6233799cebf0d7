//! The engine has no call that deletes. But it clears the way for each entry that it unpacks.

use std::path::Path;

use futures_util::stream;

use crate::{
    engine::{EngineError, OnConflict, Reason},
    fill::transport::{Transfer, TransportError, entries::Kind, tar},
};

/// An archive of one empty directory is shorter than this, whatever its name.
const EMPTY_DIRECTORY_BYTES: usize = 16 << 10;

/// A file that is unpacked over a directory deletes it, and a directory can then take its place.
pub(in crate::fill::transport) async fn empty_dest(
    transfer: &Transfer<'_>,
) -> Result<(), TransportError> {
    let placement = transfer.facts.dest.place_inside(false);
    let archive = tar::file_then_directory(&placement.dest, transfer.facts.owner);
    let (engine, id) = (transfer.engine, transfer.container_id);
    let body = stream::iter([Ok(archive)]);
    match engine.upload(id, &placement.directory, OnConflict::Replace, body).await {
        Err(EngineError::Refused(refusal)) if matches!(refusal.reason, Reason::Write(..)) => {
            let path = transfer.facts.dest.path.clone();
            Err(TransportError::NotEmptied { by: "the engine", path, said: refusal.message })
        }
        result => Ok(result?),
    }
}

/// A hard link to itself makes the engine delete the entry, and then fail to make the link.
pub(in crate::fill::transport) async fn delete(
    transfer: &Transfer<'_>,
    paths: &[String],
    kind: Kind,
) -> Result<(), TransportError> {
    let (engine, id) = (transfer.engine, transfer.container_id);
    for path in paths {
        transfer.progress.beat();
        let Some((directory, name)) = path.rsplit_once('/') else { continue };
        if !is_there(transfer, path, kind).await? {
            continue;
        }
        let body =
            stream::iter([Ok(tar::link_to_itself(&format!("./{name}"), transfer.facts.owner))]);
        let said = match engine.upload(id, directory, OnConflict::Replace, body).await {
            Err(EngineError::Refused(refusal)) => refusal.message,
            other => other.map(|()| "the engine left it there".to_owned())?,
        };
        if engine.stat(id, path).await?.is_some() {
            return Err(TransportError::NotDeleted(path.into(), said));
        }
    }
    Ok(())
}

/// Whether it is of that kind, is empty if it is a directory, and has no symlink on its way from `dest`.
async fn is_there(transfer: &Transfer<'_>, path: &str, kind: Kind) -> Result<bool, EngineError> {
    let (engine, id) = (transfer.engine, transfer.container_id);
    let found = engine.stat(id, path).await?;
    if found.is_none_or(|found| found.is_directory != (kind == Kind::Directory)) {
        return Ok(false);
    }
    for above in
        Path::new(path).ancestors().skip(1).take_while(|it| *it != transfer.facts.dest.path)
    {
        if !engine.stat(id, &above.to_string_lossy()).await?.is_some_and(|it| it.is_directory) {
            return Ok(false);
        }
    }
    if kind == Kind::Other {
        return Ok(true);
    }
    let archive = engine.download(id, path, EMPTY_DIRECTORY_BYTES).await?;
    let entries = ::tar::Archive::new(archive.as_slice()).entries().map(|all| all.take(2).count());
    Ok(entries.is_ok_and(|count| count == 1))
}
