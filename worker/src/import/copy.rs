//! Copies one source: finds its place in the container, and chooses the transport.

use std::{path::Path, sync::Arc};

use longshore_messages::{ErrorCode, Job, Owner, Route, Transport, Warning, WarningCode};

use super::{
    Importer, Journal, blocking,
    dest::{Dest, Locator},
    image_tar::ImageTar,
    survey::Surveyed,
    transfer::Transfer,
};
use crate::{
    archive::{Layout, Occupants, Packed, Packing, Unpacker},
    engine::{Container, Mount, MountKind},
    failure::Failure,
    printable,
    progress::Progress,
    source::{Limits, Tree, Walk},
};

/// Below this, starting the image's tar takes longer than it saves.
const FILES_WORTH_AN_EXEC: u64 = 4000;

pub(super) struct Copier<'a, J> {
    pub importer: &'a Importer,
    pub job: &'a Job,
    pub container: Container,
    pub owner: Owner,
    pub progress: &'a Arc<Progress>,
    pub journal: &'a mut J,
    /// What the earlier sources have left.
    pub limits: Limits,
}

/// A `dest` that may be written.
struct Site {
    dest: Dest,
    /// Whether the container would miss what the engine writes at `dest` itself.
    is_hidden: bool,
    /// Why only `exec` will do, if that is so.
    needs_exec: Option<&'static str>,
    /// Mount points below `dest` that the tree does not reach.
    off_limits: Vec<String>,
}

impl Site {
    /// Where the engine has no way, [`Site::needs_exec`] is set and this is not called.
    fn upload_layout(&self, links_climb: usize) -> (String, Layout) {
        self.dest.layout_for_upload(links_climb).unwrap_or_else(|| self.dest.layout_from_above())
    }

    fn is_new_and_large(&self, source: &Surveyed) -> bool {
        self.dest.existing_mode.is_none()
            && source.tally.files + source.tally.directories >= FILES_WORTH_AN_EXEC
    }
}

