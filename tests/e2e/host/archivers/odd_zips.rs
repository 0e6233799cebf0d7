//! Zips with odd headers, as unzip and bsdtar read them.

use std::io::Write;

use longshore_tests::*;

use super::comparison::{Case, Expect::*, TIME, compare};

const UNZIP: usize = 0;
const BSDTAR: usize = 1;

/// The systems that a zip can be made by.
const DOS: u8 = 0;
const UNIX: u8 = 3;
const NTFS: u8 = 11;
const MACOS: u8 = 19;

const HAS_DESCRIPTOR: u16 = 8;
const IS_UTF_8: u16 = 1 << 11;
/// [`TIME`] as DOS counts it.
const DOS_TIME: u32 = 40 << 25 | 1 << 21 | 2 << 16 | 3 << 11 | 4 << 5 | 3;
const SCRIPT: &[u8] = b"#!/usr/bin/env python3\n# PK\x03\x04 is how a zip begins.\n";

#[derive(Clone, Default)]
struct Entry {
    name: Vec<u8>,
    content: Vec<u8>,
    system: u8,
    attributes: u32,
    flags: u16,
    is_deflated: bool,
    is_zip64: bool,
    extra: Vec<u8>,
    /// This is added to the size that it declares.
    missing_bytes: usize,
}

fn made_by(system: u8, attributes: u32, name: impl AsRef<[u8]>, content: &[u8]) -> Entry {
    let (name, content) = (name.as_ref().to_vec(), content.to_vec());
    Entry { name, content, system, attributes, ..Entry::default() }
}

fn unix(mode: u32, name: impl AsRef<[u8]>, content: &[u8]) -> Entry {
    made_by(UNIX, mode << 16, name, content)
}

fn file(name: impl AsRef<[u8]>) -> Entry {
    unix(0o100750, name, b"text")
}

fn dos(name: impl AsRef<[u8]>) -> Entry {
    made_by(DOS, 0x20, name, b"text")
}

/// Each number with its width in bytes.
fn numbers(fields: &[(usize, usize)]) -> Vec<u8> {
    fields.iter().flat_map(|&(number, width)| number.to_le_bytes()[..width].to_vec()).collect()
}

fn field(id: usize, data: &[u8]) -> Vec<u8> {
    [&numbers(&[(id, 2), (data.len(), 2)]), data].concat()
}

fn crc(bytes: &[u8]) -> usize {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum() as usize
}

impl Entry {
    /// Its local header with its content, and its record in the index.
    fn at(&self, offset: usize) -> (Vec<u8>, Vec<u8>) {
        let mut deflater = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
        deflater.write_all(&self.content).unwrap();
        let data = if self.is_deflated { deflater.finish().unwrap() } else { self.content.clone() };
        let (sum, width) = (crc(&self.content), if self.is_zip64 { 8 } else { 4 });
        let header = |sum, packed, plain| {
            let (mut sizes, mut extra) = ([packed, plain], self.extra.clone());
            if self.is_zip64 {
                extra.extend(field(1, &numbers(&[(plain, 8), (packed, 8)])));
                sizes = [usize::MAX; 2];
            }
            let method = if self.is_deflated { 8 } else { 0 };
            let start = [(45, 2), (self.flags.into(), 2), (method, 2), (DOS_TIME as usize, 4)];
            let rest =
                [(sum, 4), (sizes[0], 4), (sizes[1], 4), (self.name.len(), 2), (extra.len(), 2)];
            ([numbers(&start), numbers(&rest)].concat(), [&self.name[..], &extra].concat())
        };
        let (fixed, variable) = header(sum, data.len(), self.content.len() + self.missing_bytes);
        let place = numbers(&[(0, 6), (self.attributes as usize, 4), (offset, 4)]);
        let record = [&b"PK\x01\x02\x1e"[..], &[self.system], &fixed, &place, &variable].concat();
        if self.flags & HAS_DESCRIPTOR == 0 {
            return ([&b"PK\x03\x04"[..], &fixed, &variable, &data].concat(), record);
        }
        let (fixed, variable) = header(0, 0, 0);
        let descriptor = numbers(&[(sum, 4), (data.len(), width), (self.content.len(), width)]);
        // The descriptor's signature is optional. Only stored content needs it, to show its end.
        let signature = if self.is_deflated { &[][..] } else { b"PK\x07\x08" };
        ([b"PK\x03\x04", &fixed[..], &variable, &data, signature, &descriptor].concat(), record)
    }
}

