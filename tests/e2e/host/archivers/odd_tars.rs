//! Tars with odd headers, as GNU tar and bsdtar read them.

use super::comparison::{Case, Expect::*, TIME, compare, gzip, packed_by};

const GNU_TAR: usize = 0;
const BSDTAR: usize = 1;

/// The offsets of a header's fields.
const MODE: usize = 100;
const UID: usize = 108;
const SIZE: usize = 124;
const MTIME: usize = 136;
const CHECKSUM: usize = 148;
const TARGET: usize = 157;
const MAGIC: usize = 257;
const PREFIX: usize = 345;

const GNU_MAGIC: &[u8] = b"ustar  \0";
const END: [u8; 1024] = [0; 1024];

/// A header and its content. The checksum follows every change.
#[derive(Clone)]
struct Entry(Vec<u8>);

fn entry(kind: u8, name: impl AsRef<[u8]>, content: &[u8]) -> Entry {
    let mut blocks = [&[0; 512], content].concat();
    blocks.resize(blocks.len().next_multiple_of(512), 0);
    blocks[TARGET - 1] = kind;
    Entry(blocks)
        .set(0, name)
        .set(MODE, "0000750\x000000000\x000000000")
        .set(SIZE, format!("{:011o}\0{TIME:011o}", content.len()))
        .set(MAGIC, "ustar\x0000")
}

impl Entry {
    fn set(mut self, at: usize, field: impl AsRef<[u8]>) -> Self {
        self.0[at..][..field.as_ref().len()].copy_from_slice(field.as_ref());
        self.summed(|byte| byte.into(), |sum| format!("{sum:06o}\0 "))
    }

    fn summed(mut self, value: fn(u8) -> i32, format: fn(i32) -> String) -> Self {
        self.0[CHECKSUM..][..8].fill(b' ');
        let sum = self.0[..512].iter().copied().map(value).sum();
        self.0[CHECKSUM..][..8].copy_from_slice(format(sum).as_bytes());
        self
    }
}

fn file(name: impl AsRef<[u8]>) -> Entry {
    entry(b'0', name, b"text")
}

fn directory(name: &str) -> Entry {
    entry(b'5', name, b"")
}

fn link(kind: u8, name: &str, target: &str) -> Entry {
    entry(kind, name, b"").set(TARGET, target)
}

fn pax(kind: u8, records: &[&str]) -> Entry {
    let records = records.iter().map(|record| format!("{:02} {record}\n", record.len() + 4));
    entry(kind, "pax", records.collect::<String>().as_bytes())
}

fn long(kind: u8, text: &str) -> Entry {
    entry(kind, "././@LongLink", text.as_bytes()).set(MAGIC, GNU_MAGIC)
}

/// These entries and a last one, which is lost if a reader misjudges a size.
fn unended(entries: &[Entry]) -> Vec<u8> {
    entries.iter().chain([&file("last")]).flat_map(|entry| entry.0.clone()).collect()
}

fn tar(entries: &[Entry]) -> Vec<u8> {
    [&unended(entries)[..], &END].concat()
}

fn base_256(number: i64) -> Vec<u8> {
    let mut field = i128::from(number).to_be_bytes()[4..].to_vec();
    field[0] |= 0x80;
    field
}

