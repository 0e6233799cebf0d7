//! What a worker and a guest say to each other. Both are compiled with this file.
//!
//! A guest begins with [`MAGIC`] and a [`Greeting`]. Then each [`Request`] gets one [`Reply`], in any
//! order. A frame is its length in four bytes, and then its fields. Every request is safe to repeat.

/// The last character is the version. A sandbox keeps the guest that it was created with.
pub const MAGIC: &[u8] = b"longshore-guest-1";
/// The most input in one request, and the most output in one reply unless it asks for more.
pub const CHUNK_BYTES: usize = 128 << 10;
/// The most pieces that a reply's output comes in.
pub const MAX_PIECES: usize = 1024;
/// The exit code for an owner outside the container's range of ids. No call on a file has this error.
pub const UNMAPPED_OWNER: i32 = 87;
/// A container's main program of one of these names only keeps it running.
pub const IDLERS: [&str; 3] = ["sleep", "tail", "cat"];

/// A value in a frame.
pub trait Field: Sized {
    fn put(&self, frame: &mut Vec<u8>);
    /// `None` if the bytes are no such value.
    fn take(rest: &mut &[u8]) -> Option<Self>;
}

macro_rules! message {
    ($(#[$about:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $kind:ty),* $(,)? }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name { $($(#[$note])* pub $field: $kind,)* }

        impl Field for $name {
            fn put(&self, frame: &mut Vec<u8>) {
                $(self.$field.put(frame);)*
            }

            fn take(rest: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(rest)?,)* })
            }
        }
    };
}

message!(Greeting {
    /// Where this daemon listens.
    address: u64,
    /// This tells it from an earlier one at that address.
    instance: u64,
});

message!(Request {
    /// The reply has the same.
    tag: u64,
    command_id: String,
    /// This counts only the first time that the guest hears of the id.
    start: Option<Start>,
    input: Option<Input>,
    /// This asks for the output from here on, and says that all before it has arrived.
    output_offset: Option<u64>,
    output_bytes: u32,
    signal: Option<u8>,
    size: Option<Size>,
    /// How long the reply may wait for news.
    wait_ms: u64,
    /// Commands whose end has arrived.
    forget: Vec<String>,
});

message!(Start {
    words: Vec<String>,
    /// Entries as `NAME=VALUE`.
    env: Vec<String>,
    /// A relative one begins at the container's working directory.
    cwd: String,
    timeout_ms: Option<u64>,
    terminal: Option<Size>,
    /// Whether its errors go into its output, in the order in which it wrote them.
    merges_streams: bool,
    /// Whether it is killed when the connection that started it ends.
    is_attached: bool,
});

message!(Size { rows: u16, columns: u16 });

message!(Input { offset: u64, bytes: Data, is_last: bool });

message!(Reply {
    tag: u64,
    /// If not, nothing below applies.
    is_known: bool,
    /// The command was not started, because the accounts have changed since this connection began.
    is_outdated: bool,
    /// How much input it has taken.
    input_offset: u64,
    is_input_closed: bool,
    output: Vec<Piece>,
    /// It is there once the output is complete.
    end: Option<End>,
});

message!(Piece { is_stderr: bool, bytes: Data });

message!(End {
    /// `None` if something has killed its keeper, or it could not be killed.
    exit_code: Option<u8>,
    timed_out: bool,
    out_of_memory: bool,
    duration_ms: u64,
});

message!(
    /// In a download, this comes before `size` bytes: a file's content, or a symlink's target.
    Record {
        kind: u8,
        /// For an entry that cannot be read, this is the number of the error.
        mode: u32,
        /// Nanoseconds, in two's complement.
        mtime: u64,
        size: u64,
        name: Data,
    }
);

message!(
    /// The tars of a snapshot follow this.
    Captured {
        /// The root's, and then each overlay's.
        layers: Vec<CapturedLayer>,
        /// `processes`, and the other mounts that have been written to.
        left_out: Vec<String>,
    }
);

message!(
    /// This comes on the error stream if there can be no snapshot. What was printed is of no use.
    NotCaptured {
        /// Why. With no reason, it is too large.
        refusal: Option<String>,
    }
);

message!(CapturedLayer {
    /// The length of its tar. It is 0 if nothing has changed.
    length: u64,
    /// About how much of a disk it takes.
    disk_bytes: u64,
    has_hard_links: bool,
    /// The attributes of its top directory.
    uid: u32,
    gid: u32,
    mode: u32,
    mtime: u64,
});

impl Record {
    /// A directory's entries follow it, up to its `LEAVE`.
    pub const ENTER: u8 = b'd';
    pub const LEAVE: u8 = b'u';
    /// One more byte follows its content: 0, or 1 if that was padded, or 2 if it has only changed meanwhile.
    pub const FILE: u8 = b'f';
    pub const SYMLINK: u8 = b'l';
    pub const SPECIAL: u8 = b's';
    pub const UNREADABLE_FILE: u8 = b'e';
    pub const UNREADABLE_DIRECTORY: u8 = b'E';
}

impl Request {
    pub fn most_output(&self) -> usize {
        CHUNK_BYTES.max(self.output_bytes as usize)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Data(pub Vec<u8>);

pub fn frame(message: &impl Field) -> Vec<u8> {
    let mut frame = vec![0; 4];
    message.put(&mut frame);
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    frame
}

/// Reads what follows a frame's length.
pub fn parse<T: Field>(mut fields: &[u8]) -> Option<T> {
    T::take(&mut fields).filter(|_| fields.is_empty())
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(
        impl Field for $kind {
            fn put(&self, frame: &mut Vec<u8>) {
                frame.extend(self.to_be_bytes());
            }

            fn take(rest: &mut &[u8]) -> Option<Self> {
                Some(Self::from_be_bytes(rest.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64);

impl Field for bool {
    fn put(&self, frame: &mut Vec<u8>) {
        frame.push((*self).into());
    }

    fn take(rest: &mut &[u8]) -> Option<Self> {
        u8::take(rest)?.try_into().ok()
    }
}

fn put_bytes(bytes: &[u8], frame: &mut Vec<u8>) {
    (bytes.len() as u32).put(frame);
    frame.extend_from_slice(bytes);
}

impl Field for Data {
    fn put(&self, frame: &mut Vec<u8>) {
        put_bytes(&self.0, frame);
    }

    fn take(rest: &mut &[u8]) -> Option<Self> {
        let length = u32::take(rest)? as usize;
        Some(Self(rest.split_off(..length)?.to_vec()))
    }
}

impl Field for String {
    fn put(&self, frame: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), frame);
    }

    fn take(rest: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Data::take(rest)?.0).ok()
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, frame: &mut Vec<u8>) {
        self.is_some().put(frame);
        self.iter().for_each(|value| value.put(frame));
    }

    fn take(rest: &mut &[u8]) -> Option<Self> {
        if bool::take(rest)? { T::take(rest).map(Some) } else { Some(None) }
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, frame: &mut Vec<u8>) {
        (self.len() as u32).put(frame);
        self.iter().for_each(|item| item.put(frame));
    }

    /// The count reserves nothing, since it may be a lie.
    fn take(rest: &mut &[u8]) -> Option<Self> {
        (0..u32::take(rest)?).map(|_| T::take(rest)).collect()
    }
}
