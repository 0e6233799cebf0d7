//! Commands and files in a live sandbox, and questions to the pool. **Start with `answering.rs`.**
//!
//! ```text
//! caller -> intake -> answering -> guests -> link -> the guest, in worker/guest
//! ```

mod answering;
mod caller;
mod guests;
mod link;
mod listing;
mod process;
#[path = "../../guest/protocol.rs"]
pub mod protocol;
mod setup;
mod transcript;

pub use self::{
    answering::answer,
    caller::{Caller, Line, RemoteCommand},
    guests::{GuestError, Guests},
    listing::{JobStatus, PoolStatus, sandboxes},
    setup::{Setup, SetupError},
    transcript::{Keep, Transcript},
};
