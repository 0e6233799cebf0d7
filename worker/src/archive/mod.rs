//! A tree as a stream of tar, which is never whole in memory or on disk.

mod pack;
mod stream;
mod writer;

pub use self::{
    pack::{Layout, Occupant, Occupants, Packed, Packing, Unpacker},
    stream::{TarStream, channel},
};
