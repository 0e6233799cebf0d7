//! What a container has said, and what has befallen it.

use std::{collections::HashMap, future::ready, pin::pin, time::SystemTime};

use bollard::{
    models::EventMessage,
    query_parameters::{EventsOptions, LogsOptions},
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{Change, ChangeKind, Docker};

/// Podman has words of its own for two of these.
const ACTIONS: [(&str, ChangeKind); 7] = [
    ("create", ChangeKind::Created),
    ("start", ChangeKind::Started),
    ("die", ChangeKind::Stopped),
    ("died", ChangeKind::Stopped),
    ("oom", ChangeKind::OutOfMemory),
    ("destroy", ChangeKind::Removed),
    ("remove", ChangeKind::Removed),
];
const LOG_LINES: usize = 20;
const LOG_BYTES: usize = 2 << 10;

impl Docker {
    pub(super) async fn last_lines(&self, id: &str) -> Vec<u8> {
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

    /// The changes of one container, or of all.
    pub(super) async fn events(&self, container: Option<&str>) -> BoxStream<'static, Change> {
        let Ok(client) = self.client().await else { return stream::empty().boxed() };
        let mut filters = HashMap::from([
            ("type".to_owned(), vec!["container".to_owned()]),
            ("event".to_owned(), ACTIONS.iter().map(|(action, _)| (*action).to_owned()).collect()),
        ]);
        filters.extend(container.map(|id| ("container".to_owned(), vec![id.to_owned()])));
        // The request is sent only when the stream is first read.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since = Some(format!("{}.{:09}", now.as_secs(), now.subsec_nanos()));
        let options = EventsOptions { since, until: None, filters: Some(filters) };
        let events = client.events(Some(options)).take_while(|event| ready(event.is_ok()));
        events.filter_map(|event| ready(event.ok().and_then(change_of))).boxed()
    }
}

fn change_of(event: EventMessage) -> Option<Change> {
    let (action, actor) = (event.action?, event.actor?);
    let (_, kind) = ACTIONS.into_iter().find(|(word, _)| *word == action)?;
    let mut labels = actor.attributes.unwrap_or_default();
    Some(Change { id: actor.id?, name: labels.remove("name").unwrap_or_default(), labels, kind })
}
