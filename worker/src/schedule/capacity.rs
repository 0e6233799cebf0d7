//! Jobs that wait for one of the pool's places.
//!
//! Their messages stay parked in the intake. So any number of them cost nothing, and they leave in
//! the order in which they came. The ledger has a note of each.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use longshore_messages::Job;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::{Core, Demand, Intake, Parking, Settlement, dispatch};
use crate::{
    job,
    ledger::{Durability, Parked},
};

/// Another worker may free a place, or note a cancel, and cannot wake this one.
const TICK: Duration = Duration::from_millis(500);
/// The first message is looked at this often even without a free place. It may have one already,
/// and be back because its worker died. A worker without a limit finds only what others have parked.
const PEEK_INTERVAL: Duration = Duration::from_secs(2);
const UNLIMITED_PEEK_INTERVAL: Duration = Duration::from_secs(30);
/// The queue also looks empty for a moment while another worker examines its only message.
const SURELY_EMPTY: Duration = Duration::from_secs(10);
/// A message is noted before it is parked, so a young note may be ahead of its message.
const ON_ITS_WAY: Duration = Duration::from_secs(60);
/// An answer that has come to nothing is tried again after this long.
const ANSWER_TIME: Duration = Duration::from_secs(10);
const ANSWERS_AT_ONCE: usize = 8;

enum First {
    HasLeft,
    Waits,
    IsMissing,
    /// This worker cannot take it now.
    WasNotSeen,
}

pub(super) async fn run(core: Arc<Core>, intake: Arc<dyn Intake>) -> Infallible {
    let (ledger, limit) = (&core.context.ledger, core.context.rules.max_sandboxes);
    let interval = if limit.is_some() { PEEK_INTERVAL } else { UNLIMITED_PEEK_INTERVAL };
    let (mut peek_at, mut empty_since) = (Instant::now(), None);
    loop {
        let due = ledger.read(|tables| tables.due_parked()).await;
        let has_more = !due.is_empty();
        stream::iter(due)
            .for_each_concurrent(ANSWERS_AT_ONCE, |parked| answer(&core, parked))
            .await;

        let reading = ledger.read(|tables| {
            Ok(tables.is_other_parked("")? && tables.places_taken()? < limit.unwrap_or(u32::MAX))
        });
        if reading.await || Instant::now() >= peek_at {
            match unpark_first(&core, &*intake).await {
                First::HasLeft => {
                    empty_since = None;
                    continue;
                }
                First::Waits => (peek_at, empty_since) = (Instant::now() + interval, None),
                First::IsMissing => {
                    peek_at = Instant::now() + interval;
                    if empty_since.get_or_insert_with(Instant::now).elapsed() >= SURELY_EMPTY {
                        forget_lost_messages(&core).await;
                    }
                }
                First::WasNotSeen => {}
            }
        }
        tokio::select! {
            biased;
            () = std::future::ready(()), if has_more => {}
            () = core.capacity_news.notified() => {}
            () = core.context.reconciler.has_freed_place() => {}
            () = sleep(TICK) => {}
        }
    }
}

async fn unpark_first(core: &Arc<Core>, intake: &dyn Intake) -> First {
    // A worker whose slots are full leaves the job, and the place, to another.
    let Some(slot) = core.slots.take().await.filter(|_| core.demand() != Demand::None) else {
        return First::WasNotSeen;
    };
    let delivery = match intake.first_parked().await {
        Parking::First(delivery) => delivery,
        Parking::Empty => return First::IsMissing,
        Parking::OutOfReach => return First::WasNotSeen,
    };
    // A job that a newer worker has parked is rejected in the usual way.
    if let Ok(job) = Job::parse(delivery.body()) {
        let (context, sender) = (&core.context, delivery.sender());
        if !job::claim_place(context, &dispatch::request(&job, &*delivery)).await {
            delivery.settle(Settlement::Requeue).await;
            return First::Waits;
        }
        if context.ledger.write(Durability::Cached, |tables| tables.unpark(&job.id, &sender)).await
        {
            delivery.settle(Settlement::Done).await;
            return First::HasLeft;
        }
    }
    dispatch::spawn(core, delivery, Some(slot));
    First::HasLeft
}

/// Answers a parked job that is cancelled, past its deadline, or a duplicate of a finished one,
/// wherever it stands. Its message is dropped when it comes to the front.
async fn answer(core: &Core, parked: Parked) {
    let ledger = &core.context.ledger;
    let answering = async {
        if ledger
            .write(Durability::Cached, |tables| {
                tables.claim_parked(&parked, tables.now + ANSWER_TIME)
            })
            .await
            && let Some((body, novelty)) = job::conclude_parked(&core.context, &parked).await
            && core
                .publish_verdict(&body, novelty, &parked.sender, parked.wants_result)
                .await
                .is_ok()
        {
            ledger.write(Durability::Cached, |tables| tables.note_answered(&parked)).await;
        }
    };
    answering.instrument(tracing::error_span!("job", job_id = parked.job_id)).await;
}

/// The intake has no parked message, so any note is of one that was purged or never arrived.
async fn forget_lost_messages(core: &Core) {
    let ledger = &core.context.ledger;
    let before = ledger.now() - ON_ITS_WAY;
    if ledger.read(|tables| tables.has_parked_before(before)).await {
        ledger.write(Durability::Cached, |tables| tables.forget_parked_before(before)).await;
    }
}
