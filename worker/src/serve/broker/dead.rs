//! The dead-letter queue: rejected messages, with the reason in their headers.

use lapin::options::BasicGetOptions;
use longshore_messages::{ErrorInfo, Timestamp};

use super::{
    BrokerError, Client, Message,
    address::with_timeout,
    outgoing::Outgoing,
    topology::{Argument, text},
};

const JOB_ID: &str = "x-longshore-job-id";
const CODE: &str = "x-longshore-code";
const REASON: &str = "x-longshore-reason";
const REJECTED_AT: &str = "x-longshore-rejected-at";

pub(super) fn headers(job_id: &str, error: &ErrorInfo) -> Vec<Argument> {
    vec![
        text(JOB_ID, job_id),
        text(CODE, error.code.as_str()),
        text(REASON, &error.message),
        text(REJECTED_AT, &Timestamp::now().to_string()),
    ]
}

/// A dead letter goes back to its queue when the client closes, unless it is replayed or acknowledged.
pub struct DeadLetter {
    pub message: Message,
    pub job_id: Option<String>,
    pub code: Option<String>,
    pub reason: Option<String>,
    pub rejected_at: Option<String>,
}

impl Client {
    pub async fn next_dead_letter(&self) -> Result<Option<DeadLetter>, BrokerError> {
        let getting =
            self.channel.basic_get(self.pool.dead_queue().into(), BasicGetOptions::default());
        let Some(got) = with_timeout(async { Ok(getting.await?) }).await? else { return Ok(None) };
        let message = Message(got.delivery);
        let header = |name| {
            Some(
                String::from_utf8_lossy(message.header(name)?.as_long_string()?.as_bytes())
                    .into_owned(),
            )
        };
        Ok(Some(DeadLetter {
            job_id: header(JOB_ID),
            // The broker's own dead letters, such as a job whose `expiration` passed in the queue.
            code: header(CODE).or_else(|| header("x-first-death-reason")),
            reason: header(REASON),
            rejected_at: header(REJECTED_AT),
            message,
        }))
    }

    /// Moves it back to the job queue.
    pub async fn replay(&self, letter: &DeadLetter) -> Result<(), BrokerError> {
        let (body, properties) =
            (letter.message.body(), letter.message.properties_for_copy(Vec::new()));
        with_timeout(
            Outgoing::to_queue(&self.pool.jobs_queue(), body, properties).send(&self.channel),
        )
        .await?;
        letter.message.ack().await;
        Ok(())
    }
}
