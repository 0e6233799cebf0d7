//! Compares what the workers said with what the engine holds.
//!
//! It allows no job without one verdict, no incomplete success, and no set-up or command that ran twice or came
//! back wrong. No healthy container may be removed or written again, none may outlive or precede its lease's end,
//! and no container or volume may leak. At least 95% of the sound jobs must succeed.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    time::Duration,
};

use longshore_tests::*;

use crate::{
    clients::{PLACES, Use},
    jobs::{LARGE_TREE, Life, MARKER, Planned, RAN, SHORT_TTL},
    world::World,
};

/// The codes that a job can earn by being hit in each of its attempts.
const BAD_LUCK: [&str; 2] = ["engine_error", "worker_lost"];
/// The share of the sound jobs that must succeed, in spite of the blows.
const FLOOR_PERCENT: usize = 95;

/// The ids of the jobs for which each promise was broken.
#[derive(Debug, Default, PartialEq)]
pub struct Violations {
    pub without_verdict: Vec<String>,
    pub conflicting_verdicts: Vec<String>,
    pub wrong_verdicts: Vec<String>,
    pub leaked_containers: Vec<String>,
    pub healthy_removed_or_rewritten: Vec<String>,
    pub incomplete_successes: Vec<String>,
    pub past_their_end: Vec<String>,
    pub removed_before_their_end: Vec<String>,
    pub commands_not_run_once: Vec<String>,
    /// These are the ids of containers. What dead clients leave counts as leaked.
    pub lost_by_live_clients: Vec<String>,
    pub past_the_limit: Vec<String>,
    /// This says in words which floor was missed.
    pub too_few_successes: Vec<String>,
}

pub fn check(world: &World) -> Violations {
    let listed =
        world.private.engine.docker(&["ps", "-a", "--no-trunc", "--format", "{{.Names}} {{.ID}}"]);
    let containers: HashMap<_, _> =
        listed.ok().lines().filter_map(|line| line.split_once(' ')).collect();
    let (mut found, mut sound_successes, mut fast_successes) = (Violations::default(), 0, 0);
    for planned in &world.jobs {
        let id = planned.job.text("/id");
        let note =
            |list: &mut Vec<String>, applies: bool| list.extend(applies.then(|| id.to_owned()));
        let Some(verdicts) = world.verdicts.get(id) else {
            note(&mut found.without_verdict, true);
            continue;
        };
        note(
            &mut found.conflicting_verdicts,
            verdicts.iter().any(|verdict| *verdict != verdicts[0]),
        );
        let event: Value = serde_json::from_slice(&verdicts[0]).unwrap();
        let code = event["data"]["error"]["code"].as_str();
        if code != planned.doom {
            println!("{id}: {}", event["data"]["error"]);
            let has_no_creator = planned.follows_a_creator && code == Some("container_not_found");
            let is_released = planned.life == Life::ReleasedEarly && code == Some("cancelled");
            // A blow may restart a container that the job has started.
            let is_stopped = matches!(code, Some("setup_failed" | "start_failed"))
                && event.text("/data/error/message").starts_with("the container stopped");
            note(
                &mut found.wrong_verdicts,
                !has_no_creator
                    && !is_released
                    && !is_stopped
                    && !code.is_some_and(|code| BAD_LUCK.contains(&code)),
            );
        }
        let container = containers.get(planned.job.text("/container")).copied();
        if code.is_none() && planned.job["setup"].is_array() {
            let is_right = event["data"]["setup"][2]["exit_code"] == 0
                && (container.is_none() || file_is(world, planned, "/ran", RAN));
            note(&mut found.commands_not_run_once, !is_right);
        }
        if planned.life != Life::Lasting && (code.is_none() || planned.job["on_failure"] == "keep")
        {
            note(&mut found.past_their_end, container.is_some());
            let is_early = was_removed_early(world, planned, &event).unwrap_or(container.is_none());
            note(&mut found.removed_before_their_end, is_early);
            sound_successes += usize::from(code.is_none() && planned.life != Life::ReleasedEarly);
        } else if code.is_some() {
            note(
                &mut found.leaked_containers,
                container.is_some() && planned.job["on_failure"] != "keep",
            );
        } else if container != Some(event.text("/data/container/id")) {
            note(&mut found.healthy_removed_or_rewritten, true);
        } else {
            let (is_rewritten, is_incomplete) = compare(world, planned);
            note(&mut found.healthy_removed_or_rewritten, is_rewritten);
            note(&mut found.incomplete_successes, is_incomplete);
            sound_successes += 1;
            fast_successes += usize::from(
                planned.tree == LARGE_TREE && event["data"]["sources"][0]["transport"] != "archive",
            );
        }
    }
    let expected: HashSet<_> =
        world.jobs.iter().map(|planned| planned.job.text("/container")).collect();
    found
        .leaked_containers
        .extend(containers.into_keys().filter(|name| !expected.contains(name)).map(str::to_owned));

    let (uses, removed_at) = (world.clients.uses(), world.removed_at.lock().unwrap());
    for Use { container_id, from, until } in &uses {
        let is_lost = removed_at.get(container_id).is_none_or(|time| time < until);
        found.lost_by_live_clients.extend(is_lost.then(|| container_id.clone()));
        let at_once = uses.iter().filter(|other| (other.from..other.until).contains(from)).count();
        found.past_the_limit.extend((at_once > PLACES).then(|| container_id.clone()));
    }

    let is_sound =
        |planned: &&Planned| planned.doom.is_none() && planned.life != Life::ReleasedEarly;
    let sound = world.jobs.iter().filter(is_sound).count();
    if sound_successes * 100 < sound * FLOOR_PERCENT {
        found.too_few_successes.push(format!("{sound_successes} of {sound} sound jobs"));
    }
    if fast_successes == 0 {
        found.too_few_successes.push("no large tree went through exec or direct".to_owned());
    }
    found
}

