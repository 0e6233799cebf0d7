//! RabbitMQ. No other module names lapin.

mod address;
mod claim;
mod client;
mod dead;
mod delivery;
mod error;
mod outgoing;
mod publisher;
mod sanitize;
mod session;
mod topology;

pub use self::{
    address::{Address, TlsFiles},
    client::{Client, Depth, Inbox},
    dead::DeadLetter,
    delivery::{Delivery, Sender},
    error::BrokerError,
    publisher::Publisher,
    session::{Incoming, ParkingQueue, Session},
    topology::{Delay, queue_names},
};
