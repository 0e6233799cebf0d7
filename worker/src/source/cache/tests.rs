//! The cache on a real disk. Two values on one directory stand for two workers.

use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::*;

const MIB: u64 = 1 << 20;

fn key(name: &str) -> Key {
    Key::of(&[&name])
}

fn insert(cache: &Cache, name: &str) -> Entry {
    let built = cache.scratch().unwrap();
    fs::write(built.content(), vec![1; MIB as usize]).unwrap();
    cache.insert(&key(name), built, Manifest::new(Kind::File, name, None, Vec::new())).unwrap()
}

fn sources(cache: &Cache) -> Vec<String> {
    cache.list().unwrap().into_iter().map(|entry| entry.manifest.source).collect()
}

#[test]
fn the_least_recently_used_entry_that_is_not_in_use_goes_first() {
    let directory = TempDir::new().unwrap();
    let [cache, other] = [(); 2].map(|()| Cache::new(directory.path(), 2 * MIB + MIB / 2));
    let held = insert(&other, "held");
    ["a", "b"].into_iter().for_each(|name| drop(insert(&cache, name)));
    for (name, seconds) in [("held", 1), ("a", 2), ("b", 3)] {
        let time = filetime::FileTime::from_unix_time(seconds, 0);
        filetime::set_file_mtime(cache.path(ENTRIES, &key(name)), time).unwrap();
    }
    drop(cache.get(&key("a")).unwrap());
    cache.tidy().unwrap();
    assert_eq!(sources(&cache), ["held", "a"]);

    cache.shrink_to(0).unwrap();
    assert!(held.in_use.content().exists() && cache.is_in_use(&key("held")));
    drop(held);
    cache.shrink_to(0).unwrap();
    assert!(sources(&cache).is_empty());
}

#[test]
fn a_sweep_deletes_only_our_own_directories_that_nobody_holds() {
    let directory = TempDir::new().unwrap();
    let cache = Cache::new(directory.path(), MIB);
    let [held, left] = [(); 2].map(|()| cache.scratch().unwrap());
    let (leftover, stranger) = (left.content(), cache.root.join(SCRATCH).join("notes"));
    fs::create_dir_all(leftover.join("inner")).unwrap();
    fs::set_permissions(&leftover, fs::Permissions::from_mode(0o500)).unwrap();
    fs::create_dir(&stranger).unwrap();
    drop(left);
    cache.sweep().unwrap();
    assert!(held.path().exists() && stranger.exists() && !leftover.exists());
}

#[test]
fn a_prune_waits_for_what_a_worker_is_deleting_but_not_for_what_one_is_building() {
    let directory = TempDir::new().unwrap();
    let [cache, other] = [(); 2].map(|()| Cache::new(directory.path(), 10 * MIB));
    let (building, evicted) = (other.scratch().unwrap(), other.new_scratch_path());
    for number in 0..2000 {
        fs::create_dir_all(evicted.join(number.to_string())).unwrap();
    }
    let deleting = entry::take_if_unused(&evicted).unwrap().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| remove_tree(&evicted).map(|()| drop(deleting)).unwrap());
        cache.prune(0).unwrap();
        assert!(!evicted.exists() && building.path().exists());
    });
}

#[test]
fn an_upload_that_cannot_be_moved_away_is_deleted_with_the_links_to_its_pieces() {
    let directory = TempDir::new().unwrap();
    let (cache, tag) = (Cache::new(directory.path(), MIB), Tag::of(&[&"upload"]));
    let built = cache.scratch().unwrap();
    fs::create_dir(built.content()).unwrap();
    let manifest = Manifest::new(Kind::Upload, "upload", None, Vec::new());
    let entry = cache.insert(&tag.key(), built, manifest).unwrap();
    cache.add_piece((&tag, &entry), &key("piece"), b"bytes").unwrap();
    drop(entry);
    // Now the move fails, as it can on a full disk.
    fs::remove_dir(cache.root.join(SCRATCH)).unwrap();
    assert!(cache.evict(&tag.key()));
    assert!(!cache.has(&tag.key()) && cache.find_piece(&key("piece")).is_none());
}

#[test]
fn an_entry_that_a_power_cut_may_have_spoilt_is_not_used() {
    let directory = TempDir::new().unwrap();
    let cache = Cache::new(directory.path(), 10 * MIB);
    for (name, unflushed_in) in [("flushed", None), ("spoilt", Some("another boot".to_owned()))] {
        let Entry { in_use, manifest } = insert(&cache, name);
        Manifest { unflushed_in, ..manifest }.write(in_use.path()).unwrap();
    }
    assert!(cache.get(&key("flushed")).unwrap().is_some());
    assert!(cache.get(&key("spoilt")).unwrap().is_none());
    assert_eq!(sources(&cache), ["flushed"]);

    fs::write(cache.path(ENTRIES, &key("flushed")).join("manifest.json"), "").unwrap();
    cache.shrink_to(u64::MAX).unwrap();
    assert!(!cache.has(&key("flushed")));
}

#[test]
fn no_entry_goes_for_room_that_is_there_or_that_cannot_be_had() {
    let directory = TempDir::new().unwrap();
    let cache = Cache::new(directory.path(), 10 * MIB);
    drop(insert(&cache, "unused"));
    assert!(cache.free_at(directory.path(), MIB).unwrap() >= MIB);
    assert!(cache.free_at(directory.path(), 1 << 60).unwrap() < 1 << 60);
    assert_eq!(sources(&cache), ["unused"]);
}
