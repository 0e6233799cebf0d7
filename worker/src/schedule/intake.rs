//! Where the core's messages come from.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use longshore_messages::ErrorInfo;
use tokio_util::sync::CancellationToken;

use super::Core;
use crate::outlet::Sender;

#[async_trait]
pub trait Intake: Send + Sync {
    /// Gives the core its jobs as it demands them, and its control messages, until it `is_done`.
    /// Control messages that were queued beforehand come before any job.
    async fn feed(&self, core: &Arc<Core>, is_done: &CancellationToken) -> Result<(), String>;

    /// The job that has waited longest for a place. If it is requeued, it is the first again.
    async fn first_parked(&self) -> Parking;
}

pub enum Parking {
    First(Box<dyn Delivery>),
    Empty,
    OutOfReach,
}

/// How many jobs the core wants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    None,
    /// As many at a time as it has slots.
    Usual,
    /// One more than it has in hand, because some of those only wait.
    More,
}

/// A message in hand. Unless it is settled, the intake delivers it again.
#[async_trait]
pub trait Delivery: Send + Sync {
    fn body(&self) -> &[u8];

    fn sender(&self) -> Sender;

    /// How long ago it was published, if it says.
    fn age(&self) -> Option<Duration>;

    /// Whether the intake has handed it out before.
    fn is_redelivered(&self) -> bool;

    /// False once the intake has taken it back.
    fn is_ours(&self) -> bool;

    /// Returns once a copy of it is among the dead letters.
    async fn keep_as_dead(&self, job_id: &str, error: &ErrorInfo);

    async fn settle(&self, settlement: Settlement);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Settlement {
    Done,
    /// Deliver it again at once.
    Requeue,
    Postpone(Delay),
    /// Keep it until [`Intake::first_parked`] asks for it.
    Park,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delay {
    Short,
    Long,
}

impl Delay {
    pub const ALL: [Self; 2] = [Self::Short, Self::Long];

    pub fn duration(self) -> Duration {
        Duration::from_secs(if self == Self::Short { 1 } else { 5 })
    }

    /// The pause after a job's attempts so far have failed.
    pub(super) fn after(attempts: u32) -> Self {
        if attempts <= 1 { Self::Short } else { Self::Long }
    }
}
