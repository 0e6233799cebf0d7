//! The one place where the texts of git and ssh are read. What they quote, which is a name or a
//! URL, is never looked at.

use std::io;

use super::{Fault, Pin};
use crate::{
    printable,
    retry::{Retry, Retryable},
    source::origin::{
        http::{self, Refusal},
        trust,
    },
};

const SHOWN_LINES: usize = 3;
const SHOWN_CHARACTERS: usize = 500;
/// The shell's status for a program that it cannot find.
const NOT_FOUND: i32 = 127;

// These phrases are in lowercase, and without what git quotes and without ids.

/// Git asks for a login whenever the server has answered 401, also after it has sent one.
const NO_LOGIN: &[&str] = &["could not read username", "could not read password"];
const LOGIN_REFUSED: &[&str] = &[
    "authentication failed",
    "unable to get password",
    "permission denied (",
    "too many authentication",
    "access denied",
    "is not authorized",
];
const NO_REPOSITORY: &[&str] = &[
    // A quoted URL stood between these two spaces.
    "repository  not found",
    "repository not found",
    "cannot find repository",
    "repository does not exist",
    "could not be found",
    "does not appear to be a git repository",
    "is this a git repository?",
];
/// What Gerrit, gitolite, git-shell, GitLab and others say to a command that they do not have.
const NO_COMMAND: &[&str] = &[
    ": not found",
    "unknown",
    "unrecognized command",
    "invalid command",
    "disallowed command",
    "not in expected format",
    "not supported",
    "exec request failed",
];
const NO_SPACE: &[&str] = &["no space left on device", "disk quota exceeded", "out of diskspace"];
/// The first that fits counts.
const CAUSES: [(GitCause, &[&str]); 7] = [
    (GitCause::NotInstalled, &["ssh: not found"]),
    (GitCause::UntrustedHostKey, &["host key verification failed"]),
    (GitCause::UntrustedCertificate, &["certificate"]),
    (GitCause::OldServer, &["unadvertised object", "does not support shallow"]),
    (
        GitCause::UnknownRef,
        &[
            "not our ref",
            // JGit, which Gerrit runs on, and Azure DevOps. An object's id stood in each.
            "want not valid",
            "tf401035",
            "find remote ref",
            "no such remote ref",
            "cannot obtain needed",
            "mismatched algorithms",
        ],
    ),
    (GitCause::BadTree, &["invalid path", "file name too long", "maximum allowed tree depth"]),
    (
        GitCause::Corrupt,
        &["corrupt", "bad object", "bad tree", "not send all necessary", "unresolved delta"],
    ),
];

#[derive(Debug, thiserror::Error)]
#[error("could not be fetched: {text}; {}", .cause.advice())]
pub struct GitError {
    pub cause: GitCause,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GitCause {
    Redirected,
    /// The server has no such commit or ref.
    UnknownRef,
    /// The server hands out only what its refs name, or only whole histories.
    OldServer,
    UntrustedCertificate,
    UntrustedHostKey,
    /// The commit has a file that cannot be checked out.
    BadTree,
    /// Objects are missing or damaged, at either end.
    Corrupt,
    NotInstalled,
    Other,
}

impl GitCause {
    fn advice(self) -> &'static str {
        match self {
            Self::Redirected => "give the URL that it redirects to",
            Self::UnknownRef => "check `ref`",
            Self::OldServer => "give a branch or a tag as `ref`, or a `depth` of 0",
            Self::UntrustedCertificate => trust::ADVICE,
            Self::UntrustedHostKey => "check the server's key, and put it into `known_hosts`",
            Self::BadTree => "choose a commit without that file",
            Self::Corrupt => "check that the repository is whole, and no partial clone",
            Self::NotInstalled => "install git and ssh on the host that runs the import",
            Self::Other => "check the server and the way to it",
        }
    }
}

impl GitError {
    /// Whether the same command may work in a moment.
    pub(in crate::source::origin) fn is_about_the_server(&self) -> bool {
        self.cause == GitCause::Other
    }
}

impl Retryable for GitError {
    fn retry(&self) -> Retry {
        match self.cause {
            GitCause::Corrupt | GitCause::Other => Retry::Transient,
            _ => Retry::Permanent,
        }
    }
}

/// Whether git failed for this cause.
pub(super) fn is(fault: &Fault, cause: GitCause) -> bool {
    matches!(fault.cause(), Fault::Git(error) if error.cause == cause)
}

/// Whether ssh reached its server, and that does not have the command.
pub(super) fn lacks_command(fault: &Fault) -> bool {
    let Fault::Git(GitError { cause, text }) = fault else { return false };
    let words = unquoted(text);
    // A shell ends with the same status, whether it is the server's or ours.
    (*cause == GitCause::NotInstalled || NO_COMMAND.iter().any(|phrase| words.contains(phrase)))
        && !words.contains("ssh:")
}

/// Where the server redirects to, if this line of git's trace of HTTP says so.
pub(super) fn traced_location(line: &[u8]) -> Option<&str> {
    let (start, header) = str::from_utf8(line).ok()?.split_once(" Recv header: ")?;
    let (name, value) = header.split_once(':')?;
    (start.ends_with("<=") && name.eq_ignore_ascii_case("location")).then(|| value.trim())
}

