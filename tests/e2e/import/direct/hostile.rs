//! A sandbox that works against a direct import spoils, at most, its own copy.

use longshore_tests::*;

use super::DIRECT;

/// Gives the verdict of a worker that has the grant for `direct`, but none for host writes.
fn run_on_worker(pool: &Pool, sandbox: &Sandbox, tree: &Tree, dest: &str) -> Value {
    pool.run(&job(&sandbox.name, tree, dest).with("transport", "direct").with("on_failure", "keep"))
}

#[test]
fn swapping_directories_for_links_and_planting_fifos_leads_nowhere() {
    let (tree, host, bound) = (Tree::empty(), Tree::small(), Tree::small());
    for index in 0..600 {
        tree.file(format!("d{}/sub/f{}", index % 3, index / 3), "new");
    }
    tree.symlink("d0/link", "f1").hard_link("d1/twin", "d0/sub/f0").file("d2/README.md", "new");
    let (on_host, in_bind) = (host.expected(0, 0), bound.expected(0, 0));
    let bind = format!("{}:/bound", bound.path().display());
    let sandbox = Sandbox::run(BUSYBOX, &["--volume", &bind]);
    sandbox.sh(
        "mkdir -p /app /private; echo secret > /private/README.md; chmod 600 /private/README.md",
    );
    let private = sandbox.listing("/private");
    let attack = format!(
        "set +e; cd /app; while :; do for to in {0} ../../../../../../../..{0} /bound /private; do
           for d in d0 d1/sub d2; do mv $d gone; ln -s $to $d; rm $d; mv gone $d; done
           for f in d0/sub/f1 d1/sub/f150 d0/link; do rm -f $f; mkfifo $f; done
           ln -sf $to/README.md d2/sub/f100; ln -sf $to/README.md d0/sub/f0; rm -rf gone; echo >> /rounds
         done; done",
        host.path().display()
    );
    Engine::default().docker(&["exec", "-d", &sandbox.name, "sh", "-c", &attack]).ok();
    let rounds = || sandbox.sh("cat /rounds 2>/dev/null | wc -l").parse::<u32>().unwrap();
    wait_until("the attack to begin", || rounds() > 0);

    let began_at = rounds();
    for round in 0..24 {
        let flags = ["--transport", "direct", "--owner", "agent", "--replace"];
        let event = import(&tree, &sandbox, "/app", &flags[..4 + usize::from(round % 4 == 3)]);
        if event.kind() != "succeeded" {
            event.assert_failed("dest_conflict", "kept");
        }
    }
    assert!(rounds() > began_at, "the attack did not go on");
    host.expected(0, 0).assert_is(&on_host);
    bound.expected(0, 0).assert_is(&in_bind);
    sandbox.listing("/private").assert_is(&private);
}

#[test]
fn what_is_in_the_way_is_replaced_and_never_opened() {
    let (tree, host, sandbox) = (Tree::small(), Tree::small(), Sandbox::run(BUSYBOX, &[]));
    tree.file("fifo", "x").symlink("link", "README.md");
    let before = host.expected(0, 0);
    sandbox.sh(&format!(
        "mkdir /app; cd /app; mkfifo fifo; ln /etc/passwd README.md; ln /etc/group link; ln -s {0}/.hidden .hidden
         ln -s {0} /absolute; ln -s ../../../../../../..{0} /climbing",
        host.path().display()
    ));
    let system = sandbox.sh("stat -c '%u %a %s' /etc/passwd /etc/group");
    import(&tree, &sandbox, "/app", &["--owner", "agent", "--transport", "direct"])
        .assert_succeeded();
    sandbox.listing("/app").assert_is(&tree.expected(1000, 1000));
    assert_eq!(sandbox.sh("stat -c '%u %a %s' /etc/passwd /etc/group"), system);

    for dest in ["/absolute", "/climbing"] {
        import(&tree, &sandbox, dest, DIRECT).assert_succeeded();
        sandbox.listing(host.path().to_str().unwrap()).assert_is(&tree.expected(0, 0));
    }
    for dest in ["/proc/1/root/app", "/proc/self/cwd/app"] {
        import(&tree, &sandbox, dest, DIRECT);
    }
    host.expected(0, 0).assert_is(&before);
}

