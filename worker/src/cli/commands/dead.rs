//! `longshore dead list|replay|purge`

use std::sync::LazyLock;

use longshore_messages::job_schema;
use serde_json::{Value, json};

use crate::{
    cli::{
        args::BrokerArgs,
        exit::{CommandResult, Exit},
        output, summary,
    },
    printable,
    serve::broker::DeadLetter,
    source::url::RemoteUrl,
};

pub const EXAMPLES: &str = "\
Examples:
  longshore dead list
  longshore dead replay scan-42     after upgrading workers that did not know a field
  longshore dead purge";

const MASK: &str = "***";
/// A field whose name has one of these in it is hidden, wherever it stands.
const SECRET_NAMES: [&str; 9] =
    ["env", "text", "base64", "content", "password", "bearer", "token", "credential", "auth"];
const SHOWN_CHARACTERS: usize = 4000;
static SCHEMA: LazyLock<Value> = LazyLock::new(|| job_schema().parse().unwrap_or_default());

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// Only the messages with these ids [default: all]
    #[arg(value_name = "JOB_ID")]
    job_ids: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show them, and leave them in the queue
    List,
    /// Move them back to the job queue, unchanged
    Replay,
    /// Delete them
    Purge,
}

pub async fn run(args: Args) -> CommandResult {
    let client = args.broker.connect("dead").await?;
    let (mut listed, mut count, mut unseen) = (Vec::new(), 0, args.job_ids.clone());
    // Take only as many as there are now, since a replayed message may be rejected again meanwhile.
    for _ in 0..client.depth(&args.broker.pool.dead_queue()).await?.messages {
        let Some(letter) = client.next_dead_letter().await? else { break };
        if !args.job_ids.is_empty()
            && !letter.job_id.as_ref().is_some_and(|id| args.job_ids.contains(id))
        {
            continue;
        }
        count += 1;
        unseen.retain(|id| letter.job_id.as_ref() != Some(id));
        match args.action {
            Action::List => listed.push(describe(&letter)),
            Action::Replay => client.replay(&letter).await?,
            Action::Purge => letter.message.ack().await,
        }
    }
    client.close().await;

    let messages = summary::count(count, "dead letter");
    match args.action {
        Action::List => {
            let lines: Vec<_> = listed.iter().map(as_text).chain([messages]).collect();
            output::either(args.json, &listed.into(), lines.join("\n"))?;
        }
        Action::Replay => output::either(
            args.json,
            &json!({"replayed": count}),
            format_args!("replayed {messages}"),
        )?,
        Action::Purge => {
            output::either(args.json, &json!({"purged": count}), format_args!("purged {messages}"))?
        }
    }
    for id in &unseen {
        output::note(format_args!(
            "error: no dead letter has the id `{}`; see `longshore dead list`",
            printable::text(id)
        ));
    }
    Ok(if unseen.is_empty() { Exit::Done } else { Exit::Failed })
}

fn describe(letter: &DeadLetter) -> Value {
    let body = letter.message.body();
    json!({
        "job_id": letter.job_id,
        "code": letter.code,
        "reason": letter.reason,
        "rejected_at": letter.rejected_at,
        "size": body.len(),
        "body": masked(body),
    })
}

fn as_text(letter: &Value) -> String {
    let field = |name: &str| printable::text(letter[name].as_str().unwrap_or("-"));
    format!(
        "{} {} {}: {}\n  {}",
        field("rejected_at"),
        field("job_id"),
        field("code"),
        field("reason"),
        field("body")
    )
}

/// The start of the body, without the values of `env`, inline content, and the logins and
/// queries of URLs. These messages are the misspelt and the broken ones, so the value of a field
/// that a job does not have is hidden too.
fn masked(body: &[u8]) -> String {
    let text = match serde_json::from_slice(body) {
        // A job that was encoded twice.
        Ok(Value::String(text)) => cut_at_secrets(&text),
        Ok(mut json) => {
            mask(&mut json, &SCHEMA);
            json.to_string()
        }
        Err(_) => {
            // Dropping the zero bytes makes UTF-16 legible too.
            let start: Vec<_> =
                body.iter().copied().filter(|&byte| byte != 0).take(SHOWN_CHARACTERS + 1).collect();
            cut_at_secrets(&String::from_utf8_lossy(&start))
        }
    };
    let shown: String = text.chars().take(SHOWN_CHARACTERS).collect();
    if shown.len() < text.len() { shown + "…" } else { shown }
}

fn cut_at_secrets(text: &str) -> String {
    let lowercase = text.to_ascii_lowercase();
    let first =
        ["env", "create", "setup", "url", "file", "archive", "text", "base64", "password", "://"]
            .iter()
            .filter_map(|word| Some(lowercase.find(word)? + word.len()))
            .min();
    first
        .and_then(|end| text.get(..end))
        .map_or_else(|| text.to_owned(), |start| format!("{start} {MASK}"))
}

fn address_without_secrets(text: &str) -> String {
    if text.starts_with('/') || !text.contains(['@', '?']) {
        return text.to_owned();
    }
    RemoteUrl::parse(text).map_or(MASK.to_owned(), |url| url.to_string())
}

/// `schema` is the part of the job's schema that describes `value`. With none, only names are shown.
fn mask(value: &mut Value, schema: &Value) {
    let choice = [&schema["allOf"][0], &schema["anyOf"][0]].into_iter().find(|it| it.is_object());
    let target = schema["$ref"].as_str().and_then(|name| SCHEMA.pointer(name.strip_prefix('#')?));
    if let Some(inner) = choice.or(target) {
        return mask(value, inner);
    }
    match value {
        Value::Object(fields) => {
            let others = if schema.is_boolean() { schema } else { &schema["additionalProperties"] };
            for (name, inner) in fields {
                let lowercase = name.to_ascii_lowercase();
                let is_secret = SECRET_NAMES.iter().any(|word| lowercase.contains(word));
                mask(
                    inner,
                    if is_secret {
                        &Value::Null
                    } else {
                        schema["properties"].get(name).unwrap_or(others)
                    },
                );
                if let ("url" | "path", Value::String(text)) = (&*lowercase, inner) {
                    *text = address_without_secrets(text);
                }
            }
        }
        Value::Array(items) => {
            items.iter_mut().for_each(|item| mask(item, schema.get("items").unwrap_or(schema)))
        }
        _ if schema.is_null() || *schema == false || schema["properties"].is_object() => {
            *value = MASK.into()
        }
        Value::String(text) if text.contains('{') => *text = cut_at_secrets(text),
        Value::String(text) => *text = printable::without_url_secrets(text),
        _ => {}
    }
}
