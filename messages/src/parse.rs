//! From a message's bytes to a valid job, or to an error that says where and why.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{InvalidJob, Job, Method, Origin, Source, text, validate};

pub(crate) fn one(body: &[u8]) -> Result<Job, InvalidJob> {
    // UTF-16 may take twice the room; anything larger is not worth decoding.
    validate::size(body.len(), 2 * Job::MAX_BYTES + 2)?;
    job(&text::decode(body)?, 0)
}

pub(crate) fn all(body: &[u8]) -> Result<Vec<Job>, InvalidJob> {
    let text = text::decode(body)?;
    let (mut jobs, mut rest, mut lines_before) = (Vec::new(), &*text, 0);
    while jobs.is_empty() || !rest.trim().is_empty() {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let length = match values.next() {
            Some(Ok(_)) => values.byte_offset(),
            _ => rest.len(),
        };
        let (next, after) = rest.split_at_checked(length).unwrap_or((rest, ""));
        let blank_lines = next.lines().take_while(|line| line.trim().is_empty()).count();
        let position = format!("in the job at line {}", lines_before + blank_lines + 1);
        jobs.push(job(next, lines_before).map_err(|invalid| invalid.at(position))?);
        lines_before += next.matches('\n').count();
        rest = after;
    }
    Ok(jobs)
}

fn job(text: &str, lines_before: usize) -> Result<Job, InvalidJob> {
    validate::size(text.len(), Job::MAX_BYTES)?;
    if text.trim().is_empty() {
        return Err(InvalidJob::new("", "there is no job: the text is empty"));
    }
    let value: Value = serde_json::from_str(text).map_err(|error| {
        let hint = "expected a value; JSON has no comments, code fences, single quotes or NaN";
        let problem =
            format!("not valid JSON: {}", without_position(&error).replace("expected value", hint));
        InvalidJob::new("", problem).at(position(&error, lines_before))
    })?;
    typed(text, &value, lines_before).map_err(|invalid| invalid.identified_by(&value))
}

/// Reads the text again rather than `value`, which has lost positions and repeated fields.
fn typed(text: &str, value: &Value, lines_before: usize) -> Result<Job, InvalidJob> {
    // First, since a later version's fields would otherwise be reported as misspellings.
    validate::version(value.get("version").and_then(Value::as_u64))?;
    refuse_lists_for_objects(value)?;
    // This is checked before the patterns are copied into a job.
    let sources = value["sources"].as_array().into_iter().flatten();
    let lists = sources.flat_map(|source| [&source["exclude"], &source["global_ignore"]]);
    validate::patterns(lists.filter_map(Value::as_array).map(Vec::len).sum())?;
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let mut job: Job = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let field = error.path().to_string();
        let field = field.trim_start_matches('.');
        let problem = explain(field, &without_position(error.inner()));
        InvalidJob::new(field, problem).at(position(error.inner(), lines_before))
    })?;
    for source in &mut job.sources {
        source.dest = tidy_dest(source);
        match &mut source.origin {
            Origin::Path(path) => *path = tidy(path),
            Origin::Git(git) => {
                git.tidy();
                git.url = tidy(&git.url);
            }
            Origin::Archive(archive) => {
                archive.tidy();
                archive.path = archive.path.as_deref().map(tidy);
            }
            Origin::File(file) => {
                file.tidy();
                file.path = file.path.as_deref().map(tidy);
            }
        }
    }
    validate::job(&job)?;
    Ok(job)
}

