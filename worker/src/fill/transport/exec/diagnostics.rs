//! The only place that reads what the image's tar says.
//!
//! Its messages quote names that users chose. Both tars put the cause after the name, so only the
//! end of a message decides anything. GNU tar escapes colons and newlines in names, so each of its
//! lines is one message. Busybox does not, so only the very end of its output can be trusted.

use super::Flavor;
use crate::{call::Transcript, engine::NOT_FOUND, write_fault::WriteFault};

/// Reads the answer to `tar --version`. The loader may add noise to either stream.
pub(super) fn flavor(version: &Transcript) -> Option<Flavor> {
    let text = both_streams(version).to_lowercase();
    if text.contains("(gnu tar)") {
        Some(Flavor::Gnu)
    } else {
        text.contains("busybox").then_some(Flavor::Busybox)
    }
}

/// Whether a command failed for some other reason than what the image holds.
pub(super) fn was_cut_short(transcript: &Transcript) -> bool {
    let status = transcript.exit_code;
    let text = both_streams(transcript);
    // Runtimes exit with 126 or more whenever they cannot start a command.
    let has_run = status.is_some_and(|status| status < 126 || status == NOT_FOUND);
    text.is_empty() || !(has_run || text.contains("executable"))
}

fn both_streams(transcript: &Transcript) -> String {
    String::from_utf8_lossy(&[&transcript.stdout.kept[..], &transcript.stderr.kept].concat())
        .into_owned()
}

/// The block at which GNU tar met the end-of-archive mark. If its input merely stopped, it says
/// "End of File" instead, and still exits 0.
pub(super) fn end_block(stdout: &[u8]) -> Option<u64> {
    String::from_utf8_lossy(stdout).lines().find_map(|line| {
        line.strip_prefix("block ")?.strip_suffix(": ** Block of NULs **")?.parse().ok()
    })
}

/// Busybox exits 0 though it could not make a directory or a link.
pub(super) fn busybox_left_something_out(stderr: &[u8]) -> bool {
    lines(stderr).any(|line| line.starts_with(b"tar: can't"))
}

/// Why tar could not write, and the name of the entry. The name is empty if tar gave none.
pub(super) fn write_fault(flavor: Flavor, stderr: &[u8]) -> Option<(WriteFault, Vec<u8>)> {
    match flavor {
        Flavor::Gnu => {
            lines(stderr).filter_map(GnuMessage::parse).find_map(GnuMessage::write_fault)
        }
        Flavor::Busybox => {
            // Busybox goes on after a directory that it could not make, and then misses it.
            let line = match lines(stderr).last()? {
                last if last.ends_with(b": No such file or directory") => lines(stderr).next()?,
                last => last,
            };
            let line = String::from_utf8_lossy(line);
            let (context, cause) = line.rsplit_once(": ")?;
            let fault = match cause {
                "short write" => WriteFault::NoSpace,
                _ => WriteFault::of_errno(cause)?,
            };
            let name =
                context.find("./").map_or("", |start| context[start..].trim_end_matches('\''));
            Some((fault, name.into()))
        }
    }
}

/// The entries that tar left out of a listing because it could not open them.
pub(super) fn unopened(flavor: Flavor, stderr: &[u8]) -> Vec<Vec<u8>> {
    match flavor {
        Flavor::Gnu => lines(stderr)
            .filter_map(GnuMessage::parse)
            .filter(|message| message.text == "Cannot open: Permission denied")
            .map(|message| message.name)
            .collect(),
        Flavor::Busybox => {
            let (mut names, mut rest) = (Vec::new(), stderr);
            while let Some((_, after)) = split_once(rest, b"tar: can't open '")
                && let Some((name, after)) = split_once(after, b"': Permission denied\n")
            {
                names.push(name.to_vec());
                rest = after;
            }
            names
        }
    }
}

/// A line of the form `tar: NAME: TEXT`.
struct GnuMessage {
    name: Vec<u8>,
    text: String,
}

