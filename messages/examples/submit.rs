//! Submits a job and waits for its verdict: `submit PATH CONTAINER DEST`.

use std::{
    env,
    error::Error,
    time::{Duration, SystemTime},
};

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Confirmation, Connection,
    options::{BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions},
};
use longshore_messages::{Event, Job, Pool, Source};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [path, container, dest] = arguments.as_slice() else {
        return Err("usage: submit PATH CONTAINER DEST".into());
    };
    let url = env::var("LONGSHORE_AMQP_URL").unwrap_or("amqp://127.0.0.1:5672".into());
    let pool: Pool = env::var("LONGSHORE_POOL").unwrap_or("default".into()).parse()?;

    let job =
        Job::new(uuid::Uuid::new_v4().to_string(), container).source(Source::copy(path, dest));
    let body = job.to_json()?;

    let connection = Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let private = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let inbox = channel.queue_declare("".into(), private, Default::default()).await?.name().clone();
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies =
        channel.basic_consume(inbox.clone(), "".into(), no_ack, Default::default()).await?;

    let properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_timestamp(SystemTime::UNIX_EPOCH.elapsed()?.as_secs())
        .with_reply_to(inbox);
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let confirm =
        channel.basic_publish("".into(), pool.jobs_queue().into(), mandatory, &body, properties);
    // The broker also acks a message that it returns because the queue is missing.
    if !matches!(confirm.await?.await?, Confirmation::Ack(None)) {
        return Err(format!("pool {pool} did not take the job").into());
    }

    // Without an answer the job may still run. Sending it again, with the same id, is safe.
    let reply = tokio::time::timeout(Duration::from_secs(1800), replies.next()).await?;
    let event = Event::parse(&reply.ok_or("the connection ended before the verdict")??.data)?;
    println!("{} {}", job.id, event.kind());
    event.data.error.map_or(Ok(()), |error| Err(error.to_string().into()))
}
