//! Origins as `import` and `submit` take them.

use longshore_tests::*;

use super::{AUDIT, NESTED, Rig};

#[test]
fn import_takes_repositories_archives_stdin_and_several_pairs() {
    let (rig, other, temporary) = (Rig::new(), Sandbox::run(BUSYBOX, &[]), Tree::empty());
    let (root, name) = (&rig.web.root, &rig.sandbox.name);
    let import = |arguments: &str| {
        let mut command = longshore(&["import"]);
        command.args(arguments.replace("BOX", name).replace("WEB", &rig.web.url).split(' '));
        command.current_dir(root.path()).env("TMPDIR", temporary.path());
        command
    };
    let pairs = format!(
        "WEB/app#v1 BOX:/a app# {}:/b app.tgz BOX:/c WEB/app.tgz BOX:/d --unpack --depth 0",
        other.name
    );
    assert_eq!(import(&pairs).run().ok().lines().count(), 2);
    assert_eq!([rig.sandbox.copy_of("/a").sh(AUDIT), other.copy_of("/b").sh(AUDIT)], ["2", "3"]);
    import("WEB/app/answer?x BOX:/c --as-file").run().ok();
    let archive = std::fs::read(root.place("app.tgz")).unwrap();
    import("- BOX:/a --replace --exclude link").run_with(&archive).ok();
    assert_eq!(
        rig.sandbox.sh("echo $(ls -A /a /c /d)"),
        "/a: run src /c: answer link run src /d: link run src"
    );

    let listed = import("- BOX:/e --dry-run").run_with(&archive);
    assert!(
        listed.stdout.contains("/e/src/n") && listed.stderr.contains("plan for /e"),
        "{listed:?}"
    );
    for (arguments, code, words) in [
        ("- BOX:/e", 1, "bad_archive: inline is empty"),
        ("WEB/app.tgz BOX:/e", 2, "add --unpack"),
        ("WEB/nothing BOX:/e", 1, "source_not_found"),
        ("WEB/app#-x BOX:/e", 2, "REF: expected a branch"),
        ("app BOX:/e app", 2, "each SRC needs"),
        ("app BOX:/e --lfs", 2, "PATH#REF"),
        ("app.tgz BOX:/e --sha256 00", 2, "--sha256 needs"),
    ] {
        import(arguments).run().assert_exit(code, words);
    }
    assert_eq!(temporary.sh("ls -A"), "");
}

#[test]
fn import_uses_its_callers_git_settings_for_the_server_but_not_for_the_files() {
    let (rig, home) = (Rig::new(), Tree::empty());
    rig.web.root.sh(NESTED);
    rig.web.set(Settings {
        login: Some(format!("Basic {}", base64("me:word"))),
        ..Settings::default()
    });
    let helper = "\"!f() { echo username=me; echo password=word; }; f\"";
    home.file("config", format!("[core]\nautocrlf = true\n[credential]\nhelper = {helper}\n"));
    let mut import = longshore(&[
        "import",
        "--submodules",
        "--lfs",
        &rig.web.at("top"),
        &format!("{}:/top", rig.sandbox.name),
    ]);
    import
        .env("GIT_CONFIG_GLOBAL", home.place("config"))
        .env("GIT_INDEX_FILE", "/nonexistent/index")
        .run()
        .ok();
    assert_eq!(rig.sandbox.sh("cd /top/lib; stat -c %s big.bin deep*/app/src/n"), "100000\n2");

    home.file("logins", json!({&rig.web.url: {"username": "me", "password": "word"}}).to_string());
    let mut download =
        longshore(&["import", "--dry-run", "--unpack", &rig.web.at("app.tgz"), "box:/app"]);
    download.run().assert_exit(1, "source_unreadable");
    download.arg("--credentials").arg(home.place("logins")).run().ok();
}

#[test]
fn submit_sends_content_inside_the_job_as_far_as_it_fits_and_uploads_the_rest() {
    let rig = Rig::new();
    let (_worker, root) = (rig.worker(&[]), &rig.web.root);
    let submit = |arguments: &str| {
        let mut command = rig.pool.command(&["submit"]);
        let arguments = arguments.replace("BOX", &rig.sandbox.name).replace("WEB", &rig.web.url);
        command.args(arguments.split(' ')).current_dir(root.path());
        command
    };
    submit("WEB/app#v1 BOX:/a app/run BOX:/tmp/ - BOX:/tmp/note --as-file").run_with("piped").ok();
    submit("- BOX:/b app.tgz BOX:/c --unpack")
        .run_with(std::fs::read(root.place("app.tgz")).unwrap())
        .ok();
    assert_eq!(
        rig.sandbox.sh("echo $(cat /[abc]/src/n /tmp/note) $(stat -c %a /tmp/run)"),
        "2 3 3 piped 755"
    );
    submit("WEB/app# BOX:/e app.tgz BOX:/f app/answer BOX:/f/ --unpack --as-file").run().ok();
    rig.sandbox.sh("test -d /e/.git -a -f /f/run -a -f /f/answer");
    submit("- BOX:/d --as-file").run_with(vec![7; 1 << 20]).assert_exit(0, "uploaded");
    assert_eq!(rig.sandbox.sh("wc -c </d"), "1048576");
}

#[test]
fn doctor_and_the_worker_say_what_a_fetch_would_lack() {
    let (pool, files) = (Pool::declared(), Tree::empty());
    let logins =
        files.file("logins", r#"{"https://h.example": {"token": "s3cret"}}"#).place("logins");
    let flags = ["--allow-url", "https://h.example", "--credentials", logins.to_str().unwrap()];
    let mut doctor = pool.command(&["doctor", "--cache-dir", "/dev/null/cache"]);
    let ran = doctor
        .args(flags)
        .env("PATH", files.path())
        .env("DOCKER_HOST", Engine::default().host())
        .run();
    for words in ["PROBLEM git: git is not on the PATH", "PROBLEM credentials", "PROBLEM cache"] {
        ran.assert_exit(1, words);
    }
    pool.worker_command(&flags).run().assert_exit(2, "`bearer` alone");
    let refused =
        pool.worker_command(&["--allow-url", "https://h.example/?s3cret,https://u:s3cret@h"]).run();
    refused.assert_exit(2, "--credentials");
    assert!(!format!("{ran:?}{refused:?}").contains("s3cret"));
}
