//! Holds what the workers said and did against the guarantees.

use std::time::Duration;

use longshore_messages::{CallErrorCode, Compensation, ErrorCode, Event};
use tokio::time::sleep;

use super::{
    guest::output_of,
    producer::{Manner, Producer, SETUP, SHARED, STRANGER, command},
    schedule::Blow,
    snapshots,
    world::{Facts, World},
};
use crate::{clock::Time, engine::Engine, sandbox::State, settings::Rules};

/// How long the pool gets to clean up once the blows are over.
const SETTLING_SECONDS: u32 = 45;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    NoVerdict,
    TwoVerdicts,
    /// A doomed job succeeded, or a sound one failed with nothing to blame.
    WrongVerdict,
    /// A success whose copy is not whole, or whose set-up commands have not run exactly once.
    FalseSuccess,
    /// A verdict says that a container was removed, and it was still there.
    FalseRemoval,
    WrittenAfterVerdict,
    TwoWriters,
    LiveSandboxLost,
    ContainerLeft,
    StrangerRemoved,
    TooManySandboxes,
    /// A message, or a place that is still taken.
    WorkLeft,
    TaskDied,
    CommandRanTwice,
    /// Output that is lost or repeated, or an exit code that is not the command's.
    WrongResult,
    /// A caller got an error, though nothing had harmed its guest.
    CommandLost,
    /// It went within its lease, or under a child.
    SnapshotLost,
    SnapshotLeft,
    HalfSnapshotUsed,
    PreparedTwice,
    LeftPaused,
}

pub async fn check(world: &World, producers: &[Producer], blows: &[Blow], rules: Rules) {
    let mut left = Vec::new();
    for _ in 0..SETTLING_SECONDS {
        left = leftovers(world, producers).await;
        if left.is_empty() && world.tasks.is_outside_idle() {
            break;
        }
        sleep(Duration::from_secs(1)).await;
    }
    for name in [SHARED, STRANGER] {
        if world.engine.inspect(name).await.unwrap().is_none() {
            left.push((Violation::StrangerRemoved, name.to_owned()));
        }
    }
    let facts = &mut *world.facts();
    for producer in producers {
        left.extend(
            judge(facts, producer, blows).into_iter().map(|found| (found, producer.job.id.clone())),
        );
    }
    if rules.max_sandboxes.is_some_and(|limit| most_at_once(facts, producers) > limit as usize) {
        left.push((Violation::TooManySandboxes, String::new()));
    }
    facts.violations.extend(left);
}

fn verdict_of(facts: &Facts, producer: &Producer) -> Option<Event> {
    Some(Event::parse(facts.verdicts.get(&producer.job.id)?.first()?).unwrap())
}

async fn leftovers(world: &World, producers: &[Producer]) -> Vec<(Violation, String)> {
    let may_stay = |name: &str| {
        let Some(producer) = producers.iter().find(|it| it.job.id == name) else {
            return !name.starts_with("job-");
        };
        let is_pools = producer.job.create.is_some();
        match verdict_of(&world.facts(), producer) {
            Some(verdict) => {
                !is_pools && producer.manner == Manner::Lasting && verdict.data.error.is_none()
            }
            None => !is_pools,
        }
    };
    let names = world.engine.list().await.unwrap().into_values().map(|it| it.name);
    let mut left = Vec::from_iter(
        names.filter(|name| !may_stay(name)).map(|name| (Violation::ContainerLeft, name)),
    );
    let rows = world.ledger.try_read(|tables| tables.present_sandboxes()).unwrap();
    let open = rows.iter().filter(|it| it.state() != State::Awaited);
    left.extend(open.map(|it| (Violation::WorkLeft, format!("{it:?}"))));
    left.extend((world.queues.count() > 0).then(|| (Violation::WorkLeft, "a message".to_owned())));
    left.extend(snapshots::leftovers(world));
    left
}

