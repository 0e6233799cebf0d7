//! The `exec` transport: when `auto` takes it, and how little it trusts the image's tar.

use longshore_tests::*;

use super::{every_way, has_lost_tars_words, is_gvisor, plain_transport};

#[test]
fn auto_takes_exec_only_where_it_is_faster_and_the_result_is_the_same() {
    let large = Tree::large();
    let transport = |tree: &Tree, sandbox: &Sandbox, dest: &str, flags: &[&str]| {
        import(tree, sandbox, dest, flags).assert_succeeded()["transport"].clone()
    };

    let gnu = Sandbox::run(GNU, &["--user", "agent"]);
    assert_eq!(transport(&large, &gnu, "/tmp/new", &[]), "exec");
    gnu.listing("/tmp/new").assert_is(&large.expected(1000, 1000));
    assert_eq!(transport(&Tree::small(), &gnu, "/tmp/small", &[]), plain_transport());
    assert_eq!(transport(&large, &gnu, "/tmp/small", &[]), plain_transport());
    assert_eq!(transport(&large, &Sandbox::run(BUSYBOX, &[]), "/new", &[]), plain_transport());
    assert_eq!(transport(&large, &Sandbox::create(GNU, &[]), "/new", &[]), "archive");
    if !is_gvisor() {
        assert_eq!(transport(&large, &gnu, "/tmp/other", &["--owner", "other"]), "archive");
        assert_eq!(transport(&large, &Sandbox::run(BARE, &[]), "/new", &[]), "archive");
        large.file("closed/file", "").chmod("closed", 0o555);
        assert_eq!(
            transport(&large, &Sandbox::run(GNU, &["--cap-drop", "ALL"]), "/new", &[]),
            "archive"
        );
    }
}

#[test]
fn auto_starts_no_tars_in_a_container_that_is_near_its_limits() {
    // Under gVisor there is no other way, and its own kernel uses up such limits.
    if is_gvisor() {
        return;
    }
    let tree = Tree::large();
    for (flags, transport) in [
        (["--memory", "64m"], plain_transport()),
        (["--pids-limit", "40"], plain_transport()),
        (["--memory", "2g"], "exec"),
    ] {
        let sandbox = Sandbox::run(GNU, &flags);
        assert_eq!(
            import(&tree, &sandbox, "/app", &[]).assert_succeeded()["transport"],
            transport,
            "{flags:?}"
        );
    }
}

#[test]
fn if_the_faster_way_fails_the_plain_one_is_tried() {
    if is_gvisor() {
        return;
    }
    let (tree, sandbox) = (Tree::large(), Sandbox::run(GNU, &["--user", "agent"]));
    tree.chmod("", 0o750);
    sandbox.sh("mkdir -m 700 /private");
    let event = import(&tree, &sandbox, "/private/app", &[]);
    assert_eq!(
        (&event.assert_succeeded()["transport"], event.warning_codes()),
        (&json!("archive"), vec![])
    );
    assert_eq!(sandbox.sh("find /private/app -type f -user agent | wc -l"), "4000");

    sandbox.plant_tar(
        r#"[ "$1" = -x ] || exec real "$@"; real "$@"
           echo cut > "$(find /tmp/app -type f | head -1)"; exit 2"#,
    );
    assert_eq!(import(&tree, &sandbox, "/tmp/app", &[]).assert_succeeded()["transport"], "archive");
    sandbox.listing("/tmp/app").assert_is(&tree.expected(1000, 1000));
}

#[test]
fn noise_from_the_loader_is_ignored() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &["--env", "LD_PRELOAD=/no/such.so"]));
    for _ in 0..2 {
        import(&tree, &sandbox, "/app", &["--transport", "exec"]).assert_succeeded();
    }
    sandbox.listing("/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn an_import_waits_for_the_tar_of_an_earlier_one() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &["--tmpfs", "/scratch"]));
    // The first tar lingers, and then empties the file that the second import has to write.
    sandbox.plant_tar(
        r#"[ "$1" = -x ] && mkdir /tmp/first 2> /dev/null || exec real "$@"
           until [ -e /tmp/go ]; do sleep 0.1; done; : > /scratch/README.md"#,
    );
    let target = format!("{}:/scratch/README.md", sandbox.name);
    let start =
        || longshore(&["import", "--json"]).arg(tree.place("README.md")).arg(&target).start();
    let first = start();
    wait_until("the first tar", || sandbox.sh("ls /tmp") == "first");
    drop(first);
    let mut second = start();
    wait_until("the second import", || second.has_ended() || second.stderr().contains("waiting"));
    assert!(!second.has_ended());
    sandbox.sh("touch /tmp/go");
    second.finish().json().assert_succeeded();
    assert_eq!(sandbox.sh("cat /scratch/README.md"), "hello");
}

