//! Takes calls. They need no slot, and any number run at once, within a bound on their memory.

use std::sync::Arc;

use longshore_messages::{Answer, Call, CallError, CallErrorCode, CallKind};
use tokio::sync::Semaphore;

use super::{Core, Delivery};
use crate::{call, telemetry::metrics};

/// Large calls and small ones each have this many bytes, so that bulk data holds up no command.
const ROOM_BYTES: usize = Call::MAX_BYTES;
const SMALL_BYTES: usize = 16 << 10;
/// A call counts as no less than this, and one whose answer may be long as no less than that.
const LEAST_BYTES: usize = 1 << 10;
const LISTING_BYTES: usize = 1 << 20;

pub(super) struct Room([Arc<Semaphore>; 2]);

impl Default for Room {
    fn default() -> Self {
        Self([(); 2].map(|()| Arc::new(Semaphore::new(ROOM_BYTES))))
    }
}

pub(super) fn take(core: &Arc<Core>, delivery: &dyn Delivery) {
    let (sender, is_fresh, parsed) =
        (delivery.sender(), !delivery.is_redelivered(), Call::parse(delivery.body()));
    if sender.reply_to.is_none() {
        return tracing::warn!("dropped a call that has no reply_to");
    }
    let kind = parsed.as_ref().ok().map(|call| call.call);
    let is_listing = !matches!(kind, None | Some(CallKind::Hello | CallKind::Command));
    let bytes = delivery
        .body()
        .len()
        .clamp(if is_listing { LISTING_BYTES } else { LEAST_BYTES }, ROOM_BYTES);
    let room = Arc::clone(&core.call_room.0[usize::from(bytes > SMALL_BYTES)])
        .try_acquire_many_owned(bytes as u32);
    let call = parsed
        .map_err(|invalid| CallError::new(CallErrorCode::InvalidCall, invalid))
        .and_then(|call| {
            room.is_ok().then_some(call).ok_or(CallError::new(
                CallErrorCode::Unavailable,
                "the worker has too many calls in hand",
            ))
        });
    let own = Arc::clone(core);
    core.supervisor.spawn("call", async move {
        let bytes_in = call.as_ref().map_or(0, |call| call.data.len());
        let (answer, _turn): (Answer, _) = match call {
            Ok(call) => call::answer(&own.context, call, is_fresh).await,
            Err(error) => (error.into(), None),
        };
        metrics::answered(bytes_in, &answer);
        let body = answer.to_bytes();
        drop(answer);
        own.context.reporter.outlet.answer(&sender, &body).await;
        drop(room);
    });
}
