//! Looks at the container's files through its tar, the one program that is sure to be there.

use std::{
    io::{self, Read},
    ops::ControlFlow,
    sync::Arc,
};

use futures_util::{StreamExt, future::ready, stream};
use longshore_messages::{ErrorCode, Owner};
use tar::{EntryType, Header};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Flavor, ImageTar, output::Transcript};
use crate::{
    archive::{Occupant, Occupants},
    engine::Output,
    failure::Failure,
    import::{blocking, dest::Node},
    progress::Progress,
    source::Limits,
};

const MAX_NAME_BYTES: u64 = 8 << 10;

struct Listed<'a> {
    name: &'a [u8],
    link_target: &'a [u8],
    header: &'a Header,
}

type Visited = Result<ControlFlow<()>, Failure>;

impl ImageTar {
    /// What is at an absolute path that has no symlink above it.
    pub async fn look_at(&self, path: &str) -> Result<Option<Node>, Failure> {
        self.entry_at(path, |entry| match entry.header.entry_type() {
            EntryType::Directory => {
                Node::Directory { mode: entry.header.mode().unwrap_or(0o755) & 0o7777 }
            }
            EntryType::Symlink => {
                Node::Symlink(String::from_utf8_lossy(entry.link_target).into_owned())
            }
            _ => Node::Other,
        })
        .await
    }

    /// Busybox says nothing when it cannot give files away, as to an id that the container lacks.
    pub async fn check_owner(&self, path: &str, owner: Owner) -> Result<(), Failure> {
        if self.flavor == Flavor::Gnu
            || self.traits().is_unprivileged
            || owner == (Owner { uid: 0, gid: 0 })
        {
            return Ok(());
        }
        let ids =
            self.entry_at(path, |entry| (entry.header.uid().ok(), entry.header.gid().ok())).await?;
        if ids == Some((Some(owner.uid.into()), Some(owner.gid.into()))) {
            return Ok(());
        }
        let rest = format!(
            "could not be given to {}:{}; choose an owner within the container's range of ids",
            owner.uid, owner.gid
        );
        Err(Failure::at(ErrorCode::OwnerNotFound, path, rest))
    }

    async fn entry_at<T: Send + 'static>(
        &self,
        path: &str,
        read: fn(Listed<'_>) -> T,
    ) -> Result<Option<T>, Failure> {
        let first = move |found: &mut Option<T>, entry: Listed<'_>| {
            *found = Some(read(entry));
            Ok(ControlFlow::Break(()))
        };
        self.as_containers_user()
            .list(&["--no-recursion"], "/", &format!(".{path}"), Arc::default(), first)
            .await
    }

    /// All that `directory` holds. Tar cannot list without sending the content too.
    pub async fn occupants(
        &self,
        directory: &str,
        owner: Owner,
        limits: Limits,
        progress: &Arc<Progress>,
    ) -> Result<Occupants, Failure> {
        let (dest, mut entries, mut bytes) = (directory.to_owned(), 0, 0u64);
        let note = move |occupants: &mut Occupants, entry: Listed<'_>| {
            (entries, bytes) =
                (entries + 1, bytes.saturating_add(entry.header.entry_size().unwrap_or(0)));
            if entries / 2 > limits.files || bytes > limits.bytes {
                let rest = "already holds more than --max-files or --max-bytes, too much to check for conflicts; choose a new dest";
                return Err(Failure::at(ErrorCode::LimitExceeded, &dest, rest));
            }
            let occupant = match entry.header.entry_type() {
                EntryType::Directory if entry.header.uid().ok() == Some(owner.uid.into()) => {
                    Occupant::OwnDirectory
                }
                EntryType::Directory => Occupant::ForeignDirectory,
                _ => Occupant::Other,
            };
            let name = entry.name.strip_prefix(b"./").unwrap_or(entry.name);
            occupants
                .insert(name.strip_suffix(b"/").unwrap_or(name), occupant)
                .map(ControlFlow::Continue)
        };
        self.as_containers_user().list(&[], directory, ".", Arc::clone(progress), note).await
    }

    /// Has tar pack `name`, and folds its entries into a `T`.
    async fn list<T: Default + Send + 'static>(
        &self,
        options: &[&str],
        directory: &str,
        name: &str,
        progress: Arc<Progress>,
        mut visit: impl FnMut(&mut T, Listed<'_>) -> Visited + Send + 'static,
    ) -> Result<T, Failure> {
        let format = if self.flavor == Flavor::Gnu { &["--format=gnu"][..] } else { &[] };
        let command =
            self.tar_command(&[&["-c"], format, options].concat(), directory, &[name], false);
        let exec_id = self.engine.create_exec(&self.container_id, command).await?;
        let output = self.engine.start_exec(&exec_id).await?.output;
        let directory = directory.to_owned();

        blocking::run(move |stop| {
            let mut transcript = Transcript::default();
            let stdout = output.take_until(Box::pin(stop.cancelled())).filter_map(|frame| {
                progress.beat();
                ready(match frame {
                    Ok(Output::Stdout(bytes)) => Some(Ok(bytes)),
                    Ok(Output::Stderr(bytes)) => {
                        transcript.add_stderr(&bytes);
                        transcript.check_size().err().map(|failure| Err(io::Error::other(failure)))
                    }
                    Err(error) => Some(Err(io::Error::other(error))),
                })
            });
            // A whole archive ends before its stream does. One that was cut must not pass for it.
            let stdout = stdout.chain(stream::iter([Err(io::ErrorKind::UnexpectedEof.into())]));
            let mut folded = T::default();
            let read = each_entry(SyncIoBridge::new(StreamReader::new(stdout)), |entry| {
                visit(&mut folded, entry)
            });
            read.map_err(|_| transcript.failure(&directory, "broke off while listing files"))??;
            Ok(folded)
        })
        .await
    }
}

/// Takes entries raw, because the tar crate would hold a long name of any length in memory.
fn each_entry(
    archive: impl Read,
    mut visit: impl FnMut(Listed<'_>) -> Visited,
) -> io::Result<Result<(), Failure>> {
    let (mut long_name, mut long_target) = (None, None);
    for entry in tar::Archive::new(archive).entries()?.raw(true) {
        let mut entry = entry?;
        let long = match entry.header().entry_type() {
            EntryType::GNULongName => &mut long_name,
            EntryType::GNULongLink => &mut long_target,
            _ => {
                let header = entry.header();
                let name = long_name.take().unwrap_or_else(|| header.path_bytes().into_owned());
                let target =
                    long_target.take().or_else(|| Some(header.link_name_bytes()?.into_owned()));
                match visit(Listed {
                    name: &name,
                    link_target: &target.unwrap_or_default(),
                    header,
                }) {
                    Ok(ControlFlow::Continue(())) => continue,
                    ended => return Ok(ended.map(drop)),
                }
            }
        };
        if long.is_some() || entry.size() > MAX_NAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let text = long.insert(Vec::new());
        entry.read_to_end(text)?;
        text.pop_if(|byte| *byte == 0);
    }
    Ok(Ok(()))
}
