//! Where the broker is, and how to connect to it.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use lapin::{
    Connection, ConnectionProperties,
    tcp::{OwnedIdentity, OwnedTLSConfig},
    uri::{AMQPScheme, AMQPUri},
};

use super::{BrokerError, sanitize};
use crate::printable;

/// The limit for a connection, and for any exchange that should be quick. lapin sets no limits itself.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A dead or frozen peer is noticed after two or three of these.
const HEARTBEAT_SECONDS: u16 = 5;

/// PEM files.
#[derive(Default)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert_and_key: Option<(PathBuf, PathBuf)>,
}

/// It is displayed without its credentials, and has no `Debug` that could show them.
#[derive(Clone)]
pub struct Address {
    uri: AMQPUri,
    ca: Option<String>,
    cert_and_key: Option<(Vec<u8>, Vec<u8>)>,
}

fn read(file: &Path) -> Result<String, BrokerError> {
    fs::read_to_string(file)
        .map_err(|cause| BrokerError::UnreadableFile { file: file.to_owned(), cause })
}

impl Address {
    pub fn from_file(url_file: &Path, tls: &TlsFiles) -> Result<Self, BrokerError> {
        Self::new(read(url_file)?.trim_start_matches('\u{feff}'), tls)
    }

    pub fn new(url: &str, tls: &TlsFiles) -> Result<Self, BrokerError> {
        // A raw `/` or `?` in a password would make its first part the port, which errors show.
        let after_host = url.split_once("://").and_then(|(_, rest)| rest.split_once(['/', '?']));
        if after_host.is_some_and(|(_, rest)| rest.contains('@')) {
            return Err(BrokerError::InvalidUrl);
        }
        let mut uri: AMQPUri = url.parse().map_err(|_| BrokerError::InvalidUrl)?;
        // Strictly, a trailing slash names the empty vhost, which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        uri.query.connection_timeout.get_or_insert(CALL_TIMEOUT.as_millis() as u64);
        if uri.scheme != AMQPScheme::AMQPS && (tls.ca.is_some() || tls.cert_and_key.is_some()) {
            return Err(BrokerError::TlsWithoutAmqps);
        }
        let cert_and_key = match &tls.cert_and_key {
            Some((cert, key)) => Some((read(cert)?.into_bytes(), read(key)?.into_bytes())),
            None => None,
        };
        Ok(Self { uri, ca: tls.ca.as_deref().map(read).transpose()?, cert_and_key })
    }

    /// `name` shows in the broker's list of connections.
    pub(super) async fn connect(&self, name: &str) -> Result<Connection, BrokerError> {
        let properties = ConnectionProperties::default()
            .with_connection_name(format!("longshore {name}").into());
        let identity =
            self.cert_and_key.clone().map(|(pem, key)| OwnedIdentity::PKCS8 { pem, key });
        let tls = OwnedTLSConfig { identity, cert_chain: self.ca.clone() };
        let connecting = sanitize::connect(self.uri.clone(), properties, tls);
        let cause = match tokio::time::timeout(CALL_TIMEOUT, connecting).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => printable::text(error.to_string()),
            Err(_) => "it did not answer in time".to_owned(),
        };
        Err(BrokerError::Unreachable { address: self.to_string(), cause })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, port) = (printable::text(&self.uri.authority.host), self.uri.authority.port);
        write!(f, "{host}:{port} (vhost {})", printable::text(&self.uri.vhost))
    }
}

pub(super) async fn with_timeout<T>(
    work: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    tokio::time::timeout(CALL_TIMEOUT, work).await.unwrap_or(Err(BrokerError::TimedOut))
}

/// Says goodbye, and waits for the answer. AMQP has no receipt for an acknowledgement, and a busy
/// broker drops those that it has not handled yet if the socket closes first.
pub(super) async fn close(connection: &Connection) {
    // A connection that the broker has blocked cannot send anything.
    if !connection.status().blocked() {
        let _ = tokio::time::timeout(CALL_TIMEOUT, connection.close(200, "done".into())).await;
    }
}