/// A zip whose offsets count the bytes before it.
fn zip_after(start: &[u8], entries: &[Entry], comment: &[u8]) -> Vec<u8> {
    let (mut body, mut index, count) = (start.to_vec(), Vec::new(), entries.len());
    for entry in entries {
        let (local, record) = entry.at(body.len());
        body.extend(local);
        index.extend(record);
    }
    let (size, mut offset, mut end) = (index.len(), body.len(), Vec::new());
    if entries.iter().any(|entry| entry.is_zip64) {
        end.extend(b"PK\x06\x06");
        end.extend(numbers(&[(44, 8), (45, 2), (45, 2), (0, 8), (count, 8), (count, 8)]));
        end.extend(numbers(&[(size, 8), (offset, 8)]));
        end.extend(b"PK\x06\x07");
        end.extend(numbers(&[(0, 4), (offset + size, 8), (1, 4)]));
        offset = usize::MAX;
    }
    end.extend(b"PK\x05\x06");
    end.extend(numbers(&[
        (0, 4),
        (count, 2),
        (count, 2),
        (size, 4),
        (offset, 4),
        (comment.len(), 2),
    ]));
    [&body, &index, &end, comment].concat()
}

fn zip(entries: &[Entry]) -> Vec<u8> {
    zip_after(b"", entries, b"")
}

fn one(entry: Entry) -> Vec<u8> {
    zip(&[entry])
}

fn names() -> Vec<Case> {
    let with_unicode = |stored: &str, summed: &str| {
        let data = [&[1], &numbers(&[(crc(summed.as_bytes()), 4)])[..], "é".as_bytes()].concat();
        one(Entry { extra: field(0x7075, &data), ..dos(stored) })
    };
    vec![
        ("first-is-slash", As(BSDTAR), zip(&[made_by(DOS, 0x10, "/", b""), dos("a")])),
        ("first-is-bare-slash", As(BSDTAR), zip(&[made_by(DOS, 0, "/", b""), dos("a")])),
        ("absolute", AsBoth, one(file("/d/a"))),
        ("dots-and-slashes", AsBoth, zip(&[unix(0o40755, "./", b""), file("./d//a")])),
        ("dot-dot", Refused("would leave"), one(file("../a"))),
        ("twice", AsBoth, zip(&[file("a"), unix(0o100644, "a", b"new")])),
        ("dos-backslash", AsBoth, zip(&[made_by(DOS, 0x10, "d\\", b""), dos("d\\e\\a")])),
        ("dos-backslash-and-slash", AsBoth, one(dos("d/e\\a"))),
        ("ntfs-backslash", As(BSDTAR), one(made_by(NTFS, 0x20, "d\\a", b"text"))),
        ("unix-backslash", As(UNZIP), one(file("d\\a"))),
        ("unix-backslash-without-type", As(BSDTAR), one(unix(0o600, "d\\a", b"text"))),
        ("unix-backslash-without-mode", As(BSDTAR), one(unix(0, "d\\a", b"text"))),
        ("unix-not-utf-8", AsBoth, one(file(b"caf\xe9"))),
        ("unix-not-utf-8-without-type", AsBoth, one(unix(0o600, b"caf\xe9", b"text"))),
        ("unix-shift-jis", AsBoth, one(file(b"\x95\\.txt"))),
        ("utf-8", AsBoth, one(Entry { flags: IS_UTF_8, ..file("é") })),
        ("dos-utf-8", As(BSDTAR), one(Entry { flags: IS_UTF_8, ..dos("é\\a") })),
        ("unicode-field", AsBoth, with_unicode("e", "e")),
        ("stale-unicode-field", AsBoth, with_unicode("renamed", "e")),
    ]
}

