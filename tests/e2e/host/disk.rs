//! Disks that are too small, or full. The ledger shares each with the cache, as it does by default.

use std::path::Path;

use longshore_tests::*;

use super::mounts::Mounted;
use crate::origins::Rig;

const MIB: u64 = 1 << 20;

/// A pool whose state directory is a disk of 16 MiB, so its floor is 1 MiB, and 250 inodes.
fn small_disk() -> (Rig, Mounted) {
    let rig = Rig::new();
    let mounted = Mounted::tmpfs(rig.pool.state.path(), "size=16m,nr_inodes=4000");
    (rig, mounted)
}

fn free_bytes(path: &Path) -> u64 {
    let disk = rustix::fs::statvfs(path).unwrap();
    disk.f_bavail * disk.f_frsize
}

#[track_caller]
fn assert_done_at_once(verdict: &Value) {
    verdict.assert_succeeded();
    assert_eq!(verdict["data"]["attempt"], 1, "{verdict}");
}

#[track_caller]
fn assert_refused_at_once(verdict: &Value, words: &str) {
    verdict.assert_failed("no_space", "kept");
    assert!(verdict.text("/data/error/message").contains(words), "{verdict}");
    assert_eq!(verdict["data"]["attempt"], 1, "{verdict}");
}

#[test]
fn unused_entries_make_way_for_every_origin() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("for n in 1 2 3; do head -c 4M /dev/urandom > $n; tar -cf $n.tar $n; done
         git init -q big; cp 1 big; git -C big add .; git -C big -c core.compression=0 commit -qm 1
         head -c 6M /dev/zero > 4; tar -czf 4.tgz 4
         for n in a b; do mkdir $n; (cd $n; seq 2500 | xargs touch); tar -czf $n.tgz $n; done");
    let _worker = rig.worker(&["--source-root", rig.web.root.path().to_str().unwrap()]);
    let inline = base64(std::fs::read(rig.web.root.place("4.tgz")).unwrap());
    let url = |name| json!({"url": rig.web.at(name)});
    for (origin, fields) in [
        ("file", url("1")),
        ("file", url("2")),
        ("file", url("3")),
        ("archive", url("1.tar")),
        ("archive", json!({"path": rig.web.root.place("2.tar")})),
        ("archive", json!({"base64": inline})),
        ("git", url("big")),
        ("archive", url("3.tar")),
        // These two have room for their bytes, but not for their inodes.
        ("archive", url("a.tgz")),
        ("archive", url("b.tgz")),
    ] {
        assert_done_at_once(&rig.run(origin, fields));
    }
}

#[test]
fn what_earlier_jobs_fetched_from_the_same_address_makes_way_too() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("git init -q big");
    let _worker = rig.worker(&[]);
    for _ in 0..4 {
        rig.web.root.sh("cd big; head -c 3500K /dev/urandom > 1; git add .; git commit -qm next");
        assert_done_at_once(&rig.run("git", json!({"url": rig.web.at("big")})));
    }
    for megabytes in [9, 10] {
        rig.web.root.sh(&format!("head -c {megabytes}M /dev/zero > latest"));
        assert_done_at_once(&rig.run("file", json!({"url": rig.web.at("latest")})));
    }
}

#[test]
fn what_cannot_fit_is_refused_once() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh(
        "truncate -s 1G hole; tar -cSzf sparse.tgz hole; yes | head -c 30M > large; tar -czf large.tgz large
         mkdir holes parts names; truncate -s 6M holes/1 holes/2 holes/3; tar -cSzf holes.tgz holes
         split -b 100K large parts/; tar -czf parts.tgz parts; zip -qr parts.zip parts
         (cd names; seq 4000 | xargs touch); tar -czf names.tgz names
         git init -q big; cp large big; git -C big add .; git -C big commit -qm 1
         git init -q packed; cd packed; git config core.compression 0; cp ../large .; git add .; git commit -qm 1",
    );
    rig.web.inject("endless", usize::MAX, Answer::Endless);
    let _worker = rig.worker(&[]);
    let url = |name| json!({"url": rig.web.at(name)});
    let inline = |name| json!({"base64": base64(std::fs::read(rig.web.root.place(name)).unwrap())});
    rig.run("archive", url("app.tgz")).assert_succeeded();
    for (fields, size) in [
        (inline("sparse.tgz"), "1.00 GiB"),
        (inline("large.tgz"), "at least 30."),
        (url("parts.zip"), "at least 30."),
        (inline("holes.tgz"), "MiB"),
    ] {
        assert_refused_at_once(&rig.run("archive", fields), size);
        assert_eq!(rig.cached().len(), 1, "an entry was deleted in vain");
    }
    assert_refused_at_once(&rig.run("git", url("big")), "at least 30.");
    assert_refused_at_once(&rig.run("archive", url("parts.tgz")), "MiB");
    assert_refused_at_once(&rig.run("archive", url("names.tgz")), "inodes");
    assert_refused_at_once(&rig.run("file", url("endless")), "MiB");
    assert_refused_at_once(&rig.run("git", url("packed")), "room");
    assert_done_at_once(&rig.run("git", url("app")));
}

