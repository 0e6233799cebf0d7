//! Looks at the container's files through its tar, the one program that is sure to be there.

use std::{
    io::{self, Read},
    sync::Arc,
};

use futures_util::{StreamExt, future::ready, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Flavor, ImageTar, diagnostics, output};
use crate::{
    blocking,
    call::Transcript,
    engine::Output,
    fill::{
        rootfs::Node,
        transport::{
            TransportError,
            tar::{Existing, ExistingEntry},
        },
    },
    progress::Progress,
    source::{
        origin::{Fault, MemberKind, each_tar_entry},
        tree::Limits,
    },
};

const MAX_NAME_BYTES: usize = 8 << 10;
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
        let output = self.spawn(self.command(&self.listing_words(query, "-"))).await?.output;
        let (flavor, directory) = (self.facts.flavor, query.directory.to_owned());
        let (mut folded, mut visit, transcript) = blocking::run(move |stop| {
            let mut transcript = output::transcript();
            let stdout = output.take_until(Box::pin(stop.cancelled())).filter_map(|frame| {
                progress.beat();
                ready(match frame {
                    Ok(Output::Stdout(bytes)) => Some(Ok(bytes)),
                    Ok(Output::Stderr(bytes)) => {
                        transcript.stderr.push(&bytes);
                        output::check_size(&transcript, 0)
                            .err()
                            .map(|error| Err(io::Error::other(error)))
                    }
                    Err(error) => Some(Err(io::Error::other(error))),
                })
            });
            // A whole archive ends before its stream does. One that was cut must not pass for it.
            let stdout = stdout.chain(stream::iter([Err(io::ErrorKind::UnexpectedEof.into())]));
            let mut folded = T::default();
            let archive = SyncIoBridge::new(StreamReader::new(stdout));
            let read = each_entry(archive, |entry| visit(&mut folded, entry));
            output::check_size(&transcript, 0)?;
            match read {
                Ok(()) | Err(Halt::Enough) => Ok((folded, visit, transcript)),
                Err(Halt::Refused(error)) => Err(error),
                Err(Halt::Broken) => Err(output::failure(
                    &transcript,
                    flavor,
                    &directory,
                    "broke off while listing files",
                )),
            }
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
        let names = diagnostics::unopened(flavor, &listing.stderr.kept);
        // Busybox lists a directory that it cannot open. GNU tar does not, but it opens no files
        // when it writes to /dev/null, so what it still cannot open then is a directory.
        let mut directories = Vec::new();
        if flavor == Flavor::Gnu && !names.is_empty() {
            let transcript = self.run(&self.listing_words(query, "/dev/null")).await?;
            directories = diagnostics::unopened(flavor, &transcript.stderr.kept);
        }
        let listed = |name| {
            let is_directory = directories.contains(&name);
            let node = if is_directory { Node::Directory { mode: 0 } } else { Node::Other };
            Listed { name, node, ids: None, size: 0 }
        };
        Ok(names.into_iter().map(listed).collect())
    }

    fn listing_words<'q>(&self, query: Query<'q>, output: &'q str) -> Vec<&'q str> {
        let format = if self.facts.flavor == Flavor::Gnu { &["--format=gnu"][..] } else { &[] };
        let options = [&["-c", "-f", output], format, query.options].concat();
        let mut words = self.tar_words(&options, query.directory);
        words.push(query.name);
        words
    }
}

/// Why a listing was not read to its end.
enum Halt {
    Enough,
    Refused(TransportError),
    Broken,
}

impl From<Fault> for Halt {
    fn from(_: Fault) -> Self {
        Self::Broken
    }
}

fn each_entry(
    mut archive: impl Read,
    mut visit: impl FnMut(Listed) -> Result<bool, TransportError>,
) -> Result<(), Halt> {
    each_tar_entry(&mut archive, |member, header, content| {
        let node = match member.kind {
            _ if member.name.len() > MAX_NAME_BYTES => return Err(Halt::Broken),
            MemberKind::Directory => {
                Node::Directory { mode: header.mode().unwrap_or(0o755) & 0o7777 }
            }
            MemberKind::Symlink(target) => {
                Node::Symlink(String::from_utf8_lossy(&target).into_owned())
            }
            _ => Node::Other,
        };
        let ids = header.uid().ok().zip(header.gid().ok());
        if !visit(Listed { name: member.name, node, ids, size: content.limit() })
            .map_err(Halt::Refused)?
        {
            return Err(Halt::Enough);
        }
        io::copy(content, &mut io::sink()).map(drop).map_err(|_| Halt::Broken)
    })?;
    // Read on until the stream ends, so that all of tar's stderr has been seen.
    let _ = io::copy(&mut archive.take(MAX_PADDING_BYTES), &mut io::sink());
    Ok(())
}
