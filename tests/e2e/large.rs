//! Sizes and clusters that take minutes.

use std::path::Path;

use longshore_tests::*;

use crate::queue::Rig;

/// In memory, where half a million files come and go quickly.
fn memory_backed() -> Tree {
    Tree::within(Path::new("/dev/shm"))
}

#[test]
fn half_a_million_files_in_one_directory_take_less_than_64_mib() {
    let (pool, tree) = (Pool::declared(), memory_backed());
    // A third of them have a second name, which the worker has to remember.
    for index in 0..375_000 {
        let name = tree.path().join(format!("{index:0100}"));
        std::fs::File::create(&name).unwrap();
        if index % 3 == 0 {
            std::fs::hard_link(&name, name.with_extension("twin")).unwrap();
        }
    }
    let (worker, sandbox) = (
        pool.worker(&["--source-root", "/dev/shm"]),
        Sandbox::run(GNU, &["--tmpfs", "/data:nr_inodes=1m"]),
    );
    let job = job(&sandbox.name, &tree, "/data/app");
    let ran = pool.command(&["submit", "--json", "--job", "-"]).run_with(job.to_string());
    assert_eq!(ran.json().assert_succeeded()["files"], 500_000);
    assert_eq!(
        sandbox
            .sh("find /data/app -type f -links 1 | wc -l; find /data/app -type f -links 2 | wc -l"),
        "250000\n250000"
    );
    assert!(worker.peak_memory_mib() < 64, "{} MiB", worker.peak_memory_mib());
}

#[test]
fn a_file_of_exactly_8_gib_and_the_small_one_after_it_arrive() {
    let tree = Tree::empty();
    tree.hole("big", (8 << 30) - 3).sh("printf end >> big");
    for index in 0..8 {
        tree.file(format!("small-{index}"), "x");
    }
    for (transport, image) in [("archive", BUSYBOX), ("exec", GNU), ("exec", BUSYBOX)] {
        let sandbox = Sandbox::run(image, &["--volume", "/data"]);
        import(&tree, &sandbox, "/data/app", &["--transport", transport]).assert_succeeded();
        assert_eq!(
            sandbox.sh("cd /data/app; stat -c %s big; tail -c 3 big; cat small-*"),
            "8589934592\nendxxxxxxxx"
        );
    }
}

#[test]
fn two_pools_on_two_engines_outlive_one_node_of_three() {
    let first = PrivateBroker::start(&[]);
    let (second, third) = (first.add_node(), first.add_node());
    let private = PrivateEngine::start(&[]);
    // Declared through the first node, which so leads every queue, and then dies.
    let mut rigs = [
        Rig::on(Pool::on(&first.url), &Engine::default()),
        Rig::on(Pool::on(&first.url), &private.engine),
    ];
    for (rig, node) in rigs.iter_mut().zip([&second, &third]) {
        rig.pool.url.clone_from(&node.url);
        rig.pool.reconnect();
    }
    let _workers = rigs.each_ref().map(|rig| rig.worker(&[]));
    let running = rigs.each_ref().map(Rig::job);
    rigs.iter().zip(&running).for_each(|(rig, job)| rig.stall(job));
    first.act("kill");
    for (rig, job) in rigs.iter().zip(&running) {
        rig.proxy.mend();
        for job in [job, &rig.job()] {
            // Until the queue has a new leader the broker refuses the job, and we send it again.
            let ran = wait_for("a verdict", || {
                let mut submit =
                    rig.pool.command(&["submit", "--json", "--wait-timeout", "20", "--job", "-"]);
                Some(submit.run_with(job.to_string())).filter(|ran| ran.code != Some(3))
            });
            assert_eq!(ran.json().text("/data/pool"), rig.pool.name);
            ran.ok();
        }
        rig.assert_filled();
    }
}
