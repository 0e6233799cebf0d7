//! Between bytes and text: the encodings that editors save, and text that is safe to show.

use std::borrow::Cow;

use serde::Serialize;

use crate::InvalidJob;

/// Decodes UTF-8, or the encoding that a byte-order mark names.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, InvalidJob> {
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    // JSON holds no NUL, but UTF-16 without its mark is full of them.
    let flaw = text.find(|it| it == '\0' || (has_errors && it == char::REPLACEMENT_CHARACTER));
    let Some(before) = flaw.and_then(|at| text.get(..at)) else { return Ok(text) };
    let (line, name) = (1 + before.matches('\n').count(), encoding.name());
    Err(InvalidJob::new("", format!("line {line} is not valid {name} text; save the job as UTF-8")))
}

/// At most `limit` characters of `text`, with control characters escaped.
pub(crate) fn excerpt(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    let mut characters = text.chars();
    for character in characters.by_ref().take(limit) {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    if characters.next().is_some() {
        shown.push('…');
    }
    shown
}

/// Our types hold only string keys and finite numbers, so they always serialise.
pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

/// The first line of a call or an answer, and the raw bytes after it.
pub(crate) fn split_line(body: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = body.splitn(2, |byte| *byte == b'\n');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

pub(crate) fn join_line(line: &impl Serialize, data: &[u8]) -> Vec<u8> {
    [&to_json(line), &b"\n"[..], data].concat()
}
