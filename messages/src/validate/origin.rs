//! The rules for where a source comes from. No message here quotes a value, which may be a secret.

use url::Url;

use super::{Checked, absolute_path, require};
use crate::{ArchiveOrigin, FileOrigin, GitOrigin, Method, Origin, Source, origin};

/// Presigned links with a session token take a few thousand bytes.
const MAX_URL_BYTES: usize = 16 << 10;
const MAX_REF_BYTES: usize = 1000;

/// Gives the full name of a source's field.
type Field<'a> = &'a dyn Fn(&str) -> String;

pub(super) fn origin(source: &Source, field: Field<'_>) -> Checked {
    let is_mountable = source.method != Method::Mount || source.origin.path().is_some();
    require(is_mountable, &field("method"), "only a `path` can be mounted")?;
    if let Some(upload) = &source.upload {
        let problem = "an upload is a copy or an overlay, and never a mount";
        require(source.method != Method::Mount, &field("method"), problem)?;
        let problem = "only applies to an origin that is given by its path";
        require(source.origin.local_path().is_some(), &field("upload"), problem)?;
        super::upload::id(&field("upload.id"), &upload.id)?;
    }
    match &source.origin {
        Origin::Path(path) => {
            let problem = "expected an absolute path; for a URL, use `git`, `archive` or `file`";
            require(path.starts_with('/') || !path.contains("://"), &field("path"), problem)?;
            absolute_path(&field("path"), path)
        }
        Origin::Git(git) => repository(git, field),
        Origin::Archive(archive) => packed(archive, field),
        Origin::File(file) => {
            let has_name =
                file.url.is_some() || file.path.as_ref().is_some_and(|it| it != "/dev/stdin");
            let problem = "an inline file has no name of its own; end `dest` with one";
            require(has_name || !source.into_directory, &field("into_directory"), problem)?;
            let problem = "ends in `/`, but an inline file has no name of its own; end it with one";
            require(has_name || !source.dest.ends_with('/'), &field("dest"), problem)?;
            single(file, field)
        }
    }
}

fn is_one_of(choices: &[bool]) -> bool {
    choices.iter().filter(|is_given| **is_given).count() == 1
}

fn repository(git: &GitOrigin, field: Field<'_>) -> Checked {
    let (url, url_field) = (&git.url, &field("git.url"));
    if url.starts_with('/') {
        absolute_path(url_field, url)?;
    } else {
        let full = long_form(url).unwrap_or(url.clone());
        let problem = match url.contains('@') {
            true => {
                "expected an `https://`, `http://` or `ssh://` URL; in a password, percent-encode `/`, `?` and `#`"
            }
            false => {
                "expected an `https://`, `http://` or `ssh://` URL, or an absolute path on the worker's host"
            }
        };
        require(is_url(&full, &["https", "http", "ssh"]), url_field, problem)?;
        let problem = "cannot hold `?` or `#`; give a branch, a tag or a commit as `ref`";
        require(!url.contains(['?', '#']), url_field, problem)?;
        // This is what the command line makes of a login with a `#` in it.
        let has_path = Url::parse(&full).is_ok_and(|url| url.path().len() > 1);
        let ends_login = git.reference.iter().any(|name| name.contains('@'));
        require(has_path || !ends_login, url_field, "has no path; in a login, write `#` as `%23`")?;
    }
    require(
        git.reference.iter().all(|name| is_ref_name(name)),
        &field("git.ref"),
        "expected a branch, a tag, a name such as `refs/pull/7/head`, or a full commit id",
    )?;
    require(git.depth <= Some(i32::MAX as u32), &field("git.depth"), "too large; 0 is all history")
}

/// The `ssh://` URL for git's short forms `[user@]host:path` and `[user@host:port]:path`.
fn long_form(url: &str) -> Option<String> {
    let bracketed = url
        .split_once("]:")
        .filter(|(start, _)| start.split_once('[').is_some_and(|(user, _)| !user.contains(':')));
    let (login, path) = bracketed.or_else(|| url.split_once(':'))?;
    // Without a user, it may be a mistyped scheme, a drive, a helper program or a bare password.
    let is_something_else = !login.contains(['@', '['])
        && (["file", "http", "https", "ssh"].contains(&login)
            || login.len() == 1
            || path.starts_with(':')
            || path.starts_with("//")
            || path.contains('@'));
    if is_something_else || login.contains('/') {
        return None;
    }
    let server = match bracketed {
        Some(_) if login.matches(':').count() > 1 => format!("{login}]"),
        Some(_) => login.replacen('[', "", 1),
        None => login.to_owned(),
    };
    Some(format!("ssh://{server}/{path}"))
}