impl<J: Journal> Copier<'_, J> {
    pub async fn copy(&mut self, source: &Surveyed) -> Result<(Route, Packed), Failure> {
        let mut site = self.inspect_site(source, None).await?;
        let tar = match (self.job.transport, site.needs_exec) {
            (Transport::Archive, Some(reason)) => {
                let rest = format!(
                    "{reason}, where the archive endpoint cannot write; set `transport` to `auto`"
                );
                return Err(Failure::at(ErrorCode::DestNotWritable, &site.dest.path, rest));
            }
            (Transport::Archive, None) => None,
            (Transport::Auto, None) => self.faster_tar(&site, source).await,
            (_, reason) => {
                let tar = self.needed_tar(source, reason).await?;
                site = self.inspect_site(source, Some(&tar)).await?;
                Some(tar)
            }
        };
        let (route, packed) = match tar {
            Some(tar) => (Route::Exec, self.through_exec(source, site, &tar).await?),
            None => (Route::Archive, self.through_archive(source, site).await?),
        };
        self.limits = self.limits.after(&packed.tally);
        Ok((route, packed))
    }

    async fn inspect_site(
        &self,
        source: &Surveyed,
        tar: Option<&ImageTar>,
    ) -> Result<Site, Failure> {
        let (engine, tree) = (&self.importer.engine, &source.tree);
        let has_own_kernel = engine.has_own_kernel(&self.container).await?;
        let locator = Locator::new(engine, &self.container, tar, has_own_kernel);
        let dest = locator.locate(&tree.source().dest, tree.is_directory()).await?;
        self.check_mount(&dest.mount, &dest.path)?;

        let mut needs_exec = match dest.mount.kind {
            MountKind::Tmpfs => Some("is on a tmpfs"),
            _ => has_own_kernel.then_some("is in a running sandbox with a kernel of its own"),
        };
        let is_hidden = needs_exec.is_some();
        let mut off_limits = Vec::new();
        for mount in &dest.mounts_below {
            if !reaches(tree, &mount.path).await? {
                off_limits.push(mount.path.clone());
                continue;
            }
            self.check_mount(mount, &dest.path.join(&mount.path))?;
            if mount.kind == MountKind::Tmpfs {
                needs_exec.get_or_insert("has a tmpfs below it");
            }
        }
        if dest.layout_for_upload(source.tally.links_climb).is_none() {
            needs_exec
                .get_or_insert("gets a symlink that leads out of its volume on a read-only root");
        }
        Ok(Site { dest, is_hidden, needs_exec, off_limits })
    }

    fn check_mount(&self, mount: &Mount, path: &Path) -> Result<(), Failure> {
        if mount.kind == MountKind::Bind && !self.importer.policy.allows_host_writes {
            let rest = "is in a bind mount, so the copy would write to the host; copy elsewhere, or ask the operator for --allow-host-writes";
            return Err(Failure::at(ErrorCode::NotAllowed, path, rest));
        }
        if mount.kind == MountKind::Provided {
            let rest = "is provided by the engine, which would hide the copy; exclude it, or choose another dest";
            return Err(Failure::at(ErrorCode::DestNotWritable, path, rest));
        }
        if !mount.is_writable {
            let rest = "is on a read-only file system in the container; choose a dest on a volume or a tmpfs";
            return Err(Failure::at(ErrorCode::DestNotWritable, path, rest));
        }
        Ok(())
    }

    /// The image's tar, where it is faster than the engine's unpacker and gives the same result.
    async fn faster_tar(&self, site: &Site, source: &Surveyed) -> Option<ImageTar> {
        let can_exec = self.container.is_running && !self.container.is_paused;
        if !can_exec || !site.is_new_and_large(source) {
            return None;
        }
        let tar = self.find_tar(source).await.ok().filter(ImageTar::is_faithful)?;
        // A root without capabilities shuts itself out of these.
        let may_fail = source.tally.has_closed_directories && tar.traits().is_unprivileged;
        (!may_fail).then_some(tar)
    }

    async fn needed_tar(
        &mut self,
        source: &Surveyed,
        reason: Option<&str>,
    ) -> Result<ImageTar, Failure> {
        if !self.container.is_running && self.job.starts() {
            self.importer.start(self.job, &self.container.reference()).await?;
            self.container = self.importer.recall(&self.container.reference()).await?;
        }
        let reason = reason.unwrap_or("was to be filled through `exec`");
        let refuse = |obstacle: &str| {
            let rest = format!("{reason}, which takes the container's own tar, but {obstacle}");
            Failure::at(ErrorCode::DestNotWritable, &source.tree.source().dest, rest)
        };
        if !self.container.is_running || self.container.is_paused {
            return Err(refuse(
                "the container is stopped or paused; have it running, or set `start`",
            ));
        }
        self.find_tar(source).await.map_err(|failure| match failure.code {
            ErrorCode::DestNotWritable => refuse(&failure.message),
            _ => failure,
        })
    }

    async fn find_tar(&self, source: &Surveyed) -> Result<ImageTar, Failure> {
        let Importer { engine, accounts, .. } = self.importer;
        let user = accounts.look_up(engine, &self.container, &self.container.user).await?;
        ImageTar::find(engine, &self.container, user, self.owner, source.tally.symlinks > 0).await
    }

    async fn through_archive(&self, source: &Surveyed, site: Site) -> Result<Packed, Failure> {
        let (tree, (base, layout)) = (&source.tree, site.upload_layout(source.tally.links_climb));
        let is_unpacked_in_dest = Path::new(&base) == site.dest.path;
        let packing = Packing { off_limits: site.off_limits, ..self.packing(layout) };
        let mut packed = self
            .transfer(tree, &base, packing)
            .upload(&self.importer.engine, &self.container.id)
            .await?;
        if is_unpacked_in_dest && !self.is_owned(&base).await? {
            let message = "on a read-only root this engine does not change the owner of a volume's top directory; its content has the right owner";
            packed.warnings.push(Warning::new(
                WarningCode::OwnerNotSet,
                message,
                printable::path(&base),
            ));
        }
        Ok(packed)
    }

    async fn is_owned(&self, path: &str) -> Result<bool, Failure> {
        let archive = self.importer.engine.download(&self.container.id, path, 8 << 10).await?;
        let uid = || {
            tar::Archive::new(archive.as_slice()).entries().ok()?.next()?.ok()?.header().uid().ok()
        };
        Ok(uid() == Some(self.owner.uid.into()))
    }

    /// First the directories down to `dest`, which the image's tar may not be allowed to make;
    /// then the tree.
    async fn through_exec(
        &mut self,
        source: &Surveyed,
        site: Site,
        tar: &ImageTar,
    ) -> Result<Packed, Failure> {
        let tree = &source.tree;
        if tree.is_directory() || site.dest.lacks_parents() {
            self.make_directories(tree, &site, tar).await?;
        }
        let (base, layout) = site.dest.layout_in_place(tree.is_directory());
        let is_new = tree.is_directory() && site.dest.existing_mode.is_none();
        let tar = &if is_new { tar.for_new_directory() } else { tar.clone() };
        let occupants = match site.dest.existing_mode {
            Some(_) => tar.occupants(&base, self.owner, self.limits, self.progress).await?,
            None => Occupants::default(),
        };
        let packing = Packing {
            unpacker: tar.traits(),
            off_limits: site.off_limits.clone(),
            ..self.packing(layout)
        };
        let is_shared =
            site.is_new_and_large(source) && source.tally.can_be_shared() && tar.is_faithful();
        let spare = || self.importer.spare_streams.try_acquire().ok();
        let extra = if is_shared { std::iter::from_fn(spare).collect() } else { Vec::new() };
        let mut packed = self
            .transfer(tree, &base, packing)
            .exec(tar, 1 + extra.len(), occupants, self.journal)
            .await?;
        tar.check_owner(&site.dest.path.to_string_lossy(), self.owner).await?;
        packed.warnings.extend(tar.warning(&base));
        Ok(packed)
    }

    async fn make_directories(
        &mut self,
        tree: &Arc<Tree>,
        site: &Site,
        tar: &ImageTar,
    ) -> Result<(), Failure> {
        let tar = tar.as_containers_user();
        let (base, layout) = match site.dest.existing_mode {
            Some(_) if site.is_hidden && tar.traits().is_unprivileged => return Ok(()),
            Some(_) if site.is_hidden => site.dest.layout_in_place(true),
            None if site.is_hidden => site.dest.layout_from_above(),
            _ => site.upload_layout(0),
        };
        let transfer =
            self.transfer(tree, &base, Packing { directories_only: true, ..self.packing(layout) });
        if site.is_hidden {
            transfer.exec(&tar, 1, Occupants::default(), self.journal).await.map(drop)
        } else {
            transfer.upload(&self.importer.engine, &self.container.id).await.map(drop)
        }
    }

    fn packing(&self, layout: Layout) -> Packing {
        Packing {
            owner: self.owner,
            layout,
            directories_only: false,
            unpacker: Unpacker::default(),
            off_limits: Vec::new(),
        }
    }

    fn transfer(&self, tree: &Arc<Tree>, directory: &str, packing: Packing) -> Transfer {
        Transfer {
            tree: Arc::clone(tree),
            directory: directory.to_owned(),
            packing,
            limits: self.limits,
            progress: Arc::clone(self.progress),
        }
    }
}

async fn reaches(tree: &Arc<Tree>, path: &str) -> Result<bool, Failure> {
    let (tree, path) = (Arc::clone(tree), path.to_owned());
    blocking::run(move |stop| Walk::counting(&tree, Limits::NONE, stop).reaches(path.as_bytes()))
        .await
}
