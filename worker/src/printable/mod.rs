//! Other people's bytes, made safe for events, logs and terminals.

mod urls;

use std::{fmt::Write, os::unix::ffi::OsStrExt, path::Path};

pub use self::urls::{without_doubtful_login, without_url_secrets};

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
    fn odd_bytes_cannot_reach_a_terminal() {
        let name = OsStr::from_bytes(b"caf\xc3\xa9 \xe4\n\\\x1b[2J");
        assert_eq!(super::path(name), r"café \xe4\n\\\u{1b}[2J");
        assert_eq!(super::text(super::path(name)), super::path(name));
    }
}
