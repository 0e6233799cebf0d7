//! What a container has said, and what has befallen it.

use std::{
    collections::{HashMap, VecDeque},
    future::ready,
    pin::pin,
    time::SystemTime,
};

use bollard::{
    models::EventMessage,
    query_parameters::{EventsOptions, LogsOptions},
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{Change, ChangeKind, Docker, EngineError, Tail};

/// Podman has words of its own for two of these.
const ACTIONS: [(&str, ChangeKind); 6] = [
    ("create", ChangeKind::Created),
    ("start", ChangeKind::Started),
    ("die", ChangeKind::Stopped),
    ("died", ChangeKind::Stopped),
    ("destroy", ChangeKind::Removed),
    ("remove", ChangeKind::Removed),
];

impl Docker {
    pub(super) async fn last_lines(
        &self,
        id: &str,
        most: Tail,
    ) -> Result<(Vec<u8>, bool), EngineError> {
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            tail: most.lines.to_string(),
            ..Default::default()
        };
        let (mut frames, mut tail) =
            (pin!(self.client().await?.logs(id, Some(options))), VecDeque::new());
        let (mut lines, mut bytes) = (0, 0);
        while let Some(frame) = frames.next().await.transpose()? {
            (lines, bytes) = (lines + 1, bytes + frame.as_ref().len());
            tail.extend(frame.as_ref());
            tail.drain(..tail.len().saturating_sub(most.bytes));
        }
        Ok((tail.into(), lines >= most.lines || bytes > most.bytes))
    }

    pub(super) async fn events(&self) -> BoxStream<'static, Change> {
        let Ok(client) = self.client().await else { return stream::empty().boxed() };
        let filters = HashMap::from([
            ("type".to_owned(), vec!["container".to_owned()]),
            ("event".to_owned(), ACTIONS.iter().map(|(action, _)| (*action).to_owned()).collect()),
        ]);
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
