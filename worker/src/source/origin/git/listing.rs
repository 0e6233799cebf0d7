//! Asks a server for some of its refs.
//!
//! `git ls-remote` has the server send every ref, and a busy repository has hundreds of thousands.
//! Only `git fetch` tells the server which ones it wants. So this runs a fetch that leaves out all
//! that it finds, and reads the server's answer from git's trace of the protocol.

use sha2::{Digest, Sha256};

use super::{Fault, Pin, Remote, receive::FETCH};

pub(super) const HEAD: &str = "HEAD";
pub(super) const TAGS: &str = "refs/tags/";

/// The trace goes through a file, since a credential helper's daemon would keep a pipe open.
const TRACED: &str = concat!(
    r#"alias.traced=!f() { : >"$GIT_DIR/trace"; "#,
    r#"GIT_TRACE_PACKET="$GIT_DIR/trace" git "$@" && cat "$GIT_DIR/trace"; }; f"#,
);

#[derive(Debug, PartialEq)]
pub(super) struct Ref {
    pub name: Vec<u8>,
    pub id: String,
    /// What it leads to past any annotated tags. For any other ref this is `id`.
    pub peeled: String,
}

impl Ref {
    pub fn is_tag(&self) -> bool {
        self.name.starts_with(TAGS.as_bytes())
    }
}

/// What is known once all the refs have gone by.
pub(super) struct Listing {
    /// The full name of the branch that `HEAD` names.
    pub default_branch: Option<String>,
    /// A hash of all the tags that were listed.
    pub tags: String,
}

/// Shows `each` the refs that begin with `HEAD` or one of `prefixes`. An old server sends all others too.
pub(super) async fn list(
    remote: &mut Remote<'_>,
    prefixes: &[&str],
    each: impl FnMut(&Ref) -> Result<(), Fault>,
) -> Result<Listing, Fault> {
    let wanted = [HEAD].iter().chain(prefixes);
    let mut refspecs: Vec<_> = wanted.map(|prefix| format!("{prefix}*:refs/listed/x*")).collect();
    refspecs.push("^*".to_owned());

    let (mut reader, mut has_packets) = (Reader::new(each), false);
    let read_packet = |line: &[u8]| {
        let Some(packet) = received_packet(line) else { return Ok(()) };
        has_packets = true;
        reader.read(&packet)
    };
    let command = [&["-c", TRACED, "traced"], &FETCH[..]].concat();
    remote.run(None, &command, &refspecs, read_packet).await?;
    if !has_packets {
        // A server of plain files speaks no protocol.
        remote.run(None, &["ls-remote", "--symref"], &[], |line| reader.read(line)).await?;
    }
    reader.finish()
}

/// A line of the trace is `TIME PLACE packet: PROGRAM< PACKET`, or has `>` for what was sent.
fn received_packet(line: &[u8]) -> Option<Vec<u8>> {
    let (_, traced) = str::from_utf8(line).ok()?.split_once("packet:")?;
    let (program, packet) = traced.trim_start().split_once(' ')?;
    // The server's end of a repository on this host writes to the same trace.
    (program.ends_with('<') && program != "upload-pack<").then(|| unescaped(packet))
}

/// The trace has each byte past ASCII in octal, as 32 bits where C's `char` is signed. No ref's
/// name has a backslash. Any other escape is the NUL before the server's capabilities.
fn unescaped(packet: &str) -> Vec<u8> {
    let mut parts = packet.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let digits = if part.starts_with("37777777") { 11 } else { 3 };
        let escape = part.split_at_checked(digits);
        match escape.and_then(|(octal, rest)| Some((u32::from_str_radix(octal, 8).ok()?, rest))) {
            Some((number, rest)) => bytes.extend([number as u8].into_iter().chain(rest.bytes())),
            None => bytes.extend([b' '].into_iter().chain(part.bytes())),
        }
    }
    bytes
}

/// Reads lines of `ID NAME ATTRIBUTES`, as both versions of the protocol and `ls-remote` have them.
struct Reader<F> {
    each: F,
    /// The next line may say what this ref leads to.
    last: Option<Ref>,
    default_branch: Option<String>,
    tags: Sha256,
}

impl<F: FnMut(&Ref) -> Result<(), Fault>> Reader<F> {
    fn new(each: F) -> Self {
        Self { each, last: None, default_branch: None, tags: Sha256::new() }
    }

    fn read(&mut self, line: &[u8]) -> Result<(), Fault> {
        let words: Vec<_> = line.split(u8::is_ascii_whitespace).collect();
        let [first, name, ref attributes @ ..] = words[..] else { return Ok(()) };
        let attribute = |key: &[u8]| attributes.iter().find_map(|word| word.strip_prefix(key));
        let branch = match words[..] {
            [b"ref:", branch, b"HEAD"] => Some(branch),
            [_, b"HEAD", ..] => attribute(b"symref-target:").or(attribute(b"symref=HEAD:")),
            _ => None,
        };
        if let Some(branch) = branch.filter(|name| name.starts_with(b"refs/") && is_ref_name(name))
        {
            self.default_branch = Some(String::from_utf8_lossy(branch).into_owned());
        }

        let Some(id) = object_id(first) else { return Ok(()) };
        match &mut self.last {
            Some(last) if name.strip_suffix(b"^{}") == Some(&last.name) => last.peeled = id,
            _ if is_ref_name(name) => {
                self.show_last()?;
                let peeled = attribute(b"peeled:").and_then(object_id).unwrap_or(id.clone());
                self.last = Some(Ref { name: name.to_vec(), id, peeled });
            }
            _ => {}
        }
        Ok(())
    }

    fn show_last(&mut self) -> Result<(), Fault> {
        let Some(last) = self.last.take() else { return Ok(()) };
        if last.is_tag() {
            self.tags.update([last.id.as_bytes(), &last.name, b"\n"].concat());
        }
        (self.each)(&last)
    }

    fn finish(mut self) -> Result<Listing, Fault> {
        self.show_last()?;
        Ok(Listing { default_branch: self.default_branch, tags: hex::encode(self.tags.finalize()) })
    }
}

fn object_id(word: &[u8]) -> Option<String> {
    Pin::of_commit(str::from_utf8(word).ok()?).map(|pin| pin.commit)
}

/// Names go into refspecs, and into a sandbox's `.git`.
pub(super) fn is_ref_name(name: &[u8]) -> bool {
    gix_index::validate::reference::name_partial(name.into()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traced_name_gets_its_bytes_back_whether_char_is_signed_or_not() {
        for name in [r"v\37777777703\377777776511", r"v\303\2511"] {
            let line = format!("12:00:00.1 pkt-line.c:86 packet:        fetch< id {name}");
            assert_eq!(received_packet(line.as_bytes()), Some("id vé1".into()));
        }
    }

    #[test]
    fn a_name_that_git_would_refuse_is_passed_over() {
        let (id, mut names) = ("1".repeat(40), Vec::new());
        let mut reader = Reader::new(|listed: &Ref| {
            names.push(listed.name.clone());
            Ok(())
        });
        for name in
            ["../../config", "a..b", "a.lock", ".a", "a//b", "a@{1}", "a.", "a\x7f", "é/1.0"]
        {
            reader.read(format!("{id} {TAGS}{name}").as_bytes()).unwrap();
        }
        reader.read(format!("{id} HEAD symref-target:refs/heads/../x").as_bytes()).unwrap();
        assert_eq!(reader.finish().unwrap().default_branch, None);
        assert_eq!(names, ["refs/tags/é/1.0".as_bytes(), b"HEAD"]);
    }
}
