//! The last release itself plays the scene. `scripts/test upgrade` builds it and runs this.

use std::{fs, path::PathBuf, process::Command};

use longshore_tests::*;

use super::{FLAGS, Scene};

#[test]
fn what_the_last_release_leaves_is_carried_on() {
    let release =
        PathBuf::from(std::env::var("LONGSHORE_TEST_RELEASE").expect("run scripts/test upgrade"));
    let (pool, scene, engine) =
        (Pool::declared(), Scene::new(), Proxy::to_engine(&Engine::default()));
    let todays = pool.worker_command(&FLAGS);
    let mut command = Command::new(&release);
    command
        .args(todays.get_args())
        .envs(todays.get_envs().map(|(name, value)| (name, value.unwrap())));
    let worker = Worker::ready(command.env("DOCKER_HOST", &engine.address));

    for existing in [&scene.owing, &scene.filling] {
        scene.container(existing).make(&["run", "-d"], BUSYBOX, &[]);
    }
    let verdicts = scene.finished().map(|job| {
        if *job == scene.owing {
            pool.release(&scene.released);
            engine.inject("DELETE ", Fault::Refuse);
        }
        pool.publish(job);
        String::from_utf8(pool.next_result_bytes()).unwrap()
    });
    scene.container(&scene.overlaid).sh("echo own > /app/written");
    engine.gate(|request| request.starts_with(UPLOAD.as_bytes()));
    let uploads = engine.requests(UPLOAD).len();
    [&scene.filling, &scene.creating].into_iter().for_each(|job| pool.publish(job));
    wait_until("both copies to begin", || engine.requests(UPLOAD).len() == uploads + 2);
    for (count, job) in (1..).zip(&scene.parked) {
        pool.publish(job);
        wait_until("the job to be parked", || {
            pool.amqp.depth(&pool.parking_queue()).unwrap().0 == count
        });
    }
    drop((worker, engine));
    pool.wait_until_nobody_consumes();

    // This is the release's sample for tests/samples.
    let sample = release.with_file_name("sample");
    fs::create_dir_all(&sample).unwrap();
    let _ = fs::remove_file(sample.join("ledger.db"));
    pool.ledger().execute("VACUUM INTO ?", [sample.join("ledger.db").to_str()]).unwrap();
    fs::write(sample.join("verdicts.jsonl"), verdicts.join("\n") + "\n").unwrap();

    scene.carry_on(&pool, &verdicts, |overlaid| {
        overlaid.docker(&["restart", "-t", "0"]);
        assert_eq!(overlaid.sh("cat /app/written /app/file"), "own\ntree");
    });
}
