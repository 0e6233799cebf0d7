//! The transport `guest`: Longshore's own program in the container unpacks the stream. It is running
//! already, so a copy costs the engine nothing, and needs nothing of the image.

use std::{fmt, path::Path, sync::Arc};

use longshore_messages::{Owner, Transport as Requested, Warning, WarningCode};
use rustix::{fs::FileType, io::Errno};

use super::{
    Arrived, Facts, Obstacle, Rank, Transfer, Transport, TransportError,
    archive::Archive,
    tar::{self, Existing, Packed, Packing, Placement, TarStream},
};
use crate::{
    call::{Guests, Keep, Transcript, protocol::UNMAPPED_OWNER},
    engine::{Command, Container, EngineError, GUEST_PATH, Privilege, Process, State},
    fill::rootfs::{Node, WriteError},
    printable,
    source::tree::{self, Share},
};

/// It prints a line and a path.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

pub(super) struct Guest;

#[derive(Clone, Debug)]
pub struct Layout {
    placement: Placement,
    /// Whether the engine can take over a directory that the guest cannot.
    has_fallback: bool,
}

/// A container's guest, with as many rights over files as the container allows.
#[derive(Clone)]
pub struct GuestFiles {
    guests: Arc<Guests>,
    container: Arc<Container>,
    user: Option<String>,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the guest unpacks in {}", printable::path(&self.placement.directory))
    }
}

impl Transport for Guest {
    type Layout = Layout;
    type Sent = (Packed, Transcript);

    fn lay_out(facts: &Facts) -> Result<Layout, Obstacle> {
        match facts.container.state {
            _ if !facts.container.has_guest => Err(Obstacle::NoGuest),
            State::Stopped => Err(Obstacle::Stopped),
            State::Paused => Err(Obstacle::Paused),
            State::Running => Ok(Layout {
                placement: facts.dest.place_from_above(),
                has_fallback: facts.requested == Requested::Auto && Archive::lay_out(facts).is_ok(),
            }),
        }
    }

    /// What it writes counts against the container's memory until that is flushed.
    fn rank(facts: &Facts) -> Rank {
        let is_safe = facts.container.has_headroom || !facts.tree.is_heavy();
        let is_there = facts.container.has_guest && facts.container.state == State::Running;
        if is_there && (is_safe || Archive::lay_out(facts).is_err()) {
            Rank::Faster
        } else {
            Rank::LastResort
        }
    }

    async fn send(layout: &Layout, transfer: &Transfer<'_>) -> Result<Self::Sent, TransportError> {
        let files = transfer.guest.as_ref().ok_or(TransportError::Incomplete)?;
        let unpack = async |archive: TarStream| {
            let mut process = files.spawn("unpack", &layout.placement.directory, true).await?;
            let feeding = process.feed(archive);
            tokio::select! {
                said = follow(process) => said,
                Err(abandoned) = feeding => Err(EngineError::from(abandoned).into()),
            }
        };
        let packing = Packing::new(transfer.facts, &layout.placement);
        let Facts { dest, owner, .. } = transfer.facts;
        let checking = async |archive| match unpack(archive).await? {
            said if said.exit_code == Some(UNMAPPED_OWNER.into()) => {
                Err(TransportError::OwnerNotSet(dest.path.clone(), *owner))
            }
            said => check(said, &dest.path),
        };
        tar::pipe(transfer, packing, Share::WHOLE, Existing::default(), checking).await
    }

    async fn verify(
        layout: &Layout,
        _: &Transfer<'_>,
        (packed, said): Self::Sent,
    ) -> Result<Arrived, TransportError> {
        let (count, kept) = receipt(&said);
        if count != packed.entries.to_string().as_bytes() {
            return Err(TransportError::Incomplete);
        }
        let mut arrived = Arrived { tally: packed.tally, warnings: packed.warnings };
        match kept {
            Some(path) if layout.has_fallback => {
                return Err(TransportError::of_write(path, WriteError::System(Errno::PERM)));
            }
            Some(path) => {
                let message = "this directory was there already, and the container's user may not take it over; its content has the right owner";
                arrived.warnings.push(Warning::new(
                    WarningCode::OwnerNotSet,
                    message,
                    printable::path(path),
                ));
            }
            None => {}
        }
        Ok(arrived)
    }
}

