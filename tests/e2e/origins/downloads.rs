//! Downloads that are cut, compressed on the way, or redirected.

use longshore_tests::*;

use super::Rig;

const GZIP: &str = "Content-Encoding: gzip\r\n";

/// Loads a file, and gives the checksum of what the sandbox has.
#[track_caller]
fn load(rig: &Rig, fields: Value) -> String {
    let verdict = rig.run("file", fields);
    let report = verdict.assert_succeeded();
    let found = rig.sandbox.sh(&format!("sha256sum {} | cut -c -64", report.text("/dest")));
    assert_eq!(report["sha256"], found);
    found
}

#[test]
fn an_answer_without_a_length_is_not_taken_for_whole() {
    let rig = Rig::new();
    let (_worker, web) = (rig.worker(&[]), &rig.web);
    web.root.sh("seq 10000 > data");
    let (whole, data) = (web.root.sha256("data"), json!({"url": web.at("data")}));
    let settings = || Settings { has_etags: true, hides_lengths: true, ..Settings::default() };
    web.set(settings());
    web.inject("data", 1, Answer::Cut);
    assert_eq!(load(&rig, data.clone()), whole);
    // Nothing can tell this job that it lacks a half, but the next one must not inherit that.
    web.inject("data", 2, Answer::Cut);
    load(&rig, data.clone());
    assert_eq!((load(&rig, data.clone()), rig.cached().len()), (whole.clone(), 0));

    // A checksum tells, and so does an archive.
    web.set(Settings { has_etags: false, ..settings() });
    web.inject("data", 1, Answer::Cut);
    assert_eq!(load(&rig, data.clone().with("sha256", &*whole)), whole);
    let wrong = data.clone().with("sha256", "0".repeat(64));
    rig.run("file", wrong).assert_failed("checksum_mismatch", "kept");
    web.inject("app.tgz", 1, Answer::Cut);
    rig.run("archive", json!({"url": web.at("app.tgz")})).assert_succeeded();

    // So does a server with ranges.
    web.set(Settings { has_ranges: true, ..settings() });
    web.inject("data", 1, Answer::Cut);
    assert_eq!(load(&rig, data.clone()), whole);
    web.root.sh("seq 20000 > data");
    load(&rig, data.clone());
    assert_eq!(rig.run("file", data).assert_succeeded()["cached"], true);
}

#[test]
fn an_etag_counts_only_for_the_query_that_gave_it() {
    let rig = Rig::new();
    let (_worker, web) = (rig.worker(&[]), &rig.web);
    web.set(Settings { has_etags: true, ..Settings::default() });
    for version in ["one", "two"] {
        web.mend();
        web.root.file("get", version);
        web.inject("latest", usize::MAX, Answer::Redirect(format!("get?file={version}")));
        // This is how a server answers whose two files happen to have one ETag.
        web.inject("two", 1, Answer::Status(304, ""));
        assert_eq!(load(&rig, json!({"url": web.at("latest")})), web.root.sha256("get"));
    }
}

#[test]
fn a_coding_that_was_not_asked_for_is_undone_unless_it_is_the_files_own_format() {
    let rig = Rig::new();
    let (_worker, web) = (rig.worker(&["--max-bytes", "1MB"]), &rig.web);
    web.root.sh("echo '{}' > plain; gzip < plain > task.json; gzip < app.tgz > twice.tgz
        cp app.tgz nameless; cp plain mislabelled; head -c 2000000 /dev/zero | gzip > bomb");
    web.inject("plain", 1, Answer::With("Content-Encoding: UTF-8\r\n"));
    web.inject("plain", 1, Answer::With("Content-Encoding: br\r\n"));
    web.inject("", usize::MAX, Answer::With(GZIP));
    let (plain, packed) = (web.root.sha256("plain"), web.root.sha256("app.tgz"));
    assert_eq!(load(&rig, json!({"url": web.at("plain")})), plain);
    rig.run("file", json!({"url": web.at("plain")})).assert_failed("fetch_failed", "kept");
    rig.run("file", json!({"url": web.at("bomb")})).assert_failed("limit_exceeded", "kept");

    for (name, sha256) in [
        ("task.json", &plain),
        ("mislabelled", &plain),
        ("app.tgz", &packed),
        ("twice.tgz", &packed),
    ] {
        assert_eq!(load(&rig, json!({"url": web.at(name)})), *sha256, "{name}");
        assert_eq!(load(&rig, json!({"url": web.at(name), "sha256": sha256})), *sha256, "{name}");
    }
    for name in ["app.tgz", "twice.tgz", "nameless"] {
        for sha256 in [Value::Null, json!(packed)] {
            let verdict = rig.run("archive", json!({"url": web.at(name), "sha256": sha256}));
            assert_eq!(rig.inside(&verdict, "cat src/n"), "3");
        }
    }
}

#[test]
fn a_download_goes_on_where_its_connection_broke() {
    let rig = Rig::new();
    let (_worker, web) = (rig.worker(&[]), &rig.web);
    web.root.sh("head -c 300000 /dev/urandom > data");
    web.set(Settings { has_etags: true, has_ranges: true, ..Settings::default() });
    web.inject("latest", usize::MAX, Answer::Redirect("data?signature=1".to_owned()));
    // That takes more connections than an attempt has tries.
    web.inject("data", usize::MAX, Answer::CutAt(45_000));
    assert_eq!(load(&rig, json!({"url": web.at("latest")})), web.root.sha256("data"));
    let (requests, bytes) = web.take_traffic();
    let resumed = requests.iter().filter(|head| head.contains("if-range: \"")).count();
    assert_eq!((resumed, bytes), (6, 300_000));
}

#[test]
fn two_versions_of_a_file_are_never_joined() {
    let rig = Rig::new();
    let (_worker, web) = (rig.worker(&["--stall-timeout", "1s"]), &rig.web);
    for has_etags in [true, false] {
        web.set(Settings { has_etags, has_ranges: true, ..Settings::default() });
        web.root.sh("head -c 1000 /dev/urandom > data");
        web.inject("data", 1, Answer::Hold);
        web.inject("data", 1, Answer::Status(503, "Retry-After: 1\r\n"));
        let job = rig.job("file", json!({"url": web.at(&format!("data?{has_etags}"))}));
        rig.pool.publish(&job);
        web.wait_until_holding(if has_etags { 1 } else { 2 });
        web.root.sh("head -c 1000 /dev/urandom > new; mv new data");
        assert_eq!(rig.pool.result_of(&job).assert_succeeded()["sha256"], web.root.sha256("data"));
    }
}
