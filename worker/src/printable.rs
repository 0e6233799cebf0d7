//! Other people's bytes, made safe for events, logs and terminals.

use std::{fmt::Write, os::unix::ffi::OsStrExt, path::Path};

/// A path that can be read back exactly: `\` is doubled, and stray bytes become `\xNN`.
pub fn path(path: impl AsRef<Path>) -> String {
    escape(path.as_ref().as_os_str().as_bytes(), true)
}

/// A message on one line. Backslashes stay as they are, so escaping twice does no harm.
pub fn text(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), false)
}

/// JSON with the same value, in which no character can steer a terminal. JSON's own rules let the
/// 8-bit controls and the marks that reorder text stand as they are.
pub fn json(json: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for character in String::from_utf8_lossy(json.as_ref()).chars() {
        if character > '~' && steers_terminal(character) {
            let _ = write!(shown, "\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text with every URL in it cut down to its scheme, its host and its path.
pub fn without_url_secrets(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("://") {
        let (url, tail) = after.split_at(after.find([' ', '\n', '"']).unwrap_or(after.len()));
        let (address, has_query) =
            url.split_once('?').map_or((url, false), |(start, _)| (start, true));
        // A password may hold a `/` that should have been encoded, so the last `@` counts.
        let is_login = |login: &str| {
            !login.contains('/') || login.split('/').next().is_some_and(|start| start.contains(':'))
        };
        let login = address.rsplit_once('@').filter(|(login, _)| is_login(login));
        let place = login.map_or(address.to_owned(), |(_, place)| format!("***@{place}"));
        shown += &format!("{before}://{place}{}", if has_query { "?***" } else { "" });
        rest = tail;
    }
    shown + rest
}

fn escape(bytes: &[u8], double_backslashes: bool) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if steers_terminal(character) || (double_backslashes && character == '\\') {
                shown.extend(character.escape_default());
            } else {
                shown.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(shown, "\\x{byte:02x}");
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    #[test]
    fn a_url_loses_its_login_and_its_query() {
        let text = r#"see "https://u:a/b@h/x?sig=1", ssh://git@h/y and http://h/@scope/z"#;
        let shown = r#"see "https://***@h/x?***", ssh://***@h/y and http://h/@scope/z"#;
        assert_eq!(super::without_url_secrets(text), shown);
    }

    #[test]
    fn odd_bytes_cannot_reach_a_terminal() {
        let name = OsStr::from_bytes(b"caf\xc3\xa9 \xe4\n\\\x1b[2J");
        assert_eq!(super::path(name), r"café \xe4\n\\\u{1b}[2J");
        assert_eq!(super::text(super::path(name)), super::path(name));
    }
}
