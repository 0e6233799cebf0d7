//! Takes a snapshot: pauses the sandbox, reads what it has changed, resumes it, and makes the parts.

use std::collections::BTreeMap;

use futures_util::stream;
use longshore_messages::Owner;
use tokio::sync::mpsc;

use super::{
    capture::{Capture, Tar},
    helper_name, image,
    mounts::Mounts,
    volume_name,
};
use crate::{
    call::protocol::Captured,
    engine::{Container, Engine, HelperSpec, Image, OnConflict, State},
    fill::{FillError, Journal, Loader, Note, Parent, overlay::Helper},
    printable,
    sandbox::MANAGED_LABEL,
    snapshot::{Content, Layer, Refusal, Snapshot, SnapshotError, Stack, Top},
};

/// After this many snapshots of one another, the next has all their changes in one layer. An
/// overlay's options have room for about twice as many.
const MAX_DEPTH: usize = 16;
/// Docker takes 125, with two that it adds for a container.
const MAX_IMAGE_LAYERS: usize = 120;
const MAX_LEFT_OUT: usize = 20;
/// The helper reads on while the engine gets ready for the image.
const CHUNKS_AHEAD: usize = 16;
/// Where the keeper has the new volume.
const NEW_VOLUME: &str = "/.longshore-layers";

struct Taking<'a> {
    loader: &'a Loader,
    snapshot: &'a Snapshot,
    container: &'a Container,
    /// Its views have only the layers that the new ones are to lie on.
    mounts: Mounts,
    /// The sandbox's image.
    image: Image,
    /// The image that the new layer is to lie on, if there is one.
    below: Option<Image>,
}

pub async fn take(
    loader: &Loader,
    snapshot: &Snapshot,
    parent: Parent,
    journal: &mut dyn Journal,
) -> Result<(), FillError> {
    let (engine, Parent { container, create, began_with }) = (&loader.engine, parent);
    if container.state == State::Stopped {
        return Err(Refusal::Stopped(container.exit_code).into());
    }
    let (first_image_id, image_layers) = match began_with {
        Some(content) => (content.first_image_id, content.image_layers),
        None => (container.image_id.clone(), BTreeMap::new()),
    };
    let mut content = Content { create, first_image_id, image_layers, ..Content::default() };
    let taking = Taking::new(loader, snapshot, &container, &mut content).await?;

    let helper = taking.create_helper().await?;
    // After an error the sandbox may still be paused, and the helper may still run.
    let (mut capture, captured) = match taking.begin(&helper).await {
        Ok(begun) => begun,
        Err(error) => return taking.inspect().await.and(Err(error)),
    };
    let content = taking.describe(content, &captured)?;
    let (root, others) = captured.layers.split_first().ok_or(SnapshotError::Disturbed)?;
    journal.admit(&content).await?;
    if let Some(directory) = engine.data_directory().await? {
        // The engine copies an archive to its disk before it unpacks the layers.
        let sizes = captured.layers.iter().map(|layer| layer.disk_bytes);
        let wanted = sizes.fold(root.length, u64::saturating_add);
        loader.make_room_for("the snapshot", wanted, &directory).await?;
    }

    let (sender, changes) = mpsc::channel(CHUNKS_AHEAD);
    let reading = async {
        let read = match capture.pass_on(root, sender).await {
            Ok(()) => capture.spool(others, &loader.settings.cache).await,
            Err(error) => Err(error),
        };
        let (now, tars) = (taking.inspect().await?, read?);
        if now.state != State::Paused || now.has_changed_since(&container) {
            return Err(SnapshotError::Disturbed.into());
        }
        engine.resume(&container.id).await?;
        journal.note(Note::Resumed).await;
        loader.overlays.remove_helpers(vec![helper]).await;
        Ok::<_, FillError>(tars)
    };
    let below = taking.below.as_ref().map_or(&[][..], |image| &image.layers);
    let loading = image::load(
        engine,
        snapshot,
        (&taking.image, below),
        (changes, root.length),
        &content.overlays,
    );
    let (tars, image) = tokio::join!(reading, loading);
    let content = taking.keep(content, &tars?, image?).await?;
    journal.note(Note::Made(content.into())).await;
    Ok(())
}

impl<'a> Taking<'a> {
    /// Chooses the layers that the new ones are to lie on, and takes the others out of `content`.
    async fn new(
        loader: &'a Loader,
        snapshot: &'a Snapshot,
        container: &'a Container,
        content: &mut Content,
    ) -> Result<Self, FillError> {
        let engine = &loader.engine;
        let image = engine.image(&container.image_id).await?.ok_or(SnapshotError::Disturbed)?;
        let has_room = |image: &Image| image.layers.len() < MAX_IMAGE_LAYERS;
        let mut below = Some(image.clone());
        if content.image_layers.len() >= MAX_DEPTH || !has_room(&image) {
            below = engine.image(&content.first_image_id).await?.filter(has_room);
            content.image_layers.clear();
        }
        let mut mounts = Mounts::of(loader, container).await?;
        for view in mounts.views.iter_mut().filter(|view| view.layers.len() > MAX_DEPTH) {
            view.layers = Vec::from_iter(view.layers.pop());
        }
        Ok(Self { loader, snapshot, container, mounts, image, below })
    }

