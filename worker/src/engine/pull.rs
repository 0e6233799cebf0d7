//! Pulling an image.

use std::collections::HashMap;

use bollard::{BollardRequest, models::CreateImageInfo, query_parameters::CreateImageOptions};
use futures_util::TryStreamExt;

use super::{Docker, EngineError, Reason, docker::NO_TIMEOUT, login::Login};

impl Docker {
    /// `downloaded` is told of the bytes as they arrive.
    pub async fn pull(
        &self,
        image: &str,
        login: Option<Login>,
        downloaded: impl Fn(u64),
    ) -> Result<(), EngineError> {
        // Without a tag the engine would pull every tag of the repository.
        let is_pinned = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        let tag = (!is_pinned).then(|| "latest".to_owned());
        let options =
            CreateImageOptions { from_image: Some(image.to_owned()), tag, ..Default::default() };
        let mut client = self.client().await?.with_timeout(NO_TIMEOUT);
        if login.is_some() {
            // This replaces the modifier that names the API's version. A pull is alike in all of them.
            client = client.with_request_modifier(with_login_in_base64url);
        }
        let mut reports = client.create_image(Some(options), None, login.map(|login| login.0));
        let mut layers = Layers::default();
        let refused = |error| EngineError::read_with(error, Reason::of_pull);
        while let Some(report) = reports.try_next().await.map_err(refused)? {
            downloaded(layers.new_bytes(report));
        }
        Ok(())
    }
}

/// bollard 0.21 writes the login in standard base64. The engine reads base64url, and takes what it
/// cannot read for no login at all.
fn with_login_in_base64url(mut request: BollardRequest) -> BollardRequest {
    if let Some(header) = request.headers_mut().get_mut("X-Registry-Auth")
        && let Ok(text) = header.to_str()
        && let Ok(mended) = text.replace('+', "-").replace('/', "_").parse()
    {
        *header = mended;
    }
    request
}

/// The bytes of each layer that have been counted, and its size.
#[derive(Default)]
struct Layers(HashMap<String, (i64, i64)>);

impl Layers {
    fn new_bytes(&mut self, report: CreateImageInfo) -> u64 {
        let (counted, size) = self.0.entry(report.id.unwrap_or_default()).or_default();
        let detail = report.progress_detail.unwrap_or_default();
        let arrived = match report.status.as_deref() {
            Some("Downloading") => {
                *size = detail.total.unwrap_or(0);
                detail.current.unwrap_or(0)
            }
            // The engine reports only now and then, and so misses the last bytes.
            Some("Download complete") => *size,
            _ => 0,
        };
        let before = std::mem::replace(counted, arrived.max(*counted));
        counted.abs_diff(before)
    }
}