fn fields() -> Vec<Case> {
    let v7 = |entry: Entry| entry.set(MAGIC, [0; 8]);
    let prefixed = || file("a").set(PREFIX, "pre/fix");
    let signed = |byte: u8| byte.cast_signed().into();
    let one = |entry| tar(&[entry]);
    vec![
        ("v7", AsBoth, tar(&[v7(entry(0, "d/", b"")), v7(entry(0, "d/a", b"text"))])),
        ("v7-with-prefix", AsBoth, one(v7(prefixed()))),
        ("prefix", AsBoth, one(prefixed())),
        ("prefix-with-slash", AsBoth, one(file("a").set(PREFIX, "pre/"))),
        ("prefix-alone", AsBoth, one(directory("").set(PREFIX, "pre"))),
        ("prefix-and-no-version", AsBoth, one(prefixed().set(MAGIC + 6, [0; 2]))),
        ("prefix-and-blank-version", AsBoth, one(prefixed().set(MAGIC + 6, "  "))),
        ("prefix-in-gnu", AsBoth, one(prefixed().set(MAGIC, GNU_MAGIC))),
        ("full-fields", AsBoth, one(file("n".repeat(100)).set(PREFIX, "p".repeat(155)))),
        ("signed-sum", AsBoth, one(file("é").summed(signed, |sum| format!("{sum:06o}\0 ")))),
        ("spaced-sum", AsBoth, one(file("a").summed(i32::from, |sum| format!("{sum:7o} ")))),
        ("wide-sum", AsBoth, one(file("a").summed(i32::from, |sum| format!("{sum:08o}")))),
        ("spaced-numbers", AsBoth, one(file("a").set(MODE, "   640 \0").set(SIZE, "          4 "))),
        ("wide-numbers", AsBoth, one(file("a").set(MODE, "00000640").set(SIZE, "000000000004"))),
        ("rubbish-after-number", As(GNU_TAR), one(file("a").set(SIZE, "4 rubbish\0\0\0"))),
        ("blank-mode", AsBoth, one(file("a").set(MODE, [0; 8]))),
        ("blank-owner-and-time", AsBoth, one(file("a").set(UID, [0; 16]).set(MTIME, [0; 12]))),
        ("blank-size", AsBoth, one(entry(b'0', "a", b"").set(SIZE, [0; 12]))),
        ("size-of-spaces", AsBoth, one(directory("d").set(SIZE, "           \0"))),
        ("mode-with-type", AsBoth, one(file("a").set(MODE, "0100640"))),
        ("mode-of-directory", AsBoth, one(entry(b'0', "a", b"").set(MODE, "0040750"))),
        ("base-256", AsBoth, one(file("a").set(SIZE, base_256(4)).set(MTIME, base_256(TIME)))),
        (
            "base-256-mode",
            AsBoth,
            tar(&[file("a"), file("b").set(MODE, b"\x80\0\0\0\0\0\x01\xa0")]),
        ),
        ("before-1970", AsBoth, one(file("a").set(MTIME, base_256(-5)))),
        (
            "huge-size",
            Refused("malformed size"),
            one(file("a").set(SIZE, base_256(4)).set(SIZE + 1, [1])),
        ),
        ("negative-size", Refused("malformed size"), one(file("a").set(SIZE, base_256(-1)))),
    ]
}