impl GnuMessage {
    fn parse(line: &[u8]) -> Option<Self> {
        let (_program, mut rest) = split_once(line, b": ")?;
        let mut name = Vec::new();
        loop {
            let byte;
            (byte, rest) = match rest {
                [b':', b' ', text @ ..] => {
                    return Some(Self { name, text: String::from_utf8_lossy(text).into_owned() });
                }
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                    ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
                }
                [b'\\', letter, rest @ ..] => {
                    // These letters stand for the bytes 7 to 13.
                    let control = b"abtnvfr".iter().zip(7..).find(|(known, _)| *known == letter);
                    (control.map_or(*letter, |(_, byte)| byte), rest)
                }
                [byte, rest @ ..] => (*byte, rest),
                [] => return None,
            };
            name.push(byte);
        }
    }

    fn write_fault(self) -> Option<(WriteFault, Vec<u8>)> {
        let (action, cause) = self.text.rsplit_once(": ").unwrap_or((&self.text, ""));
        let fault = match cause {
            _ if action.starts_with("Wrote only ") => WriteFault::NoSpace,
            "Invalid argument" if action.starts_with("Cannot change ownership") => {
                WriteFault::UnmappedOwner
            }
            // Tar says this when it may not remove the file that it is to replace.
            "File exists" if action != "Cannot mkdir" => WriteFault::NotWritable,
            _ => WriteFault::of_errno(cause)?,
        };
        Some((fault, self.name))
    }
}

/// Only whole lines count, since output that was cut may end inside a name.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n"))
}

fn split_once<'a>(text: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator)?;
    Some((&text[..at], &text[at + separator.len()..]))
}

#[cfg(test)]
mod tests {
    use super::{
        Flavor::{Busybox, Gnu},
        WriteFault::*,
        *,
    };

    #[test]
    fn the_cause_decides_and_never_the_name() {
        let cases = [
            (
                Gnu,
                "tar: ./read-only.md: Cannot write: No space left on device\n",
                Some((NoSpace, "./read-only.md")),
            ),
            (Gnu, "tar: ./a: Wrote only 512 of 1024 bytes\n", Some((NoSpace, "./a"))),
            (
                Gnu,
                "ld.so: noise\ntar: ./x\\: Wrote only \\n\\303\\251: Cannot open: File exists\n",
                Some((NotWritable, "./x: Wrote only \né")),
            ),
            (Gnu, "tar: ./d: Cannot mkdir: File exists\n", Some((Conflict, "./d"))),
            (Gnu, "tar: ./No space left on device: Cannot open: Input/output error\n", None),
            (Gnu, "tar: ./a: Cannot create symlink to 'b: Permission denied", None),
            (Busybox, "tar: write error: No space left on device\n", Some((NoSpace, ""))),
            (Busybox, "tar: can't open './a': Permission denied\n", Some((NotWritable, "./a"))),
            (
                Busybox,
                "tar: can't make dir ./a: Permission denied\ntar: can't make dir ./a/b: No such file or directory\n",
                Some((NotWritable, "./a")),
            ),
            (Busybox, "tar: can't open './a: File exists\n': Input/output error\n", None),
        ];
        for (flavor, stderr, expected) in cases {
            let expected = expected.map(|(fault, name)| (fault, name.as_bytes().to_vec()));
            assert_eq!(write_fault(flavor, stderr.as_bytes()), expected, "{stderr}");
        }
    }

    #[test]
    fn only_the_end_of_archive_mark_is_a_receipt() {
        assert_eq!(end_block(b"block 601: ** Block of NULs **\n"), Some(601));
        assert_eq!(end_block(b"block 3: ** End of File **\n"), None);
    }

    #[test]
    fn both_tars_name_what_they_could_not_open() {
        let gnu = b"tar: ./a\\: b\\nc: Cannot open: Permission denied\ntar: ./d/e: Cannot stat: Permission denied\n";
        let busybox =
            b"tar: ./dir: Permission denied\ntar: can't open './a: b\nc': Permission denied\n";
        assert_eq!(unopened(Gnu, gnu), [b"./a: b\nc"]);
        assert_eq!(unopened(Busybox, busybox), [b"./a: b\nc"]);
    }
}
