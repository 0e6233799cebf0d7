//! Whatever a repository holds, it stays within a job's limits and a worker's memory.

use longshore_tests::*;

use super::{NESTED, Rig};

#[test]
fn the_histories_of_submodules_count_together() {
    let rig = Rig::new();
    rig.web.root.sh("git init -q big; cd big; head -c 400000 /dev/urandom > bulk; git add .; git commit -qm bulk
        git rm -q bulk; git commit -qm gone; git init -q ../many; cd ../many
        for n in $(seq 10); do
            ln -s big ../big$n; git update-index --add --cacheinfo 160000,$(git -C ../big rev-parse HEAD),$n
            printf '[submodule \"%s\"]\\npath = %s\\nurl = ../big%s\\n' $n $n $n >> .gitmodules
        done
        git add .gitmodules; git commit -qm many");
    let _worker = rig.worker(&["--max-bytes", "1MB"]);
    // The second job finds two of them in the cache, and must count those too.
    for _ in 0..2 {
        let fields = json!({"url": rig.web.at("many"), "submodules": true, "depth": 0});
        let job = rig.job("git", fields).with_source("exclude", json!([".git"]));
        rig.pool.run(&job).assert_failed("limit_exceeded", "kept");
        let (_, bytes) = rig.web.take_traffic();
        assert!(bytes < 1_300_000, "{bytes}");
    }
}

#[test]
fn memory_does_not_grow_with_the_files_in_lfs() {
    let rig = Rig::new();
    rig.web.root.sh(NESTED);
    // 6,000 paths of 3,500 bytes.
    rig.web.root.sh(r#"echo x > small; id=$(sha256sum small | cut -c -64); cp small lfs/$id; cd lib
        pointer=$(printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 2\n' $id | git hash-object -w --stdin)
        tree=$(seq -f "100644 blob $pointer	%g.bin" 6000 | git mktree)
        for level in $(seq 14); do tree=$(printf '040000 tree %s\t%0250d\n' $tree 0 | git mktree); done
        git read-tree --prefix=wide/ $tree; git commit -qm wide"#);
    let worker = rig.worker(&[]);
    rig.run("git", json!({"url": rig.web.at("top"), "submodules": true, "lfs": true}))
        .assert_succeeded();
    let before = worker.peak_memory_mib();
    for lfs in [false, true] {
        let job = rig.job("git", json!({"url": rig.web.at("lib"), "lfs": lfs, "git_dir": false}));
        rig.pool.run(&job.with_source("exclude", json!(["/wide"]))).assert_succeeded();
        let growth = worker.peak_memory_mib() - before;
        assert!(growth < 14, "{growth} MiB");
    }
    let filled = rig.pool.state.sh("find cache/v1/entries -name '*.bin' -size 2c | wc -l");
    assert_eq!(filled, "6000");
}
