//! RabbitMQ. No other module names lapin.

mod address;
mod claim;
mod client;
mod dead;
mod error;
mod message;
mod outgoing;
mod publisher;
mod screen;
mod session;
mod topology;

pub use self::{
    address::{Address, TlsFiles},
    client::{Client, Depth, Inbox},
    dead::DeadLetter,
    error::BrokerError,
    message::Message,
    publisher::Publisher,
    session::{Incoming, Session},
    topology::{Delay, queue_names},
};
