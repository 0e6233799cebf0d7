//! The caller's side of a call, as docs/calls.md lays it down. The commands use it, and so does the
//! simulation.

use std::{sync::Mutex, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream::FuturesUnordered};
use longshore_messages::{
    Answer, Call, CallError, CallErrorCode as Code, CallKind, CommandInput, Start, TerminalSize,
};
use tokio::time::{Instant, sleep, sleep_until};

const WAIT_MS: u64 = 2000;
/// How late an answer may be before its call is sent again.
const SLACK: Duration = Duration::from_millis(1500);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A sandbox may kill each of its guests in turn.
const MAX_GUESTS: u32 = 5;
/// How long the pool may be silent or unavailable. A command that is known to run is worth more.
const PATIENCE: Duration = Duration::from_secs(20);
const PATIENCE_FOR_A_COMMAND: Duration = Duration::from_secs(300);

/// A way to the pool.
#[async_trait]
pub trait Line: Send + Sync {
    /// Sends a call once. This never returns if the call or its answer is lost.
    async fn send(&self, call: &Call) -> Answer;
}

pub struct Caller<L>(pub L);

/// A command that has been started. Its input and its output may be served side by side.
pub struct RemoteCommand<'a, L> {
    caller: &'a Caller<L>,
    call: Call,
    /// How much input has been taken, and how much output has arrived.
    offsets: Mutex<(u64, u64)>,
}

impl<L: Line> Caller<L> {
    pub async fn ask(&self, call: &Call) -> Result<Answer, CallError> {
        self.insist(call, SLACK, PATIENCE).await
    }

    /// For a call that may take long to travel. It is sent again after `slack`.
    pub(super) async fn ask_slowly(
        &self,
        call: &Call,
        slack: Duration,
    ) -> Result<Answer, CallError> {
        self.insist(call, slack, PATIENCE_FOR_A_COMMAND).await
    }

    /// `whom` names the sandbox and the user, and may know the guest.
    pub async fn start(
        &self,
        whom: &Call,
        command_id: String,
        start: Start,
    ) -> Result<RemoteCommand<'_, L>, CallError> {
        let mut call = whom.clone();
        (call.call, call.command_id, call.start) =
            (CallKind::Command, Some(command_id), Some(start));
        for tries in 1.. {
            if tries > 1 || call.guest.is_none() {
                call.guest = self.ask(whom).await?.guest;
            }
            match self.ask(&call).await {
                Err(error) if error.code == Code::GuestChanged && tries < MAX_GUESTS => {}
                started => {
                    started?;
                    break;
                }
            }
        }
        (call.start, call.wait_ms) = (None, WAIT_MS);
        Ok(RemoteCommand { caller: self, call, offsets: Mutex::default() })
    }

    /// The answer to any copy counts.
    async fn insist(
        &self,
        call: &Call,
        slack: Duration,
        silence: Duration,
    ) -> Result<Answer, CallError> {
        let (mut began, mut copies, mut sends) = (Instant::now(), FuturesUnordered::new(), 0);
        let mut first_refusal = None;
        loop {
            copies.push(self.0.send(call));
            sends += 1;
            let answer = tokio::select! {
                biased;
                answer = copies.next() => answer,
                () = sleep_until(Instant::now() + Duration::from_millis(call.wait_ms) + slack) => None,
            };
            match answer.as_ref().map(|answer| answer.error.clone()) {
                Some(None) => return Ok(answer.unwrap_or_default()),
                Some(Some(error))
                    if error.code == Code::Unavailable
                        && first_refusal.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    sleep(RETRY_PAUSE).await;
                }
                // The time limit of the snapshot's job bounds this.
                Some(Some(error)) if error.code == Code::Snapshotting => {
                    (began, first_refusal) = (Instant::now(), None);
                    sleep(RETRY_PAUSE).await;
                }
                // Another copy may have reached the earlier guest.
                Some(Some(error)) if error.code == Code::GuestChanged && sends > 1 => {
                    return Err(CallError { code: Code::CommandLost, ..error });
                }
                Some(Some(error)) => return Err(error),
                None if began.elapsed() > silence => {
                    let message = "no worker answers calls; check that the pool has one that is up to date, and may read its calls queue";
                    return Err(CallError::new(Code::Unavailable, message));
                }
                None => {}
            }
        }
    }
}

impl<L: Line> RemoteCommand<'_, L> {
    /// The next output. With an `end`, that is the last.
    pub async fn read(&self) -> Result<Answer, CallError> {
        let answer = self.ask(|call| call.output_offset = Some(self.offsets().1)).await?;
        self.offsets().1 += answer.data.len() as u64;
        Ok(answer)
    }

    /// The same in bulk. `window` grows for as long as the way to the pool keeps up.
    pub async fn read_much(&self, window: &mut usize) -> Result<Answer, CallError> {
        let began = Instant::now();
        let asking = self.ask(|call| {
            (call.output_offset, call.output_bytes, call.zstd) =
                (Some(self.offsets().1), *window, true)
        });
        let mut answer = asking.await?;
        if !answer.data.is_empty() {
            answer.data =
                zstd::bulk::decompress(&answer.data, Call::MAX_OUTPUT_BYTES).map_err(|error| {
                    CallError::new(Code::CommandLost, format!("an answer is damaged: {error}"))
                })?;
        }
        self.offsets().1 += answer.data.len() as u64;
        let next = if began.elapsed() < SLACK / 4 { *window * 2 } else { *window / 2 };
        *window = next.clamp(Call::MAX_DATA_BYTES, Call::MAX_OUTPUT_BYTES);
        Ok(answer)
    }

    /// Takes up to [`Call::MAX_DATA_BYTES`]. Says whether the command takes more.
    pub async fn write(&self, bytes: &[u8], last: bool) -> Result<bool, CallError> {
        let offset = self.offsets().0;
        loop {
            let answer = self
                .ask(|call| {
                    (call.input, call.data) = (Some(CommandInput { offset, last }), bytes.to_vec())
                })
                .await?;
            if answer.input_closed || answer.input_offset >= offset + bytes.len() as u64 {
                self.offsets().0 = answer.input_offset;
                return Ok(!answer.input_closed);
            }
        }
    }

    pub async fn signal(&self, signal: u8) -> Result<(), CallError> {
        self.ask(|call| call.signal = Some(signal)).await.map(drop)
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<(), CallError> {
        self.ask(|call| call.resize = Some(size)).await.map(drop)
    }

    async fn ask(&self, fill_in: impl FnOnce(&mut Call)) -> Result<Answer, CallError> {
        let mut call = self.call.clone();
        fill_in(&mut call);
        self.caller.ask_slowly(&call, SLACK).await
    }

    fn offsets(&self) -> std::sync::MutexGuard<'_, (u64, u64)> {
        self.offsets.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
