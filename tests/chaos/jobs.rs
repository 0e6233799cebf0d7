//! The jobs of a chaos run.

use fastrand::Rng;
use longshore_tests::*;

pub const BATCH: usize = 5;
/// Rewritten in each container once its job has succeeded, so that a second copy would show.
pub const MARKER: &str = "marker";
/// The index of the tree that is large enough for `auto` to take `exec`.
pub const LARGE_TREE: usize = 3;

/// The set-up commands of a job write this to `/ran`, if each runs once.
pub const RAN: &str = "first\nsecond\n";
/// The length of the leases that are to end during the run.
pub const SHORT_TTL: u64 = 3;

/// How a job's container is meant to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    /// It has no lease, or a long one.
    Lasting,
    /// Its job gives it a short lease.
    Leased,
    /// Its job gives it a long lease, which a renewal after the verdict makes short.
    Renewed,
    /// It is released after the verdict.
    Released,
    /// It is released as the job is published.
    ReleasedEarly,
}

pub struct Planned {
    pub job: Value,
    /// Which of the trees it copies.
    pub tree: usize,
    /// The code that it is meant to fail with.
    pub doom: Option<&'static str>,
    /// Whether another job creates its container, and may be late or fail.
    pub follows_a_creator: bool,
    pub life: Life,
}

pub fn trees(rng: &mut Rng) -> Vec<Tree> {
    let tree = |(files, largest): (usize, usize)| {
        let tree = Tree::small();
        for index in 0..files {
            let mut content = vec![0; rng.usize(..largest)];
            rng.fill(&mut content);
            tree.file(format!("{}/{index}", index % 25), content);
        }
        tree.file(MARKER, "original");
        tree
    };
    [(3, 100), (60, 20_000), (12, 600_000), (4000, 50)].map(tree).into()
}

/// Puts each tree on the server, as the repository `N.git` and the archive `N.tgz`.
pub fn publish(trees: &[Tree], web: &WebServer) {
    for (index, tree) in trees.iter().enumerate() {
        web.root.sh(&format!(
            "tar -czf {index}.tgz -C {0} .; git init -q --bare {index}.git; export GIT_DIR=$PWD/{index}.git
             cd {0}; git --work-tree . add .; git --work-tree . commit -qm tree",
            tree.path().display()
        ));
    }
}

/// Half of the jobs take their tree from the server, and add a file from the job itself.
fn with_any_origin(mut job: Value, tree: usize, rng: &mut Rng, web: &WebServer) -> Value {
    let is_missing = job.text("/sources/0/path").ends_with("missing");
    let url = |ending: &str| {
        web.at(&format!("{}{tree}.{ending}", if is_missing { "missing-" } else { "" }))
    };
    let (origin, fields) = match rng.u8(..6) {
        0 => ("git", json!({"url": url("git")})),
        1 => ("archive", json!({"url": url("tgz")})),
        2 => (
            "archive",
            json!({"url": url("tgz"), "sha256": web.root.sha256(&format!("{tree}.tgz"))}),
        ),
        _ => return job,
    };
    let (dest, id) = (job["sources"][0]["dest"].take(), job.text("/id").to_owned());
    let note = json!({"file": {"text": id}, "dest": format!("/notes/{id}")});
    job.with("sources", json!([{origin: fields, "dest": dest}, note]))
}

/// The last command lets the verdict tell of a container that is gone before it can be examined.
fn setup() -> Value {
    json!([
        shell("echo first >> /ran; sleep 0.2"),
        shell("echo second >> /ran"),
        shell(&format!("printf '{RAN}' | cmp - /ran")).with("check", false),
    ])
}

/// Two jobs with a container each, and then three that share one. The containers are made here,
/// unless a job is to create them.
pub fn batch(
    first: usize,
    rng: &mut Rng,
    trees: &[Tree],
    web: &WebServer,
    engine: &Engine,
) -> Vec<Planned> {
    let make = |verb: &[&str], name: &str| {
        let flags =
            ["--name", name, "--label", "longshore.managed=true", "--stop-timeout", "0", GNU];
        engine.docker(&[verb, &flags].concat()).ok();
    };
    let creating = |job: Value| job.with("create", json!({"image": GNU}));
    let (shared, is_created) = (format!("chaos-shared-{first}"), rng.u8(..3) == 0);
    if !is_created {
        make(&["run", "-d"], &shared);
    }
    let plan = |place: usize| {
        let (id, is_alone) = (format!("chaos-{}", first + place), place < 2);
        let tree = if place == 2 && !is_created { LARGE_TREE } else { rng.usize(..LARGE_TREE) };
        let (container, dest) =
            if is_alone { (&id, "/app".to_owned()) } else { (&shared, format!("/app-{place}")) };
        let mut job = job(container, &trees[tree], &dest).with("id", &*id).with("owner", "agent");
        if !is_alone {
            job = job.with("on_failure", "keep");
        } else if rng.u8(..4) == 0 {
            make(&["create"], &id);
        } else if rng.u8(..3) > 0 {
            job = creating(job).with("setup", setup()).with("start_first", rng.bool());
        } else {
            job = creating(job).with("start", false);
        }
        let is_creator = is_created && place == 2;
        job = match rng.u8(..8) {
            _ if is_creator => creating(job).with("on_failure", "remove"),
            0 => job.with("start", true).with("transport", "exec"),
            1 => job.with("start", true),
            _ => job,
        };
        let (job, doom) = match rng.u8(..10) {
            _ if place == 2 => (job, None),
            // Even the shortest run has a failure that is to remove its container.
            _ if first + place == 1 => (job.with("owner", "nobody"), Some("owner_not_found")),
            0 => (
                job.with_source("path", json!(trees[tree].place("missing"))),
                Some("source_not_found"),
            ),
            1 => (job.with("owner", "nobody"), Some("owner_not_found")),
            2 => (job.with_source("dest", "/etc/passwd"), Some("dest_conflict")),
            _ => (job, None),
        };
        let mut job = with_any_origin(job, tree, rng, web);
        if job["create"].is_object() && rng.bool() {
            job = job.with_source("method", "overlay");
        }
        // Each batch has one container that is to end, and the kinds take turns.
        let endings = [Life::Leased, Life::Released, Life::Renewed, Life::ReleasedEarly];
        let life = if place == 0 { endings[first / BATCH % endings.len()] } else { Life::Lasting };
        let job = match life {
            Life::Leased => job.with("ttl_secs", SHORT_TTL).with("on_failure", "keep"),
            Life::Released | Life::ReleasedEarly => job.with("on_failure", "keep"),
            _ if life == Life::Renewed || rng.bool() => job.with("ttl_secs", 86_400),
            _ => job,
        };
        Planned { job, tree, doom, follows_a_creator: is_created && place > 2, life }
    };
    (0..BATCH).map(plan).collect()
}
