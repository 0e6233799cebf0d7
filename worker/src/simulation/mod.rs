//! The real core, between a fake engine and queues in memory, on a clock that jumps. A seed fixes the
//! jobs, the blows, every delay and the order of the tasks. The guarantees are checked after each.
//!
//! `SIMULATION_SEED=N` replays one schedule and prints it. `SIMULATION_SCHEDULES=N` runs more or fewer.

mod checker;
mod guest;
mod host;
mod producer;
mod schedule;
mod snapshots;
mod tasks;
mod uploads;
mod world;

use self::{
    checker::Violation,
    schedule::{Outcome, run},
    world::Sabotage,
};

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn the_guarantees_hold_in_every_schedule() {
    let (count, threads) = (setting("SIMULATION_SCHEDULES").unwrap_or(2000), 2);
    let check = |seed| {
        let Outcome { violations, trace } = run(seed, None);
        if setting("SIMULATION_SEED").is_some() {
            println!("{}", trace.join("\n"));
        }
        (!violations.is_empty()).then(|| format!("SIMULATION_SEED={seed}: {violations:?}"))
    };
    let failures: Vec<_> = match setting("SIMULATION_SEED") {
        Some(seed) => check(seed).into_iter().collect(),
        None => std::thread::scope(|scope| {
            let share = |first| {
                scope.spawn(move || {
                    Vec::from_iter((first..count).step_by(threads).filter_map(check).take(10))
                })
            };
            let shares = Vec::from_iter((0..threads as u64).map(share));
            shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
        }),
    };
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_seed_replays_step_by_step() {
    for seed in 0..20 {
        assert_eq!(run(seed, None).trace, run(seed, None).trace, "seed {seed}");
    }
}

#[test]
fn a_guarantee_that_is_broken_on_purpose_is_caught() {
    let cases = [
        (Sabotage::EndLeasesUnheard, Violation::LiveSandboxLost),
        (Sabotage::PretendToRemove, Violation::ContainerLeft),
        (Sabotage::ForgetTheLedger, Violation::TwoVerdicts),
        (Sabotage::StartEveryCopy, Violation::CommandRanTwice),
        (Sabotage::KeepParts, Violation::SnapshotLeft),
    ];
    for (sabotage, expected) in cases {
        let is_caught =
            |seed| run(seed, Some(sabotage)).violations.iter().any(|(found, _)| *found == expected);
        assert!((0..200).any(is_caught), "{sabotage:?}");
    }
}
