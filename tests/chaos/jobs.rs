//! The jobs of a chaos run.

use fastrand::Rng;
use longshore_tests::*;

/// Rewritten in each container once its job has succeeded, so that a second copy would show.
pub const MARKER: &str = "marker";

pub struct Planned {
    pub job: Value,
    /// Which of the trees it copies.
    pub tree: usize,
    /// The code that it is meant to fail with.
    pub doom: Option<&'static str>,
}

pub fn trees(rng: &mut Rng) -> Vec<Tree> {
    let tree = |(files, largest): (usize, usize)| {
        let tree = Tree::small();
        for index in 0..files {
            let mut content = vec![0; rng.usize(..largest)];
            rng.fill(&mut content);
            tree.file(format!("{}/{index}", index % 5), content);
        }
        tree.file(MARKER, "original");
        tree
    };
    [(3, 100), (60, 20_000), (12, 600_000)].map(tree).into()
}

/// Makes the job's container too, unless the job is to create it.
pub fn plan(index: usize, rng: &mut Rng, trees: &[Tree], engine: &Engine) -> Planned {
    let (name, tree) = (format!("chaos-{index}"), rng.usize(..trees.len()));
    let mut job = job(&name, &trees[tree], "/app").with("id", &*name).with("owner", "agent");
    if rng.bool() {
        engine
            .docker(&[
                "create",
                "--name",
                &name,
                "--label",
                "longshore.managed=true",
                "--stop-timeout",
                "0",
                GNU,
            ])
            .ok();
    } else {
        job = job.with("create", json!({"image": GNU})).with("start", false);
    }
    job = match rng.u8(..8) {
        0 => job.with("start", true).with("transport", "exec"),
        1 => job.with("start", true),
        _ => job,
    };
    let (job, doom) = match rng.u8(..10) {
        0 => {
            (job.with_source("path", json!(trees[tree].place("missing"))), Some("source_not_found"))
        }
        1 => (job.with("owner", "nobody"), Some("owner_not_found")),
        2 => (job.with_source("dest", "/etc/passwd"), Some("dest_conflict")),
        _ => (job, None),
    };
    Planned { job, tree, doom }
}
