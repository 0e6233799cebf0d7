//! The transport `archive`: the engine unpacks the stream, and nothing runs in the container.

mod deleting;

use std::{fmt, path::Path};

use longshore_messages::{Warning, WarningCode};

pub(super) use self::deleting::{delete, empty_dest};
use super::{
    Arrived, Facts, Obstacle, Rank, Transfer, Transport, TransportError,
    tar::{self, Existing, Packed, Packing, Placement},
};
use crate::{
    engine::{EngineError, MountKind, OnConflict, Reason},
    printable,
    source::tree::Share,
};

pub(super) struct Archive;

#[derive(Clone, Debug)]
pub struct Layout(Placement);

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the engine unpacks in {}", printable::path(&self.0.directory))
    }
}

pub(super) struct Sent {
    packed: Packed,
    /// How many bytes the request took. The engine answers 200 only to a body that has its last
    /// chunk, and the stream withholds that chunk unless the archive is whole.
    uploaded_bytes: u64,
}

impl Transport for Archive {
    type Layout = Layout;
    type Sent = Sent;

    fn lay_out(facts: &Facts) -> Result<Layout, Obstacle> {
        // In these cases the engine would report success for files that no process can see.
        if facts.dest.mount.kind == MountKind::Tmpfs {
            return Err(Obstacle::OnTmpfs);
        }
        if facts.container.is_hidden {
            return Err(Obstacle::Hidden);
        }
        if facts.dest.reached_mounts().any(|below| below.mount.kind == MountKind::Tmpfs) {
            return Err(Obstacle::TmpfsBelow);
        }
        let crosses_mounts = facts.container.do_uploads_cross_mounts;
        if !crosses_mounts && facts.dest.reached_mounts().next().is_some() {
            return Err(Obstacle::UnseenMountBelow);
        }
        // The engine that does not cross mounts is Podman, which lets a symlink lead anywhere.
        let links_climb = if crosses_mounts { facts.tree.links_climb } else { 0 };
        let placement = facts.dest.place_for_upload(links_climb);
        placement.map(Layout).ok_or(Obstacle::NoUploadDirectory)
    }

    fn rank(_: &Facts) -> Rank {
        Rank::Plain
    }

    async fn send(layout: &Layout, transfer: &Transfer<'_>) -> Result<Sent, TransportError> {
        upload(transfer, Packing::new(transfer.facts, &layout.0)).await
    }

    async fn verify(
        layout: &Layout,
        transfer: &Transfer<'_>,
        Sent { packed, uploaded_bytes }: Sent,
    ) -> Result<Arrived, TransportError> {
        if uploaded_bytes < packed.length {
            return Err(TransportError::Incomplete);
        }
        let mut arrived = Arrived { tally: packed.tally, warnings: packed.warnings };
        let (dest, directory) = (&transfer.facts.dest, &layout.0.directory);
        if Path::new(directory) == dest.path
            && dest.goes_to_owner()
            && !belongs_to_owner(transfer, directory).await?
        {
            let message = "this engine could not change the owner of the volume's top directory; its content has the right owner";
            let path = printable::path(directory);
            arrived.warnings.push(Warning::new(WarningCode::OwnerNotSet, message, path));
        }
        Ok(arrived)
    }
}

pub(super) async fn upload(
    transfer: &Transfer<'_>,
    packing: Packing,
) -> Result<Sent, TransportError> {
    let directory = packing.placement.directory.clone();
    let unpack = async |stream: tar::TarStream| {
        let taken = stream.meter();
        let (engine, id) = (transfer.engine, transfer.container_id);
        let uploaded = engine.upload(id, &directory, OnConflict::Refuse, stream).await;
        uploaded.map(|()| taken()).map_err(|error| explain(error, &directory, transfer.facts))
    };
    let (packed, uploaded_bytes) =
        tar::pipe(transfer, packing, Share::WHOLE, Existing::default(), unpack).await?;
    Ok(Sent { packed, uploaded_bytes })
}

fn explain(error: EngineError, directory: &str, facts: &Facts) -> TransportError {
    match &error {
        EngineError::Refused(refusal) if let Reason::Write(fault, entry) = &refusal.reason => {
            // Newer engines name the entry relative to the upload's directory.
            let named = entry.as_ref().map(|entry| Path::new(directory).join(entry));
            TransportError::Write {
                unpacker: "the engine",
                path: named.map_or(facts.dest.path.clone(), |path| path.components().collect()),
                fault: *fault,
                said: refusal.message.clone(),
            }
        }
        _ => error.into(),
    }
}

async fn belongs_to_owner(transfer: &Transfer<'_>, path: &str) -> Result<bool, TransportError> {
    let archive = transfer.engine.download(transfer.container_id, path, 8 << 10).await?;
    let uid = || {
        ::tar::Archive::new(archive.as_slice()).entries().ok()?.next()?.ok()?.header().uid().ok()
    };
    Ok(uid() == Some(transfer.facts.owner.uid.into()))
}
