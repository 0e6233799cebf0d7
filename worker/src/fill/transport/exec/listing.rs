//! Looks at the container's files through its tar, the one program that is sure to be there.

use std::{
    io::{self, Read},
    sync::Arc,
};

use futures_util::{StreamExt, future::ready, stream};
use tar::{EntryType, Header};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Flavor, ImageTar, diagnostics, output::Transcript};
use crate::{
    blocking,
    engine::Output,
    fill::{
        rootfs::Node,
        transport::{
            TransportError,
            tar::{Existing, ExistingEntry},
        },
    },
    progress::Progress,
    source::tree::Limits,
};

const MAX_NAME_BYTES: u64 = 8 << 10;
/// More than the padding that any tar writes after an archive's end.
const MAX_PADDING_BYTES: u64 = 1 << 20;

struct Listed {
    name: Vec<u8>,
    node: Node,
    /// The uid and gid. They are unknown for an entry that tar could not open.
    ids: Option<(u64, u64)>,
    size: u64,
}

/// What tar is asked to list.
#[derive(Clone, Copy)]
struct Query<'a> {
    options: &'a [&'a str],
    directory: &'a str,
    name: &'a str,
}

impl ImageTar {
    /// What is at an absolute path that has no symlink above it.
    pub async fn look_at(&self, path: &str) -> Result<Option<Node>, TransportError> {
        Ok(self.entry_at(path).await?.map(|entry| entry.node))
    }

    /// Whether what is at this path belongs to the owner.
    pub(super) async fn is_owned(&self, path: &str) -> Result<bool, TransportError> {
        let ids = self.entry_at(path).await?.and_then(|entry| entry.ids);
        Ok(ids == Some((self.owner.uid.into(), self.owner.gid.into())))
    }

    async fn entry_at(&self, path: &str) -> Result<Option<Listed>, TransportError> {
        let query =
            Query { options: &["--no-recursion"], directory: "/", name: &format!(".{path}") };
        let keep_first = |found: &mut Option<Listed>, entry| {
            *found = Some(entry);
            Ok(false)
        };
        self.list(query, Arc::default(), keep_first).await
    }

    /// All that `directory` holds. Tar cannot list it without sending the content too.
    pub(super) async fn list_existing(
        &self,
        directory: &str,
        limits: Limits,
        progress: &Arc<Progress>,
    ) -> Result<Existing, TransportError> {
        let (dest, owner_uid) = (directory.to_owned(), u64::from(self.owner.uid));
        let (mut entries, mut bytes) = (0, 0u64);
        let note = move |existing: &mut Existing, entry: Listed| {
            (entries, bytes) = (entries + 1, bytes.saturating_add(entry.size));
            if entries / 2 > limits.files || bytes > limits.bytes {
                return Err(TransportError::DestTooFull(dest.clone().into()));
            }
            let kind = match entry.node {
                Node::Directory { .. } if entry.ids.is_some_and(|(uid, _)| uid != owner_uid) => {
                    ExistingEntry::ForeignDirectory
                }
                Node::Directory { mode } if mode & 0o700 == 0o700 => ExistingEntry::OwnDirectory,
                Node::Directory { .. } => ExistingEntry::ReadOnlyDirectory,
                _ => ExistingEntry::Other,
            };
            let name = entry.name.strip_prefix(b"./").unwrap_or(&entry.name);
            existing.insert(name.strip_suffix(b"/").unwrap_or(name), kind)?;
            Ok(true)
        };
        self.list(Query { options: &[], directory, name: "." }, Arc::clone(progress), note).await
    }

