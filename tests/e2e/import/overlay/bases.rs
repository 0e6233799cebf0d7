//! A pool makes a base once, never serves one that is stale or half made, and leaves nothing.

use std::fs::File;

use longshore_tests::*;
use rustix::process::Signal;

use super::{Overlaid, overlay_job};
use crate::import::is_remapped;

/// A pool whose workers reach the engine through a proxy. Declare sandboxes after it, so that they
/// are removed before its volumes are.
struct Rig {
    pool: Pool,
    proxy: Proxy,
}

impl Rig {
    fn new() -> Self {
        Self { pool: Pool::declared(), proxy: Proxy::to_engine(&Engine::default()) }
    }

    fn worker(&self, flags: &[&str]) -> Worker {
        let mut command =
            self.pool.worker_command(&[&["--allow-image", "longshore-test/*"], flags].concat());
        Worker::ready(command.env("DOCKER_HOST", &self.proxy.address))
    }

    /// Gives the new sandbox, and whether its base was there.
    #[track_caller]
    fn load(&self, job: impl Fn(&Sandbox) -> Value) -> (Sandbox, bool) {
        let sandbox = Sandbox::reserve();
        let event = self.pool.run(&job(&sandbox));
        assert_eq!(event.assert_succeeded()["transport"], "overlay");
        (sandbox, event.assert_succeeded()["cached"].as_bool().unwrap())
    }

    fn volumes(&self) -> Vec<String> {
        let mut names = Engine::default().volumes_of(&self.pool.name);
        names.retain(|name| !name.starts_with("longshore-guest."));
        names
    }

    fn trees(&self) -> usize {
        self.volumes().iter().filter(|name| name.starts_with("longshore-tree-")).count()
    }

    fn containers(&self) -> Vec<String> {
        let filter = format!("label=longshore.pool={}", self.pool.name);
        let listed = Engine::default().docker(&["ps", "-aq", "--filter", &filter]);
        listed.stdout.lines().map(str::to_owned).collect()
    }

    /// What `docker system prune --volumes` does, to this pool alone.
    fn prune(&self) {
        Engine::default().command(&["rm"]).args(self.containers()).run();
        Engine::default().command(&["volume", "rm"]).args(self.volumes()).run();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        Engine::default().command(&["rm", "-f", "-v"]).args(self.containers()).run();
        self.prune();
    }
}

#[test]
fn many_jobs_share_one_base_and_none_sees_anothers_writes() {
    let (rig, tree) = (Rig::new(), Tree::bulky());
    let _workers = [rig.worker(&["--concurrency", "1"]), rig.worker(&["--concurrency", "1"])];
    let sandboxes = [(); 4].map(|()| Sandbox::reserve());
    let jobs = sandboxes.each_ref().map(|sandbox| overlay_job(sandbox, &tree, "/app"));
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(1 << 20));
    rig.pool.publish(&jobs[0]);
    rig.proxy.wait_until_holding(1);
    jobs[1..].iter().for_each(|job| rig.pool.publish(job));
    // They share one free slot, so none of them can be holding it.
    jobs[1..].iter().for_each(|job| rig.pool.wait_until_it_waits(job, "snapshot"));
    rig.proxy.mend();
    let cached = [(); 4].map(|()| rig.pool.next_result().assert_succeeded()["cached"] == true);
    assert_eq!((cached.iter().filter(|is| **is).count(), rig.trees()), (3, 1));
    assert_eq!(rig.containers().len(), 4);

    let expected = tree.expected(1000, 1000);
    sandboxes[0].sh_as("agent", "cd /app; echo mine > README.md; rm -r src; touch new");
    tree.file("README.md", "later");
    sandboxes[3].listing("/app").assert_is(&expected);
}

#[test]
fn a_base_is_reused_until_anything_that_it_shows_would_differ() {
    let (rig, tree) = (Rig::new(), Tree::small());
    let _worker = rig.worker(&["--allow-direct"]);
    let job = |sandbox: &Sandbox| {
        overlay_job(sandbox, &tree, "/app")
            .with_source("exclude", json!(["*.log"]))
            .with("start", false)
    };
    let is_cached = || rig.load(job).1;
    tree.file("build.log", "first");
    assert!(!is_cached());
    tree.file("src/new.log", "not selected").sh("touch -d yesterday src");
    assert!(is_cached());
    assert!(rig.load(|sandbox| job(sandbox).with_source("dest", "/elsewhere")).1);
    assert!(!rig.load(|sandbox| job(sandbox).with("owner", "other")).1);

    let (file, same_size) = (tree.place("README.md"), "HELLO\n");
    let mtime = file.metadata().unwrap().modified().unwrap();
    tree.file("README.md", same_size);
    File::open(&file).unwrap().set_modified(mtime).unwrap();
    let (sandbox, was_cached) = rig.load(job);
    assert!(!was_cached);
    assert_eq!(sandbox.copy_of("/app").sh("cat README.md"), "HELLO");
    for change in ["chmod 700 src", "mv .hidden .renamed", "mkdir empty"] {
        tree.sh(change);
        assert!(!is_cached(), "{change}");
    }
}