/// These are git's own rules. A leading `-` or `+` would be read as an option or a flag.
fn is_ref_name(name: &str) -> bool {
    let is_plain =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.len() <= MAX_REF_BYTES
        && name.split('/').all(is_plain)
        && !name.starts_with(['-', '+'])
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

fn packed(archive: &ArchiveOrigin, field: Field<'_>) -> Checked {
    let ArchiveOrigin { url, path, base64, sha256, .. } = archive;
    require(
        is_one_of(&[url, path, base64].map(Option::is_some)),
        &field("archive"),
        "expected exactly one of `url`, `path` and `base64`",
    )?;
    path.iter().try_for_each(|path| absolute_path(&field("archive.path"), path))?;
    content(url, base64, sha256, &|name| field(&format!("archive.{name}")))
}

fn single(file: &FileOrigin, field: Field<'_>) -> Checked {
    let FileOrigin { text, base64, url, path, sha256, .. } = file;
    require(
        is_one_of(&[text, base64, url, path].map(Option::is_some)),
        &field("file"),
        "expected exactly one of `text`, `base64`, `url` and `path`",
    )?;
    path.iter().try_for_each(|path| absolute_path(&field("file.path"), path))?;
    require(
        !url.iter().any(|url| may_end_in_a_host(url)),
        &field("file.url"),
        "its `@` may end a login, where `/` is written `%2F`; in a file's name, write `@` as `%40`",
    )?;
    let problem = r#"expected three or four octal digits, such as "755""#;
    require(file.mode_bits().is_some(), &field("file.mode"), problem)?;
    content(url, base64, sha256, &|name| field(&format!("file.{name}")))
}

/// In `https://abc/def@name`, the file may be named after a piece of a login.
fn may_end_in_a_host(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| {
        let is_usual = |host: &str| host.contains(['.', '[']) || host == "localhost";
        let name = url.path().rsplit('/').next().and_then(|name| name.rsplit_once('@'));
        let is_version = |end: &str| end.trim_start_matches('v').starts_with(char::is_numeric);
        !url.host_str().is_some_and(is_usual) && name.is_some_and(|(_, end)| !is_version(end))
    })
}

/// The fields that an archive and a file have in common.
fn content(
    url: &Option<String>,
    base64: &Option<String>,
    sha256: &Option<String>,
    field: Field<'_>,
) -> Checked {
    require(
        url.iter().all(|url| is_url(url, &["https", "http"])),
        &field("url"),
        "expected an `https://` or `http://` URL of at most 16 KiB; in a password, percent-encode `/`, `?` and `#`",
    )?;
    let is_base64 = base64.iter().all(|text| origin::decode(text).is_some());
    require(is_base64, &field("base64"), "is not valid base64")?;
    sha256.iter().try_for_each(|digits| super::sha256(&field("sha256"), digits))
}

fn is_url(text: &str, schemes: &[&str]) -> bool {
    let is_usable = |url: Url| {
        let has_slashes = text.split_once(':').is_some_and(|(_, rest)| rest.starts_with("//"));
        // ssh would take a leading `-` for an option.
        has_slashes
            && schemes.contains(&url.scheme())
            && url.host_str().is_some_and(|host| !host.starts_with('-'))
            && !url.username().starts_with('-')
    };
    // `https://bot:/password@host` would pass for the host `bot`, which would get the password.
    let address = text.split_once("://").map_or(text, |(_, address)| address);
    let is_broken_login = address
        .split_once(['/', '?', '#', '\\'])
        .is_some_and(|(server, rest)| server.ends_with(':') && rest.contains('@'));
    text.len() <= MAX_URL_BYTES
        && !is_broken_login
        && !text.contains(char::is_control)
        && Url::parse(text).is_ok_and(is_usable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gits_short_forms_are_taken_and_their_lookalikes_are_not() {
        let is_taken = |url| repository(&GitOrigin::new(url), &str::to_owned).is_ok();
        for url in ["host:a/b", "me@corp@host:a@b", "[me@host:2222]:a", "me@[::1]:a", "[host]:a"] {
            assert!(is_taken(url), "{url}");
        }
        for url in ["https:/h/a", r"C:\a", "bot:word@h/a", "ftp://h/a", "https://bot:/word@h/a"] {
            assert!(!is_taken(url), "{url}");
        }
    }
}
