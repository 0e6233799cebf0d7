//! Hostile and damaged archives, unpacked on a real disk.

use std::{fs, io::Write, os::unix::fs::MetadataExt};

use ::tar::{Builder, EntryType, Header};
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;

use super::*;
use crate::source::{
    cache::{Cache, remove_tree},
    tree::TreeErrorKind,
};

const LIMITS: Limits = Limits { files: 100, bytes: 1 << 20 };

/// An entry's type flag, its name, and its content or its link's target.
type Entry<'a> = (u8, &'a str, &'a [u8]);

fn tar_of(entries: &[Entry<'_>]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (mut header, is_link) = (Header::new_gnu(), matches!(kind, b'1' | b'2'));
        let (content, target) = if is_link { (&[][..], text) } else { (text, &[][..]) };
        // The crate's own setters refuse the names that these tests are about.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target);
        header.set_entry_type(EntryType::new(kind));
        header.set_size(content.len() as u64);
        header.set_mode(0o4755);
        header.set_cksum();
        builder.append(&header, content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Each entry has a name, a Unix mode and content.
fn zip_of(entries: &[(&str, u32, &[u8])]) -> Vec<u8> {
    let (mut body, mut index) = (Vec::new(), Vec::new());
    for &(name, mode, content) in entries {
        let sizes = [rawzip::crc32(content), content.len() as u32, content.len() as u32]
            .map(u32::to_le_bytes);
        let common = [
            &[20, 0, 0, 0, 0, 0, 0, 0, 33, 0][..],
            &sizes.concat(),
            &(name.len() as u32).to_le_bytes(),
        ]
        .concat();
        let place = [mode << 16, body.len() as u32].map(u32::to_le_bytes).concat();
        index.extend(
            [b"PK\x01\x02\x14\x03", &common[..], &[0; 6], &place, name.as_bytes()].concat(),
        );
        body.extend([b"PK\x03\x04", &common[..], name.as_bytes(), content].concat());
    }
    let count = (entries.len() as u16).to_le_bytes();
    let place = [index.len() as u32, body.len() as u32].map(u32::to_le_bytes).concat();
    [&body, &index, &b"PK\x05\x06\0\0\0\0"[..], &count, &count, &place, &[0; 2]].concat()
}

fn pax(records: &[(&str, &str)]) -> Vec<u8> {
    let record =
        |(key, value): &(&str, &str)| format!("{:03} {key}={value}\n", key.len() + value.len() + 6);
    records.iter().map(record).collect::<String>().into_bytes()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// Unpacks an archive, and checks that nothing beside it was touched. `look` sees the tree.
fn unpacked<T>(archive: &[u8], strip: u32, look: impl FnOnce(&Path) -> T) -> Result<T, Fault> {
    let (around, mut file) = (TempDir::new().unwrap(), tempfile::tempfile().unwrap());
    let scratch = Cache::new(around.path(), 0).scratch().unwrap();
    let (top, victim) = (scratch.content(), scratch.path().join("victim"));
    fs::write(&victim, "intact").unwrap();
    let state = || {
        victim.metadata().map(|found| (found.nlink(), found.ctime(), found.ctime_nsec())).unwrap()
    };
    let before = state();
    file.write_all(archive).unwrap();
    let result = unpack(&file, &scratch, "label", strip, LIMITS, &CancellationToken::new())
        .map(|_| look(&top));
    assert_eq!((state(), fs::read_dir(scratch.path()).unwrap().count()), (before, 2));
    remove_tree(&top).unwrap();
    result
}

#[track_caller]
fn assert_refused(archive: &[u8], words: &str) {
    match unpacked(archive, 0, ignore) {
        Err(Fault::Archive(error)) => assert!(error.to_string().contains(words), "{error}"),
        other => panic!("{other:?}, where `{words}` was expected"),
    }
}

fn ignore(_: &Path) {}

#[test]
fn no_entry_leaves_the_tree() {
    let escape = pax(&[("path", "../victim")]);
    let cases: [(&[Entry<'_>], &str); 11] = [
        (&[(b'0', "../victim", b"x")], "would leave"),
        (&[(b'0', "/../victim", b"x")], "would leave"),
        (&[(b'x', "pax", &escape), (b'0', "plain", b"x")], "would leave"),
        (&[(b'L', "long", b"a/../../victim\0"), (b'0', "plain", b"x")], "would leave"),
        (&[(b'1', "link", b"../victim")], "would leave"),
        (&[(b'2', "up", b".."), (b'0', "up/victim", b"x")], "behind a symlink"),
        (&[(b'2', "up", b".."), (b'5', "up/new", b"")], "behind a symlink"),
        (&[(b'2', "up", b".."), (b'1', "link", b"up/victim")], "behind a symlink"),
        (&[(b'5', "up/in", b""), (b'2', "up", b"..")], "replace a directory"),
        (&[(b'2', ".", b"..")], "replace a directory"),
        (&[(b'1', "link", b"missing")], "hard link"),
    ];
    for (entries, words) in cases {
        assert_refused(&tar_of(entries), words);
    }
    assert_refused(&zip_of(&[("..\\victim", 0, b"x")]), "would leave");
    assert_refused(&zip_of(&[("C:\\victim", 0, b"x")]), "would leave");
    assert_refused(
        &zip_of(&[("up", 0o120777, b".."), ("up/victim", 0o100644, b"x")]),
        "behind a symlink",
    );
}

#[test]
fn a_later_entry_replaces_a_link_and_never_writes_through_it() {
    let archive = tar_of(&[
        (b'2', "a", b"../victim"),
        (b'1', "b", b"a"),
        (b'0', "a", b"new"),
        (b'2', "c", b".."),
        (b'5', "c", b""),
        (b'0', "c/victim", b""),
        (b'3', "device", b""),
    ]);
    let look = |top: &Path| {
        ["a", "b", "c", "device"].map(|name| top.join(name).symlink_metadata().unwrap().mode())
    };
    assert_eq!(unpacked(&archive, 0, look).unwrap(), [0o100755, 0o120777, 0o44755, 0o10000]);
}

#[test]
fn components_are_stripped_as_gnu_tar_strips_them() {
    let archive =
        tar_of(&[(b'0', "./top", b""), (b'0', "./app/a", b"x"), (b'1', "./app/b", b"./app/a")]);
    let look = |top: &Path| (fs::read_dir(top).unwrap().count(), fs::read(top.join("b")).unwrap());
    assert_eq!(unpacked(&archive, 2, look).unwrap(), (2, b"x".to_vec()));
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused() {
    let plain = tar_of(&[(b'0', "a", b"one"), (b'L', "long", b"name\0"), (b'0', "b", &[7; 600])]);
    let inner = zip_of(&[("inner", 0, b"x")]);
    // Of a plain tar's two blocks of zeros, the first is enough to show that it is whole.
    let archives = [
        plain[..plain.len() - 512].to_vec(),
        gzip(&plain),
        zstd::encode_all(&plain[..], 1).unwrap(),
        liblzma::encode_all(&plain[..], 0).unwrap(),
        zip_of(&[("a.zip", 0, &inner), ("b", 0, b"two")]),
        zip_of(&[("empty.zip", 0, &zip_of(&[]))]),
        [b"#!/bin/sh\n", &zip_of(&[("a.zip", 0, &inner), ("b", 0, b"two")])[..]].concat(),
        gzip(&plain[..plain.len() - 1024]),
    ];
    for archive in archives {
        unpacked(&archive, 0, ignore).unwrap();
        for length in (0..archive.len()).step_by(if archive.len() > 1000 { 64 } else { 1 }) {
            assert_refused(&archive[..length], "");
        }
    }
}

#[test]
fn damage_that_would_hide_entries_is_refused() {
    let (one, mut packed) = (tar_of(&[(b'0', "a", b"one")]), zip_of(&[("a", 0, b"one")]));
    assert_refused(&[&one[..], &one].concat(), "follow its end");
    assert_refused(&[&one[..1024], &[0; 512], &one[512..]].concat(), "all zeros");
    assert_refused(&[&[0; 32768][..], b"a disk image"].concat(), "unknown format");
    let mut holder = tar_of(&[(b'0', "a.zip", &packed)]);
    holder[0] ^= 1;
    assert_refused(&holder, "unknown format");
    assert_refused(&gzip(b"no tar"), "holds no tar");
    assert_refused(&tar_of(&[(b'x', "pax", &vec![b' '; (1 << 20) + 1])]), "larger than 1 MiB");
    assert_refused(&tar_of(&[(b'g', "pax", &b""[..]); 17]), "too many");
    packed[31] ^= 1;
    assert_refused(&packed, "checksum");
}

#[test]
fn holes_and_trailing_zeros_count_against_the_limit() {
    let sparse = pax(&[("GNU.sparse.size", "2000000"), ("GNU.sparse.map", "0,1")]);
    for archive in [tar_of(&[(b'x', "pax", &sparse), (b'0', "a", b"x")]), gzip(&vec![0; 6 << 20])] {
        let result = unpacked(&archive, 0, ignore);
        assert!(matches!(result, Err(Fault::TooLarge(_))), "{result:?}");
    }
}

/// Whatever the bytes are, the result is a tree, a refusal or a limit, and nothing else is touched.
fn judge(archive: &[u8], strip: u32) {
    let result = unpacked(archive, strip, ignore);
    let is_clean = matches!(
        result,
        Ok(()) | Err(Fault::Archive(_) | Fault::TooLarge(_) | Fault::Tree(TreeErrorKind::Limit(_)))
    );
    assert!(is_clean, "{result:?}");
}

fn any_entry() -> impl Strategy<Value = (u8, String, Vec<u8>)> {
    let path = "/?((a|b|\\.|\\.\\.|victim)/){0,2}(a|b|\\.|\\.\\.|victim)?";
    let key = "path|linkpath|size|mtime|GNU\\.sparse\\.(name|size|major|map|offset|numbytes)";
    let value = prop_oneof![path, "-?[0-9]{0,3}", "([0-9]{1,2},){0,3}[0-9]{1,20}"];
    let records = prop::collection::vec((key, value), 0..4).prop_map(|records| {
        pax(&Vec::from_iter(records.iter().map(|(key, value)| (&**key, &**value))))
    });
    let text = prop_oneof![path, "([0-9]{1,2}\n){0,5}"].prop_map(String::into_bytes);
    prop_oneof![
        4 => (prop::sample::select(&b"001122556LKSDg"[..]), path, text),
        1 => (Just(b'x'), path, records),
    ]
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another run.
fn fuzzing() -> ProptestConfig {
    let (config, is_chosen) =
        (ProptestConfig::default(), std::env::var_os("PROPTEST_CASES").is_some());
    let (cases, rng_seed) =
        if is_chosen { (config.cases, config.rng_seed) } else { (1500, RngSeed::Fixed(1)) };
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..config }
}

proptest! {
    #![proptest_config(fuzzing())]

    #[test]
    fn no_tar_panics_or_escapes(
        entries in prop::collection::vec(any_entry(), 0..6),
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        strip in 0..2u32,
    ) {
        let mut archive = tar_of(&Vec::from_iter(entries.iter().map(|(kind, name, text)| (*kind, &**name, &**text))));
        judge(&archive, strip);
        for (at, byte) in changes {
            let at = at.index(archive.len());
            let block = &mut archive[at / 512 * 512..][..512];
            block[at % 512] = byte;
            // A header whose checksum is wrong would be refused before anything else is read.
            if block[257..].starts_with(b"ustar") {
                let mut header = Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
        }
        judge(&archive, strip);
    }

    #[test]
    fn no_zip_panics_or_escapes(
        entries in prop::collection::vec((any_entry(), prop::sample::select(&[0, 0o644, 0o100600, 0o120777, 0o40000, 0o10644][..])), 0..4),
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), 0..16u8, Just(255)]), 0..4),
    ) {
        let mut archive = zip_of(&Vec::from_iter(entries.iter().map(|((_, name, text), mode)| (&**name, *mode, &**text))));
        judge(&archive, 0);
        for (at, byte) in changes {
            *at.get_mut(&mut archive) = byte;
        }
        judge(&archive, 0);
    }
}
