//! Gives the engine an image that has one more layer than another, through `docker load`.
//!
//! An engine reads no layer of an archive that it has already. So an empty tar stands in for each of
//! those, and the cost is that of the new layer alone.

use std::io;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::Header;
use tokio::sync::mpsc;

use super::image_name;
use crate::{
    engine::{Docker, Image},
    fill::{FillError, overlay::directories_in_image, transport::tar_of_directories},
    snapshot::{Snapshot, SnapshotError, Stack},
};

/// The image has this, with the snapshot's id. So no two are the same, and each child has it too.
const LABEL: &str = "longshore.snapshot";
const BLOCK_BYTES: usize = 512;
/// Every tar ends like this.
const EMPTY_TAR: &[u8] = &[0; 2 * BLOCK_BYTES];

/// The new image has the settings of `like`, the layers `below`, and then the `changes` to the root,
/// which are a tar of that `length`.
pub(super) async fn load(
    engine: &Docker,
    snapshot: &Snapshot,
    (like, below): (&Image, &[String]),
    (mut changes, length): (mpsc::Receiver<Bytes>, u64),
    overlays: &[Stack],
) -> Result<Image, FillError> {
    let mut directories = tar_of_directories(&directories_in_image(snapshot.id(), overlays));
    if length > 0 {
        directories.truncate(directories.len() - EMPTY_TAR.len());
    }
    let opening = header("layer.tar", length.saturating_add(directories.len() as u64));
    let layer =
        stream::iter([directories]).chain(stream::poll_fn(move |task| changes.poll_recv(task)));

    // The configuration has the layer's digest, and so comes after it.
    let (name, labels) = (image_name(snapshot), [(LABEL.to_owned(), snapshot.id().to_owned())]);
    // Podman refuses one file for two layers.
    let stand_ins = Vec::from_iter((0..below.len()).map(|index| format!("empty-{index}.tar")));
    let files = [&stand_ins[..], &["layer.tar".to_owned()]].concat();
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": files}]);
    let (like, mut digests, mut hash) = (like.clone(), below.to_vec(), Sha256::new());
    let layer_and_configuration = layer.map(Some).chain(stream::iter([None])).map(move |chunk| {
        if let Some(chunk) = chunk {
            hash.update(&chunk);
            return Ok(chunk);
        }
        digests.push(format!("sha256:{}", hex::encode(hash.finalize_reset())));
        file("config.json", like.configuration_with(&digests, labels.clone().into()).to_string())
    });
    let mut rest = Vec::from_iter(stand_ins.iter().map(|name| file(name, EMPTY_TAR)));
    rest.extend([file("manifest.json", manifest.to_string()), Ok(EMPTY_TAR.into())]);
    engine
        .load_image(
            stream::iter([opening]).chain(layer_and_configuration).chain(stream::iter(rest)),
        )
        .await?;
    Ok(engine.image(&name).await?.ok_or(SnapshotError::Disturbed)?)
}

fn header(name: &str, size: u64) -> io::Result<Bytes> {
    let mut header = Header::new_gnu();
    header.set_path(name)?;
    header.set_size(size);
    header.set_mode(0o600);
    header.set_cksum();
    Ok(header.as_bytes().to_vec().into())
}

fn file(name: &str, content: impl AsRef<[u8]>) -> io::Result<Bytes> {
    let content = content.as_ref();
    let mut bytes = [&header(name, content.len() as u64)?, content].concat();
    bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    Ok(bytes.into())
}