    /// Has tar pack what the query names, and folds the entries into a `T`. `visit` says whether
    /// it wants more.
    async fn list<T: Default + Send + 'static>(
        &self,
        query: Query<'_>,
        progress: Arc<Progress>,
        mut visit: impl FnMut(&mut T, Listed) -> Result<bool, TransportError> + Send + 'static,
    ) -> Result<T, TransportError> {
        let output = self.engine.start_exec(&self.create_listing(query, "-").await?).await?.output;
        let (flavor, directory) = (self.facts.flavor, query.directory.to_owned());
        let (mut folded, mut visit, transcript) = blocking::run(move |stop| {
            let mut transcript = Transcript::default();
            let stdout = output.take_until(Box::pin(stop.cancelled())).filter_map(|frame| {
                progress.beat();
                ready(match frame {
                    Ok(Output::Stdout(bytes)) => Some(Ok(bytes)),
                    Ok(Output::Stderr(bytes)) => {
                        transcript.add_stderr(&bytes);
                        transcript.check_size().err().map(|error| Err(io::Error::other(error)))
                    }
                    Err(error) => Some(Err(io::Error::other(error))),
                })
            });
            // A whole archive ends before its stream does. One that was cut must not pass for it.
            let stdout = stdout.chain(stream::iter([Err(io::ErrorKind::UnexpectedEof.into())]));
            let mut folded = T::default();
            let archive = SyncIoBridge::new(StreamReader::new(stdout));
            let read = each_entry(archive, |entry| visit(&mut folded, entry));
            transcript.check_size()?;
            read.map_err(|_| {
                transcript.error(flavor, &directory, "broke off while listing files")
            })??;
            Ok::<_, TransportError>((folded, visit, transcript))
        })
        .await?;
        for entry in self.unopened(query, &transcript).await? {
            visit(&mut folded, entry)?;
        }
        Ok(folded)
    }

    /// The entries that tar left out because it may not read them. They are there all the same,
    /// and unpacking could delete them.
    async fn unopened(
        &self,
        query: Query<'_>,
        listing: &Transcript,
    ) -> Result<Vec<Listed>, TransportError> {
        let flavor = self.facts.flavor;
        let names = diagnostics::unopened(flavor, &listing.stderr);
        // Busybox lists a directory that it cannot open. GNU tar does not, but it opens no files
        // when it writes to /dev/null, so what it still cannot open then is a directory.
        let mut directories = Vec::new();
        if flavor == Flavor::Gnu && !names.is_empty() {
            let (transcript, _) = self.run(&self.create_listing(query, "/dev/null").await?).await?;
            directories = diagnostics::unopened(flavor, &transcript.stderr);
        }
        let listed = |name| {
            let is_directory = directories.contains(&name);
            let node = if is_directory { Node::Directory { mode: 0 } } else { Node::Other };
            Listed { name, node, ids: None, size: 0 }
        };
        Ok(names.into_iter().map(listed).collect())
    }

    async fn create_listing(
        &self,
        query: Query<'_>,
        output: &str,
    ) -> Result<String, TransportError> {
        let format = if self.facts.flavor == Flavor::Gnu { &["--format=gnu"][..] } else { &[] };
        let options = [&["-c", "-f", output], format, query.options].concat();
        let mut words = self.tar_words(&options, query.directory);
        words.push(query.name);
        Ok(self.create_exec(&words, false).await?)
    }
}

/// Takes entries raw, because the tar crate would hold a long name of any length in memory.
fn each_entry(
    archive: impl Read,
    mut visit: impl FnMut(Listed) -> Result<bool, TransportError>,
) -> io::Result<Result<(), TransportError>> {
    let (mut archive, mut long_name, mut long_target) = (tar::Archive::new(archive), None, None);
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let long = match entry.header().entry_type() {
            EntryType::GNULongName => &mut long_name,
            EntryType::GNULongLink => &mut long_target,
            _ => match visit(listed(entry.header(), long_name.take(), long_target.take())) {
                Ok(true) => continue,
                ended => return Ok(ended.map(drop)),
            },
        };
        if long.is_some() || entry.size() > MAX_NAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let text = long.insert(Vec::new());
        entry.read_to_end(text)?;
        text.pop_if(|byte| *byte == 0);
    }
    // Read on until the stream ends, so that all of tar's stderr has been seen.
    let _ = io::copy(&mut archive.into_inner().take(MAX_PADDING_BYTES), &mut io::sink());
    Ok(Ok(()))
}

fn listed(header: &Header, long_name: Option<Vec<u8>>, long_target: Option<Vec<u8>>) -> Listed {
    let node = match header.entry_type() {
        EntryType::Directory => Node::Directory { mode: header.mode().unwrap_or(0o755) & 0o7777 },
        EntryType::Symlink => {
            let target = long_target.or_else(|| Some(header.link_name_bytes()?.into_owned()));
            Node::Symlink(String::from_utf8_lossy(&target.unwrap_or_default()).into_owned())
        }
        _ => Node::Other,
    };
    Listed {
        name: long_name.unwrap_or_else(|| header.path_bytes().into_owned()),
        node,
        ids: header.uid().ok().zip(header.gid().ok()),
        size: header.entry_size().unwrap_or(0),
    }
}
