//! No job writes to or deletes what it reads, however the two paths meet.

use longshore_tests::*;

use super::every_way;

fn bind(host: impl AsRef<std::path::Path>, inside: &str) -> String {
    format!("--volume={}:{inside}", host.as_ref().display())
}

#[test]
fn a_source_is_never_written_through_a_bind_mount() {
    let host = Tree::empty();
    host.file("project/README.md", "hello\n").file("project/src/main.rs", "code\n");
    host.hole("project/bulk", 8 << 20).symlink("alias", "project").directory("apart");
    let before = host.expected(0, 0);
    let mounts = [
        bind(host.place("project"), "/same"),
        bind(&host, "/above"),
        bind(host.place("project/src"), "/app/src"),
        bind(host.place("alias"), "/aliased"),
    ];
    for way in every_way(&mounts.each_ref().map(String::as_str)) {
        way.sandbox.sh("ln -s /same /link");
        let meetings = [
            ("project", "/same"),
            ("alias", "/same"),
            ("project", "/aliased"),
            ("project", "/link"),
            ("project", "/same/src/inner"),
            ("project", "/above"),
            ("project", "/app"),
            ("project/bulk", "/same/bulk"),
        ];
        for (source, dest) in meetings {
            way.import(host.place(source), dest, &[]).assert_failed("not_allowed", "kept");
        }
        host.expected(0, 0).assert_is(&before);
    }
}

#[test]
fn what_lies_beside_a_source_can_be_written() {
    let host = Tree::empty();
    host.file("project/README.md", "hello\n").file("project-2/old", "");
    let sandbox = Sandbox::run(BUSYBOX, &[&bind(&host, "/host")]);
    let owner = rustix::process::geteuid().as_raw().to_string();
    let cases = [("project", "/host/project-2"), ("project/README.md", "/host/project/copy.md")];
    for (source, dest) in cases {
        import(host.place(source), &sandbox, dest, &["--owner", &owner]).assert_succeeded();
    }
    assert_eq!(host.sh("cat project-2/README.md project/copy.md"), "hello\nhello");
}

#[test]
fn no_origin_is_deleted_by_replace() {
    let host = Tree::small();
    host.sh("git init -q; git add .; git commit -qm one; tar -cf src.tar src; echo new > draft");
    let worktree = Tree::empty();
    host.sh(&format!("git worktree add -q {}", worktree.place("linked").display()));
    let sandbox = Sandbox::run(BUSYBOX, &[&bind(&host, "/work")]);
    let origins = [
        ("git", json!({"url": host.path(), "ref": "HEAD"})),
        ("git", json!({"url": worktree.place("linked"), "ref": "HEAD"})),
        ("archive", json!({"path": host.place("src.tar")})),
    ];
    for (origin, fields) in origins {
        let job = job_from(&sandbox.name, origin, fields, "/work").with("on_failure", "keep");
        import_job(&job.with_source("replace", true)).assert_failed("not_allowed", "kept");
    }
    assert_eq!(host.sh("git log --format=%s; cat draft; ls src.tar"), "one\nnew\nsrc.tar");
}

#[test]
fn one_source_never_writes_over_another_and_nothing_is_written_first() {
    let (host, other) = (Tree::small(), Tree::empty());
    other.file("README.md", "other\n");
    let sandbox = Sandbox::run(BUSYBOX, &[&bind(&host, "/work")]);
    let sources = json!([
        {"path": host.path(), "dest": "/copy"},
        {"path": other.path(), "dest": "/work"},
    ]);
    let job = job(&sandbox.name, &host, "/").with("sources", sources).with("on_failure", "keep");
    import_job(&job).assert_failed("not_allowed", "kept");
    assert_eq!(sandbox.sh("test ! -e /copy; cat /work/README.md"), "hello");
}

#[test]
fn a_source_is_never_written_through_a_volume() {
    let (host, engine, name) = (Tree::small(), Engine::default(), unique("longshore-test"));
    let device = format!("device={}", host.path().display());
    engine
        .docker(&["volume", "create", "-o", "type=none", "-o", "o=bind", "-o", &device, &name])
        .ok();
    let sandbox = Sandbox::run(BUSYBOX, &[&bind(&name, "/bound"), "--volume=/plain"]);
    let mut verdicts = vec![import(&host, &sandbox, "/bound", &[])];
    if is_root() {
        let of_plain =
            r#"{{range .Mounts}}{{if eq .Destination "/plain"}}{{.Source}}{{end}}{{end}}"#;
        sandbox.sh("echo mine > /plain/file");
        verdicts.push(import(sandbox.inspect(of_plain), &sandbox, "/plain", &[]));
    }
    drop(sandbox);
    engine.docker(&["volume", "rm", &name]).ok();
    verdicts.iter().for_each(|verdict| verdict.assert_failed("not_allowed", "kept"));
}