#[test]
fn every_origin_has_bases() {
    let (rig, tree, web) = (Rig::new(), Tree::small(), WebServer::start());
    let _worker = rig.worker(&["--allow-url", &web.url]);
    let packed = web.root.place("app.tar");
    let publish = || {
        tree.sh(&format!(
            "tar -cf {} README.md src; git add .; git commit -qm next",
            packed.display()
        ))
    };
    tree.sh("git init -q");
    for content in ["first", "second"] {
        tree.file("README.md", content);
        publish();
        let origins = [
            ("git", json!({"url": tree.path()})),
            ("archive", json!({"url": web.at("app.tar")})),
            ("archive", json!({"base64": base64(std::fs::read(&packed).unwrap())})),
        ];
        for (origin, fields) in origins {
            let job = |sandbox: &Sandbox| {
                let source = json!({origin: fields, "dest": "/app", "method": "overlay"});
                overlay_job(sandbox, "", "").with("sources", json!([source])).with("start", false)
            };
            let [(_, first), (sandbox, second)] = [(); 2].map(|()| rig.load(job));
            assert_eq!((first, second), (false, true), "{origin}");
            assert_eq!(sandbox.copy_of("/app").sh("cat README.md"), content);
        }
    }
}

#[test]
fn a_base_that_was_cut_short_or_outrun_is_never_served() {
    let (rig, tree) = (Rig::new(), Tree::bulky());
    let (mut worker, sandbox) = (rig.worker(&[]), Sandbox::reserve());
    let job = overlay_job(&sandbox, &tree, "/app");
    rig.proxy.inject(UPLOAD, Fault::HoldAfter(1 << 20));
    rig.pool.publish(&job);
    rig.proxy.wait_until_holding(1);
    worker.process.signal(Signal::KILL);
    worker.process.finish();
    rig.proxy.wait_until_holding(0);

    // The next attempt is held after its survey, and the tree changes meanwhile.
    rig.proxy.inject("/images/", Fault::HoldAfter(0));
    let _worker = rig.worker(&[]);
    rig.proxy.wait_until_holding(1);
    tree.file("src/main.rs", "changed");
    rig.proxy.mend();
    let event = rig.pool.result_of(&job);
    assert_eq!(
        (&event.assert_succeeded()["cached"], &event["data"]["attempt"]),
        (&json!(false), &json!(3))
    );
    sandbox.listing("/app").assert_is(&tree.expected(1000, 1000));
    wait_until("the leftovers to go", || rig.trees() == 1 && rig.containers().len() == 1);
}

#[test]
fn a_base_that_is_pruned_under_a_job_is_made_again() {
    let (rig, tree) = (Rig::new(), Tree::small());
    let (_worker, sandbox) = (rig.worker(&[]), Sandbox::reserve());
    drop(rig.load(|sandbox| overlay_job(sandbox, &tree, "/app")));
    let job = overlay_job(&sandbox, &tree, "/app");
    rig.proxy.inject(&format!("create?name={}", sandbox.name), Fault::HoldAfter(0));
    rig.pool.publish(&job);
    rig.proxy.wait_until_holding(1);
    Engine::default().command(&["volume", "rm"]).args(rig.volumes()).run().ok();
    rig.proxy.mend();
    assert_eq!(rig.pool.result_of(&job).assert_succeeded()["transport"], "overlay");
    sandbox.listing("/app").assert_is(&tree.expected(1000, 1000));
    assert!(rig.load(|sandbox| overlay_job(sandbox, &tree, "/app")).1);
}

