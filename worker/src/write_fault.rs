//! Why an entry could not be written in a container, whichever program tried.

use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteFault {
    NoSpace,
    /// A directory and something else have one name.
    Conflict,
    NotWritable,
    NameTooLong,
    /// The owner's id is outside the container's range.
    UnmappedOwner,
}

impl WriteFault {
    pub fn of(errno: Errno) -> Option<Self> {
        Some(match errno {
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => Self::NoSpace,
            Errno::ROFS
            | Errno::ACCESS
            | Errno::PERM
            | Errno::BUSY
            | Errno::INVAL
            | Errno::OPNOTSUPP
            | Errno::OVERFLOW
            | Errno::MLINK
            | Errno::XDEV => Self::NotWritable,
            Errno::NAMETOOLONG => Self::NameTooLong,
            _ => return None,
        })
    }

    /// Reads the system's text for an error number, as C or Go prints it. Pass that text alone,
    /// so that a file's name cannot be taken for it.
    pub fn of_errno(text: &str) -> Option<Self> {
        Some(match text.to_ascii_lowercase().as_str() {
            "no space left on device" | "disk quota exceeded" | "quota exceeded" => Self::NoSpace,
            "file exists" | "is a directory" | "not a directory" | "directory not empty" => {
                Self::Conflict
            }
            "read-only file system"
            | "permission denied"
            | "operation not permitted"
            | "device or resource busy"
            | "resource busy"
            | "invalid cross-device link"
            | "cross-device link" => Self::NotWritable,
            "file name too long" | "filename too long" => Self::NameTooLong,
            _ => return None,
        })
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::NoSpace => "give the container more room, or import less",
            Self::Conflict => {
                "a directory and something else have one name; exclude it, or choose another dest"
            }
            Self::NotWritable => {
                "choose a dest that can be written, and for `exec` one that the container's user may write"
            }
            Self::NameTooLong => "exclude the long path, or choose a shorter dest",
            Self::UnmappedOwner => "choose an owner within the container's range of ids",
        }
    }
}
