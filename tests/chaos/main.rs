//! Three workers take a seeded stream of jobs while they, the broker and the engine are killed or frozen,
//! and containers are paused and restarted. Some jobs have overlays or set-up commands, and some containers are
//! leased, renewed or released. Two more workers serve Python clients, who also take and prepare snapshots, and whose connections are cut.
//!
//! `CHAOS_JOBS` and `CHAOS_SEED` choose the run. The seed fixes the jobs and the order of the
//! faults; where each fault lands in a job's life is left to the machine.

mod checker;
mod clients;
mod jobs;
mod world;

use std::time::SystemTime;

use checker::Violations;
use fastrand::Rng;
use jobs::{Life, Planned};
use longshore_tests::{Fault, Json, json};
use world::World;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// `is_sabotaged` makes the engine only pretend to remove containers, and deals no blows.
fn run(is_enough: impl Fn(&[Planned]) -> bool, is_sabotaged: bool) -> World {
    let seed = setting("CHAOS_SEED", 1);
    let mut world = World::new(Rng::with_seed(seed));
    if is_sabotaged {
        world.engine_link.inject("DELETE ", Fault::Pretend);
    }
    if !is_sabotaged {
        (0..2).for_each(|_| world.clients.add_one());
    }
    while !is_enough(&world.jobs) {
        world.publish_batch();
        if !is_sabotaged {
            world.strike();
        }
        world.catch_up();
    }
    world.settle(!is_sabotaged);
    println!("seed {seed}: {}", world.summary());
    world
}

#[test]
fn every_job_gets_one_true_verdict_whatever_dies() {
    let is_enough = |jobs: &[Planned]| jobs.len() as u64 >= setting("CHAOS_JOBS", 75);
    let mut world = run(is_enough, false);
    assert_eq!(checker::check(&world), Violations::default());
    assert!(world.clients.uses().len() > clients::PLACES && world.clients.commands() > 0);
    assert!(world.clients.round_trips() > 0 && world.clients.children() > 0);
    assert_eq!(world.snapshot_images(), "");
    assert_eq!(["archive", "exec", "direct", "overlay"].map(|way| world.has_used(way)), [true; 4]);
    assert_eq!(world.volumes_left_in_the_end(), [""; 0]);
}

#[test]
fn the_checker_catches_leaks_early_removals_and_a_pool_that_fails_everything() {
    let needed: [fn(&Planned) -> bool; 3] = [
        |it| it.doom.is_none() && it.life == Life::Leased,
        |it| it.doom.is_none() && it.life == Life::Lasting && it.job["setup"].is_array(),
        |it| it.doom == Some("owner_not_found") && it.job["on_failure"] != "keep",
    ];
    let mut world = run(|jobs| needed.iter().all(|is_one| jobs.iter().any(is_one)), true);
    let violations = checker::check(&world);
    let is_caught = !violations.leaked_containers.is_empty();
    assert!(is_caught && violations.too_few_successes.is_empty(), "{violations:?}");

    assert!(!violations.past_their_end.is_empty());
    assert!(
        violations.removed_before_their_end.is_empty()
            && violations.commands_not_run_once.is_empty()
    );

    let ids = world.private.engine.docker(&["ps", "-aq", "--no-trunc"]);
    let long_ago = ids.ok().lines().map(|id| (id.to_owned(), SystemTime::UNIX_EPOCH));
    world.removed_at.lock().unwrap().extend(long_ago);
    for planned in world.jobs.iter().filter(|planned| planned.job["setup"].is_array()) {
        let again = ["exec", planned.job.text("/container"), "sh", "-c", "echo second >> /ran"];
        world.private.engine.docker(&again);
    }
    let violations = checker::check(&world);
    assert!(
        !violations.removed_before_their_end.is_empty()
            && !violations.commands_not_run_once.is_empty()
    );

    let failure = json!({"data": {"error": {"code": "engine_error"}}}).to_string().into_bytes();
    world.verdicts.values_mut().for_each(|verdicts| *verdicts = vec![failure.clone()]);
    assert!(!checker::check(&world).too_few_successes.is_empty());
}