#[test]
fn neither_eviction_nor_pruning_harms_a_sandbox_and_nothing_outlives_it() {
    let (rig, tree) = (Rig::new(), Tree::small());
    let worker = rig.worker(&["--snapshot-size", "0"]);
    let (first, _) = rig.load(|sandbox| overlay_job(sandbox, &tree, "/app"));
    first.sh_as("agent", "echo mine > /app/new");
    worker.wait_for_metric(r#"longshore_snapshots{state="used"}"#, 1.);
    rig.prune();
    Engine::default().command(&["volume", "rm"]).args(first.volumes()).run();
    first.docker(&["restart", "-t", "0"]);
    assert_eq!(first.sh("cat /app/README.md /app/new"), "hello\nmine");
    let (second, was_cached) = rig.load(|sandbox| overlay_job(sandbox, &tree, "/app"));
    assert!(was_cached);

    let volumes = [first.volumes(), second.volumes()].concat();
    // Without `-v` the engine leaves every volume.
    first.docker(&["rm", "-f"]);
    drop(second);
    wait_until("every volume to go", || {
        !volumes.iter().any(|name| Engine::default().has_volume(name))
    });
}

#[test]
fn the_least_recently_used_base_goes_first() {
    let (rig, trees) = (Rig::new(), [(); 3].map(|()| Tree::empty()));
    let _worker = rig.worker(&["--snapshot-size", "2500KiB"]);
    let is_cached = |index: usize| {
        rig.load(|sandbox| overlay_job(sandbox, &trees[index], "/app").with("start", false)).1
    };
    trees.iter().for_each(|tree| _ = tree.hole("data", 1 << 20));
    assert_eq!([0, 1, 0, 2].map(is_cached), [false, false, true, false]);
    wait_until("an eviction", || rig.trees() == 2);
    assert_eq!([0, 2].map(is_cached), [true, true]);
}

#[test]
fn where_the_engine_cannot_mount_one_the_tree_is_copied() {
    let (rig, tree) = (Rig::new(), Tree::small());
    let (_worker, sandbox) = (rig.worker(&[]), Sandbox::reserve());
    // The layers never get their directories, so the mount fails in the kernel.
    drop(rig.load(|sandbox| overlay_job(sandbox, &tree, "/home")));
    rig.proxy.inject("archive?path=%2Fdev", Fault::Pretend);
    let event = rig.pool.run(&overlay_job(&sandbox, &tree, "/home"));
    assert_eq!(event.assert_succeeded()["transport"], "archive");
    assert_eq!(event.warning_codes(), ["overlay_unavailable"]);
    sandbox.listing("/home").assert_is(&tree.expected(1000, 1000));
}

#[test]
fn the_next_import_removes_what_a_killed_one_has_left() {
    let (tree, sandbox, proxy) =
        (Tree::bulky(), Sandbox::reserve(), Proxy::to_engine(&Engine::default()));
    let (job, file) = (overlay_job(&sandbox, &tree, "/app"), Tree::empty());
    proxy.inject(UPLOAD, Fault::HoldAfter(1 << 20));
    let mut import = longshore(&["import", "--job"]);
    import.arg(file.file("job.json", job.to_string()).place("job.json"));
    let running = import.env("DOCKER_HOST", &proxy.address).start();
    proxy.wait_until_holding(1);
    let filter = format!("label=longshore.helps={}", job.text("/id"));
    let helpers =
        || Engine::default().docker(&["ps", "-aq", "--filter", &filter]).ok().lines().count();
    assert_eq!(helpers(), 2);
    drop(running);
    Overlaid::new(tree.place("src"), "/app", json!({}), |job| job).event.assert_succeeded();
    wait_until("the helpers to go", || helpers() == 0);
}

/// An engine makes a volume's directory first, and stores its labels afterwards.
#[test]
fn volumes_that_a_dying_engine_has_left_without_labels_go_but_no_strangers() {
    let (rig, engine) = (Rig::new(), Engine::default());
    let hex = || uuid::Uuid::new_v4().simple().to_string();
    let mut ours =
        Vec::from(["tree", "snapshot", "frozen"].map(|it| format!("longshore-{it}-{}", hex())));
    ours.push(format!("longshore-guest.{}.0123456789ab", rig.pool.name));
    let strangers = [unique("longshore-tree-mine"), format!("longshore-tree-{}", hex())];
    engine.docker(&["volume", "create", &strangers[0]]).ok();
    engine.docker(&["volume", "create", "--label", "longshore.pool=other", &strangers[1]]).ok();
    for name in &ours {
        engine.docker(&["volume", "create", name]).ok();
    }
    let mut worker = rig.worker(&[]);
    wait_until("ours to go", || !ours.iter().any(|name| engine.has_volume(name)));
    worker.stop();
    engine.command(&["volume", "rm"]).args(strangers).run().ok();
}

#[test]
fn with_the_grant_a_base_is_written_from_the_host() {
    let (rig, tree) = (Rig::new(), Tree::small());
    let _worker = rig.worker(&["--allow-direct"]);
    let (sandbox, _) = rig.load(|sandbox| overlay_job(sandbox, &tree, "/app"));
    sandbox.listing("/app").assert_is(&tree.expected(1000, 1000));
    // One upload brings the guest.
    assert_eq!(rig.proxy.requests(UPLOAD).len() == 1, is_root() && !is_remapped());
}