    /// Its root and its volumes are what the sandbox's files are compared with.
    async fn create_helper(&self) -> Result<Helper, FillError> {
        let Loader { engine, overlays, settings, .. } = self.loader;
        let older_root = if self.below.is_some() { "/" } else { "" };
        let limit = settings.rules.snapshot_bytes.to_string();
        let mut words = Vec::from(["capture", &limit, older_root].map(String::from));
        let mut volumes = vec![overlays.guest_volume()];
        for dest in &self.mounts.volumes {
            words.extend(["volume".to_owned(), dest.clone()]);
        }
        for (index, view) in self.mounts.views.iter().enumerate() {
            let (volume, older) = overlays.read_only_view(&view.layers);
            let prefix = format!(".{NEW_VOLUME}/{index}");
            words.extend(["overlay".to_owned(), view.dest.clone(), older, prefix]);
            volumes.push(volume);
        }
        let (job_id, image) = (self.snapshot.job_id(), self.below.as_ref().unwrap_or(&self.image));
        let spec = HelperSpec {
            name: helper_name(self.snapshot),
            volumes,
            reads: Some((self.container, words)),
            ..overlays.helper_spec(job_id, image)
        };
        let id = engine.create_helper(&spec).await?;
        let helper = engine.inspect(&id).await?.ok_or(SnapshotError::Disturbed)?;
        overlays.install_guest(job_id, &helper).await?;
        Ok(Helper { id })
    }

    async fn begin(&self, helper: &Helper) -> Result<(Capture, Captured), FillError> {
        let Loader { engine, settings, .. } = self.loader;
        engine.pause(&self.container.id).await?;
        let output = engine.run_helper(&helper.id).await?;
        let mut capture = Capture::new(output, settings.rules.snapshot_bytes);
        let captured = capture.report().await?;
        Ok((capture, captured))
    }

    /// Says what has become of the sandbox, which explains any other error.
    async fn inspect(&self) -> Result<Container, FillError> {
        let now = self.loader.containers.inspect(&self.container.reference()).await?;
        if now.state == State::Stopped {
            Err(Refusal::Stopped(now.exit_code).into())
        } else {
            Ok(now)
        }
    }

    /// A new layer's `directory` is still relative to its volume.
    fn describe(
        &self,
        mut content: Content,
        captured: &Captured,
    ) -> Result<Content, SnapshotError> {
        let (root, layers) = match &captured.layers[..] {
            [root, layers @ ..] if layers.len() == self.mounts.views.len() => (root, layers),
            _ => return Err(SnapshotError::Disturbed),
        };
        content.image_layers.insert(self.snapshot.id().to_owned(), root.disk_bytes);
        content.volumes.clone_from(&self.mounts.volumes);
        let bytes = layers.iter().map(|layer| layer.disk_bytes).sum();
        for (index, (view, layer)) in self.mounts.views.iter().zip(layers).enumerate() {
            let (directory, volume) = (index.to_string(), volume_name(self.snapshot));
            let new =
                (layer.length > 0).then_some(Layer { directory, volume, marker: None, bytes });
            let owner = Owner { uid: layer.uid, gid: layer.gid };
            content.overlays.push(Stack {
                dest: view.dest.clone(),
                layers: new.into_iter().chain(view.layers.clone()).collect(),
                top: Top { owner, mode: layer.mode, mtime: layer.mtime.cast_signed() },
                has_hard_links: view.has_hard_links || layer.has_hard_links,
            });
        }
        let shared = self.mounts.shared.iter().filter(|path| !captured.left_out.contains(path));
        let left_out = captured.left_out.iter().chain(shared).take(MAX_LEFT_OUT);
        content.left_out = left_out.map(printable::text).collect();
        Ok(content)
    }

    /// Creates the keeper, and through it fills the volume with the overlays' tars.
    async fn keep(
        &self,
        mut content: Content,
        tars: &[Tar],
        image: Image,
    ) -> Result<Content, FillError> {
        let Loader { engine, overlays, .. } = self.loader;
        let name = volume_name(self.snapshot);
        let names = content.overlays.iter().flat_map(Stack::volume_names);
        let mut volumes = overlays.holds(names.filter(|older| **older != name));
        let new =
            content.overlays.iter().flat_map(|stack| &stack.layers).find(|it| it.volume == name);
        volumes.extend(new.map(|layer| overlays.frozen_volume(&name, NEW_VOLUME, layer.bytes)));
        let keeper = HelperSpec {
            name: self.snapshot.keeper_name(),
            labels: overlays.labels(&[(MANAGED_LABEL, "false")]),
            volumes,
            ..overlays.helper_spec("", &image)
        };
        let keeper_id = engine.create_helper(&keeper).await?;
        for tar in tars.iter().filter(|tar| !tar.is_empty()) {
            // From anywhere else, the engine would refuse a symlink that leads out of its directory.
            engine.upload(&keeper_id, "/", OnConflict::Refuse, stream::iter(tar.chunks())).await?;
        }
        for layer in content.overlays.iter_mut().flat_map(|stack| &mut stack.layers) {
            if layer.volume == name {
                let volume = engine.volume(&name).await?.ok_or(SnapshotError::Disturbed)?;
                layer.directory = format!("{}/{}", volume.directory, layer.directory);
            }
        }
        if !overlays.are_intact(&content.overlays).await? {
            return Err(SnapshotError::Disturbed.into());
        }
        Ok(Content { image_id: image.id, ..content })
    }
}