pub(super) fn read(status: Option<i32>, stderr: &[u8]) -> Fault {
    let stderr = String::from_utf8_lossy(stderr);
    let lines: Vec<_> =
        stderr.split(['\n', '\r']).map(str::trim).filter(|line| is_news(line)).collect();
    let last = lines[lines.len().saturating_sub(SHOWN_LINES)..].join(" ");
    let text: String =
        printable::without_url_secrets(&last).chars().take(SHOWN_CHARACTERS).collect();
    let text = match text.trim_end_matches('.') {
        "" => "git ended without a word".to_owned(),
        text => text.to_owned(),
    };
    let words = lines.iter().map(|line| unquoted(line)).collect::<Vec<_>>().join("\n");
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));

    let cause = match http_status(&words) {
        _ if status == Some(NOT_FOUND) => GitCause::NotInstalled,
        Some(300..=399) => GitCause::Redirected,
        Some(status @ 400..) => return http::fault_of_status(status, text, None),
        _ if says(NO_LOGIN) => {
            return Refusal::Login("none was given, or a wrong one".into()).into();
        }
        _ if says(LOGIN_REFUSED) => return Refusal::Login(text).into(),
        _ if says(NO_REPOSITORY) => return Fault::NotFound(text),
        _ if says(NO_SPACE) || words.lines().any(is_unexplained_write) => {
            return io::Error::new(io::ErrorKind::StorageFull, text).into();
        }
        _ => CAUSES
            .iter()
            .find(|(_, phrases)| says(phrases))
            .map_or(GitCause::Other, |found| found.0),
    };
    GitError { cause, text }.into()
}

/// A local command that fails for no reason that we know has met a damaged store.
pub(super) fn blame_store(fault: Fault) -> Fault {
    match fault {
        Fault::Git(GitError { cause: GitCause::Other, text }) => {
            GitError { cause: GitCause::Corrupt, text }.into()
        }
        other => other,
    }
}

/// A checkout on a full disk says only this, and the cache may have made room again by now.
fn is_unexplained_write(line: &str) -> bool {
    line.strip_prefix("error: unable to write file").is_some_and(|rest| !rest.contains(": "))
}

/// Leaves out progress, and the lines that git adds to every failure of ssh.
fn is_news(line: &str) -> bool {
    let is_progress = line.contains("% (") || line.ends_with(", done.") || line.contains("Total ");
    let is_filler =
        ["Please make sure you", "and the repository exists", "fatal: Could not read from"]
            .iter()
            .any(|start| line.starts_with(start));
    !(matches!(line, "" | "error:" | "remote:") || is_progress || is_filler)
}

/// The line in lowercase, without what it quotes, and without its URLs and object ids.
fn unquoted(line: &str) -> String {
    // The apostrophe in "couldn't" is no quote.
    let line = line.replace("n't", "nt");
    let outside = match (line.split_once('\''), line.rsplit_once('\'')) {
        (Some((before, rest)), Some((_, after))) if rest.contains('\'') => {
            format!("{before}{after}")
        }
        _ => line,
    };
    let is_name = |word: &&str| word.contains("://") || Pin::of_commit(word).is_some();
    let words: Vec<_> = outside.split(' ').filter(|word| !is_name(word)).collect();
    words.join(" ").to_lowercase()
}

fn http_status(words: &str) -> Option<u16> {
    let after = ["returned error: ", "rpc failed; http "].map(|lead| words.split_once(lead));
    after.into_iter().flatten().find_map(|(_, rest)| rest.get(..3)?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_name_does_not_steer_the_cause() {
        let line =
            "fatal: unable to access 'http://h/certificate/returned error: 404/': Empty reply";
        assert!(is(&read(Some(128), line.as_bytes()), GitCause::Other));
    }

    #[test]
    fn a_checkout_that_cannot_write_and_gives_no_reason_has_met_a_full_disk() {
        for (said, is_full) in [
            ("error: unable to write file 'a: b'", true),
            ("error: unable to write file a", true),
            ("error: unable to write file objects/ab/cd: Permission denied", false),
            ("remote: error: unable to write file a", false),
        ] {
            assert_eq!(read(Some(128), said.as_bytes()).is_full_disk(), is_full, "{said}");
        }
    }

    #[test]
    fn gitea_over_ssh_is_understood() {
        let said = b"error:\nerror: Cannot find repository: u/none\nerror:\n";
        let fault = read(Some(128), said);
        assert!(matches!(&fault, Fault::NotFound(text) if text.ends_with("u/none")), "{fault}");
    }

    #[test]
    fn each_server_has_its_words_for_a_commit_that_it_lacks() {
        let id = "1".repeat(40);
        for said in [
            format!("fatal: remote error: upload-pack: not our ref {id}"),
            format!("fatal: remote error: want {id} not valid"),
            format!("remote: TF401035: The object '{id}' does not exist.\nfatal: protocol error"),
        ] {
            assert!(is(&read(Some(128), said.as_bytes()), GitCause::UnknownRef), "{said}");
        }
    }

    #[test]
    fn a_missing_command_is_told_from_a_server_that_is_away() {
        for (status, said, is_missing) in [
            (1, "fatal: Gerrit Code Review: git-lfs-authenticate: not found", true),
            (2, "FATAL: unknown git/gitolite command: 'git-lfs-authenticate a download'", true),
            (128, "fatal: unrecognized command 'git-lfs-authenticate a download'", true),
            (127, "bash: git-lfs-authenticate: Befehl nicht gefunden", true),
            (127, "sh: 1: ssh: not found", false),
            (255, "ssh: connect to host unknown.example port 22: Connection refused", false),
        ] {
            assert_eq!(lacks_command(&read(Some(status), said.as_bytes())), is_missing, "{said}");
        }
    }

    #[test]
    fn no_secret_and_no_progress_is_shown() {
        let said = "Receiving objects:  5% (1/20)\rfatal: Unsupported proxy 'http://u:s3cret@p/'\n";
        let message = read(Some(128), said.as_bytes()).to_string();
        assert!(!message.contains("s3cret") && !message.contains("Receiving"), "{message}");
        assert!(message.contains("Unsupported proxy"), "{message}");
    }
}
