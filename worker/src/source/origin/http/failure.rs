//! What it means for a job that a request has failed.

use std::{
    error::Error,
    io,
    time::{Duration, SystemTime},
};

use reqwest::{Response, header::RETRY_AFTER};

use super::header;
use crate::{
    printable,
    source::origin::{Fault, trust},
};

const SHOWN_CHARACTERS: usize = 500;

/// Why a server does not let us in.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "refused the login: {0}; check the credentials for it, or whether the link has expired"
    )]
    Login(String),
    /// The server has given its own reason, which may have nothing to do with the login.
    #[error("refused access: {0}")]
    Explained(String),
}

/// What an HTTP status means for a job, whether we met it or git did.
pub fn fault_of_status(status: u16, reason: String, retry_after: Option<Duration>) -> Fault {
    match status {
        // Some servers answer 403 to a client that has used up its requests.
        403 if retry_after.is_some() => Fault::Unavailable { reason, retry_after },
        401 | 403 | 407 => Refusal::Login(reason).into(),
        404 | 410 => Fault::NotFound(reason),
        408 | 425 | 429 | 500 | 502..=504 | 506.. => Fault::Unavailable { reason, retry_after },
        _ => Fault::Failed(format!("{reason}; check the URL")),
    }
}

/// The same for an answer that may come with the server's own words.
pub fn fault_of_answer(status: u16, message: Option<&str>, retry_after: Option<Duration>) -> Fault {
    let name = reqwest::StatusCode::from_u16(status).ok().and_then(|code| code.canonical_reason());
    let answered = format!("the server answered {status} {}", name.unwrap_or_default());
    let answered = answered.trim_end().to_owned();
    let Some(message) = message.map(str::trim).filter(|message| !message.is_empty()) else {
        return fault_of_status(status, answered, retry_after);
    };
    let shown: String =
        printable::without_url_secrets(message).chars().take(SHOWN_CHARACTERS).collect();
    let reason = format!("{answered} and said \"{}\"", printable::text(shown));
    match fault_of_status(status, reason.clone(), retry_after) {
        Fault::LoginRefused(_) if status == 403 => Refusal::Explained(reason).into(),
        Fault::Failed(_) => Fault::Failed(reason),
        other => other,
    }
}

pub(super) fn retry_after(response: &Response) -> Option<Duration> {
    let text = header(response, RETRY_AFTER)?.trim();
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// An error and its causes. An I/O error does not count what it wraps among its causes.
fn chain<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The innermost cause says the most. The outermost would quote the URL.
pub(super) fn describe(error: &(dyn Error + 'static)) -> String {
    printable::without_url_secrets(&chain(error).last().unwrap_or(error).to_string())
}

pub(super) fn broken(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let is_certificate = |cause: &(dyn Error + 'static)| {
        matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
    };
    if chain(&error).any(is_certificate) {
        return Fault::Failed(format!("{}; {}", describe(&error), trust::ADVICE));
    }
    Fault::unavailable(describe(&error))
}
