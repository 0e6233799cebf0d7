//! The transport `exec`: the image's own tar unpacks the stream.
//!
//! To find conflicts in an existing `dest`, tar first reads all that is there. A large tree for a new `dest` is
//! shared among up to `--streams` tars, unless it has hard links or read-only directories.

mod diagnostics;
mod find;
mod image_tar;
mod layout;
mod listing;
mod output;
mod unpack;

use futures_util::future::try_join_all;
use longshore_messages::{Owner, Warning, WarningCode};

pub(super) use self::find::{delete, empty_dest};
pub use self::{
    image_tar::{Flavor, ImageTar, TarFacts},
    layout::Layout,
};
use self::{layout::Preparation, unpack::Receipt};
use super::{
    Arrived, Facts, Obstacle, Rank, Transfer, Transport, TransportError, archive,
    tar::{self, Existing, ExistingEntry, Packed, Packing},
};
use crate::{printable, source::tree::Share};

pub(super) struct Exec;

impl Transport for Exec {
    type Layout = Layout;
    /// One pair for each stream.
    type Sent = Vec<(Packed, Receipt)>;

    fn lay_out(facts: &Facts) -> Result<Layout, Obstacle> {
        layout::lay_out(facts)
    }

    fn rank(facts: &Facts) -> Rank {
        layout::rank(facts)
    }

    async fn send(layout: &Layout, transfer: &Transfer<'_>) -> Result<Self::Sent, TransportError> {
        let (facts, tar) = (transfer.facts, image_tar(transfer, layout.tar));
        let directories =
            |placement| Packing { directories_only: true, ..Packing::new(facts, placement) };
        match &layout.preparation {
            Preparation::None => {}
            Preparation::ByEngine(placement) => {
                archive::upload(transfer, directories(placement)).await?;
            }
            Preparation::ByTar(placement) => {
                let mut packing = directories(placement);
                packing.unpacker.is_unprivileged = !layout.tar.is_privileged;
                let streams = Streams { tar: &tar, count: 1, sets_owner: true };
                let sent = streams.run(transfer, packing, Existing::default());
                merge(transfer, sent.await?)?;
            }
        }

        let existing = if facts.dest.is_new() {
            Existing::default()
        } else {
            tar.list_existing(&layout.placement.directory, transfer.limits, transfer.progress)
                .await?
        };
        let tar = tar.running_as(layout.user);
        let packing =
            Packing { unpacker: layout.unpacker(), ..Packing::new(facts, &layout.placement) };
        let mut streams = Streams { tar: &tar, count: 1, sets_owner: layout.sets_owner };
        // Tar changes the mode of `.` only as it exits, so opening that takes a run of its own.
        if layout.tar.flavor == Flavor::Gnu
            && !layout.user.is_privileged
            && existing.get(b"")? == Some(ExistingEntry::ReadOnlyDirectory)
        {
            let top = Packing { directories_only: true, ..packing.clone() };
            merge(transfer, streams.run(transfer, top, Existing::default()).await?)?;
        }
        let extra = transfer.spare_streams.take(if layout.may_split { usize::MAX } else { 0 });
        streams.count += extra.len();
        streams.run(transfer, packing, existing).await
    }

    async fn verify(
        layout: &Layout,
        transfer: &Transfer<'_>,
        sent: Self::Sent,
    ) -> Result<Arrived, TransportError> {
        let mut arrived = merge(transfer, sent)?;
        let Facts { owner, dest, .. } = transfer.facts;
        if layout.tar.flavor == Flavor::Gnu {
            return Ok(arrived);
        }
        if layout.user.is_privileged {
            // Busybox says nothing when it cannot give files away, as to an id that is not mapped.
            if *owner != (Owner { uid: 0, gid: 0 })
                && dest.goes_to_owner()
                && !image_tar(transfer, layout.tar).is_owned(&dest.path.to_string_lossy()).await?
            {
                return Err(TransportError::OwnerNotSet(dest.path.clone(), *owner));
            }
        } else if !layout.tar.has_shell {
            let message = "busybox tar applied its umask, and the image has no `sh` to clear that; write permission for group and others may be lost";
            let path = printable::path(&layout.placement.directory);
            arrived.warnings.push(Warning::new(WarningCode::ModeNotKept, message, path));
        }
        Ok(arrived)
    }
}

fn image_tar(transfer: &Transfer<'_>, facts: TarFacts) -> ImageTar {
    ImageTar::new(transfer.engine, transfer.container_id, facts, transfer.facts.owner)
}

/// The tars that unpack one tree side by side.
struct Streams<'a> {
    tar: &'a ImageTar,
    count: usize,
    sets_owner: bool,
}

impl Streams<'_> {
    /// Only the first stream is told of `existing`, since only a new `dest` gets several. Each tar
    /// sets a directory's mtime after its own writes there, so the last to leave sets it for good.
    async fn run(
        &self,
        transfer: &Transfer<'_>,
        packing: Packing,
        mut existing: Existing,
    ) -> Result<Vec<(Packed, Receipt)>, TransportError> {
        let directory = &packing.placement.directory;
        let run = |share| {
            let unpack = move |stream| self.tar.unpack(directory, self.sets_owner, stream);
            tar::pipe(transfer, packing.clone(), share, std::mem::take(&mut existing), unpack)
        };
        let runs: Vec<_> = Share::each_of(self.count).map(run).collect();
        try_join_all(runs).await
    }
}

/// Checks each stream's receipt, and adds up the streams.
fn merge(transfer: &Transfer<'_>, sent: Vec<(Packed, Receipt)>) -> Result<Arrived, TransportError> {
    if !sent.iter().all(|(packed, receipt)| receipt.covers(packed)) {
        return Err(TransportError::Incomplete);
    }
    Arrived::sum(sent.into_iter().map(|(packed, _)| (packed.tally, packed.warnings)), transfer)
}

/// Whether these are the words of a command that some import started to change a container's files.
pub fn is_writing_command(words: &[String]) -> bool {
    unpack::is_unpacking_command(words) || find::is_deleting_command(words)
}
