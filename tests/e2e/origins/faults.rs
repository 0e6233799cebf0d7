//! Servers that misbehave.

use std::process::Command;

use longshore_tests::*;

use super::Rig;

/// Whether some process has this server in its command line.
pub fn has_process_for(web: &WebServer) -> bool {
    Command::new("pgrep").args(["-f", &web.at("")]).run().code == Some(0)
}

fn both_origins(rig: &Rig) -> [(Value, &'static str); 2] {
    [
        (
            rig.job("git", json!({"url": rig.web.at("app"), "ref": rig.commit("main")})),
            "app/git-upload-pack",
        ),
        (rig.job("archive", json!({"url": rig.web.at("app.tgz")})), "app.tgz"),
    ]
}

#[test]
fn a_fault_that_passes_is_tried_again() {
    let rig = Rig::new();
    let _worker = rig.worker(&["--stall-timeout", "4s"]);
    for (job, request) in both_origins(&rig) {
        for answer in [Answer::Status(429, "Retry-After: 1\r\n"), Answer::Cut, Answer::Hold] {
            rig.web.inject(request, 1, answer);
        }
        // These are more than one attempt bears with.
        rig.web.inject(request, 2, Answer::Status(503, ""));
        let verdict = rig.pool.run(&job);
        assert_eq!(
            (&*rig.inside(&verdict, "cat src/n"), &verdict["data"]["attempt"]),
            ("3", &json!(2))
        );
    }
}

#[test]
fn the_time_limit_bounds_all_tries_together() {
    let rig = Rig::new();
    let _worker = rig.worker(&[]);
    rig.web.inject("", usize::MAX, Answer::Status(503, "Retry-After: 120\r\n"));
    let [(git, _), (archive, _)] = both_origins(&rig);
    rig.pool.run(&archive.with("timeout_secs", 100)).assert_failed("fetch_failed", "kept");
    assert_eq!(rig.web.take_traffic().0.len(), 1);
    let verdict = rig.pool.run(&git.with("timeout_secs", 3));
    // On a slow machine the last try may itself run out of time.
    assert!(["fetch_failed", "timeout"].contains(&verdict.text("/data/error/code")), "{verdict}");
    assert!(verdict["data"]["attempt"].as_u64() <= Some(2), "{verdict}");
}

#[test]
fn a_fetch_shows_its_progress_and_a_cancel_ends_it_with_its_processes() {
    let rig = Rig::new();
    rig.web.root.sh("cd app; head -c 2000000 /dev/urandom > bulk; git add .; git commit -qm bulk; tar -cf ../app.tgz bulk");
    let (_worker, progress) = (rig.worker(&[]), rig.pool.subscribe("progress"));
    // With the old protocol and all history, git's first such request is already the one for the pack.
    rig.web.set(Settings { is_old: true, ..Settings::default() });
    for (job, request) in both_origins(&rig) {
        rig.web.inject(request, usize::MAX, Answer::Hold);
        let job = if job["sources"][0]["git"].is_object() {
            job.with_source("git", json!({"url": rig.web.at("app"), "depth": 0}))
        } else {
            job
        };
        rig.pool.publish(&job);
        wait_until("progress", || {
            let event = rig.pool.next_event(&progress);
            event["subject"] == job["id"] && event["data"]["fetched_bytes"].as_u64() > Some(500_000)
        });
        rig.pool.command(&["cancel", job.text("/id")]).run().ok();
        rig.pool.result_of(&job).assert_failed("cancelled", "kept");
        wait_until("git to end", || !has_process_for(&rig.web));
    }
}

#[test]
fn a_proxy_is_used_and_the_workers_own_git_settings_are_not() {
    let (rig, home) = (Rig::new(), Tree::empty());
    home.file(
        ".gitconfig",
        "[core]\nautocrlf = true\n[url \"http://127.0.0.1:1/\"]\ninsteadOf = http://git.invalid/\n",
    );
    let mut command = rig.worker_command(&["--allow-url", "http://git.invalid"]);
    let _worker = Worker::ready(
        command.env("http_proxy", &rig.web.url).env("HOME", home.path()).env("GIT_DIR", "/"),
    );
    for (origin, name) in [("git", "app"), ("archive", "app.tgz")] {
        let verdict = rig.run(origin, json!({"url": format!("http://git.invalid/{name}")}));
        assert_eq!(rig.inside(&verdict, "wc -c < src/n"), "2");
    }
}

#[test]
fn an_empty_proxy_variable_counts_as_unset() {
    let (rig, without_files) = (Rig::new(), WebServer::start());
    for (empty, set) in
        [("HTTP_PROXY", "http_proxy"), ("http_proxy", "HTTP_PROXY"), ("ALL_PROXY", "all_proxy")]
    {
        for (name, flags) in [("app", &[][..]), ("app.tgz", &["--unpack"])] {
            let mut import = rig.import(&without_files.at(name), flags);
            import.env(empty, "").env(set, &rig.web.url).run().ok();
        }
    }
    rig.web.take_traffic();
    let mut import = rig.import(&rig.web.at("app.tgz"), &["--unpack"]);
    import.envs([("http_proxy", &*rig.web.url), ("NO_PROXY", ""), ("no_proxy", "127.0.0.1")]);
    import.run().ok();
    assert!(rig.web.take_traffic().0[0].starts_with("GET /app.tgz "));
}

#[test]
fn a_dry_run_obeys_the_stall_timeout() {
    let rig = Rig::new();
    let [_, (job, request)] = both_origins(&rig);
    rig.web.inject(request, usize::MAX, Answer::Hold);
    let mut dry_run = longshore(&["import", "--dry-run", "--stall-timeout", "1", "--job", "-"]);
    dry_run.run_with(job.to_string()).assert_exit(1, " 1s");
}

#[test]
fn jobs_that_wait_for_one_fetch_hold_no_place_ask_the_engine_nothing_and_run_out_of_time_together()
{
    let (rig, engine) = (Rig::new(), Proxy::to_engine(&Engine::default()));
    let mut command = rig.worker_command(&["--allow-image", BUSYBOX, "--max-sandboxes", "2"]);
    let worker = Worker::ready(command.env("DOCKER_HOST", &engine.address));
    rig.web.inject("", usize::MAX, Answer::Hold);
    let sandboxes = [(); 13].map(|()| Sandbox::reserve());
    let fetching = |sandbox| {
        let source = json!({"archive": {"url": rig.web.at("app.tgz")}, "dest": "/app"});
        creating(sandbox).with("sources", json!([source])).with("timeout_secs", 10)
    };
    rig.pool.publish(&fetching(&sandboxes[0]));
    rig.web.wait_until_holding(1);
    sandboxes[1..12].iter().for_each(|sandbox| rig.pool.publish(&fetching(sandbox)));
    worker.wait_for_metric(r#"longshore_jobs_waiting{reason="fetch"}"#, 11.);
    rig.pool.wait_for_a_postponed_job();
    assert!(sandboxes[1..].iter().all(|sandbox| engine.requests(&sandbox.name).is_empty()));
    assert!(engine.requests("").len() < 11, "fewer in all than one for each job");

    rig.pool.publish(&creating(&sandboxes[12]).with("start", false));
    rig.pool.next_result().assert_succeeded();
    // One after another, they would take longer than this test waits.
    worker.wait_for_metric(r#"longshore_jobs_total{outcome="failed""#, 12.);
    for _ in 0..12 {
        rig.pool.next_result().assert_failed("timeout", "absent");
    }
}
