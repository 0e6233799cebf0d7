//! Takes calls. They need no slot, and any number run at once, within a bound on their memory.

use std::sync::Arc;

use longshore_messages::{Answer, Call, CallError, CallErrorCode, CallKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Core, Delivery, Settlement};
use crate::{call, telemetry::metrics};

const SMALL_BYTES: usize = 16 << 10;
/// A call counts as no less than this, and one whose answer may be long as no less than that.
const LEAST_BYTES: usize = 1 << 10;
const LISTING_BYTES: usize = 1 << 20;

/// Each has room of its own, so that bulk data holds up no command.
#[derive(Clone, Copy)]
enum Class {
    Small,
    Large,
    Upload,
    LargeOutput,
}

pub(super) struct Room([Arc<Semaphore>; 4]);

impl Default for Room {
    fn default() -> Self {
        Self([(); 4].map(|()| Arc::new(Semaphore::new(Call::MAX_BYTES))))
    }
}

impl Room {
    fn take(&self, class: Class, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let bytes = bytes.clamp(LEAST_BYTES, Call::MAX_BYTES) as u32;
        Arc::clone(&self.0[class as usize]).try_acquire_many_owned(bytes).ok()
    }

    /// A call that finds no room for a large answer gets a usual one.
    fn admit(&self, mut call: Call, bytes: usize) -> Result<(Call, impl Send + use<>), CallError> {
        let for_call = match call.call {
            CallKind::Hello | CallKind::Command if bytes <= SMALL_BYTES => {
                self.take(Class::Small, bytes)
            }
            CallKind::Hello | CallKind::Command => self.take(Class::Large, bytes),
            CallKind::Upload => self.take(Class::Upload, bytes),
            _ => self.take(Class::Large, bytes.max(LISTING_BYTES)),
        };
        let busy =
            || CallError::new(CallErrorCode::Unavailable, "the worker has too many calls in hand");
        let wanted = Some(call.output_bytes.min(Call::MAX_OUTPUT_BYTES))
            .filter(|bytes| *bytes > Call::MAX_DATA_BYTES);
        let for_output = wanted.and_then(|bytes| self.take(Class::LargeOutput, bytes));
        if for_output.is_none() {
            call.output_bytes = 0;
        }
        Ok((call, (for_call.ok_or_else(busy)?, for_output)))
    }
}

/// A call is settled at once, since a caller who gets no answer asks again. Only a step of an upload
/// is settled after its answer, so that the next one comes at this worker's pace.
pub(super) async fn take(core: &Arc<Core>, delivery: Box<dyn Delivery>) {
    let (sender, is_fresh) = (delivery.sender(), !delivery.is_redelivered());
    if sender.reply_to.is_none() {
        tracing::warn!("dropped a call that has no reply_to");
        return delivery.settle(Settlement::Done).await;
    }
    let admitted = Call::parse(delivery.body())
        .map_err(|invalid| CallError::new(CallErrorCode::InvalidCall, invalid))
        .and_then(|call| core.call_room.admit(call, delivery.body().len()));
    let is_upload = admitted.as_ref().is_ok_and(|(call, _)| call.call == CallKind::Upload);
    let (own, mut unsettled) = (Arc::clone(core), Some(delivery));
    let held = unsettled.take_if(|_| is_upload);
    core.supervisor.spawn("call", async move {
        let bytes_in = admitted.as_ref().map_or(0, |(call, _)| call.data.len());
        let ((answer, _turn), _room): ((Answer, _), _) = match admitted {
            Ok((call, room)) => (call::answer(&own.context, call, is_fresh).await, Some(room)),
            Err(error) => ((error.into(), None), None),
        };
        metrics::answered(bytes_in, &answer);
        let body = answer.to_bytes();
        drop(answer);
        own.context.reporter.outlet.answer(&sender, &body).await;
        if let Some(delivery) = held {
            delivery.settle(Settlement::Done).await;
        }
    });
    if let Some(delivery) = unsettled {
        delivery.settle(Settlement::Done).await;
    }
}
