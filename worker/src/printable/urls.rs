//! URLs without their secrets, also where a URL is malformed.

use std::net::Ipv4Addr;

const MASK: &str = "***";
const SEPARATORS: [char; 3] = [' ', '\n', '"'];
const SERVER_ENDS: [char; 4] = ['/', '?', '#', '\\'];

/// The text with every URL in it cut down to its scheme, its host and its path.
pub fn without_url_secrets(text: &str) -> String {
    let words = || text.split_inclusive(SEPARATORS);
    let doubtful: Vec<_> = words()
        .filter_map(|word| Some(word.split_once("://")?.1))
        .filter(|address| without_doubtful_login(address).is_some())
        .collect();
    // Git also names the host that it could not reach, and a server the path that it lacks.
    let is_piece_of_login = |word: &str| {
        doubtful.iter().any(|address| {
            let mut names = address.split(SERVER_ENDS);
            word == host_and_port(address).0
                || names.any(|name| name.contains('@') && word.contains(name))
        })
    };
    let mut shown = String::new();
    for word in words() {
        let bare = word.trim_end_matches(SEPARATORS);
        shown += &match bare.split_once("://") {
            Some((scheme, address)) => format!("{scheme}://{}", without_login_or_query(address)),
            None if !bare.is_empty() && is_piece_of_login(bare) => MASK.to_owned(),
            None => without_bare_login(bare),
        };
        shown += &word[bare.len()..];
    }
    shown
}

/// What may be shown of an address, which is a URL past its `://`, if it can be read in two ways.
/// `None` if it cannot.
///
/// In `abc/def@host/x`, the `@` may be part of the path, or may end a login whose `/` should have
/// been encoded. Nothing tells which, so all that either reading takes for a secret is hidden.
pub fn without_doubtful_login(address: &str) -> Option<String> {
    let server_end = address.find(SERVER_ENDS)?;
    let (host, port) = host_and_port(address);
    let is_usual_server = (host.contains(['.', '[']) || host == "localhost")
        && port.is_none_or(|port| port.parse::<u16>().is_ok());
    let may_end_login = |&at: &usize| {
        let (before, after) = (&address[server_end..at], &address[at + 1..]);
        let (name, rest) = after.split_at(after.find(SERVER_ENDS).unwrap_or(after.len()));
        let has_path = before.starts_with('/');
        if let Some((_, query)) = before.split_once('?') {
            let signs_of_a_query = [is_usual_server, has_path, query.contains('=')];
            return signs_of_a_query.iter().filter(|sign| **sign).count() < 2;
        }
        let is_scope = is_usual_server && before.ends_with('/') && !name.contains(['.', ':']);
        // As in `logo@2x.png`. If this were a host, the URL would have no path.
        let is_file_name = has_path
            && !rest.starts_with('/')
            && !name.contains(':')
            && name.parse::<Ipv4Addr>().is_err()
            && (is_usual_server || name.starts_with(|c: char| c.is_ascii_digit()));
        !(is_version(name) || is_scope || is_file_name)
    };
    let signs = address.rmatch_indices('@').map(|(at, _)| at);
    let at = signs.take_while(|&at| at > server_end).find(may_end_login)?;
    let (before, after) = address.split_at(at);
    let place = after.split(['?', '#']).next().filter(|_| !before.contains('?'));
    Some(format!("{MASK}{}", place.unwrap_or_default()))
}

fn host_and_port(address: &str) -> (&str, Option<&str>) {
    let authority = address.split(SERVER_ENDS).next().unwrap_or_default();
    let server = authority.rsplit('@').next().unwrap_or_default();
    match server.rsplit_once(':') {
        Some((host, port)) if !server.ends_with(']') => (host, Some(port)),
        _ => (server, None),
    }
}

/// Whether it is like `18` or `v1.2.3-beta`, and so is neither a host's name nor its number.
fn is_version(name: &str) -> bool {
    let name = name.strip_prefix('v').unwrap_or(name);
    let is_number = |part: &&str| part.starts_with(|c: char| c.is_ascii_digit());
    let release = name.split(['-', '+']).next().unwrap_or_default();
    let numbers = release.split('.').take_while(is_number).count();
    name.parse::<u16>().is_ok() || (matches!(numbers, 2 | 3) && !name.contains(':'))
}

fn without_login_or_query(address: &str) -> String {
    if let Some(shown) = without_doubtful_login(address) {
        return shown;
    }
    let (authority, rest) = address.split_at(address.find(SERVER_ENDS).unwrap_or(address.len()));
    let server = match authority.rsplit_once('@') {
        Some((_, server)) => format!("{MASK}@{server}"),
        None => authority.to_owned(),
    };
    match rest.split_once('?') {
        Some((path, _)) => format!("{server}{path}?{MASK}"),
        None => format!("{server}{rest}"),
    }
}

/// For a URL whose scheme is mistyped or missing. An image's digest also follows a `:` and an `@`.
fn without_bare_login(word: &str) -> String {
    match word.rsplit_once('@') {
        Some((login, place))
            if (login.contains(':') || login.contains("//")) && !place.starts_with("sha256:") =>
        {
            without_login_or_query(&format!("@{place}"))
        }
        _ => word.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_login_and_its_query() {
        let text =
            r#"see "https://u:a/b@h/x?sig=1", ssh://git@h/y and http://h.example/@scope/z?1"#;
        let shown = r#"see "https://***@h/x", ssh://***@h/y and http://h.example/@scope/z?***"#;
        assert_eq!(without_url_secrets(text), shown);
    }

    #[test]
    fn a_login_is_hidden_wherever_it_breaks_the_url() {
        for scheme in ["https://", "htps://", "https:/", "https//", "me:"] {
            for start in ["bot:", "bot:12", "a.b:443", "s3cret", "s3cret.x", "bot:x@s3cret"] {
                for sign in ["/", "?", "#", "\\", "@", "//", "/@1.2/"] {
                    for place in ["host/x", "git.example/x", "10.0.0.1", "h:80/p@1.2", "1.2.3.4:5"]
                    {
                        let url = format!("{scheme}{start}{sign}s3cret@{place}");
                        let shown = without_url_secrets(&url);
                        assert!(!shown.contains("s3cret"), "{url} {shown}");
                    }
                }
            }
        }
        let said = "unable to access 'https://s3cret/x@host/y/': Could not resolve host: s3cret";
        let shown = "unable to access 'https://***@host/y/': Could not resolve host: ***";
        assert_eq!(without_url_secrets(said), shown);
        let said = "No /s3cret@host/y here. repository 'https://abc/s3cret@host/y/' not found";
        let shown = "No *** here. repository 'https://***@host/y/' not found";
        assert_eq!(without_url_secrets(said), shown);
    }

    #[test]
    fn the_usual_names_with_an_at_sign_stay() {
        for text in [
            "https://registry.example/@scope/pkg/-/pkg-1.0.0.tgz",
            "http://localhost:4873/@scope/pkg@18/file",
            "http://mirror/pkg@v1.2.3-beta.1/file",
            "http://[::1]/module/@v/v1.0.0.zip",
            "https://cdn.example/tool@latest",
            "http://mirror/logo@2x.png",
            "git@host:acme/app",
            "debian:12@sha256:00ff",
        ] {
            assert_eq!(without_url_secrets(text), text);
        }
    }
}
