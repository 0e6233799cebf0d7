//! RabbitMQ. No other module names lapin.

mod address;
mod calling;
mod calls;
mod claim;
mod client;
mod control;
mod dead;
mod error;
mod intake;
mod message;
mod outgoing;
mod publisher;
mod sanitize;
mod session;
mod topology;

pub use self::{
    address::{Address, TlsFiles},
    calling::Calling,
    client::{Client, Depth, Inbox},
    dead::DeadLetter,
    error::BrokerError,
    intake::Broker,
    message::Message,
    publisher::Publisher,
    topology::queue_names,
};