fn kinds_and_names() -> Vec<Case> {
    let sized = |entry: Entry| entry.set(SIZE, "00000000004");
    let with_content = |kind| entry(kind, "b", b"text").set(TARGET, "a");
    let hard_link = || link(b'1', "b", "a");
    let linked = |entry| tar(&[file("a"), entry]);
    vec![
        ("slash-marks-directory", AsBoth, tar(&[entry(b'0', "d/", b""), file("d/a")])),
        ("slash-and-content", As(BSDTAR), tar(&[file("d/")])),
        ("directory-with-size", AsBoth, tar(&[sized(directory("d")), file("d/a")])),
        ("directory-after-content", AsBoth, tar(&[file("d/a"), directory("d/")])),
        ("dump-directory", AsBoth, tar(&[entry(b'D', "d/", b"Ya\0\0").set(MAGIC, GNU_MAGIC)])),
        ("contiguous", AsBoth, tar(&[entry(b'7', "a", b"text")])),
        ("unknown-type", AsBoth, tar(&[entry(b'Z', "a", b"text")])),
        ("continued-volume", Refused("type `M`"), tar(&[entry(b'M', "a", b"text")])),
        ("hard-link-with-size", AsBoth, linked(sized(hard_link()))),
        ("gnu-hard-link-with-size", AsBoth, linked(sized(hard_link()).set(MAGIC, GNU_MAGIC))),
        (
            "hard-link-with-content",
            Refused("checksum"),
            tar(&[pax(b'x', &["uid=0"]), file("a"), with_content(b'1')]),
        ),
        ("hard-link-with-mode", AsBoth, linked(hard_link().set(MODE, "0000600"))),
        ("hard-link-by-dot", AsBoth, linked(link(b'1', "b", "./a"))),
        ("hard-link-to-symlink", AsBoth, tar(&[link(b'2', "a", "last"), hard_link()])),
        ("hard-link-then-new", AsBoth, tar(&[file("a"), hard_link(), entry(b'0', "a", b"new")])),
        ("symlink-with-size", AsBoth, tar(&[sized(link(b'2', "b", "last"))])),
        ("symlink-with-content", Refused("checksum"), tar(&[with_content(b'2')])),
        ("symlink-with-slash", AsBoth, tar(&[link(b'2', "b/", "d//e/")])),
        ("file-over-empty-directory", AsBoth, tar(&[directory("a"), file("a")])),
        ("symlink-over-empty-directory", AsBoth, tar(&[directory("a"), link(b'2', "a", "last")])),
        (
            "file-over-full-directory",
            Refused("replace a directory"),
            tar(&[file("a/b"), file("a")]),
        ),
        ("directory-over-file", AsBoth, tar(&[file("a"), directory("a"), file("a/b")])),
        ("absolute", AsBoth, tar(&[directory("/"), file("/d/a"), link(b'1', "//b", "/d/a")])),
        ("dots-and-slashes", AsBoth, tar(&[directory("./"), file(".//d/./a"), directory("e/.")])),
        ("backslash", AsBoth, tar(&[file("d\\a")])),
        ("not-utf-8", AsBoth, tar(&[file(b"caf\xe9")])),
        ("named-like-a-zip", AsBoth, tar(&[file("PK\x03\x04")])),
        ("apple-double", AsBoth, tar(&[file("._last")])),
        ("dot-dot", Refused("would leave"), tar(&[file("d/../a")])),
    ]
}

fn extensions() -> Vec<Case> {
    let extended = |records, entry| tar(&[pax(b'x', records), entry]);
    let no_size = file("a").set(SIZE, "00000000000");
    let time = format!("mtime={}.75", TIME + 9);
    vec![
        ("pax-size", AsBoth, extended(&["size=4"], no_size.clone())),
        ("pax-smaller-size", AsBoth, extended(&["size=2"], file("a"))),
        ("pax-size-of-directory", As(GNU_TAR), extended(&["size=4096"], directory("d"))),
        (
            "pax-over-bad-size",
            As(BSDTAR),
            extended(&["size=4"], file("a").set(SIZE, "99999999999")),
        ),
        ("pax-time", AsBoth, extended(&[&time], file("a"))),
        ("pax-path", AsBoth, extended(&["path=x", "path=é\n=b"], file("a").set(PREFIX, "pre"))),
        ("pax-path-with-slash", AsBoth, extended(&["path=d/"], entry(b'0', "a", b""))),
        ("pax-path-with-nul", AsBoth, extended(&["path=b\0"], file("a"))),
        ("pax-link", AsBoth, extended(&["linkpath=last"], link(b'2', "a", "other"))),
        ("pax-unknown-keys", AsBoth, extended(&["ACME.key=", "comment=path=b"], file("a"))),
        ("pax-without-records", AsBoth, extended(&[], file("a"))),
        ("pax-of-solaris", AsBoth, tar(&[pax(b'X', &["path=b"]), file("a")])),
        ("pax-then-long", AsBoth, tar(&[pax(b'x', &["path=b"]), long(b'L', "c\0"), file("a")])),
        (
            "long-then-pax",
            As(GNU_TAR),
            tar(&[long(b'L', "c\0"), pax(b'x', &["path=b"]), file("a")]),
        ),
        ("pax-size-then-long", AsBoth, tar(&[pax(b'x', &["size=4"]), long(b'L', "c\0"), no_size])),
        ("long-without-nul", AsBoth, tar(&[long(b'L', &"n".repeat(200)), file("a")])),
        ("long-target", AsBoth, tar(&[long(b'K', "b\0"), long(b'L', "c\0"), link(b'2', "a", "x")])),
        ("short-name-ends-in-slash", AsBoth, tar(&[long(b'L', "d/a\0"), file("d/")])),
        ("global", AsBoth, tar(&[pax(b'g', &["comment=1"]), file("a"), pax(b'g', &[&time])])),
        ("global-path", As(BSDTAR), tar(&[pax(b'g', &["path=b"]), file("a")])),
        ("label", AsBoth, tar(&[entry(b'V', "label", b"").set(MAGIC, GNU_MAGIC)])),
    ]
}