/// The first line of the guest's output, and the path after it.
fn receipt(said: &Transcript) -> (&[u8], Option<std::path::PathBuf>) {
    let mut parts = said.stdout.kept.splitn(2, |byte| *byte == b'\n');
    let line = parts.next().unwrap_or_default();
    let path = parts.next().filter(|path| !path.is_empty());
    (line, path.map(|path| tree::join(Path::new("/"), path).components().collect()))
}

/// The guest's exit code is the number of its error.
fn check(said: Transcript, dest: &Path) -> Result<Transcript, TransportError> {
    let errno = match said.exit_code {
        Some(0) => return Ok(said),
        Some(code @ 1..126) => Errno::from_raw_os_error(code as i32),
        _ => return Err(EngineError::Guest("the guest was killed, or could not run; check the container's limits on memory and processes".into()).into()),
    };
    let is_conflict = [Errno::NOTDIR, Errno::ISDIR, Errno::LOOP].contains(&errno);
    let error = if is_conflict { WriteError::Conflict } else { WriteError::System(errno) };
    Err(TransportError::of_write(receipt(&said).1.as_deref().unwrap_or(dest), error))
}

async fn follow(mut process: Process) -> Result<Transcript, TransportError> {
    let mut said = Transcript::new(Keep::First(MAX_OUTPUT_BYTES));
    said.follow(&mut process, |said| !said.stdout.is_cut() && !said.stderr.is_cut()).await?;
    Ok(said)
}

impl GuestFiles {
    /// `None` unless the container has a guest, and is running.
    pub fn of(guests: &Arc<Guests>, container: &Container, owner: Owner) -> Option<Self> {
        let user = match container.privilege() {
            _ if !container.has_running_guest() => return None,
            Privilege::Root => None,
            // gVisor gives root no capabilities in another user's container.
            _ if container.root_has_file_capabilities && container.has_plain_runtime() => {
                Some("0:0".to_owned())
            }
            _ => Some(format!("{}:{}", owner.uid, owner.gid)),
        };
        Some(Self { guests: Arc::clone(guests), container: Arc::new(container.clone()), user })
    }

    /// What is at a path that has no symlink above it.
    pub async fn look_at(&self, path: &str) -> Result<Option<Node>, TransportError> {
        let said = follow(self.spawn("look", path, false).await?).await?;
        if said.exit_code == Some(Errno::NOENT.raw_os_error().into()) {
            return Ok(None);
        }
        let printed =
            String::from_utf8(check(said, path.as_ref())?.stdout.kept).unwrap_or_default();
        let found = printed
            .split_once(' ')
            .and_then(|(mode, target)| Some((mode.parse::<u32>().ok()?, target)));
        let (mode, target) = found.ok_or_else(|| TransportError::Conflict(path.into()))?;
        Ok(Some(match FileType::from_raw_mode(mode) {
            FileType::Directory => Node::Directory { mode: mode & 0o7777 },
            FileType::Symlink => Node::Symlink(target.to_owned()),
            _ => Node::Other,
        }))
    }

    async fn spawn(
        &self,
        verb: &str,
        path: &str,
        reads_input: bool,
    ) -> Result<Process, EngineError> {
        let words = [GUEST_PATH, verb, path].map(str::to_owned).into();
        let command = Command {
            words,
            user: self.user.clone(),
            workdir: Some("/".into()),
            env: Vec::new(),
            reads_input,
        };
        Ok(self.guests.spawn(&self.container, command).await?)
    }
}