#[test]
fn passwd_is_read_only_if_it_is_an_ordinary_file_of_the_containers() {
    let (tree, host, sandbox) = (Tree::small(), Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    host.file("passwd", "agent:x:5:5::/:/bin/sh\n");
    let on_host = format!("ln -s {} passwd", host.place("passwd").display());
    let cases = [
        ("mkfifo passwd", "owner_not_found"),
        ("ln -s /dev/zero passwd", "owner_not_found"),
        ("ln -s /proc/1/environ passwd", "owner_not_found"),
        ("ln -s passwd passwd", "owner_not_found"),
        (&on_host, "owner_not_found"),
        ("echo agent:x:4294967295:0: > passwd", "owner_not_found"),
        ("truncate -s 1G passwd", "limit_exceeded"),
    ];
    // One shell plants them all, since an exec would read the file too.
    let steps = cases.map(|(plant, _)| format!("rm passwd; {plant}; echo planted; read next"));
    let script = format!("cd /etc; {}", steps.join("; "));
    let mut shell = Engine::default().command(&["exec", "-i", &sandbox.name, "sh", "-ec", &script]);
    let mut shell = shell.start_with_open_input();
    for (index, (plant, code)) in cases.into_iter().enumerate() {
        wait_until(plant, || shell.stdout().lines().count() > index);
        let event = import(&tree, &sandbox, "/app", &["--owner", "agent", "--transport", "direct"]);
        event.assert_failed(code, "kept");
        shell.send("\n");
    }
}

#[test]
fn a_bind_mount_is_not_written_wherever_the_sandbox_moves_it() {
    let (tree, bound, pool) = (Tree::small(), Tree::empty(), Pool::declared());
    let _worker = pool.worker(&["--allow-direct"]);
    let file = Tree::small();
    let binds = [
        format!("{}:/b/src", bound.path().display()),
        format!("{}:/c/README.md", file.place("README.md").display()),
    ];
    let flags = ["--volume", "/a/src", "--volume", &binds[0], "--volume", &binds[1]];
    let sandbox = Sandbox::run(BUSYBOX, &flags);
    run_on_worker(&pool, &sandbox, &tree, "/b").assert_failed("not_allowed", "kept");

    // The bind mount is now where the engine lists the volume, and the file where it lists nothing.
    sandbox.sh("mv /a /away; mv /b /a; mv /c /app");
    for dest in ["/a", "/a/src", "/a/src/below", "/app"] {
        run_on_worker(&pool, &sandbox, &tree, dest).assert_failed("dest_not_writable", "kept");
    }
    sandbox.sh("mv /a /unlisted");
    run_on_worker(&pool, &sandbox, &tree, "/unlisted").assert_failed("dest_not_writable", "kept");
    assert_eq!(bound.sh("ls -A"), "");
    assert_eq!(sandbox.sh("grep -c ' /app/README.md ' /proc/mounts"), "1");
}

#[test]
fn a_main_process_that_has_changed_its_root_is_not_followed() {
    let (tree, jail, sandbox) = (Tree::small(), Tree::empty(), Sandbox::reserve());
    jail.directory("proc").directory("dev");
    std::fs::copy("/bin/busybox", jail.place("busybox")).unwrap();
    let bind = format!("{}:/jail", jail.path().display());
    let mounts = ["--volume", &bind, "--tmpfs", "/jail/proc", "--tmpfs", "/jail/dev"];
    let run =
        ["run", "-d", "--name", &sandbox.name, "--network", "none", "--cap-add", "SYS_CHROOT"];
    let command = [BUSYBOX, "chroot", "/jail", "/busybox", "sleep", "999"];
    Engine::default().docker(&[&run[..], &mounts, &command].concat()).ok();
    wait_until("the chroot", || sandbox.sh("cat /proc/1/cmdline").starts_with("/busybox"));
    let event = import(&tree, &sandbox, "/app", DIRECT);
    event.assert_failed("dest_not_writable", "kept");
    assert_eq!(jail.sh("echo *"), "busybox dev proc");
}
