//! The URLs that jobs fetch from, and the prefixes by which the operator allows them.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use url::Url;

const SSH_PORT: u16 = 22;

/// A normalised `https`, `http` or `ssh` URL. It is shown without user, password or query.
#[derive(Clone, PartialEq)]
pub struct RemoteUrl {
    url: Url,
    /// Whether it was written as `user@host:path`, where the path is relative to the user's home.
    is_relative_to_home: bool,
}

impl RemoteUrl {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once(':')? {
            (login, path) if login.contains('@') && !login.contains('/') => {
                let url = Url::parse(&format!("ssh://{login}/{}", path.trim_start_matches('/')));
                Self::checked(url.ok()?, !path.starts_with('/'))
            }
            _ => Self::checked(Url::parse(text).ok()?, false),
        }
    }

    fn checked(mut url: Url, is_relative_to_home: bool) -> Option<Self> {
        url.set_fragment(None);
        let is_usable = match url.scheme() {
            "https" | "http" => true,
            "ssh" => {
                // Git decodes these names and hands them to ssh, which may hand them to a shell.
                let is_plain = |name: &str| {
                    !name.starts_with('-')
                        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-[]:".contains(c))
                };
                let host = url.host_str()?.to_ascii_lowercase();
                url.set_host(Some(&host)).ok()?;
                // Git takes `@[` for the start of the host, wherever in the URL it stands.
                let has_bracket = percent_decode_str(url.path()).any(|byte| byte == b'[');
                is_plain(&host) && is_plain(url.username()) && !has_bracket
            }
            _ => false,
        };
        is_usable.then_some(Self { url, is_relative_to_home })
    }

    /// Resolves a link, as a browser does. A login goes along only on the same server.
    pub fn follow(&self, link: &str) -> Option<Self> {
        let mut next = Self::checked(self.url.join(link).ok()?, false)?;
        if self.is_on_server_of(&next) && next.url.username().is_empty() {
            next.url.set_username(self.url.username()).ok()?;
            next.url.set_password(self.url.password()).ok()?;
        }
        Some(next)
    }

    /// Resolves a relative path as if this URL named a directory.
    pub fn below(&self, path: &str) -> Option<Self> {
        let mut base = self.url.clone();
        base.set_path(&format!("{}/", self.url.path().trim_end_matches('/')));
        Self::checked(base.join(path).ok()?, self.is_relative_to_home)
    }

    /// The same URL with another path, and without its query.
    pub fn with_path(&self, path: &str) -> Self {
        let mut other = self.without_query();
        other.url.set_path(path);
        other
    }

    pub fn without_query(&self) -> Self {
        let mut other = self.clone();
        other.url.set_query(None);
        other
    }

    pub fn scheme(&self) -> &str {
        self.url.scheme()
    }

    pub fn is_ssh(&self) -> bool {
        self.scheme() == "ssh"
    }

    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default()
    }

    /// The port, if the URL names one that is not its scheme's own.
    pub fn port(&self) -> Option<u16> {
        self.url.port()
    }

    pub fn user(&self) -> &str {
        self.url.username()
    }

    /// The path, percent-encoded.
    pub fn path(&self) -> &str {
        self.url.path()
    }

    /// The path as an ssh server gets it.
    pub fn remote_path(&self) -> String {
        let path = percent_decode_str(self.path()).decode_utf8_lossy();
        match self.is_relative_to_home {
            true => path.trim_start_matches('/').to_owned(),
            false => path.into_owned(),
        }
    }

    /// The user and the password that the URL itself holds.
    pub fn login(&self) -> Option<(String, String)> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = (self.url.username(), self.url.password());
        (!user.is_empty() || password.is_some())
            .then(|| (decode(user), decode(password.unwrap_or_default())))
    }

    /// The URL to connect to. It keeps its query, and for ssh its user, which is no secret.
    pub fn without_login(&self) -> String {
        if self.is_relative_to_home {
            return format!("{}@{}:{}", self.user(), self.host(), self.remote_path());
        }
        let mut url = self.url.clone();
        let _ = url.set_password(None);
        if !self.is_ssh() {
            let _ = url.set_username("");
        }
        url.into()
    }

    /// The whole URL, which may go into a hash but must never be shown or stored.
    pub fn with_secrets(&self) -> String {
        format!("{} {}", self.url, self.is_relative_to_home)
    }

    pub fn is_on_server_of(&self, other: &Self) -> bool {
        let port = |url: &Url| url.port_or_known_default().unwrap_or(SSH_PORT);
        (self.scheme(), self.host(), port(&self.url))
            == (other.scheme(), other.host(), port(&other.url))
    }

    fn segments(&self) -> Vec<Vec<u8>> {
        let segments = self.path().trim_end_matches('/').split('/').skip(1);
        segments.map(|segment| percent_decode_str(segment).collect()).collect()
    }
}