/// serde would fill a struct from a list, by position.
fn refuse_lists_for_objects(value: &Value) -> Result<(), InvalidJob> {
    if value.is_array() {
        let problem = "expected a job object, not a list; for a batch, write one job per line";
        return Err(InvalidJob::new("", problem));
    }
    let sources = value["sources"].as_array().into_iter().flatten();
    let in_sources = sources.enumerate().find_map(|(index, source)| {
        let origin =
            ["git", "archive", "file", "upload"].into_iter().find(|name| source[name].is_array());
        let inner = origin.map(|name| format!("sources[{index}].{name}"));
        inner.or_else(|| source.is_array().then(|| format!("sources[{index}]")))
    });
    let mut commands = value["setup"].as_array().into_iter().flatten();
    if let Some(index) = commands.position(Value::is_array) {
        let problem = r#"expected an object, not a list; write {"command": [...]}"#;
        return Err(InvalidJob::new(format!("setup[{index}]"), problem));
    }
    let field = match in_sources {
        Some(field) => field,
        None if value["create"].is_array() => "create".to_owned(),
        None if value["snapshot"].is_array() => "snapshot".to_owned(),
        None => return Ok(()),
    };
    Err(InvalidJob::new(field, "expected an object, not a list"))
}

/// Rewords serde's message for people, and suggests the name that was probably meant.
fn explain(field: &str, message: &str) -> String {
    let mut names = field.split('.');
    let has_env = names.next().is_some_and(|top| top == "create" || top.starts_with("setup["));
    if has_env && names.next() == Some("env") {
        // serde would quote the value, which may be a secret.
        return r#"expected an object of strings, such as {"NAME": "value"}"#.to_owned();
    }
    // serde would quote a misplaced string, which may be a whole job that was encoded twice.
    if let Some((_, expected)) = message
        .strip_prefix("invalid type: string ")
        .and_then(|rest| rest.rsplit_once(", expected "))
    {
        let problem = explain(field, &format!("invalid type: string, expected {expected}"));
        let hint = r#"; for a shell's command line, write ["sh", "-c", "..."]"#;
        let wants_hint = field.ends_with(".command") || field.ends_with(".entrypoint");
        return problem + if wants_hint { hint } else { "" };
    }
    let unknown = [("unknown field `", "field"), ("unknown variant `", "value")]
        .into_iter()
        .find_map(|(prefix, what)| {
            Some((what, message.strip_prefix(prefix)?.rsplit_once("`, expected ")?))
        });
    let Some((what, (found, expected))) = unknown else {
        return match message {
            "expected value" => "expected one of its values, as a string".to_owned(),
            _ => message
                .replace("expected a sequence", "expected a list")
                .replace("expected a map", "expected an object")
                .replace("expected a JSON number", "expected a whole number")
                .replace("expected u32", "expected a whole number"),
        };
    };
    let found = text::excerpt(found, 60);
    let likeness = |name: &str| strsim::jaro_winkler(&found.trim().to_lowercase(), name);
    let names = expected.split('`').skip(1).step_by(2);
    match names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(name) if likeness(name) > 0.8 => {
            format!("unknown {what} `{found}`; did you mean `{name}`?")
        }
        _ => format!("unknown {what} `{found}`; expected {expected}"),
    }
}

fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let suffix = format!(" at line {} column {}", error.line(), error.column());
    message.strip_suffix(&suffix).unwrap_or(&message).to_owned()
}

fn position(error: &serde_json::Error, lines_before: usize) -> String {
    format!("line {}, column {}", lines_before + error.line(), error.column())
}

/// The slash at the end stays if the source may be a file, which then goes inside.
fn tidy_dest(source: &Source) -> String {
    let is_directory = matches!(source.origin, Origin::Git(_) | Origin::Archive(_))
        || source.method == Method::Overlay;
    let ends_in_slash = source.dest.ends_with('/') || source.dest.ends_with("/.");
    let dest = tidy(&source.dest);
    if ends_in_slash && !is_directory && !dest.ends_with('/') { dest + "/" } else { dest }
}

/// Drops doubled and trailing slashes and `.` from an absolute path. `..` stays: only the file
/// system knows where it leads.
fn tidy(path: &str) -> String {
    if !path.starts_with('/') {
        return path.to_owned();
    }
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    format!("/{}", names.join("/"))
}
