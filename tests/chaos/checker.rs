//! Compares what the workers said with what the engine holds.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use longshore_tests::*;

use crate::{
    jobs::{LARGE_TREE, MARKER, Planned},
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
            note(
                &mut found.wrong_verdicts,
                !has_no_creator && !code.is_some_and(|code| BAD_LUCK.contains(&code)),
            );
        }
        let container = containers.get(planned.job.text("/container")).copied();
        if code.is_some() {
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
                planned.tree == LARGE_TREE && event["data"]["sources"][0]["transport"] == "exec",
            );
        }
    }
    let expected: HashSet<_> =
        world.jobs.iter().map(|planned| planned.job.text("/container")).collect();
    found
        .leaked_containers
        .extend(containers.into_keys().filter(|name| !expected.contains(name)).map(str::to_owned));

    let sound = world.jobs.iter().filter(|planned| planned.doom.is_none()).count();
    if sound_successes * 100 < sound * FLOOR_PERCENT {
        found.too_few_successes.push(format!("{sound_successes} of {sound} sound jobs"));
    }
    if fast_successes == 0 {
        found.too_few_successes.push("no large tree went through exec".to_owned());
    }
    found
}

/// Whether the job's tree was written a second time, and whether it differs from its source.
fn compare(world: &World, planned: &Planned) -> (bool, bool) {
    let (id, job) = (planned.job.text("/id"), &planned.job);
    let archive_of = |dest: &str| {
        let path = format!("{}:{dest}", job.text("/container"));
        world.private.engine.command(&["cp", &path, "-"]).output().unwrap().stdout
    };
    let found = Listing::of_archive(archive_of(job.text("/sources/0/dest")).as_slice());
    let mut listings = [found, world.trees[planned.tree].expected(1000, 1000)];
    let mut lacks_a_part = job["sources"][1]["dest"].as_str().is_some_and(|note| {
        !archive_of(note).get(512..).is_some_and(|content| content.starts_with(id.as_bytes()))
    });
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
