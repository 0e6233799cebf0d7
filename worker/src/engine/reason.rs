//! The only place that reads the engine's error texts.
//!
//! These texts quote names that users chose. Go puts the cause last and the names before it, or in
//! double quotes. So each rule looks only at the end of a text, or outside its quotes.

use crate::write_fault::WriteFault;

/// Why the engine refused a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    NotFound,
    /// The name is taken, or the container is in the wrong state for the call.
    Conflict,
    /// A proxy or a plugin in front of the engine does not allow the call.
    Forbidden,
    /// Several ids begin with the text that was asked for.
    AmbiguousId,
    SymlinkLoop,
    /// An exec's program is not in the image.
    NoSuchProgram,
    /// Podman has no init program.
    NoInit,
    /// An upload could not write an entry. The path may be relative to the upload's directory.
    Write(WriteFault, Option<String>),
    /// The registry answered that the image does not exist, or is not for us.
    ImageUnavailable,
    Other,
}

impl Reason {
    pub(super) fn of_call(status: u16, text: &str) -> Self {
        let text = text.to_lowercase();
        let (_, cause) = split_cause(&text);
        match status {
            403 => Self::Forbidden,
            404 => Self::NotFound,
            409 => Self::Conflict,
            // Podman answers 500 for a name that is taken.
            _ if cause.starts_with("that name is already in use") => Self::Conflict,
            _ if text.contains("init binary") || text.contains("catatonit") => Self::NoInit,
            _ if WriteFault::of_errno(cause) == Some(WriteFault::NoSpace) => {
                Self::Write(WriteFault::NoSpace, None)
            }
            _ if cause.starts_with("too many l") => Self::SymlinkLoop,
            _ => Self::Other,
        }
    }

    pub(super) fn of_inspect(status: u16, text: &str) -> Self {
        let lowercase = text.to_lowercase();
        // A container's name has no spaces, so it cannot hold these words.
        if lowercase.contains("multiple ids") || lowercase.contains("more than one result") {
            Self::AmbiguousId
        } else {
            Self::of_call(status, text)
        }
    }

    pub(super) fn of_exec(status: u16, text: &str) -> Self {
        if text.contains("executable") { Self::NoSuchProgram } else { Self::of_call(status, text) }
    }

    pub(super) fn of_upload(status: u16, text: &str) -> Self {
        let (context, cause) = split_cause(text);
        let (unquoted, first_quoted) = without_quoted(text);
        if text.ends_with('"') {
            // For example: cannot overwrite directory "/a/b" with non-directory "/a".
            let is_conflict = split_cause(&unquoted).1.starts_with("cannot overwrite ");
            return if is_conflict {
                Self::Write(WriteFault::Conflict, first_quoted)
            } else {
                Self::Other
            };
        }
        let cause = cause.to_lowercase();
        let fault = if cause.ends_with("cannot be mapped to a host id")
            || (cause == "invalid argument" && context.to_lowercase().contains("lchown "))
        {
            Some(WriteFault::UnmappedOwner)
        } else if cause.ends_with("is marked read-only") {
            Some(WriteFault::NotWritable)
        } else {
            WriteFault::of_errno(&cause)
        };
        fault.map_or_else(|| Self::of_call(status, text), |fault| Self::Write(fault, None))
    }

    /// Engines answer 500 for most failed pulls, so the registry's verdict shows only in the text.
    /// An image's name has no spaces, so it cannot hold these phrases.
    pub(super) fn of_pull(status: u16, text: &str) -> Self {
        const FINAL: [&str; 10] = [
            "manifest unknown",
            "name unknown",
            ": not found",
            "access denied",
            " denied: ",
            " unauthorized",
            "403 forbidden",
            "no basic auth credentials",
            "no matching manifest",
            "invalid reference format",
        ];
        let text = format!(" {}", text.to_lowercase());
        let is_final = matches!(status, 400 | 401 | 403 | 404)
            || FINAL.iter().any(|phrase| text.contains(phrase));
        match Self::of_call(status, &text) {
            _ if is_final => Self::ImageUnavailable,
            full @ Self::Write(..) => full,
            _ => Self::Other,
        }
    }
}

/// Whether this is what an engine says when it cannot find the user or the group of an exec,
/// or when its id is outside the container's range.
pub fn is_about_unknown_user(text: &str) -> bool {
    ["unable to find user", "unable to find group", "no matching entries in", "to unmapped user"]
        .iter()
        .any(|words| text.contains(words))
}

/// Splits a Go error into its context and its innermost cause.
fn split_cause(text: &str) -> (&str, &str) {
    text.rsplit_once(": ").unwrap_or(("", text))
}

/// The text without what stands in double quotes, and the first of those strings.
fn without_quoted(text: &str) -> (String, Option<String>) {
    let (mut outside, mut strings, mut is_inside) = (String::new(), Vec::<String>::new(), false);
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character, strings.last_mut().filter(|_| is_inside)) {
            ('"', Some(_)) => is_inside = false,
            ('"', None) => {
                is_inside = true;
                strings.push(String::new());
            }
            ('\\', Some(string)) => match characters.next() {
                Some(escaped @ ('"' | '\\')) => string.push(escaped),
                escaped => string.extend(std::iter::once('\\').chain(escaped)),
            },
            (_, Some(string)) => string.push(character),
            (_, None) => outside.push(character),
        }
    }
    (outside, strings.into_iter().next())
}

#[cfg(test)]
mod tests {
    use super::{Reason, WriteFault::*};

    #[test]
    fn an_upload_is_judged_by_its_cause_and_never_by_a_name() {
        let conflict = |path: &str| Reason::Write(Conflict, Some(path.to_owned()));
        let cases = [
            ("write /a/read-only.md: no space left on device", Reason::Write(NoSpace, None)),
            (
                "open /no space left on device: read-only file system",
                Reason::Write(NotWritable, None),
            ),
            ("open /a: no space left on device: input/output error", Reason::Other),
            (r#"open /cannot overwrite "a": input/output error"#, Reason::Other),
            (r#"cannot overwrite directory "/a/b" with non-directory "/a""#, conflict("/a/b")),
            (
                r#"cannot overwrite non-directory "x\": file name too long" with directory "/""#,
                conflict(r#"x": file name too long"#),
            ),
            (r#"invalid symlink "a: cannot overwrite " -> "../b""#, Reason::Other),
            ("Container ID 7 cannot be mapped to a host ID", Reason::Write(UnmappedOwner, None)),
            ("container rootfs is marked read-only", Reason::Write(NotWritable, None)),
        ];
        for (text, reason) in cases {
            let text = format!("Error processing tar file(exit status 1): {text}");
            assert_eq!(Reason::of_upload(500, &text), reason, "{text}");
        }
    }

    #[test]
    fn a_pull_is_final_only_if_the_registry_said_no() {
        let cases = [
            (404, "manifest for a:1 not found: manifest unknown", true),
            (500, "unauthorized: authentication required", true),
            (500, r#"failed to resolve reference "a:1": a:1: not found"#, true),
            (500, "toomanyrequests: slow down", false),
            (500, "received unexpected HTTP status: 503 Service Unavailable", false),
            (500, r#"Get "http://a/v2/unauthorized/denied": connection refused"#, false),
        ];
        for (status, text, is_final) in cases {
            assert_eq!(
                Reason::of_pull(status, text) == Reason::ImageUnavailable,
                is_final,
                "{text}"
            );
        }
    }
}
