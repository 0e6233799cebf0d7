//! A guest in memory. Its table is the real one. Its commands print their words, with a pause before each.

#[path = "../../guest/table.rs"]
#[allow(dead_code, reason = "these commands read no input")]
mod table;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::{sync::watch, time::timeout};

use self::table::Table;
use super::{
    producer,
    world::{Sabotage, World},
};
use crate::{
    call::protocol::{self, End, Greeting, MAGIC, Request},
    engine::{Input, Output, Process},
};

const PAUSE_MS: u64 = 300;

pub struct Guest {
    instance: u64,
    state: Mutex<State>,
    news: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    table: Table,
    /// For each running command: its id, when it next prints, and the words that are left.
    running: Vec<(String, u64, VecDeque<String>)>,
    is_dead: bool,
}

struct Relay {
    world: Arc<World>,
    guest: Arc<Guest>,
    container_id: String,
    connection: u64,
}

/// The last word of a command is its exit code.
pub fn output_of(words: &[String]) -> Vec<u8> {
    words[..words.len() - 1].concat().into_bytes()
}

impl Guest {
    pub fn kill(&self) {
        self.state.lock().unwrap().is_dead = true;
        self.news.send_replace(());
    }
}

/// Starts the container's guest if it has none.
pub fn relay(world: &Arc<World>, container_id: &str) -> Process {
    let (instance, connection) = (world.below(u64::MAX), world.below(u64::MAX));
    let new =
        || Arc::new(Guest { instance, state: Mutex::default(), news: watch::Sender::default() });
    let guest = world.history(container_id, |it| Arc::clone(it.guest.get_or_insert_with(new)));
    let greeting =
        [MAGIC, &protocol::frame(&Greeting { address: 0, instance: guest.instance })].concat();
    let relay = Arc::new(Relay {
        world: Arc::clone(world),
        guest,
        container_id: container_id.to_owned(),
        connection,
    });
    let replies =
        stream::unfold(Arc::clone(&relay), async |relay| Some((relay.next_reply().await?, relay)));
    let output =
        stream::iter([greeting]).chain(replies).map(|bytes| Ok(Output::Stdout(bytes.into())));
    Process {
        input: Box::new(relay),
        output: output.boxed(),
        ..Process::ended(Output::Stdout("".into()), 0)
    }
}

impl Relay {
    fn now(&self) -> u64 {
        self.world.now().0.unsigned_abs()
    }

    /// `None` once the guest is dead, or the engine has dropped the exec.
    async fn next_reply(&self) -> Option<Vec<u8>> {
        let mut news = self.guest.news.subscribe();
        loop {
            let now = self.now();
            let wake_at = {
                let state = &mut *self.guest.state.lock().unwrap();
                let next_word_at = state.advance(now);
                match state.table.reply(self.connection, now) {
                    _ if state.is_dead => return None,
                    Ok(reply) => return (!self.world.is_lost()).then(|| protocol::frame(&reply)),
                    Err(due_at) => due_at.min(next_word_at),
                }
            };
            let _ =
                timeout(Duration::from_millis((wake_at - now).min(60_000)), news.changed()).await;
        }
    }
}

impl State {
    /// Says when a command next prints.
    fn advance(&mut self, now: u64) -> u64 {
        for (id, due_at, words) in &mut self.running {
            while let Some(word) = words.pop_front_if(|_| *due_at <= now) {
                *due_at += PAUSE_MS;
                match self.table.entry(id) {
                    Some(entry) if words.is_empty() => {
                        entry.finish(End { exit_code: word.parse().ok(), ..End::default() }, now)
                    }
                    Some(entry) => entry.print(false, word.as_bytes(), now),
                    None => {}
                }
            }
        }
        self.running.retain(|(_, _, words)| !words.is_empty());
        self.running.iter().map(|(_, due_at, _)| *due_at).min().unwrap_or(u64::MAX)
    }
}

#[async_trait]
impl Input for Arc<Relay> {
    async fn write(&mut self, frame: &[u8]) -> bool {
        self.world.pause(10).await;
        let (request, now) = (protocol::parse::<Request>(&frame[4..]).unwrap(), self.now());
        let (id, start, state) = (
            request.command_id.clone(),
            request.start.clone(),
            &mut *self.guest.state.lock().unwrap(),
        );
        let is_new = !state.is_dead && state.table.take(self.connection, request, now);
        if let Some(start) =
            start.filter(|_| is_new || self.world.sabotage == Some(Sabotage::StartEveryCopy))
        {
            let words =
                if start.words[1] == "download" { producer::command() } else { start.words };
            self.world.history(&self.container_id, |it| it.commands.push(words[0].clone()));
            state.running.push((id, now, words.into()));
        }
        self.guest.news.send_replace(());
        !state.is_dead
    }

    async fn close(&mut self) {}
}
