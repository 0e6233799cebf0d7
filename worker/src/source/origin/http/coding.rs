//! `Content-Encoding`. We ask for none, but an object store sends whatever a file was uploaded with.
//!
//! Gzip, deflate and zstd are undone, unless the file's name, type or `sha256` shows that it is in that format itself.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use reqwest::{
    Response,
    header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE},
};

use super::header;
use crate::source::{origin::Fault, url::RemoteUrl};

/// HTTP allows zstd a window of 8 MiB.
const ZSTD_WINDOW_LOG: u32 = 23;
/// Each decoder takes memory.
const MAX_CODINGS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Coding {
    Gzip,
    Deflate,
    Zstd,
    Unsupported(&'static str),
}

/// The codings of an answer, in the order in which they were applied.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Codings(Vec<Coding>);

type Stream<'a> = Box<dyn BufRead + 'a>;

impl Coding {
    /// People put all sorts of words into this header, such as `UTF-8`. Those change no byte.
    fn named(name: &str) -> Option<Self> {
        match &*name.trim().to_ascii_lowercase() {
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "deflate" => Some(Self::Deflate),
            "zstd" => Some(Self::Zstd),
            "br" => Some(Self::Unsupported("br")),
            "compress" | "x-compress" => Some(Self::Unsupported("compress")),
            _ => None,
        }
    }

    /// The endings and the media types of files that are in this format themselves.
    fn file_kinds(self) -> &'static [&'static str] {
        match self {
            Self::Gzip => &[".gz", ".tgz", ".svgz", "/gzip", "/x-gzip"],
            Self::Zstd => &[".zst", ".tzst", "/zstd"],
            Self::Unsupported("br") => &[".br"],
            Self::Unsupported(_) => &[".z"],
            Self::Deflate => &[],
        }
    }

    fn begins(self, start: &[u8]) -> bool {
        match self {
            Self::Gzip => start.starts_with(&[0x1f, 0x8b]),
            Self::Zstd => start.starts_with(&[0x28, 0xb5, 0x2f, 0xfd]),
            Self::Deflate | Self::Unsupported(_) => !start.is_empty(),
        }
    }

    /// Bytes that are plainly not in this coding were merely labelled so, and stay as they are.
    fn decode(self, stream: Stream<'_>) -> io::Result<Stream<'_>> {
        let (start, stream) = peek(stream)?;
        // Servers send `deflate` with or without zlib's header.
        let is_zlib = matches!(start[..], [method, flags, ..]
            if method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31));
        let plain: Box<dyn Read> = match self {
            _ if !self.begins(&start) => return Ok(stream),
            Self::Gzip => Box::new(MultiGzDecoder::new(stream)),
            Self::Deflate if is_zlib => Box::new(ZlibDecoder::new(stream)),
            Self::Deflate => Box::new(DeflateDecoder::new(stream)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(stream)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Self::Unsupported(name) => {
                return Err(io::Error::other(format!("`{name}` is not supported")));
            }
        };
        Ok(Box::new(BufReader::new(plain)))
    }
}

impl Codings {
    pub fn of(response: &Response) -> Self {
        let lists = response.headers().get_all(CONTENT_ENCODING).into_iter();
        let names = lists.filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(','));
        Self(names.filter_map(Coding::named).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the file's name or type says that it is itself in the format of its one coding.
    pub fn is_format_of_file(&self, urls: [&RemoteUrl; 2], response: &Response) -> bool {
        let [coding] = self.0[..] else { return false };
        let described = [CONTENT_TYPE, CONTENT_DISPOSITION].map(|name| header(response, name));
        let parts = described.into_iter().flatten().flat_map(|value| value.split(';'));
        parts.chain(urls.map(RemoteUrl::path)).any(|name| {
            let name = name.trim_end_matches(['"', ' ']).to_ascii_lowercase();
            coding.file_kinds().iter().any(|kind| name.ends_with(kind))
        })
    }

    /// Whether these bytes, once decoded, are in the same format again.
    pub fn is_applied_twice(&self, sent: impl Read) -> bool {
        let start = self.decode(sent).and_then(peek);
        start.is_ok_and(|(start, _)| self.0.iter().any(|coding| coding.begins(&start)))
    }

    pub fn decode<'a>(&self, sent: impl Read + 'a) -> io::Result<Stream<'a>> {
        if self.0.len() > MAX_CODINGS {
            return Err(io::Error::other("it names too many codings"));
        }
        let sent: Stream<'a> = Box::new(BufReader::new(sent));
        self.0.iter().rev().try_fold(sent, |stream, coding| coding.decode(stream))
    }
}

/// The first bytes of a stream, and the whole stream again.
fn peek(mut stream: Stream<'_>) -> io::Result<(Vec<u8>, Stream<'_>)> {
    let mut start = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

pub(super) fn undecodable(error: io::Error) -> Fault {
    match error.kind() {
        // Only an error that has a number comes from the disk.
        _ if error.raw_os_error().is_some() => error.into(),
        io::ErrorKind::UnexpectedEof => Fault::unavailable("its compressed answer ends too early"),
        _ => Fault::Failed(format!(
            "its Content-Encoding cannot be decoded ({error}); have the server send it plain, or with gzip"
        )),
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, read};

    use super::*;

    fn all_of(mut stream: impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map(|_| bytes)
    }

    #[test]
    fn each_coding_is_undone_and_shows_a_cut() {
        let (plain, level) = (&b"some words, and some more words"[..], Compression::fast());
        let gzip = || read::GzEncoder::new(plain, level);
        for (codings, sent) in [
            (vec![Coding::Gzip], all_of(gzip())),
            (vec![Coding::Deflate], all_of(read::ZlibEncoder::new(plain, level))),
            (vec![Coding::Deflate], all_of(read::DeflateEncoder::new(plain, level))),
            (vec![Coding::Zstd], zstd::encode_all(plain, 1)),
            (vec![Coding::Gzip, Coding::Zstd], zstd::encode_all(gzip(), 1)),
        ] {
            let (codings, sent) = (Codings(codings), sent.unwrap());
            assert_eq!(codings.decode(&sent[..]).and_then(all_of).unwrap(), plain);
            assert!(codings.decode(&sent[..sent.len() - 3]).and_then(all_of).is_err());
        }
    }
}