fn kinds() -> Vec<Case> {
    let symlink = |system| one(made_by(system, 0o120777 << 16, "link", b"target"));
    let time = |id, data: &[u8]| one(Entry { extra: field(id, data), ..file("a") });
    let later = numbers(&[(TIME as usize + 9, 4)]);
    vec![
        ("symlink", AsBoth, symlink(UNIX)),
        ("deflated-symlink", AsBoth, one(Entry { is_deflated: true, ..unix(0o120777, "l", b"a") })),
        ("dos-symlink", AsBoth, symlink(DOS)),
        ("macos-symlink", AsBoth, symlink(MACOS)),
        ("ntfs-symlink", AsBoth, symlink(NTFS)),
        ("empty-symlink", Refused("link target"), one(unix(0o120777, "link", b""))),
        ("dos-with-mode", AsBoth, one(made_by(DOS, 0o100755 << 16, "a", b"text"))),
        ("dos-read-only", AsBoth, one(made_by(DOS, 0x21, "a", b"text"))),
        ("dos-read-only-directory", AsBoth, one(made_by(DOS, 0x11, "d/", b""))),
        ("mode-without-type", AsBoth, zip(&[unix(0o750, "d/", b""), unix(0o750, "d/a", b"text")])),
        ("no-mode", AsBoth, zip(&[unix(0, "d/", b""), unix(0, "d/a", b"text")])),
        ("slash-with-mode-of-file", AsBoth, zip(&[unix(0o100755, "d/", b""), file("d/a")])),
        ("slash-with-content", AsBoth, zip(&[unix(0o40755, "d/", b"text"), file("d/a")])),
        (
            "directory-with-size",
            AsBoth,
            one(Entry { missing_bytes: 4096, ..unix(0o40750, "d/", b"") }),
        ),
        ("file-with-wrong-size", Refused("damaged"), one(Entry { missing_bytes: 1, ..file("a") })),
        ("directory-by-mode", As(BSDTAR), one(unix(0o40755, "d", b""))),
        ("directory-by-attribute", As(BSDTAR), one(made_by(DOS, 0x10, "d", b""))),
        ("content-with-mode-of-directory", As(UNZIP), one(unix(0o40755, "a", b"text"))),
        ("content-with-attribute", As(UNZIP), one(made_by(DOS, 0x10, "a", b"text"))),
        ("empty-with-attribute", AsBoth, one(made_by(UNIX, 0o100644 << 16 | 0x10, "a", b""))),
        (
            "deflated-directory",
            AsBoth,
            one(Entry { is_deflated: true, ..unix(0o40750, "d/", b"") }),
        ),
        ("from-a-pipe", AsBoth, one(unix(0o10600, "a", b"text"))),
        ("empty-from-a-pipe", AsBoth, one(unix(0o10600, "a", b""))),
        ("all-attributes", AsBoth, one(made_by(UNIX, 0xffff << 16, "a", b""))),
        ("unix-time", AsBoth, time(0x5455, &[&[1], &later[..]].concat())),
        ("old-unix-time", AsBoth, time(0x5855, &later.repeat(2))),
        ("padding-as-extra", AsBoth, one(Entry { extra: vec![0; 3], ..file("a") })),
    ]
}

