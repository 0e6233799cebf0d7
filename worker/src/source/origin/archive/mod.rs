//! The origin `archive`. An archive is read and checked here, and unpacked into the cache. From
//! there it travels like any tree, so none of its bytes reach the engine as they came.
//!
//! | Odd case | Result |
//! |---|---|
//! | An absolute name | It starts at `dest`. |
//! | A tar with no end blocks | It loads only if it is packed as one stream, which shows that it is whole. |
//! | Several tars joined together | It is refused. |
//! | A zip after a script, or bytes after a gzip or bzip2 stream | The other bytes are ignored. |
//! | Two entries with one name | The later wins, but cannot replace a directory that has content. |
//! | A zip entry with no Unix mode | It gets 644 or 755. With no `/`, a `\` separates. Bytes that are not UTF-8 are code page 437. |
//! | A zip entry's time with no zone | It is UTC. |
//! | A mode that keeps the owner out | A directory is opened up, and so is a file unless the worker is root. |
//! | A leading `./` | `strip_components` counts it. Files that lose their whole name count as skipped. |

mod decompress;
mod error;
mod header;
mod pax;
mod sparse;
mod tar;
#[cfg(test)]
mod tests;
mod unpacker;
mod zip;

use std::{
    fs::File,
    io::{self, BufReader, Cursor, Read, Seek},
    path::Path,
};

use longshore_messages::{ArchiveOrigin, Source};
use tokio_util::sync::CancellationToken;

pub use self::error::ArchiveError;
use self::{
    decompress::{Compression, Decompressed},
    error::unreadable,
    tar::Ending,
    unpacker::Unpacker,
    zip::Zip,
};
pub use self::{tar::each_entry as each_tar_entry, unpacker::MemberKind};
use super::{
    Fault, Fetch, Opened, Origins,
    content::{Content, Form, Wanted},
    label, path,
};
use crate::source::{
    cache::{Findings, InUse, Key},
    tree::{Limits, Rules, Tree},
};

/// As the `path` of an archive or a file, this is the standard input of `longshore import`.
pub const STDIN: &str = "/dev/stdin";

/// Raise this when some archive gives another tree than before, so that no older tree is served.
pub(super) const RULES: u32 = 2;

const BUFFER_BYTES: usize = 128 << 10;

pub(super) async fn open(
    fetch: &Fetch<'_>,
    source: &Source,
    archive: &ArchiveOrigin,
) -> Result<Opened, Fault> {
    let (origins, wanted) = (fetch.origins, wanted(archive));
    let content = match (&archive.url, &archive.path) {
        (Some(url), _) => wanted.download(fetch, &origins.allowed_url(url)?).await?,
        (_, Some(path)) => match path::open_stream(fetch, path).await? {
            Some(stream) => wanted.read(fetch, stream).await?,
            None => {
                let roots = origins.grants.roots.clone();
                let open = move |path: &Path| {
                    path::open_file(&roots, path)?.ok_or(ArchiveError::NotFile.into())
                };
                wanted.unpack_local(fetch, path, open).await?
            }
        },
        _ => wanted.read(fetch, Cursor::new(archive.inline_bytes().unwrap_or_default())).await?,
    };
    opened(source, wanted, content)
}

/// For an archive whose bytes have come from its producer.
pub(super) async fn open_bytes(
    fetch: &Fetch<'_>,
    source: &Source,
    archive: &ArchiveOrigin,
    bytes: impl Read + Send + 'static,
) -> Result<Opened, Fault> {
    opened(source, wanted(archive), wanted(archive).read(fetch, bytes).await?)
}

fn opened(source: &Source, wanted: Wanted<'_>, content: Content) -> Result<Opened, Fault> {
    let tree = Tree::fetched(label(source), &content.path(), Rules::of(source))?;
    let mut opened = content.opened_as(tree);
    opened.identity = opened.sha256.as_ref().map(|sha256| Key::of(&[sha256, &wanted.form.name()]));
    Ok(opened)
}

pub(super) fn is_being_fetched(origins: &Origins, archive: &ArchiveOrigin) -> bool {
    let (url, path, wanted) = (archive.url.as_ref(), archive.path.as_ref(), wanted(archive));
    url.is_some_and(|url| wanted.is_being_downloaded(origins, url))
        || path.is_some_and(|path| wanted.is_being_unpacked(origins, path))
}

fn wanted(archive: &ArchiveOrigin) -> Wanted<'_> {
    let form = Form::Unpacked { strip_components: archive.strip_components.unwrap_or(0) };
    Wanted { form, sha256: archive.sha256.as_deref() }
}

/// Makes the content of `scratch`. The format is told by the content alone.
pub(super) fn unpack(
    mut file: &File,
    scratch: &InUse,
    label: &str,
    strip_components: u32,
    limits: Limits,
    stop: &CancellationToken,
) -> Result<Findings, Fault> {
    let mut unpacker = Unpacker::new(scratch, label, strip_components, limits, stop)?;
    file.rewind().map_err(unreadable)?;
    let (start, stream) = peek(BufReader::with_capacity(BUFFER_BYTES, file))?;
    // A tar is asked first, since it begins with a name, and a name can look like anything.
    if header::is_valid(&start) {
        read_plain_tar(stream, &mut unpacker)?;
    } else if let Some(compression) = Compression::of(&start) {
        read_packed_tar(
            Decompressed::new(compression, stream).map_err(unreadable)?,
            &mut unpacker,
        )?;
    } else if let Some(zip) = Zip::find(file, &start)? {
        zip.read(&mut unpacker)?;
    } else if tar::begins_with(&start) {
        read_plain_tar(stream, &mut unpacker)?;
    } else {
        return Err(ArchiveError::unrecognised(&start).into());
    }
    unpacker.finish()
}

/// Only its end blocks show that a plain tar was not cut between two entries.
fn read_plain_tar(stream: impl Read, unpacker: &mut Unpacker<'_>) -> Result<(), Fault> {
    match tar::read(stream, unpacker)? {
        Ending::Marked => Ok(()),
        Ending::Unmarked => Err(ArchiveError::Cut.into()),
    }
}

fn read_packed_tar(
    mut plain: Decompressed<impl io::BufRead>,
    unpacker: &mut Unpacker<'_>,
) -> Result<(), Fault> {
    let (start, stream) = peek(BufReader::with_capacity(BUFFER_BYTES, &mut plain))?;
    if !tar::begins_with(&start) {
        return Err(ArchiveError::NoTarInside.into());
    }
    match tar::read(stream, unpacker)? {
        Ending::Unmarked if !plain.is_known_to_be_whole() => Err(ArchiveError::Cut.into()),
        _ => Ok(()),
    }
}

/// The first block of a stream, and the whole stream again.
fn peek(mut stream: impl io::BufRead) -> Result<(Vec<u8>, impl io::BufRead), Fault> {
    let mut start = Vec::new();
    stream.by_ref().take(tar::BLOCK_BYTES as u64).read_to_end(&mut start).map_err(unreadable)?;
    Ok((start.clone(), Cursor::new(start).chain(stream)))
}
