//! The URLs that jobs fetch from, and the prefixes by which the operator allows them.
//!
//! A URL is parsed once. The grant is checked against the result, and git is given that result
//! written anew, never the job's own text.

mod prefix;

use std::{borrow::Cow, fmt};

use percent_encoding::percent_decode_str;
use url::Url;

pub use self::prefix::UrlPrefix;
use crate::printable;

const SSH_PORT: u16 = 22;

/// A normalised `https`, `http` or `ssh` URL. It is shown without user, password or query.
#[derive(Clone, PartialEq)]
pub struct RemoteUrl {
    url: Url,
    form: Form,
    /// What is shown past the scheme, if its host and its path may be pieces of a login.
    masked: Option<String>,
}

/// How it was written. In git's short forms for ssh, a `%` in the path stands for itself.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Url,
    /// `user@host:/path`
    ShortFromRoot,
    /// `user@host:path`
    ShortFromHome,
}

impl RemoteUrl {
    pub fn parse(text: &str) -> Option<Self> {
        let Some((_, address)) = text.split_once("://") else { return Self::parse_short(text) };
        let url = Self::checked(Url::parse(text).ok()?, Form::Url)?;
        // Normalising drops signs of a broken login, such as an empty port.
        Some(Self { masked: printable::without_doubtful_login(address), ..url })
    }

    /// Takes `[user@]host:path`. Brackets go around an IPv6 address, or around a host and its port.
    fn parse_short(text: &str) -> Option<Self> {
        let bracketed = text.split_once("]:").filter(|(start, _)| {
            start.split_once('[').is_some_and(|(user, _)| !user.contains(':'))
        });
        let (login, path) = bracketed.or_else(|| text.split_once(':'))?;
        if login.contains('/') || text.contains(|c: char| c.is_control() || "?#".contains(c)) {
            return None;
        }
        let login = if bracketed.is_some() { login.replacen('[', "", 1) } else { login.to_owned() };
        let (user, server) = login.rsplit_once('@').unwrap_or(("", &login));
        let is_ipv6 = server.matches(':').count() > 1;
        let server = if is_ipv6 { format!("[{server}]") } else { server.to_owned() };
        let mut url = Url::parse(&format!("ssh://{server}")).ok()?;
        url.set_username(&user.replace('%', "%25")).ok()?;
        url.set_path(&format!("/{}", path.replace('%', "%25").trim_start_matches('/')));
        let form = if path.starts_with('/') { Form::ShortFromRoot } else { Form::ShortFromHome };
        Self::checked(url, form)
    }

    fn checked(mut url: Url, form: Form) -> Option<Self> {
        url.set_fragment(None);
        if url.scheme() == "ssh" {
            let host = url.host_str()?.to_ascii_lowercase();
            url.set_host(Some(&host)).ok()?;
        }
        let url = Self::new(url, form);
        let is_usable = match url.scheme() {
            "https" | "http" => true,
            "ssh" => url.is_plain_ssh(),
            _ => false,
        };
        is_usable.then_some(url)
    }

    fn new(url: Url, form: Form) -> Self {
        let masked = printable::without_doubtful_login(&url[url::Position::BeforeUsername..]);
        Self { url, form, masked }
    }

    /// Whether git will find the same user, host and path in [`Self::without_login`].
    fn is_plain_ssh(&self) -> bool {
        // Git hands these names to ssh, which may hand them to a shell.
        let is_plain = |name: &str, signs: &str| {
            !name.starts_with('-')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
        };
        let path = self.remote_path();
        // To git, `host::path` names a helper program and `host:a://b` a scheme.
        let is_other_form = self.form == Form::ShortFromHome
            && (path.starts_with([':', '-']) || path.contains("://"));
        // Git takes `@[` for the start of the host, wherever in the URL it stands.
        is_plain(self.host(), "._-[]:")
            && is_plain(&self.user(), "._-+@")
            && !is_other_form
            && !path.contains("@[")
    }

    /// Resolves a link, as a browser does. A login goes along only on the same server.
    pub fn follow(&self, link: &str) -> Option<Self> {
        let mut next = Self::checked(self.url.join(link).ok()?, Form::Url)?;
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
        let path = if self.form == Form::Url { path.to_owned() } else { path.replace('%', "%25") };
        Self::checked(base.join(&path).ok()?, self.form)
    }

    /// The same URL with another path, and without its query.
    pub fn with_path(&self, path: &str) -> Self {
        let mut url = self.without_query().url;
        url.set_path(path);
        Self::new(url, self.form)
    }

    pub fn without_query(&self) -> Self {
        let mut other = self.clone();
        other.url.set_query(None);
        other
    }

    pub fn with_login(&self, user: &str, password: &str) -> Self {
        let mut other = self.clone();
        // These fail only for a URL without a host.
        let _ = other.url.set_username(&user.replace('%', "%25"));
        let _ = other.url.set_password(Some(&password.replace('%', "%25")));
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

    pub fn user(&self) -> Cow<'_, str> {
        decode(self.url.username())
    }

    /// The path, percent-encoded.
    pub fn path(&self) -> &str {
        self.url.path()
    }

    /// The path as an ssh server gets it.
    pub fn remote_path(&self) -> String {
        let path = decode(self.path());
        match self.form {
            Form::ShortFromHome => path.trim_start_matches('/').to_owned(),
            Form::Url | Form::ShortFromRoot => path.into_owned(),
        }
    }

    /// The user and the password that the URL itself holds.
    pub fn login(&self) -> Option<(String, String)> {
        let password = self.url.password();
        (!self.user().is_empty() || password.is_some())
            .then(|| (self.user().into(), decode(password.unwrap_or_default()).into()))
    }

    /// The URL to connect to. It keeps its query, and for ssh its user, which is no secret.
    pub fn without_login(&self) -> String {
        if self.form == Form::ShortFromHome {
            return self.short_form(&self.user());
        }
        let mut url = self.url.clone();
        let _ = url.set_password(None);
        if !self.is_ssh() {
            let _ = url.set_username("");
        }
        url.into()
    }

    fn short_form(&self, user: &str) -> String {
        let at = if user.is_empty() { "" } else { "@" };
        let (host, path) = (self.host(), self.remote_path());
        match self.port() {
            Some(port) => format!("[{user}{at}{host}:{port}]:{path}"),
            None => format!("{user}{at}{host}:{path}"),
        }
    }

    /// The whole URL, which may go into a hash but must never be shown or stored.
    pub fn with_secrets(&self) -> String {
        format!("{} {}", self.url, self.form == Form::ShortFromHome)
    }

    pub fn is_on_server_of(&self, other: &Self) -> bool {
        let port = |url: &Url| url.port_or_known_default().unwrap_or(SSH_PORT);
        (self.scheme(), self.host(), port(&self.url))
            == (other.scheme(), other.host(), port(&other.url))
    }

    /// The scheme, the host and the port, as a URL.
    pub fn server(&self) -> String {
        let port = self.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{}{port}", self.scheme(), self.host())
    }
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

impl fmt::Display for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.masked {
            Some(masked) => write!(f, "{}://{masked}", self.scheme()),
            None if self.form == Form::ShortFromHome => f.write_str(&self.short_form("")),
            None => write!(f, "{}{}", self.server(), self.path()),
        }
    }
}

impl fmt::Debug for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests;
