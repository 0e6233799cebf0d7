//! What has been released keeps working, and the documents for other languages stay current.

use longshore_messages::*;
use serde_json::Value;

/// Never edit the samples of a released version: add those of the next beside them.
const JOBS_V1: &str = include_str!("../samples/v1/jobs.jsonl");
const EVENTS_V1: &str = include_str!("../samples/v1/events.jsonl");
const SANDBOX_JOBS: &str = include_str!("../samples/sandboxes/jobs.jsonl");
const SANDBOX_EVENTS: &str = include_str!("../samples/sandboxes/events.jsonl");
const STOP_EVENTS: &str = include_str!("../samples/stops/events.jsonl");

/// Byte for byte, because ledgers know a job by a hash of this form.
#[test]
fn jobs_keep_their_serialised_form() {
    for line in JOBS_V1.lines().chain(SANDBOX_JOBS.lines()) {
        assert_eq!(
            String::from_utf8(Job::parse(line.as_bytes()).unwrap().to_json().unwrap()).unwrap(),
            line
        );
    }
}

#[test]
fn events_of_every_kind_are_read_whole() {
    let mut kinds = Vec::new();
    for line in [EVENTS_V1, SANDBOX_EVENTS, STOP_EVENTS].into_iter().flat_map(str::lines) {
        let event = Event::parse(line.as_bytes()).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&event.to_json()).unwrap(),
            serde_json::from_str::<Value>(line).unwrap()
        );
        kinds.extend(Some(event.kind()).filter(|kind| !kinds.contains(kind)));
    }
    assert_eq!(kinds, EventKind::KNOWN);
}

#[test]
fn a_reader_takes_fields_and_codes_from_the_future() {
    let failed = EVENTS_V1.lines().find(|line| line.contains("import.failed")).unwrap();
    let later = failed.replace(r#""code":""#, r#""novel":1,"code":"new_"#);
    assert!(matches!(
        Event::parse(later.as_bytes()).unwrap().data.error.unwrap().code,
        ErrorCode::Other(_)
    ));
}

#[test]
fn the_largest_report_still_fits_an_event() {
    let long = "\u{1}\"é".repeat(1000);
    let mut source = SourceReport::new(&long, &long, Route::Archive);
    (source.files, source.skipped_paths) =
        (u64::MAX, vec![SkippedPath::new(&long, SkipReason::Symlink); 20]);
    let mut data = EventData::default();
    data.sources = Some(vec![source; 256]);
    data.warnings =
        Some(vec![Warning::new(WarningCode::UnreadableSkipped, "m".repeat(200), &long); 256 * 5]);
    data.metadata = Some(Metadata::from_iter([("big".to_owned(), "x".repeat(16_000).into())]));
    let (mut report, mut endpoints) = (SetupReport::default(), Endpoints::default());
    (report.stdout, report.stderr) = (long.clone(), long.clone());
    data.setup = Some(vec![report; 32]);
    let published = |port| (format!("{port}/tcp"), vec![PublishedPort::new("0.0.0.0", port)]);
    endpoints.ports = (1..10_000).map(published).collect();
    data.endpoints = Some(endpoints);
    let body = Event::new(&EventKind::Succeeded, data).to_json();
    assert!(body.len() < Event::MAX_BYTES, "{}", body.len());
    assert_eq!(Event::parse(&body).unwrap().data.sources.unwrap()[255].files, u64::MAX);
}

#[test]
fn the_committed_schemas_are_current() {
    let update = "run: longshore schema NAME > messages/schemas/NAME.schema.json";
    assert_eq!(include_str!("../schemas/job.schema.json").trim_end(), job_schema(), "{update}");
    assert_eq!(include_str!("../schemas/event.schema.json").trim_end(), event_schema(), "{update}");
    assert_eq!(include_str!("../schemas/call.schema.json").trim_end(), call_schema(), "{update}");
    assert_eq!(
        include_str!("../schemas/answer.schema.json").trim_end(),
        answer_schema(),
        "{update}"
    );
}

#[test]
fn the_asyncapi_document_names_every_channel_and_kind() {
    let document: Value = serde_json::from_str(include_str!("../schemas/asyncapi.json")).unwrap();
    let pool: Pool = "p".parse().unwrap();
    let channels = [
        ("jobs", pool.jobs_queue()),
        ("results", pool.results_queue()),
        ("dead", pool.dead_queue()),
        ("control", pool.control_queue()),
        ("calls", pool.calls_queue()),
    ];
    for (channel, queue) in channels {
        assert_eq!(
            document["channels"][channel]["address"].as_str().unwrap().replace("{pool}", "p"),
            queue
        );
    }
    let events = &document["channels"]["events"];
    assert_eq!(events["bindings"]["amqp"]["exchange"]["name"], EVENTS_EXCHANGE);
    assert_eq!(
        events["parameters"]["kind"]["enum"],
        serde_json::to_value(EventKind::KNOWN).unwrap()
    );
    assert_eq!(document["info"]["version"], env!("CARGO_PKG_VERSION"));
}