fn layouts() -> Vec<Case> {
    let streamed = Entry { flags: HAS_DESCRIPTOR, ..file("a") };
    let large = Entry { is_zip64: true, ..file("a") };
    let (pair, cut) = ([file("a"), file("b")], Refused("was cut"));
    let then = |start: &[u8], rest: &[u8]| [start, rest].concat();
    let nested = zip(&[unix(0o100644, "inner.zip", &zip(&pair)), file("c")]);
    let up_to_inner_end = &nested[..30 + "inner.zip".len() + zip(&pair).len()];
    vec![
        ("empty", As(BSDTAR), zip(&[])),
        ("descriptor", AsBoth, zip(&[streamed.clone(), file("b")])),
        ("bare-descriptor", AsBoth, zip(&[Entry { is_deflated: true, ..streamed }, file("b")])),
        ("zip64", AsBoth, zip(&[large.clone(), file("b")])),
        ("zip64-descriptor", AsBoth, one(Entry { flags: HAS_DESCRIPTOR, ..large.clone() })),
        ("comment", AsBoth, zip_after(b"", &pair, &[b'c'; 60000])),
        ("comment-cut-off", cut, zip_after(b"", &pair, b"c").split_last().unwrap().1.to_vec()),
        ("signature-in-comment", AsBoth, zip_after(b"", &pair, b"a PK\x05\x06 b")),
        ("script-and-zeros", AsBoth, [SCRIPT, &zip(&pair), &[0; 2000]].concat()),
        ("zeros-after", AsBoth, then(&zip(&pair), &[0; 5000])),
        ("text-after", AsBoth, then(&zip(&pair), b"signature")),
        ("script-counted", AsBoth, zip_after(SCRIPT, &pair, b"")),
        ("script-not-counted", AsBoth, then(SCRIPT, &zip(&pair))),
        ("script-and-newline", AsBoth, [SCRIPT, &zip(&pair), b"\n"].concat()),
        ("script-and-zip64", AsBoth, zip_after(SCRIPT, std::slice::from_ref(&large), b"")),
        ("script-not-counted-and-zip64", Refused("unknown format"), then(SCRIPT, &one(large))),
        ("zeros-before", AsBoth, zip_after(&[0; 2048], &pair, b"")),
        ("mark-of-spanning", AsBoth, zip_after(b"PK00", &pair, b"")),
        ("deleted-first-entry", AsBoth, zip_after(&file("gone").at(0).0, &pair, b"")),
        ("nested", AsBoth, nested.clone()),
        ("script-and-nested", AsBoth, then(SCRIPT, &nested)),
        ("script-and-cut", Refused("unknown format"), then(SCRIPT, &nested[..100])),
        // The programs may take the inner zip for the whole.
        ("cut-after-inner", cut, up_to_inner_end.to_vec()),
        ("script-and-cut-after-inner", cut, then(SCRIPT, up_to_inner_end)),
    ]
}

#[test]
fn odd_zips_arrive_as_unzip_and_bsdtar_extract_them() {
    // The status 1 of unzip is a warning.
    let programs = [r#"unzip -oq "$1" >&2; test $? -le 1"#, r#"bsdtar --no-same-owner -xpf "$1""#];
    compare(programs, &[names(), kinds(), layouts()].concat());
}

/// The programs need a Japanese locale for this, so there is nothing to compare with.
#[test]
fn a_backslash_that_is_half_of_a_character_splits_no_name() {
    let (files, sandbox) = (Tree::empty(), Sandbox::run(BUSYBOX, &[]));
    let names: [&[u8]; 6] = [
        b"1\x95\\.txt",
        b"2\x82\xa0\x94\\",
        b"3\xb1\x83\\",
        b"4/\x83\\\x83t\x83g",
        b"5\x82\xa0\\\x95\\",
        b"6caf\x82\\menu",
    ];
    files.file("zip", zip(&names.map(dos)));
    import(files.place("zip"), &sandbox, "/app", &["--unpack"]).assert_succeeded();
    let found = Vec::from_iter(sandbox.listing("/app").file_names());
    assert_eq!(found, ["1ò\\.txt", "2éáö\\", "3▒â\\", "4/â\\âtâg", "5éá/ò\\", "6café/menu"]);
}
