//! Which URLs a grant or a login is for.

use std::{fmt, str::FromStr};

use percent_encoding::{percent_decode, percent_decode_str};

use super::{Form, RemoteUrl};

/// All the URLs on one server whose paths begin with the same whole segments. Servers take `app`
/// and `app.git` for one repository, so a prefix that ends in either covers the other too.
#[derive(Clone, Debug)]
pub struct UrlPrefix(RemoteUrl);

/// How closely a prefix fits a URL. The greater is the closer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    segments: usize,
    is_spelt_alike: bool,
}

impl UrlPrefix {
    pub fn covers(&self, url: &RemoteUrl) -> bool {
        self.fit(url).is_some()
    }

    /// `None` if it does not cover the URL.
    pub fn fit(&self, url: &RemoteUrl) -> Option<Fit> {
        if !self.0.is_on_server_of(url) {
            return None;
        }
        let own: Vec<_> = segments(&self.0).collect();
        let fit = |is_spelt_alike| Fit { segments: own.len(), is_spelt_alike };
        let Some((last, parents)) = own.split_last() else { return Some(fit(true)) };

        let names: Vec<_> = segments(url).map(decoded).collect();
        let (start, rest) = names.split_at_checked(parents.len())?;
        let (name, rest) = rest.split_first()?;
        // A short form is not decoded, so its `%20` is also the one that the prefix has as written.
        let is_same = |own: &str, name: &[u8]| {
            decoded(own) == name || (url.form != Form::Url && own.as_bytes() == name)
        };
        if names.iter().any(|name| may_climb(name))
            || !parents.iter().zip(start).all(|(own, name)| is_same(own, name))
        {
            return None;
        } else if is_same(last, name) {
            return Some(fit(true));
        }
        let is_other_spelling = match last.strip_suffix(".git") {
            // Without its ending, the name may also be that of a group of other repositories.
            Some(bare) => is_same(bare, name) && is_repository_itself(rest),
            None => name.strip_suffix(b".git").is_some_and(|bare| is_same(last, bare)),
        };
        is_other_spelling.then(|| fit(false))
    }

    pub fn is_ssh(&self) -> bool {
        self.0.is_ssh()
    }
}

fn segments(url: &RemoteUrl) -> impl Iterator<Item = &str> {
    url.path().trim_end_matches('/').split('/').skip(1)
}

fn decoded(segment: &str) -> Vec<u8> {
    percent_decode_str(segment).collect()
}

/// Some servers decode a name once more, or drop what follows a `;`, before they resolve `..`.
fn may_climb(name: &[u8]) -> bool {
    let name: Vec<_> = percent_decode(name).collect();
    name.split(|byte| b"/\\;".contains(byte)).any(|part| part == b"..")
}

/// Whether these names, below a repository's, lead only to its refs or to its LFS server.
fn is_repository_itself(names: &[Vec<u8>]) -> bool {
    match names {
        [] => true,
        [info, service, ..] => info == b"info" && (service == b"refs" || service == b"lfs"),
        [_] => false,
    }
}

impl FromStr for UrlPrefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = RemoteUrl::parse(text).filter(|_| text.contains("://") && !text.contains('*'));
        let url = url.ok_or(
            "expected the start of an https, http or ssh URL, with no wildcard, such as https://git.example/acme",
        )?;
        let has_login = url.url.password().is_some() || (!url.is_ssh() && url.login().is_some());
        if has_login || url.url.query().is_some() {
            return Err("a prefix has no login and no query; logins go into --credentials");
        } else if url.masked.is_some() {
            return Err(
                "its `@` may end a login, which goes into --credentials; in a path, write `@` as `%40`",
            );
        }
        Ok(Self(url.with_path(url.path().trim_end_matches('/'))))
    }
}

impl fmt::Display for UrlPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_whole_segments_on_one_server() {
        let cases = [
            ("https://git.example/acme", "https://git.example/acme/app.git", true),
            ("https://git.example/acme/", "HTTPS://u:p@Git.Example:443/%61cme/x?y", true),
            ("https://git.example/acme", "https://git.example/acme/a%2Fb", true),
            ("https://git.example", "https://git.example/a/..%2fb", true),
            ("ssh://git@git.example/acme", "ssh://other@GIT.example:22/acme/app", true),
            ("ssh://git.example/acme", "git@git.example:acme/app.git", true),
            ("https://git.example/acme", "https://git.example/acme-evil/app", false),
            ("https://git.example/acme", "https://git.example//acme/app", false),
            ("https://git.example/acme", "https://git.example/acme/../other", false),
            ("https://git.example/acme", "https://git.example/acme/%2e%2E/other", false),
            ("https://git.example/acme", "https://git.example/acme/..%2fother", false),
            ("https://git.example/acme", "https://git.example/acme/..;/other", false),
            ("https://git.example/acme", r"https://git.example/acme\..\other", false),
            ("https://git.example", "http://git.example/", false),
            ("https://git.example", "https://git.example:444/", false),
            ("https://git.example", "https://git.example.evil.example/", false),
            ("https://git.example", "https://git.example@evil.example/", false),
            ("ssh://git.example/acme", "git@git.example:acme/../other", false),
            ("https://h/app", "https://h/app.git/info/lfs/objects/batch", true),
            ("https://h/app.git", "https://h/app", true),
            ("https://h/app.git", "https://h/app/info/refs", true),
            ("https://h/app.git", "https://h/app/other", false),
            ("https://h/app", "https://h/app.git.git", false),
            ("https://h/app", "https://h/app.github", false),
            ("https://h/acme/app", "https://h/acme.git/app", false),
            ("ssh://h/My%20Project", "git@h:My%20Project/app", true),
            ("ssh://h/My%20Project", "git@h:My Project/app", true),
            ("ssh://h/acme", "git@h:%61cme/app", false),
            ("ssh://h/acme", "git@h:acme/%2e%2e/other", false),
            ("ssh://h:2222/acme", "[git@h:2222]:acme/app", true),
            ("ssh://h/acme", "[git@h:2222]:acme/app", false),
            ("ssh://h/acme", "git@h@other:acme/app", false),
        ];
        for (prefix, url, is_covered) in cases {
            let prefix: UrlPrefix = prefix.parse().unwrap();
            assert_eq!(prefix.covers(&RemoteUrl::parse(url).unwrap()), is_covered, "{url}");
        }
    }
}
