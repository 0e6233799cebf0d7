//! Commands in a live sandbox.

mod setup;
mod transcript;

pub use self::{
    setup::{Setup, SetupError},
    transcript::{Keep, Transcript},
};
