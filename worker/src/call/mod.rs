//! Commands and files in a live sandbox, and questions to the pool. **Start with `answering.rs`.**
//!
//! ```text
//! caller -> intake -> answering -> guests -> link -> the guest, in worker/guest
//! ```

mod answering;
mod caller;
mod download;
mod guests;
mod link;
mod listing;
mod process;
#[path = "../../guest/protocol.rs"]
pub mod protocol;
mod setup;
mod transcript;
mod upload;

use longshore_messages::{CallError, CallErrorCode};

pub use self::{
    answering::answer,
    caller::{Caller, Line, RemoteCommand},
    download::{Download, DownloadError, Downloaded},
    guests::{GuestError, Guests},
    listing::{JobStatus, PoolStatus, sandboxes},
    setup::{Setup, SetupError},
    transcript::{Keep, Transcript},
    upload::Uploader,
};

/// The fastest level costs less than the broker takes for the bytes that it saves.
fn compress(bytes: &[u8]) -> Result<Vec<u8>, CallError> {
    zstd::bulk::compress(bytes, 1)
        .map_err(|error| CallError::new(CallErrorCode::Unavailable, error))
}