fn ends() -> Vec<Case> {
    let (whole, unended) = (tar(&[file("a")]), unended(&[file("a")]));
    let (head, tail) = whole.split_at(1024);
    let then = |start: &[u8], rest: &[u8]| [start, rest].concat();
    let (packed, cut) = (gzip(&whole), Refused("was cut"));
    vec![
        ("empty", AsBoth, vec![0; 10240]),
        ("empty-gzip", AsBoth, gzip(&END)),
        ("one-end-block", AsBoth, then(&unended, &[0; 512])),
        ("short-end-block", cut, then(&unended, &[0; 100])),
        ("rubbish-after-end", AsBoth, then(&whole, b"signature")),
        ("rubbish-after-one-end-block", AsBoth, [&unended[..], &[0; 512], b"signature"].concat()),
        ("gzip-then-zeros", AsBoth, then(&packed, &[0; 5000])),
        ("gzip-then-text", As(BSDTAR), then(&packed, b"signature")),
        ("gzip-then-newline", As(BSDTAR), then(&packed, b"\n")),
        ("gzip-then-zeros-and-text", As(BSDTAR), then(&packed, b"\0\0signature")),
        ("bzip2-then-near-magic", AsBoth, then(&packed_by("bzip2", &whole), b"BZhello")),
        ("bzip2-then-text", AsBoth, then(&packed_by("bzip2", &whole), b"Bye")),
        (
            "xz-then-text",
            Refused("damaged"),
            then(&packed_by("xz -0", &whole), b"signature and more"),
        ),
        ("zstd-then-text", Refused("damaged"), then(&packed_by("zstd", &whole), b"signature")),
        ("gzip-with-empty-member", AsBoth, [gzip(head), gzip(b""), gzip(tail)].concat()),
        ("gzip-twice", Refused("holds no tar"), gzip(&packed)),
        ("gzip-without-end", AsBoth, gzip(&unended)),
        ("gzip-with-short-end", As(GNU_TAR), gzip(&then(&unended, &[0; 100]))),
        ("bzip2-without-end-then-text", AsBoth, then(&packed_by("bzip2", &unended), b"Bye")),
        ("xz-without-end", AsBoth, packed_by("xz -0", &unended)),
        ("gzip-without-padding", cut, gzip(&unended[..unended.len() - 508])),
        ("gzip-cut-in-header", cut, gzip(&unended[..1100])),
        ("gzip-cut-in-trailer", cut, packed[..packed.len() - 1].to_vec()),
        ("gzip-ends-after-extension", cut, gzip(&then(head, &pax(b'x', &["uid=0"]).0))),
        // Both programs may take these for whole, and lose entries without a word.
        ("gzip-of-nothing", Refused("holds no tar"), gzip(b"")),
        ("plain-without-end", cut, unended.clone()),
        ("cut-between-members", cut, then(&gzip(&head[..512]), &gzip(&head[512..]))),
        ("cut-in-second-magic", cut, then(&gzip(head), &packed[..1])),
        ("joined", Refused("follow its end"), then(&whole, &whole)),
        ("joined-gzips", Refused("follow its end"), then(&packed, &packed)),
    ]
}

#[test]
fn odd_tars_arrive_as_gnu_tar_and_bsdtar_extract_them() {
    let cases = [fields(), kinds_and_names(), extensions(), ends()].concat();
    compare([r#"tar --no-same-owner -xpf "$1""#, r#"bsdtar --no-same-owner -xpf "$1""#], &cases);
}