impl fmt::Display for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_relative_to_home {
            return write!(f, "{}:{}", self.host(), self.path().trim_start_matches('/'));
        }
        write!(f, "{}://{}", self.scheme(), self.host())?;
        self.port().iter().try_for_each(|port| write!(f, ":{port}"))?;
        f.write_str(self.path())
    }
}

impl fmt::Debug for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// All the URLs on one server whose paths begin with the same whole segments.
#[derive(Clone, Debug)]
pub struct UrlPrefix(RemoteUrl);

impl UrlPrefix {
    pub fn covers(&self, url: &RemoteUrl) -> bool {
        let (own, segments) = (self.0.segments(), url.segments());
        // Some servers decode `%2f`, or drop what follows a `;`, before they resolve `..`.
        let may_climb = |segment: &Vec<u8>| {
            segment.split(|byte| b"/\\;".contains(byte)).any(|name| name == b"..")
        };
        self.0.is_on_server_of(url)
            && segments.starts_with(&own)
            && (own.is_empty() || !segments.iter().any(may_climb))
    }

    /// How many segments its path has.
    pub fn length(&self) -> usize {
        self.0.segments().len()
    }

    pub fn is_ssh(&self) -> bool {
        self.0.is_ssh()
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
        ];
        for (prefix, url, is_covered) in cases {
            let prefix: UrlPrefix = prefix.parse().unwrap();
            assert_eq!(prefix.covers(&RemoteUrl::parse(url).unwrap()), is_covered, "{url}");
        }
    }

    #[test]
    fn only_plain_urls_are_taken() {
        for url in [
            "file:///a",
            "ext::sh",
            "ssh://-oX/a",
            "ssh://%2doX@h/a",
            "ssh://a$(x)@h/a",
            "ssh://h/a@[other]:22/b",
            "git@h:a%40%5bother]:b",
        ] {
            assert_eq!(RemoteUrl::parse(url), None, "{url}");
        }
    }

    #[test]
    fn secrets_are_not_shown_and_stay_on_their_server() {
        let url = RemoteUrl::parse("https://u:p%40@a.example/x/y?token=1").unwrap();
        assert_eq!(url.to_string(), "https://a.example/x/y");
        assert_eq!(url.without_login(), "https://a.example/x/y?token=1");
        let login_after = |link| url.follow(link).unwrap().login();
        assert_eq!(login_after("https://a.example/z"), Some(("u".into(), "p@".into())));
        assert_eq!([login_after("//b.example/z"), login_after("http://a.example")], [None, None]);
    }

    #[test]
    fn a_relative_submodule_keeps_the_form_of_its_parent() {
        let below = |url| RemoteUrl::parse(url).unwrap().below("../lib.git").unwrap();
        assert_eq!(below("git@host:acme/app.git").without_login(), "git@host:acme/lib.git");
        assert_eq!(below("https://host/acme/app/").without_login(), "https://host/acme/lib.git");
    }
}
