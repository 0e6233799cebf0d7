//! The producer's side of an upload, as docs/calls.md lays it down.

use std::{
    pin::pin,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use futures_util::{Stream, StreamExt, TryStreamExt};
use longshore_messages::{Answer, Call, CallError, CallKind, Piece, Source, UploadStep};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use super::{Caller, Line, compress};
use crate::source::upload::Part;

/// So many batches are under way at a time. The broker holds no more than one call of each.
const WINDOW: usize = 4;
const HEARTBEAT: Duration = Duration::from_secs(1);
const LEAST_SLACK: Duration = Duration::from_secs(5);

pub struct Uploader<L> {
    pub caller: Caller<L>,
    window: Semaphore,
    /// How long the last pieces took. On a slow line, sending again too soon would choke it.
    round_trip: Mutex<Duration>,
}

impl<L: Line> Uploader<L> {
    pub fn new(caller: Caller<L>) -> Self {
        Self { caller, window: Semaphore::new(WINDOW), round_trip: Mutex::default() }
    }

    /// Whether any worker answers soon.
    pub async fn is_heard(&self, job_id: &str) -> bool {
        let mut call = Call::new(CallKind::Status);
        call.job_id = Some(job_id.to_owned());
        timeout(LEAST_SLACK, self.caller.ask(&call)).await.is_ok_and(|answer| answer.is_ok())
    }

    /// Returns once the pool wants no more of the source. `parts` is not polled unless it wants any.
    pub async fn send(
        &self,
        job_id: &str,
        source: &Source,
        parts: impl Stream<Item = Part>,
    ) -> Result<(), CallError> {
        let upload = source.upload.clone().unwrap_or_default();
        let call = |fill_in: &dyn Fn(&mut UploadStep)| {
            let (mut call, mut step) = (Call::new(CallKind::Upload), UploadStep::default());
            (step.id, step.place) = (upload.id.clone(), upload.place.clone());
            step.path = source.origin.local_path().unwrap_or_default().to_owned();
            fill_in(&mut step);
            (call.job_id, call.upload) = (Some(job_id.to_owned()), Some(step));
            call
        };
        let greeting = call(&|_| {});
        if !self.ask(&greeting).await?.wanted {
            return Ok(());
        }
        let showing_life = async {
            loop {
                sleep(HEARTBEAT).await;
                if !self.ask(&greeting).await?.wanted {
                    return Ok(());
                }
            }
        };
        let sending = async {
            // The last step has to follow all pieces, so it is only made here.
            let steps = parts.map(|part| {
                let (greeting, call) = (&greeting, &call);
                async move {
                    Ok::<_, CallError>(match part {
                        Part::Pieces(pieces) => {
                            self.offer(greeting, pieces).await.map(|()| None)?
                        }
                        Part::Totals { files, bytes } => {
                            Some(call(&|step| (step.files, step.bytes) = (files, bytes)))
                        }
                        Part::End(Ok(tree)) => Some(call(&|step| step.tree = Some(tree.clone()))),
                        Part::End(Err(error)) => {
                            Some(call(&|step| step.error = Some(error.clone())))
                        }
                    })
                }
            });
            let mut steps = pin!(steps.buffered(WINDOW));
            while let Some(step) = steps.try_next().await? {
                if let Some(step) = step
                    && !self.ask(&step).await?.wanted
                {
                    break;
                }
            }
            Ok(())
        };
        tokio::select! {
            biased;
            ended = sending => ended,
            ended = showing_life => ended,
        }
    }

    async fn offer(&self, greeting: &Call, pieces: Vec<(Piece, Vec<u8>)>) -> Result<(), CallError> {
        let (_turn, mut call) = (self.window.acquire().await, greeting.clone());
        call.upload.get_or_insert_default().offer = pieces.iter().map(|it| it.0.clone()).collect();
        let lacking = self.ask(&call).await?.lacking;
        let mut lacking = lacking.iter().filter_map(|index| pieces.get(*index)).peekable();
        while lacking.peek().is_some() {
            let (mut call, mut bytes) = (greeting.clone(), Vec::new());
            while let Some((piece, content)) =
                lacking.next_if(|it| bytes.len() + it.1.len() <= UploadStep::MAX_BYTES)
            {
                call.upload.get_or_insert_default().pieces.push(piece.clone());
                bytes.extend_from_slice(content);
            }
            (call.data, call.zstd) = (compress(&bytes)?, true);
            let began = Instant::now();
            self.ask(&call).await?;
            *self.round_trip.lock().unwrap_or_else(PoisonError::into_inner) = began.elapsed();
        }
        Ok(())
    }

    async fn ask(&self, call: &Call) -> Result<Answer, CallError> {
        let round_trip = *self.round_trip.lock().unwrap_or_else(PoisonError::into_inner);
        self.caller.ask_slowly(call, LEAST_SLACK.max(round_trip * 3 / 2)).await
    }
}
