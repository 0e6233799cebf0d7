//! The guest at work. This depends on the engine; tests/python has the rules for a command.

use longshore_tests::*;

use super::is_remapped;

#[test]
fn commands_work_in_an_empty_image_that_is_locked_down() {
    let (pool, profiles, sandbox) = (Pool::declared(), Tree::empty(), Sandbox::reserve());
    let locks = json!({"ReadonlyRootfs": true, "CapDrop": ["ALL"], "NetworkMode": "none", "Tmpfs": {"/work": "mode=1777"}});
    profiles.file("default.json", json!({"User": "1000:1000", "HostConfig": locks}).to_string());
    let flags = ["--allow-image", BARE, "--profiles", profiles.path().to_str().unwrap()];
    let worker = pool.worker(&flags);
    let job = job_from(&sandbox.name, "file", json!({"text": "hello"}), "/work/file");
    let verdict =
        pool.run(&job.with("id", "it").with("create", json!({"image": BARE, "idle": true})));
    verdict.assert_succeeded();
    assert_eq!(verdict["data"]["sources"][0]["transport"], "guest");

    let exec = |flags: &[&str], script: &str| {
        let script = format!("b=/opt/busybox; {script}");
        pool.command(
            &[&["exec", "it"], flags, &["--", "/opt/busybox", "sh", "-c", &script]].concat(),
        )
    };
    let ran = exec(&["-i", "-w", "/work"], "$b cat file -; $b id -u >&2; exit 3").run_with(", you");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(3), "hello, you", "1000\n"));
    assert_eq!(exec(&["-u", "7:8"], "$b id -u; $b id -g").run().ok(), "7\n8");
    let ran = exec(&["-u", "70000"], "$b id -u").run();
    match is_remapped() {
        true => ran.assert_exit(126, "no such user or group: `70000`"),
        false => assert_eq!(ran.ok(), "70000"),
    }
    assert_eq!(exec(&["-t"], "$b stty size").run().ok(), "24 80");

    exec(&[], "$b sleep 901 &").run().ok();
    exec(&["--timeout", "1"], "($b setsid $b sleep 902 &); $b sleep 903")
        .run()
        .assert_exit(137, "--timeout");
    let sleepers = "$b ps -o args | $b grep -o 'sleep 90[123]$'";
    assert_eq!(exec(&[], sleepers).run().ok(), "sleep 901");

    let waiting = "echo begun >&2; until [ -e /work/go ]; do $b sleep 0.05; done; echo ended";
    let mut outlasting = exec(&[], waiting).start();
    outlasting.wait_until_it_says("begun");
    drop(worker);
    let _worker = pool.worker(&flags);
    exec(&[], ": > /work/go").run().ok();
    assert_eq!(outlasting.finish().ok(), "ended");

    exec(&[], "kill -9 -1").run().assert_exit(125, "guest");
    assert_eq!(exec(&[], "$b cat /work/file").run().ok(), "hello");
}
