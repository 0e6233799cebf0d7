//! Three workers take a seeded stream of jobs while they, the broker and the engine are killed.
//!
//! `CHAOS_JOBS` and `CHAOS_SEED` choose the run. The seed fixes the jobs and the order of the
//! faults; where each fault lands in a job's life is left to the machine.

mod checker;
mod jobs;
mod world;

use checker::Violations;
use fastrand::Rng;
use world::World;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn run(job_count: u64, fault: Option<&'static str>) -> Violations {
    let seed = setting("CHAOS_SEED", 1);
    let mut world = World::new(Rng::with_seed(seed), fault);
    while (world.jobs.len() as u64) < job_count {
        world.publish_batch();
        if fault.is_none() {
            world.strike();
        }
        world.catch_up();
    }
    world.settle();
    let violations = checker::check(&world);
    println!("seed {seed}: {}\n{violations:#?}", world.summary());
    violations
}

#[test]
fn every_job_gets_one_true_verdict_whatever_dies() {
    assert_eq!(run(setting("CHAOS_JOBS", 60), None), Violations::default());
}

#[test]
fn the_checker_catches_a_worker_that_forgets_to_remove() {
    assert!(!run(25, Some("forget-removals")).leaked_containers.is_empty());
}