/// `None` if no worker was seen to remove the job's container.
fn was_removed_early(world: &World, planned: &Planned, verdict: &Value) -> Option<bool> {
    let Some(id) = verdict["data"]["container"]["id"].as_str() else { return Some(false) };
    let requested_at = || world.requested_at[planned.job.text("/id")];
    let end = match planned.life {
        // A failure may have found its container being removed, or not have made one.
        _ if verdict["data"]["compensation"] == "absent" => return Some(false),
        Life::Leased => verdict.time("/data/expires_at"),
        // The ledger counts in milliseconds.
        Life::Renewed => requested_at() + Duration::from_millis(SHORT_TTL * 1000 - 1),
        _ => requested_at(),
    };
    world.removed_at.lock().unwrap().get(id).map(|removed_at| *removed_at < end)
}

fn archive_of(world: &World, planned: &Planned, path: &str) -> Vec<u8> {
    let path = format!("{}:{path}", planned.job.text("/container"));
    world.private.engine.command(&["cp", &path, "-"]).output().unwrap().stdout
}

/// In an archive of one file, its content follows the header, and zeros follow that.
fn file_is(world: &World, planned: &Planned, path: &str, content: &str) -> bool {
    let archive = archive_of(world, planned, path);
    archive.get(512..).is_some_and(|rest| rest.starts_with(format!("{content}\0").as_bytes()))
}

/// Whether the job's tree was written a second time, and whether it differs from its source.
fn compare(world: &World, planned: &Planned) -> (bool, bool) {
    let (id, job) = (planned.job.text("/id"), &planned.job);
    let found =
        Listing::of_archive(archive_of(world, planned, job.text("/sources/0/dest")).as_slice());
    let mut listings = [found, world.trees[planned.tree].expected(1000, 1000)];
    let mut lacks_a_part =
        job["sources"][1]["dest"].as_str().is_some_and(|note| !file_is(world, planned, note, id));
    if job["sources"][0]["git"].is_object() {
        lacks_a_part |= !listings[0].0.contains_key(Path::new(".git/index"));
        listings[0].0.retain(|path, _| !path.starts_with(".git"));
        // A commit has no times.
        listings = listings.map(|listing| listing.changed(|entry| entry.mtime = 0));
    }
    let [marker, original] = listings.each_mut().map(|listing| {
        // Writing the marker has touched the top directory.
        listing.0.entry("".into()).and_modify(|top| top.mtime = 0);
        listing.0.remove(Path::new(MARKER)).map(|marker| marker.kind)
    });
    let differences = listings[0].differences(&listings[1]);
    differences.iter().take(3).for_each(|difference| println!("{id}: {difference}"));
    (marker == original, lacks_a_part || !differences.is_empty())
}