fn judge(facts: &Facts, producer: &Producer, blows: &[Blow]) -> Vec<Violation> {
    let Producer { job, manner, is_doomed, entitled_until, released_at, command: ran } = producer;
    let Some(Event { data, time, .. }) = verdict_of(facts, producer) else {
        let is_purged = *manner == Manner::Vanishes && blows.contains(&Blow::PurgeJobs);
        return Vec::from_iter((!is_purged).then_some(Violation::NoVerdict));
    };
    let (copies, code) = (&facts.verdicts[&job.id], data.error.as_ref().map(|error| &error.code));
    let history = data.container.as_ref().and_then(|container| facts.containers.get(&container.id));
    let is_any = |causes: &[Blow]| causes.iter().any(|cause| blows.contains(cause));
    let is_fair = match code {
        None => !is_doomed,
        Some(ErrorCode::SourceUnreadable | ErrorCode::ContainerExists) => *is_doomed,
        Some(ErrorCode::SourceNotFound) => {
            *manner == Manner::Vanishes && job.sources[0].upload.is_some()
        }
        Some(ErrorCode::Cancelled) => matches!(manner, Manner::Cancels | Manner::ReleasesEarly),
        Some(ErrorCode::EngineError) => is_any(&[Blow::LoseAnswers, Blow::KillGuest]),
        Some(ErrorCode::WorkerLost) => {
            is_any(&[Blow::Kill, Blow::FillDiskAndKill]) && blows.len() > 2
        }
        // Each answer that an upload loses costs it seconds.
        Some(ErrorCode::Timeout)
            if job.sources[0].upload.is_some() && is_any(&[Blow::LoseAnswers]) =>
        {
            true
        }
        Some(ErrorCode::Timeout) => is_any(&[Blow::Freeze, Blow::FillDisk]) && blows.len() > 1,
        Some(_) => is_any(&[Blow::KillContainer, Blow::RemoveContainer]),
    };
    let is_whole = history.is_some_and(|it| {
        it.copies.get(&job.id) == Some(&true)
            && it.commands.iter().filter(|name| *name != "call").eq(&SETUP[..job.setup.len()])
    });
    let removed_at = history.filter(|it| !it.is_harmed).and_then(|it| it.removed_at);
    let lease_end = entitled_until.or(data.expires_at.map(Time::from)).unwrap_or(Time(i64::MAX));
    let is_meant_to_stay = code.is_none() || data.compensation == Some(Compensation::Kept);
    let is_early =
        removed_at.is_some_and(|at| at < lease_end.min(released_at.unwrap_or(lease_end)));
    let is_still_there =
        history.is_none_or(|it| !it.is_harmed) && removed_at.is_none_or(|at| at > time.into());
    let runs = history.map_or(0, |it| it.commands.iter().filter(|name| *name == "call").count());
    let whole = output_of(&command());
    let is_wrong = ran.as_ref().is_some_and(|(output, end)| match end {
        Ok(exit_code) => (output, *exit_code, runs) != (&whole, 7, 1),
        Err(_) => !whole.starts_with(output),
    });
    // Its lease may have ended before its verdict came.
    let has_excuse = |code: &CallErrorCode| match code {
        CallErrorCode::SandboxLost => {
            history.is_some_and(|it| it.is_harmed)
                || *entitled_until <= data.expires_at.map(Time::from)
        }
        CallErrorCode::Unavailable => blows.len() > 1,
        _ => is_any(&[Blow::KillGuest]),
    };
    let findings = [
        (Violation::CommandRanTwice, runs > 1),
        (Violation::WrongResult, is_wrong),
        (Violation::CommandLost, matches!(ran, Some((_, Err(code))) if !has_excuse(code))),
        (Violation::TwoVerdicts, copies.iter().any(|copy| *copy != copies[0])),
        (Violation::WrongVerdict, !is_fair),
        (Violation::FalseSuccess, code.is_none() && !is_whole),
        (
            Violation::FalseRemoval,
            data.compensation == Some(Compensation::Removed) && is_still_there,
        ),
        (Violation::LiveSandboxLost, is_meant_to_stay && is_early),
    ];
    findings.into_iter().filter_map(|(violation, applies)| applies.then_some(violation)).collect()
}

/// The most containers that the pool has handed out at one time.
fn most_at_once(facts: &Facts, producers: &[Producer]) -> usize {
    let span = |producer| {
        let verdict = verdict_of(facts, producer).filter(|verdict| verdict.data.error.is_none())?;
        let history =
            facts.containers.get(&verdict.data.container?.id).filter(|it| !it.is_harmed)?;
        Some(Time::from(verdict.time)..history.removed_at.unwrap_or(Time(i64::MAX)))
    };
    let spans =
        Vec::from_iter(producers.iter().filter(|it| it.job.create.is_some()).filter_map(span));
    spans
        .iter()
        .map(|one| spans.iter().filter(|other| other.contains(&one.start)).count())
        .max()
        .unwrap_or(0)
}
