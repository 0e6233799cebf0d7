//! Gives the same archives to two other programs and to the real binary, and compares the trees.

use std::{io::Write, path::Path, process::Command};

use longshore_tests::*;

/// The time of every generated entry. A later one is that of the extraction, and says nothing.
pub const TIME: i64 = 1_577_934_246;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expect {
    /// Both programs give one tree, and so do we.
    AsBoth,
    /// The programs differ, and we give the tree of the one with this index.
    As(usize),
    /// We refuse it with these words.
    Refused(&'static str),
}

pub type Case = (&'static str, Expect, Vec<u8>);

/// Each of `programs` is a line of shell that extracts `$1` into the working directory.
#[track_caller]
pub fn compare(programs: [&str; 2], cases: &[Case]) {
    let (files, sandbox) = (Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    let mut jobs = String::new();
    for (name, _, bytes) in cases {
        files.file(name, bytes);
        let archive = json!({"path": files.place(name)});
        let job = job_from(&sandbox.name, "archive", archive, &format!("/out/{name}"));
        jobs += &format!("{}\n", job.with("on_failure", "keep"));
    }
    let ran = longshore(&["import", "--json", "--job", "-"]).run_with(jobs);
    assert_eq!(ran.stdout.lines().count(), cases.len(), "{ran:#?}");
    let (loaded, mut wrong) = (sandbox.copy_of("/out"), Vec::new());
    for ((name, expect, _), verdict) in cases.iter().zip(ran.stdout.lines()) {
        let verdict: Value = serde_json::from_str(verdict).unwrap();
        let ours = match verdict.kind() {
            "succeeded" => Ok(listing(&loaded.place(name))),
            _ => Err(verdict["data"]["error"].to_string()),
        };
        let theirs = programs.map(|program| extract(program, &files.place(name)));
        if !is_as_expected(*expect, &ours, &theirs) {
            let [ours, first, second] = [&ours, &theirs[0], &theirs[1]].map(describe);
            wrong.push(format!("{name}: {expect:?}\n  we: {ours}\n  0:  {first}\n  1:  {second}"));
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

type Outcome = Result<Listing, String>;

fn is_as_expected(expect: Expect, ours: &Outcome, theirs: &[Outcome; 2]) -> bool {
    match (expect, ours, theirs) {
        (Expect::Refused(words), Err(error), _) => {
            error.contains("bad_archive") && error.contains(words)
        }
        (Expect::AsBoth, Ok(ours), [Ok(first), Ok(second)]) => {
            has_same_content(ours, first)
                && has_same_content(ours, second)
                && ours.0.iter().all(|(path, entry)| {
                    let (first, second) = (&first.0[path], &second.0[path]);
                    (first.mode != second.mode || entry.mode == first.mode)
                        && (first.mtime != second.mtime || entry.mtime == first.mtime)
                })
        }
        (Expect::As(index), Ok(ours), _) => {
            theirs[index].as_ref().is_ok_and(|theirs| has_same_content(ours, theirs))
        }
        _ => false,
    }
}

fn has_same_content(one: &Listing, other: &Listing) -> bool {
    let [one, other] =
        [one, other].map(|listing| listing.0.iter().map(|(path, entry)| (path, &entry.kind)));
    one.eq(other)
}

fn extract(program: &str, archive: &Path) -> Outcome {
    let (tree, mut shell) = (Tree::empty(), Command::new("sh"));
    shell.args(["-c", &format!("umask 022; {program}"), "sh"]).arg(archive);
    let ran = shell.current_dir(&tree).env("TZ", "UTC").env("LC_ALL", "C.UTF-8").run();
    if ran.code == Some(0) { Ok(listing(tree.path())) } else { Err(ran.stderr) }
}

fn listing(top: &Path) -> Listing {
    let mut listing = Listing::expected(top, (0, 0));
    listing.0.remove(Path::new(""));
    listing.changed(|entry| entry.mtime = entry.mtime.min(TIME + 1000))
}

fn describe(outcome: &Outcome) -> String {
    let Ok(listing) = outcome else { return format!("{outcome:?}") };
    let entries = listing.0.iter().map(|(path, Entry { kind, mode, mtime, .. })| {
        format!("{path:?} {mode:o} {} {kind:?}", mtime - TIME)
    });
    entries.collect::<Vec<_>>().join("; ")
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// What a compressing program makes of the bytes.
pub fn packed_by(program: &str, bytes: &[u8]) -> Vec<u8> {
    let files = Tree::empty();
    files.file("plain", bytes).sh(&format!("{program} < plain > packed"));
    std::fs::read(files.place("packed")).unwrap()
}