#[test]
fn a_tree_shared_among_streams_arrives_identical_and_is_counted_once() {
    let tree = Tree::empty();
    for index in 0..4000 {
        tree.file(format!("{}/{}/{index}", index % 7, index % 31), index.to_string());
    }
    for index in 0..7 {
        tree.symlink(format!("{index}/up"), "../0")
            .file(format!("{index}/left/out"), "")
            .file(format!("{index}/x.log"), "");
    }
    tree.sh("mkfifo 3/fifo; chmod 2750 5; find . -type d -exec touch -t 200102030405 {} +");
    let mut expected = tree.expected(1000, 1000);
    expected.0.retain(|path, _| !path.iter().any(|name| name == "left" || name == "x.log"));
    for user in ["agent", "root"] {
        let sandbox = Sandbox::run(GNU, &["--user", user]);
        sandbox
            .plant_tar(r#"case "$*" in -x*/tmp/app) echo >> /tmp/streams;; esac; exec real "$@""#);
        let event = import(
            &tree,
            &sandbox,
            "/tmp/app",
            &["--streams", "4", "--owner", "agent", "--exclude", "left", "--exclude", "*.log"],
        );
        let counts = ["files", "directories", "symlinks", "excluded", "skipped"]
            .map(|count| event.assert_succeeded()[count].clone());
        assert_eq!(counts, [4000, 7 + 7 * 31, 7, 14, 1]);
        sandbox.listing("/tmp/app").assert_is(&expected);
        assert_eq!(sandbox.sh("wc -l < /tmp/streams"), "4");
    }

    // Neither of these can be split, so one stream takes it all.
    let sandbox = Sandbox::run(GNU, &["--user", "agent"]);
    for (dest, script) in [
        ("/tmp/closed", "chmod 555 1 2 3"),
        ("/tmp/linked", "chmod 755 1 2 3; for to in 1 2 3 4; do ln 0/0/0 $to/twin; done"),
    ] {
        tree.sh(script);
        import(&tree, &sandbox, dest, &["--streams", "4", "--transport", "exec"])
            .assert_succeeded();
        sandbox.listing(dest).assert_is(&tree.expected(1000, 1000));
    }
}

#[test]
fn tar_never_has_more_privilege_than_the_containers_user() {
    let (tree, sandbox) = (Tree::small(), Sandbox::run(GNU, &["--user", "agent"]));
    sandbox.plant_tar(r#"echo "$(id -u):$(id -g)" >> /tmp/callers; exec real "$@""#);
    for _ in 0..2 {
        import(&tree, &sandbox, "/tmp/app", &["--transport", "exec"]).assert_succeeded();
    }
    for owner in ["root", "other", "agent:root"] {
        import(&tree, &sandbox, "/tmp/app", &["--transport", "exec", "--owner", owner])
            .assert_failed("dest_not_writable", "kept");
    }
    assert_eq!(sandbox.sh("sort -u /tmp/callers"), "1000:1000");
}

#[test]
fn root_without_capabilities_unpacks_as_the_owner() {
    let tree = Tree::small();
    for image in [GNU, BUSYBOX] {
        let sandbox =
            Sandbox::run(image, &["--cap-drop", "ALL", "--read-only", "--tmpfs", "/scratch"]);
        import(&tree, &sandbox, "/scratch/app", &["--owner", "agent"]).assert_succeeded();
        sandbox.listing("/scratch/app").assert_is(&tree.expected(1000, 1000));
    }
}

#[test]
fn a_directory_that_tar_could_not_make_is_no_success() {
    let tree = Tree::empty();
    tree.directory("closed/empty");
    for image in [GNU, BUSYBOX] {
        let sandbox = Sandbox::run(image, &["--user", "agent", "--tmpfs", "/scratch"]);
        sandbox.sh("mkdir /scratch/closed");
        import(&tree, &sandbox, "/scratch", &[]).assert_failed("dest_not_writable", "kept");
    }
}

#[test]
fn the_images_tar_options_change_nothing() {
    let (tree, sandbox) =
        (Tree::small(), Sandbox::run(GNU, &["--env", "TAR_OPTIONS=--exclude=*.md"]));
    import(&tree, &sandbox, "/app", &["--transport", "exec"]).assert_succeeded();
    sandbox.listing("/app").assert_is(&tree.expected(0, 0));
}

#[test]
fn a_tar_that_fails_lies_or_babbles_is_no_success() {
    let tree = Tree::bulky();
    let misdeeds = [
        ("echo 'tar: out of cheese' >&2; exit 2", "engine_error", "out of cheese"),
        ("cat > /dev/null", "engine_error", "whole archive"),
        (r#"head -c 512 | real "$@" 2> /dev/null; exit 0"#, "engine_error", "whole archive"),
        ("yes babble >&2", "limit_exceeded", "babble"),
        ("yes babble", "limit_exceeded", "babble"),
    ];
    for (misdeed, code, saying) in misdeeds {
        let sandbox = Sandbox::run(GNU, &[]);
        sandbox.plant_tar(&format!(r#"[ "$1" = -x ] || exec real "$@"; {misdeed}"#));
        let event = import(&tree, &sandbox, "/app", &["--transport", "exec"]);
        if has_lost_tars_words(&event) {
            continue;
        }
        event.assert_failed(code, "kept");
        assert!(event.text("/data/error/message").contains(saying), "{event}");
    }
}

#[test]
fn a_stream_that_ends_between_two_entries_is_no_success() {
    // The tree is nothing but headers, and two of its names have as many lines as it has entries.
    let tree = Tree::empty();
    for index in 0..100 {
        tree.file(format!("{index}{}", "\n".repeat(90)), "");
    }
    let proxy = Proxy::to_engine(&Engine::default());
    for way in every_way(&[]).filter(|way| ["archive", "exec"].contains(&way.transport)) {
        proxy.inject(
            if way.transport == "exec" { "/start" } else { UPLOAD },
            Fault::EndTarAfter(1536),
        );
        let job = job(&way.sandbox.name, &tree, "/app")
            .with("transport", way.transport)
            .with("on_failure", "keep");
        let mut import = longshore(&["import", "--json", "--job", "-"]);
        let event = import.env("DOCKER_HOST", &proxy.address).run_with(job.to_string()).json();
        event.assert_failed("engine_error", "kept");
        if way.transport == "exec" {
            // Tar itself saw nothing wrong.
            assert!(event.text("/data/error/message").contains("whole archive"), "{event}");
            assert_eq!(way.sandbox.listing("/app").file_names().len(), 2);
        }
    }
}
