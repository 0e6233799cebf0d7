//! Images: finding one, and making one that has another's layers and one more.

use std::{
    io,
    path::{Path, PathBuf},
    pin::pin,
};

use bollard::{
    models::ImageInspect,
    query_parameters::{ImportImageOptions, RemoveImageOptions},
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use longshore_messages::Timestamp;
use serde_json::{Value, json};

use super::{
    Docker, EngineError, Labels, Reason,
    docker::{LONG_CALL_TIMEOUT, NO_TIMEOUT},
    error::unless_missing,
    files::closing_on_drop,
};

#[derive(Clone)]
pub struct Image {
    pub id: String,
    /// Its names, such as `debian:12`.
    pub tags: Vec<String>,
    /// The digests of its layers as plain tars, lowest first.
    pub layers: Vec<String>,
    /// The absolute paths where each of its containers gets a volume, spelt as the engine compares them.
    pub(super) volumes: Vec<String>,
    inspected: ImageInspect,
}

impl Image {
    /// The configuration file of an image that has these layers and more labels, and is otherwise the same.
    pub fn configuration_with(&self, layers: &[String], labels: Labels) -> Value {
        let ImageInspect { config, architecture, variant, os, .. } = self.inspected.clone();
        let mut config = config.unwrap_or_default();
        config.labels.get_or_insert_default().extend(labels);
        json!({
            "created": Timestamp::now(),
            "architecture": architecture,
            "variant": variant.unwrap_or_default(),
            "os": os,
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": layers},
        })
    }
}

impl From<ImageInspect> for Image {
    fn from(found: ImageInspect) -> Self {
        let clean =
            |path: &String| PathBuf::from_iter(Path::new(path)).to_string_lossy().into_owned();
        let volumes = found.config.iter().flat_map(|config| config.volumes.iter().flatten());
        Self {
            id: found.id.clone().unwrap_or_default(),
            tags: found.repo_tags.clone().unwrap_or_default(),
            layers: found.root_fs.clone().and_then(|root| root.layers).unwrap_or_default(),
            volumes: volumes.filter(|path| path.starts_with('/')).map(clean).collect(),
            inspected: found,
        }
    }
}

impl Docker {
    /// `None` if it has to be pulled first.
    pub async fn image(&self, name: &str) -> Result<Option<Image>, EngineError> {
        Ok(unless_missing(self.client().await?.inspect_image(name).await)?.map(Image::from))
    }

    /// Takes an archive such as `docker save` makes. Dropping the future aborts the request.
    pub async fn load_image(
        &self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), EngineError> {
        let client = self.client().await?.with_timeout(NO_TIMEOUT);
        let request = async move {
            let options = ImportImageOptions { quiet: true, ..Default::default() };
            let mut reports =
                pin!(client.import_image(options, bollard::body_try_stream(archive), None));
            while reports.try_next().await?.is_some() {}
            Ok::<_, bollard::errors::Error>(())
        };
        Ok(closing_on_drop(request).await??)
    }

    /// The one function that removes images. Says whether it is gone: the engine refuses to remove
    /// one that a container has.
    pub async fn remove_image(&self, name: &str) -> Result<bool, EngineError> {
        let client = self.client().await?.with_timeout(LONG_CALL_TIMEOUT);
        let options = RemoveImageOptions { noprune: true, ..Default::default() };
        match unless_missing(client.remove_image(name, Some(options), None).await) {
            Err(error) if error.reason() == Some(&Reason::Conflict) => Ok(false),
            removed => removed.map(|_| true),
        }
    }
}