#[test]
fn files_in_lfs_get_room_or_are_refused_once() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh(
        r#"mkdir lfs; head -c 8M /dev/zero > bulk
        repository() {
            git init -q $1; echo '*.bin filter=lfs -text' > $1/.gitattributes
            for n in $(seq $2); do
                head -c $3 /dev/urandom > object; id=$(sha256sum object | cut -c -64); mv object lfs/$id
                printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' $id $3 > $1/$n.bin
            done
            git -C $1 add .; git -C $1 commit -qm 1
        }
        repository fitting 1 3000000; repository large 1 6000000; repository many 80 200000"#,
    );
    let _worker = rig.worker(&[]);
    let load = |name| rig.run("git", json!({"url": rig.web.at(name), "lfs": true}));
    rig.run("file", json!({"url": rig.web.at("bulk")})).assert_succeeded();
    assert_done_at_once(&load("fitting"));
    assert_refused_at_once(&load("large"), "room");
    assert_refused_at_once(&load("many"), "room");
    assert_done_at_once(&load("fitting"));
}

#[test]
fn jobs_that_fit_only_one_by_one_all_succeed_and_leave_the_floor_free() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("head -c 9M /dev/zero > bulk; tar -czf bulk.tgz bulk");
    let inline = json!({"base64": base64(std::fs::read(rig.web.root.place("bulk.tgz")).unwrap())});
    let _workers = [(); 2].map(|()| rig.worker(&[]));
    let sandboxes = [(); 3].map(|()| Sandbox::create(BARE, &[]));
    for sandbox in &sandboxes {
        rig.pool.publish(&job_from(&sandbox.name, "archive", inline.clone(), "/app"));
    }
    let mut least_free = u64::MAX;
    wait_until("three verdicts", || {
        least_free = least_free.min(free_bytes(rig.pool.state.path()));
        rig.pool.waiting("results") == 3
    });
    sandboxes.iter().for_each(|_| assert_done_at_once(&rig.pool.next_result()));
    assert!(least_free > MIB / 4, "{least_free}");
}

#[test]
fn the_cache_gives_way_when_something_else_fills_its_disk() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("head -c 4M /dev/zero > bulk");
    let _worker = rig.worker(&[]);
    rig.run("file", json!({"url": rig.web.at("bulk")})).assert_succeeded();
    let fill = || {
        let size = free_bytes(rig.pool.state.path()) - 3 * MIB / 4;
        rig.pool.state.sh(&format!("head -c {size} /dev/zero >> other"))
    };
    fill();
    wait_until("the entry to go", || free_bytes(rig.pool.state.path()) > 4 * MIB);

    // With nothing left to delete, a small source still gets through.
    fill();
    assert_done_at_once(&rig.run("file", json!({"text": "small"})));
}

#[test]
fn a_job_does_not_wait_for_the_room_that_its_own_sources_take() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("head -c 9M /dev/zero > bulk; tar -czf bulk.tgz bulk");
    let archive = json!({"base64": base64(std::fs::read(rig.web.root.place("bulk.tgz")).unwrap())});
    let sources = json!([{"archive": archive, "dest": "/a"}, {"archive": archive, "dest": "/b"}]);
    let _worker = rig.worker(&[]);
    let job = rig.job("archive", json!({})).with("sources", sources);
    assert_refused_at_once(&rig.pool.run(&job), "at least 18.");
}

#[test]
fn a_worker_starts_on_a_disk_that_is_full_beside_unused_entries() {
    let (rig, _mounted) = small_disk();
    rig.web.root.sh("head -c 2M /dev/zero > bulk; tar -czf bulk.tgz bulk");
    let mut import = longshore(&["import", "--unpack", "--cache-dir"]);
    import.arg(rig.pool.state.place("cache")).arg(rig.web.root.place("bulk.tgz"));
    import.arg(format!("{}:/app", rig.sandbox.name)).run().ok();
    rig.pool.state.sh(&format!("head -c {} /dev/zero > other", free_bytes(rig.pool.state.path())));
    let _worker = rig.worker(&[]);
    assert_done_at_once(&rig.run("file", json!({"text": "small"})));
}
