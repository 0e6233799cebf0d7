//! What a container has said, and what has befallen it.

use std::pin::pin;

use bollard::query_parameters::{EventsOptions, LogsOptions};
use futures_util::StreamExt;

use super::Engine;

const LOG_LINES: usize = 20;
const LOG_BYTES: usize = 2 << 10;

impl Engine {
    /// The end of what the container's own command has printed. Some log drivers keep nothing.
    pub async fn log_tail(&self, id: &str) -> Vec<u8> {
        let (Ok(client), mut tail) = (self.client().await, Vec::new()) else { return Vec::new() };
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            tail: LOG_LINES.to_string(),
            ..Default::default()
        };
        let mut frames = pin!(client.logs(id, Some(options)));
        while let Some(Ok(frame)) = frames.next().await {
            tail.extend_from_slice(&frame.into_bytes());
            tail.drain(..tail.len().saturating_sub(LOG_BYTES));
        }
        tail
    }

    /// Returns when the kernel next kills a process of the container for want of memory. Only an
    /// event tells of that, unless the process was the main one.
    pub async fn out_of_memory(&self, id: &str) {
        let filters = [("container", id), ("event", "oom")];
        let filters = filters.map(|(key, value)| (key.to_owned(), vec![value.to_owned()]));
        let options = EventsOptions { filters: Some(filters.into()), ..Default::default() };
        if let Ok(client) = self.client().await
            && let Some(Ok(_)) = pin!(client.events(Some(options))).next().await
        {
            return;
        }
        std::future::pending().await
    }
}
