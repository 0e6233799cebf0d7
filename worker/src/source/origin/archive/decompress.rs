//! The compressions of a tar, as one stream.

use std::io::{self, BufRead, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::{bufread::XzDecoder, stream::Stream};

/// This is zstd's own limit on its window, and twice what `xz -9` needs.
pub(super) const MAX_DECODER_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy)]
pub(super) enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second form is a frame to skip, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    /// Whether these bytes after a member are no part of the stream. The programs gzip and bzip2
    /// ignore such bytes, and the others refuse them.
    fn ignores(self, rest: &[u8]) -> bool {
        // What could be the start of a member that was cut is not ignored.
        match self {
            Self::Gzip => !matches!(rest, [0x1f] | [0x1f, 0x8b, ..]),
            Self::Bzip2 => {
                !b"BZh".starts_with(rest) && !matches!(Self::of(rest), Some(Self::Bzip2))
            }
            Self::Zstd | Self::Xz => false,
        }
    }
}

/// Parallel compressors write several members in a row, and bsdtar pads the last with zeros. The
/// crates' own readers for several members refuse that padding.
pub(super) struct Decompressed<R: BufRead> {
    compression: Compression,
    /// `None` after the last member.
    member: Option<Member<R>>,
    /// Whether the first member is the only one.
    is_single: bool,
}

enum Member<R: BufRead> {
    Gzip(Box<GzDecoder<R>>),
    Zstd(zstd::Decoder<'static, R>),
    Xz(XzDecoder<R>),
    Bzip2(BzDecoder<R>),
}

impl<R: BufRead> Decompressed<R> {
    pub fn new(compression: Compression, packed: R) -> io::Result<Self> {
        let member = match compression {
            Compression::Gzip => Member::Gzip(Box::new(GzDecoder::new(packed))),
            Compression::Zstd => Member::Zstd(zstd::Decoder::with_buffer(packed)?.single_frame()),
            Compression::Xz => {
                let stream = Stream::new_stream_decoder(MAX_DECODER_BYTES, 0)?;
                Member::Xz(XzDecoder::new_stream(packed, stream))
            }
            Compression::Bzip2 => Member::Bzip2(BzDecoder::new(packed)),
        };
        Ok(Self { compression, member: Some(member), is_single: true })
    }

    /// Ask this at the end. A member shows where it ends, but not whether it is the last. So a
    /// stream of several may have been cut between two.
    pub fn is_known_to_be_whole(&self) -> bool {
        self.is_single
    }

    fn next_member(&mut self) -> io::Result<()> {
        let mut packed = match self.member.take() {
            Some(Member::Gzip(decoder)) => decoder.into_inner(),
            Some(Member::Zstd(decoder)) => decoder.finish(),
            Some(Member::Xz(decoder)) => decoder.into_inner(),
            Some(Member::Bzip2(decoder)) => decoder.into_inner(),
            None => return Ok(()),
        };
        loop {
            let rest = packed.fill_buf()?;
            match rest.iter().take_while(|&&byte| byte == 0).count() {
                0 if rest.is_empty() => return Ok(()),
                0 if self.compression.ignores(rest) => return Ok(()),
                0 => {
                    self.member = Self::new(self.compression, packed)?.member;
                    self.is_single = false;
                    return Ok(());
                }
                zeros => packed.consume(zeros),
            }
        }
    }
}

impl<R: BufRead> Read for Decompressed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = match &mut self.member {
                Some(Member::Gzip(decoder)) => decoder.read(buffer)?,
                Some(Member::Zstd(decoder)) => decoder.read(buffer)?,
                Some(Member::Xz(decoder)) => decoder.read(buffer)?,
                Some(Member::Bzip2(decoder)) => decoder.read(buffer)?,
                None => return Ok(0),
            };
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            self.next_member()?;
        }
    }
}
