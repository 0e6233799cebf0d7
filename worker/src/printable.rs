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

fn escape(bytes: &[u8], double_backslashes: bool) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || reorders || (double_backslashes && character == '\\') {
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
