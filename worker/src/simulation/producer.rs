//! The jobs of a schedule, and what their producers do.

use std::{cell::Cell, sync::Arc, time::Duration};

use futures_util::future::join;
use longshore_messages::{
    Call, CallError, CallErrorCode, Create, Job, OnFailure, Program, SetupCommand, Source, Start,
    Upload,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{host::UNREADABLE, uploads, world::World};
use crate::{
    call::Caller,
    clock::Time,
    engine::{ContainerSpec, Engine, fake::IMAGE},
    outlet::Sender,
    serve::memory::Queue,
};

pub const TTL: Duration = Duration::from_secs(3);
pub const SETUP: [&str; 2] = ["first", "second"];
/// The container that is there beforehand for several jobs, and the one that no job may touch.
pub const SHARED: &str = "shared";
pub const STRANGER: &str = "stranger";
const GLANCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    /// It takes no lease.
    Lasting,
    /// It renews for a while, and then releases.
    Releases,
    /// It renews for a while, and then dies.
    Dies,
    /// It dies as soon as it has sent its job.
    Vanishes,
    ReleasesEarly,
    Cancels,
}

pub struct Producer {
    pub job: Job,
    pub manner: Manner,
    /// Whether its job cannot succeed.
    pub is_doomed: bool,
    /// Until then its renewals, which were sent in time, entitle it to its container.
    pub entitled_until: Option<Time>,
    pub released_at: Option<Time>,
    /// The output of its command, and how that ended.
    pub command: Option<(Vec<u8>, Result<u8, CallErrorCode>)>,
}

pub fn command() -> Vec<String> {
    ["call", "a", "b", "c", "d", "7"].map(str::to_owned).into()
}

pub async fn make_container(world: &World, name: &str) -> String {
    let id = world.engine.create(&ContainerSpec::plain(name, &Create::new(IMAGE))).await.unwrap();
    world.engine.start(&id).await.unwrap();
    id
}

impl Producer {
    pub async fn new(world: &World, number: u64) -> Self {
        use Manner::*;
        let id = format!("job-{number}");
        let (mut job, mut is_doomed) = (Job::new(&id, &id), world.below(5) == 0);
        job.sources.push(Source::copy(if is_doomed { UNREADABLE } else { "/tree" }, "/app"));
        job.sources[0].upload = (world.below(3) == 0).then(|| {
            let mut upload = Upload::default();
            upload.id.clone_from(&id);
            upload
        });
        let mut manner =
            [Lasting, Releases, Releases, Dies, Dies, Vanishes, ReleasesEarly, Cancels]
                [world.below(8) as usize];
        match world.below(10) {
            0 | 1 => {
                (job.container, job.on_failure, manner) =
                    (SHARED.into(), Some(OnFailure::Keep), Lasting)
            }
            2 => {
                make_container(world, &id).await;
                job.on_failure = Some(OnFailure::Remove);
            }
            3 => {
                (job.container, job.create, is_doomed) =
                    (STRANGER.into(), Some(Create::new(IMAGE)), true)
            }
            kind => {
                job.create = Some(Create::new(IMAGE));
                let scripts = SETUP.into_iter().filter(|_| kind > 6);
                job.setup = scripts.map(|script| SetupCommand::new([script, "0"])).collect();
                job.on_failure = (world.below(6) == 0).then_some(OnFailure::Keep);
                // A sandbox that stays would keep a full pool full.
                manner = if manner == Lasting { Dies } else { manner };
            }
        }
        job.ttl_secs = (manner != Lasting).then_some(TTL.as_secs());
        world
            .note(format_args!("{manner:?}: {}", String::from_utf8_lossy(&job.to_json().unwrap())));
        Self { job, manner, is_doomed, entitled_until: None, released_at: None, command: None }
    }

    pub async fn live(mut self, world: Arc<World>) -> Self {
        let (id, body) = (self.job.id.clone(), self.job.to_json().unwrap());
        let sender = Sender { reply_to: Some(id.clone()), correlation_id: None };
        let control = |message: Value| {
            world.note(&message);
            world.queues.send(Queue::Control, message.to_string().as_bytes(), sender.clone());
        };
        world.pause(1500).await;
        for _ in 0..=world.below(2) {
            world.queues.send(Queue::Jobs, &body, sender.clone());
            world.pause(500).await;
        }
        match self.manner {
            Manner::Vanishes => return self,
            Manner::Cancels => control(json!({"cancel": id})),
            Manner::ReleasesEarly => {
                self.released_at = Some(world.now());
                control(json!({"release": id}));
            }
            _ => {}
        }
        let awaiting = async {
            for glances in 1..1000 {
                match glances {
                    _ if world.facts().replies.contains_key(&id) => return,
                    _ if glances % 40 == 0 => world.queues.send(Queue::Jobs, &body, sender.clone()),
                    _ if glances % 8 == 0 => control(json!({"verdict": id})),
                    _ => {}
                }
                sleep(GLANCE).await;
            }
        };
        tokio::select! {
            biased;
            () = awaiting => {}
            () = uploads::serve(&world, &self.job), if self.job.sources[0].upload.is_some() => {}
        }
        if !world.facts().replies.contains_key(&id) {
            return self;
        }
        self.entitled_until = world.facts().replies[&id].data.expires_at.map(Time::from);
        if matches!(self.manner, Manner::Releases | Manner::Dies) {
            let calls =
                self.job.create.is_some() && world.facts().replies[&id].data.error.is_none();
            let is_calling = Cell::new(calls);
            let calling = async {
                let ran = if calls { Some(run_command(&world, &id).await) } else { None };
                is_calling.set(false);
                ran
            };
            let renewing = async {
                let mut renewals = world.below(8);
                while renewals > 0 || is_calling.get() {
                    let now = world.now();
                    self.entitled_until =
                        self.entitled_until.map(|end| if now < end { now + TTL } else { end });
                    control(json!({"renew": id, "ttl_secs": TTL.as_secs()}));
                    renewals = renewals.saturating_sub(1);
                    sleep(TTL / 3).await;
                }
            };
            (self.command, ()) = join(calling, renewing).await;
        }
        if self.manner == Manner::Releases {
            self.released_at = Some(world.now());
            control(json!({"release": id}));
        }
        self
    }
}

async fn run_command(world: &Arc<World>, job_id: &str) -> (Vec<u8>, Result<u8, CallErrorCode>) {
    let (caller, mut whom, mut output) = (Caller(Arc::clone(world)), Call::default(), Vec::new());
    whom.job_id = Some(job_id.to_owned());
    let running = async {
        let (downloads, mut window) = (world.below(3) == 0, Call::MAX_DATA_BYTES);
        let program = if downloads {
            Program::Download { path: "/app".into(), exclude: Vec::new() }
        } else {
            Program::Argv(command())
        };
        let command = caller.start(&whom, "only".into(), Start::new(program)).await?;
        loop {
            let answer = if downloads {
                command.read_much(&mut window).await?
            } else {
                command.read().await?
            };
            output.extend(&answer.data);
            if let Some(end) = answer.end {
                return Ok::<_, CallError>(end.exit_code);
            }
        }
    };
    let ended = running.await.map_err(|error| error.code);
    (output, ended)
}
