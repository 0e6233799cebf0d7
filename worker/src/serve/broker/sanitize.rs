//! Drops the properties of a delivery that lapin cannot handle, before lapin sees them.
//!
//! RabbitMQ passes on any bytes in a property, such as a raw UUID as `correlation_id`. lapin ends
//! the whole connection over one that is not UTF-8. The broker would then deliver that message
//! again, first, for ever, and the pool would take no other job.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{AsyncRead, AsyncWrite, Stream, TryStreamExt};
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    protocol::basic::parse_properties,
    tcp::{AMQPUriTcpExt, OwnedTLSConfig},
    uri::AMQPUri,
};
use tokio_util::{
    codec::LengthDelimitedCodec,
    compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt},
    io::StreamReader,
};

/// A frame is its type (1 byte), channel (2), the payload's length (4), the payload, and an end mark.
const LENGTH_AT: usize = 3;
const PAYLOAD_AT: usize = 7;
const CONTENT_HEADER: u8 = 2;
/// In a content header, the flags follow the class, the weight and the body's size.
const FLAGS_AT: usize = PAYLOAD_AT + 12;
/// Our own header tables are far smaller. A larger one could nest deeply enough to overflow a stack.
const MAX_TABLE_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
enum Shape {
    Text,
    Table,
    Fixed(usize),
}

/// The properties of a message, in the order of their flags from the highest bit down.
const SHAPES: [Shape; 14] = {
    use Shape::{Fixed, Table, Text};
    [
        Text,
        Text,
        Table,
        Fixed(1),
        Fixed(1),
        Text,
        Text,
        Text,
        Text,
        Fixed(8),
        Text,
        Text,
        Text,
        Text,
    ]
};

/// Like lapin's own `connect`, with this filter between the socket (past TLS) and lapin.
pub(super) async fn connect(
    uri: AMQPUri,
    properties: ConnectionProperties,
    tls: OwnedTLSConfig,
) -> lapin::Result<Connection> {
    let plain = Runtime::tokio_current();
    let open = async move |uri: AMQPUri, _| {
        let socket = AMQPUriTcpExt::connect_with_config_async(&uri, tls.as_ref(), &plain).await?;
        Ok(AsyncTcpStream::Plain(sanitized(socket)))
    };
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), Sanitizing(Tokio::current())));
    Connection::connector(uri, runtime, open, properties).await
}

fn sanitized(socket: impl Socket + 'static) -> Box<dyn Socket> {
    let (reader, writer) = tokio::io::split(socket.compat());
    let frames = LengthDelimitedCodec::builder()
        .length_field_offset(LENGTH_AT)
        .length_adjustment(PAYLOAD_AT as isize + 1)
        .num_skip(0)
        .new_read(reader)
        .map_ok(|frame| without_bad_properties(&frame).unwrap_or_else(|| frame.freeze()));
    Box::new(tokio::io::join(StreamReader::new(frames), writer).compat())
}

/// `None` for any other frame than a well-formed content header.
fn without_bad_properties(frame: &[u8]) -> Option<Bytes> {
    let (head, rest) = frame.split_at_checked(FLAGS_AT).filter(|_| frame[0] == CONTENT_HEADER)?;
    let (flags, mut rest) = rest.split_first_chunk()?;
    let (mut kept_flags, mut kept) = (0, Vec::new());
    for (index, shape) in SHAPES.into_iter().enumerate() {
        let flag = 0x8000_u16 >> index;
        if u16::from_be_bytes(*flags) & flag == 0 {
            continue;
        }
        let length = match shape {
            Shape::Text => 1 + usize::from(*rest.first()?),
            Shape::Table => 4 + u32::from_be_bytes(*rest.first_chunk()?) as usize,
            Shape::Fixed(length) => length,
        };
        let property;
        (property, rest) = rest.split_at_checked(length)?;
        // lapin reads a text with a NUL in it, but then refuses to send it back.
        let is_harmless = length <= MAX_TABLE_BYTES
            && !(matches!(shape, Shape::Text) && property[1..].contains(&0));
        if is_harmless
            && parse_properties([&flag.to_be_bytes(), property].concat().as_slice()).is_ok()
        {
            kept_flags |= flag;
            kept.extend_from_slice(property);
        }
    }
    let mut sanitized = BytesMut::from(head);
    sanitized.put_u16(kept_flags);
    sanitized.put_slice(&kept);
    let payload_length = (sanitized.len() - PAYLOAD_AT) as u32;
    sanitized[LENGTH_AT..PAYLOAD_AT].copy_from_slice(&payload_length.to_be_bytes());
    sanitized.put_slice(rest);
    Some(sanitized.freeze())
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Tokio with our kind of socket. lapin takes only the kind that its runtime names.
#[derive(Clone, Debug)]
struct Sanitizing(Tokio);

impl Reactor for Sanitizing {
    type TcpStream = Box<dyn Socket>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: io::Read + io::Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, time: Duration) -> Self::Sleep {
        self.0.sleep(time)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        let connecting = self.0.tcp_connect_addr(address);
        async { connecting.await.map(sanitized) }
    }
}
