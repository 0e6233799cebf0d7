//! Compares what the workers said with what the engine holds.

use std::{collections::HashMap, path::Path};

use longshore_tests::*;

use crate::{jobs::MARKER, world::World};

/// Codes that a sound job can earn when its engine is stopped under it, or it is unlucky five times.
const BAD_LUCK: [&str; 5] =
    ["engine_error", "worker_lost", "start_failed", "create_failed", "dest_not_writable"];

/// The ids of the jobs for which each promise was broken.
#[derive(Debug, Default, PartialEq)]
pub struct Violations {
    pub without_verdict: Vec<String>,
    pub conflicting_verdicts: Vec<String>,
    pub wrong_verdicts: Vec<String>,
    pub leaked_containers: Vec<String>,
    pub healthy_removed_or_rewritten: Vec<String>,
    pub incomplete_successes: Vec<String>,
}

pub fn check(world: &World) -> Violations {
    let engine = &world.private.engine;
    let listed = engine.docker(&["ps", "-a", "--no-trunc", "--format", "{{.Names}} {{.ID}}"]);
    let mut containers: HashMap<_, _> =
        listed.ok().lines().filter_map(|line| line.split_once(' ')).collect();
    let mut found = Violations::default();
    for planned in &world.jobs {
        let id = planned.job.text("/id");
        let note =
            |list: &mut Vec<String>, applies: bool| list.extend(applies.then(|| id.to_owned()));
        let container = containers.remove(id);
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
        note(
            &mut found.wrong_verdicts,
            code != planned.doom && !code.is_some_and(|code| BAD_LUCK.contains(&code)),
        );
        if code.is_some() {
            note(&mut found.leaked_containers, container.is_some());
        } else if container != Some(event.text("/data/container/id")) {
            note(&mut found.healthy_removed_or_rewritten, true);
        } else {
            let archive =
                engine.command(&["cp", &format!("{id}:/app"), "-"]).output().unwrap().stdout;
            let mut listings = [
                Listing::of_archive(archive.as_slice()),
                world.trees[planned.tree].expected(1000, 1000),
            ];
            let [arrived, expected] = listings.each_mut().map(|listing| {
                // Writing the marker has touched the top directory.
                listing.0.entry("".into()).and_modify(|top| top.mtime = 0);
                listing.0.remove(Path::new(MARKER)).map(|marker| marker.kind)
            });
            note(&mut found.healthy_removed_or_rewritten, arrived == expected);
            let differences = listings[0].differences(&listings[1]);
            differences.iter().take(3).for_each(|difference| println!("{id}: {difference}"));
            note(&mut found.incomplete_successes, !differences.is_empty());
        }
    }
    found.leaked_containers.extend(containers.into_keys().map(str::to_owned));
    found
}
