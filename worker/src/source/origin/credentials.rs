//! The operator's logins, by URL prefix. No error here quotes a value.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value};

use crate::{
    printable,
    source::url::{RemoteUrl, UrlPrefix},
};

/// The file is read for every request, so that a token can be renewed without a restart.
#[derive(Clone, Default)]
pub struct Credentials(pub Option<PathBuf>);

#[derive(Debug, thiserror::Error)]
#[error("the credentials file {} {problem}", printable::path(.file))]
pub struct CredentialsError {
    file: PathBuf,
    problem: String,
}

enum Login {
    /// The value of an `Authorization` header.
    Http(String),
    Ssh(SshLogin),
}

pub(super) struct SshLogin {
    pub key: FileOrText,
    pub known_hosts: FileOrText,
}

pub(super) enum FileOrText {
    File(PathBuf),
    Text(String),
}

impl Credentials {
    /// Gives the number of logins.
    pub fn check(&self) -> Result<usize, CredentialsError> {
        self.read().map(|logins| logins.len())
    }

    /// The `Authorization` header for a URL. A login in the URL itself comes first.
    pub(super) fn authorization(
        &self,
        url: &RemoteUrl,
    ) -> Result<Option<String>, CredentialsError> {
        Ok(match (url.login(), self.http(url)?) {
            (Some((user, password)), _) if !password.is_empty() => Some(basic(&user, &password)),
            (_, Some(header)) => Some(header),
            (own, None) => own.map(|(token, _)| basic(&token, "")),
        })
    }

    /// The `Authorization` header that the file has for a URL.
    pub(super) fn http(&self, url: &RemoteUrl) -> Result<Option<String>, CredentialsError> {
        Ok(if let Some(Login::Http(header)) = self.find(url)? { Some(header) } else { None })
    }

    pub(super) fn ssh(&self, url: &RemoteUrl) -> Result<Option<SshLogin>, CredentialsError> {
        Ok(if let Some(Login::Ssh(login)) = self.find(url)? { Some(login) } else { None })
    }

    fn find(&self, url: &RemoteUrl) -> Result<Option<Login>, CredentialsError> {
        let logins = self.read()?.into_iter();
        let matching = logins.filter_map(|(prefix, login)| Some((prefix.fit(url)?, login)));
        Ok(matching.max_by_key(|(fit, _)| *fit).map(|(_, login)| login))
    }

    fn read(&self) -> Result<Vec<(UrlPrefix, Login)>, CredentialsError> {
        let Some(file) = &self.0 else { return Ok(Vec::new()) };
        parse(file).map_err(|problem| CredentialsError { file: file.clone(), problem })
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|file| f.write_str(&printable::path(file)))
    }
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
}

fn parse(file: &Path) -> Result<Vec<(UrlPrefix, Login)>, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("cannot be read: {error}"))?;
    let entries: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| {
            let (line, column) = (error.line(), error.column());
            format!(
                "is not a JSON object of URL prefixes and logins (line {line}, column {column})"
            )
        })?;
    let entry = |(text, fields): (&String, &Value)| {
        let prefix: UrlPrefix = text
            .parse()
            .map_err(|problem| format!("has a key that is no URL prefix: {problem}"))?;
        let login = login(fields, prefix.is_ssh(), file.parent().unwrap_or(file))
            .map_err(|problem| format!("has an unusable login for {prefix}: {problem}"))?;
        Ok((prefix, login))
    };
    entries.iter().map(entry).collect()
}

fn login(fields: &Value, is_ssh: bool, directory: &Path) -> Result<Login, String> {
    let count = fields.as_object().map_or(0, |all| all.values().filter(|v| !v.is_null()).count());
    let text = |name: &str| fields[name].as_str();
    if is_ssh {
        let (Some(key), Some(known_hosts), 2) = (text("ssh_key"), text("known_hosts"), count)
        else {
            return Err("expected the strings `ssh_key` and `known_hosts`".to_owned());
        };
        return Ok(Login::Ssh(SshLogin {
            key: file_or_text("ssh_key", key, directory)?,
            known_hosts: file_or_text("known_hosts", known_hosts, directory)?,
        }));
    }
    let is_token = |token: &str| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
    match (text("username"), text("password"), text("bearer").map(str::trim), count) {
        (Some(user), Some(password), None, 2) => Ok(Login::Http(basic(user, password))),
        (None, None, Some(token), 1) if is_token(token) => {
            Ok(Login::Http(format!("Bearer {token}")))
        }
        _ => Err("expected the strings `username` and `password`, or `bearer` alone".to_owned()),
    }
}

/// A relative path is read from the directory of the credentials file.
fn file_or_text(name: &str, value: &str, directory: &Path) -> Result<FileOrText, String> {
    let file = directory.join(value);
    match fs::File::open(&file).and_then(|_| std::path::absolute(file)) {
        Ok(file) if !value.is_empty() => Ok(FileOrText::File(file)),
        // Every key and every line of known hosts has a space in it.
        _ if value.trim().contains(' ') && !value.starts_with('/') => {
            Ok(FileOrText::Text(format!("{}\n", value.trim())))
        }
        _ => Err(format!("`{name}` is neither a file that this user can read nor the text of one")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(json: &str) -> (tempfile::NamedTempFile, Credentials) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, json).unwrap();
        let credentials = Credentials(Some(file.path().to_owned()));
        (file, credentials)
    }

    #[test]
    fn the_longest_prefix_wins() {
        let (_file, credentials) = written(
            r#"{"https://h.example/a/b": {"bearer": "deep"}, "https://h.example": {"username": "u", "password": "p"}}"#,
        );
        let header = |url| credentials.authorization(&RemoteUrl::parse(url).unwrap()).unwrap();
        assert_eq!(header("https://h.example/a/b/c").unwrap(), "Bearer deep");
        assert_eq!(header("https://u@h.example/a/bc").unwrap(), basic("u", "p"));
        assert_eq!(header("https://own:word@h.example/a/b").unwrap(), basic("own", "word"));
        assert_eq!(header("http://h.example/a/b"), None);
    }

    #[test]
    fn a_repository_has_the_login_of_its_other_spelling_unless_it_has_its_own() {
        let (_file, credentials) = written(
            r#"{"https://h/a": {"bearer": "a"}, "https://h/a.git": {"bearer": "a.git"}, "https://h/b": {"bearer": "b"}}"#,
        );
        for (name, token) in [("a", "a"), ("a.git", "a.git"), ("b.git", "b")] {
            let url = RemoteUrl::parse(&format!("https://h/{name}")).unwrap();
            assert_eq!(credentials.authorization(&url).unwrap(), Some(format!("Bearer {token}")));
        }
    }

    #[test]
    fn no_error_quotes_a_secret() {
        for json in [
            r#""s3cret""#,
            r#"{"https://h.example": "s3cret"}"#,
            r#"{"https://u:s3cret@h.example": {"bearer": "x"}}"#,
            r#"{"https://bot:/s3cret@h.example": {"token": "x"}}"#,
            r#"{"https://h.example": {"s3cret": "x"}}"#,
            r#"{"https://h.example": {"bearer": "s3cret\nX: y"}}"#,
            r#"{"ssh://h.example": {"ssh_key": "s3cret", "known_hosts": "s3cret"}}"#,
            r#"{"https://h.example": {"bearer": s3cret}}"#,
        ] {
            let message = written(json).1.check().unwrap_err().to_string();
            assert!(!message.contains("s3cret"), "{message}");
        }
    }
}
