//! Jobs as people save and type them.

use longshore_messages::{Control, Job};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

fn clean() -> Value {
    json!({"id": "scan-42", "container": "box", "sources": [{"path": "/srv/café", "dest": "/app"}]})
}

fn with(pointer: &str, value: Value) -> String {
    let (mut job, (parent, field)) = (clean(), pointer.rsplit_once('/').unwrap());
    job.pointer_mut(parent).unwrap()[field] = value;
    format!("{job:#}")
}

#[test]
fn every_way_of_saving_gives_the_clean_job() {
    let text = format!("{:#}\n", clean());
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    let forms = [
        windows.clone().into_bytes(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        with("/sources/0/dest", json!("//./app")).into_bytes(),
        with("/sources/0/path", json!("/srv//café/")).into_bytes(),
        with("/on_failure", Value::Null).into_bytes(),
        with("/sources/0/exclude", Value::Null).into_bytes(),
    ];
    let expected = Job::parse(text.as_bytes()).unwrap();
    for form in forms {
        assert_eq!(Job::parse(&form).unwrap(), expected);
        assert_eq!(Job::parse_all(&form).unwrap(), std::slice::from_ref(&expected));
    }
    for unmarked in [u16::to_le_bytes, u16::to_be_bytes].map(|order| utf16(&text, order)) {
        assert!(Job::parse(&unmarked).unwrap_err().to_string().contains("save the job as UTF-8"));
    }
}

#[test]
fn numbers_and_times_may_be_spelt_as_programs_write_them() {
    let spellings = [
        ("/timeout_secs", json!(60.0), json!(60)),
        ("/deadline", json!("2030-01-31T14:00:00+0200"), json!("2030-01-31T12:00:00Z")),
    ];
    for (field, loose, strict) in spellings {
        let [loose, strict] =
            [loose, strict].map(|value| Job::parse(with(field, value).as_bytes()).unwrap());
        assert_eq!(loose, strict);
    }
}

#[test]
fn a_sandboxs_life_is_checked() {
    let set_up = |setup: Value| {
        let mut job = clean();
        (job["create"], job["setup"]) = (json!({"image": "x"}), setup);
        job
    };
    let (run, mut unstarted) = (json!({"command": ["true"]}), set_up(json!([{"command": ["a"]}])));
    unstarted["start"] = false.into();
    let cases = [
        (with("/setup", json!([run])), "setup: commands can only run in a new container"),
        (unstarted.to_string(), "setup: commands need a running container"),
        (set_up(json!(vec![run; 33])).to_string(), "at most 32"),
        (set_up(json!([["make"]])).to_string(), r#"setup[0]: expected an object, not a list"#),
        (set_up(json!([{"command": "make test"}])).to_string(), r#"write ["sh", "-c""#),
        (set_up(json!([{"command": []}])).to_string(), "setup[0].command: expected at least one"),
        (set_up(json!([{"command": ["a"], "workdir": "b"}])).to_string(), "setup[0].workdir"),
        (set_up(json!([{"command": ["a"], "chek": false}])).to_string(), "did you mean `check`"),
        (with("/ttl_secs", json!(0)), "ttl_secs: expected whole seconds"),
        (with("/ttl_secs", json!(u64::MAX)), "ten years"),
    ];
    for (job, saying) in cases {
        let error = Job::parse(job.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(saying), "{error}");
    }
    let spelt_out = json!([{"command": ["a"], "check": null, "env": null, "timeout_secs": null}]);
    let [spelt_out, bare] = [spelt_out, json!([{"command": ["a"]}])]
        .map(|setup| Job::parse(set_up(setup).to_string().as_bytes()).unwrap());
    assert!(spelt_out == bare && bare.setup[0].check);
}

#[test]
fn a_control_message_reads_back_as_it_was_written() {
    for text in [r#"{"cancel":"a"}"#, r#"{"release":"a"}"#, r#"{"renew":"a","ttl_secs":5}"#] {
        let loose = format!("\u{feff}{}", text.replace('5', "5.0").replace('}', r#", "why": 1}"#));
        assert_eq!(Control::parse(loose.as_bytes()).unwrap().to_json(), text.as_bytes());
    }
}

#[test]
fn an_error_names_the_field_the_place_and_the_likely_word() {
    let create = |field: &str, value: Value| with("/create", json!({"image": "x", field: value}));
    let cases = [
        (
            with("/on_falure", json!("keep")),
            "on_falure: unknown field `on_falure`; did you mean `on_failure`? (line 4, column 13)",
        ),
        (
            with("/sources/0/Exclude", json!([])),
            "sources[0].Exclude: unknown field `Exclude`; did you mean `exclude`?",
        ),
        (
            with("/transport", json!("exce")),
            "transport: unknown value `exce`; did you mean `exec`?",
        ),
        (with("/transport", json!(1)), "transport: expected one of its values"),
        (with("/sources/0/exclude", json!("*.o")), "expected a list"),
        (with("/timeout_secs", json!("5m")), "expected a whole number"),
        (with("/timeout_secs", json!(1.5)), "timeout_secs: expected a whole number"),
        (with("/timeout_secs", json!(0)), "timeout_secs: expected at least 1"),
        (
            with("/deadline", json!("2030-01-31 12:00")),
            "deadline: expected an RFC 3339 time with its zone",
        ),
        (with("/container", json!("y?force=1")), "container: "),
        (with("/owner", json!("4294967295")), "owner: "),
        (with("/sources", json!([])), "sources: expected 1 to 256"),
        (with("/sources", json!([["/a", "/b"]])), "sources[0]: expected an object"),
        (with("/sources/0/dest", json!("//")), "sources[0].dest: cannot be `/`"),
        (with("/sources/0/dest", json!("/a/../b")), "sources[0].dest: cannot hold `..`"),
        (with("/sources/0/path", json!("app")), "sources[0].path: expected an absolute path"),
        (with("/sources/0/method", json!("mount")), "add `create`"),
        (with("/sources/0/method", json!("overlay")), "add `create`"),
        (with("/sources/0/writable", json!(true)), "sources[0].writable: "),
        (with("/metadata", json!({"big": "x".repeat(16 << 10)})), "metadata: larger than 16 KiB"),
        (with("/version", json!(2)), "version: only version 1"),
        (create("labels", json!({"longshore.pool": "other"})), "create.labels: "),
        (create("profile", json!("../etc/passwd")), "create.profile: "),
        (create("image", json!("allowed/../other")), "create.image: "),
        (r#"{"id": "a", "id": "b"}"#.to_owned(), "duplicate field `id`"),
        (r#"{"id": "a",}"#.to_owned(), "trailing comma (line 1, column 12)"),
        (format!("[{}]", clean()), "one job per line"),
        (" \n".to_owned(), "empty"),
    ];
    for (text, expected) in cases {
        let message = Job::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_error_about_an_origin_names_its_field_and_quotes_no_secret() {
    let git = |field: &str, value: Value| json!({"git": {"url": "/r", field: value}});
    let cases = [
        (json!({}), "exactly one of `path`, `git`, `archive` and `file`"),
        (json!({"path": "/a", "file": {"text": ""}}), "exactly one of `path`"),
        (json!({"path": "https://u:s3cret@h/a"}), "for a URL, use `git`"),
        (json!({"git": "https://u:s3cret@h/a"}), "sources[0].git: invalid type: string"),
        (json!({"git": ["/r"]}), "sources[0].git: expected an object"),
        (json!({"git": {"url": "/r"}, "method": "mount"}), "only a `path` can be mounted"),
        (json!({"file": {"text": ""}, "method": "overlay"}), "an overlay needs a directory"),
        (json!({"path": "/a", "method": "overlay", "replace": true}), "only applies to a copy"),
        (json!({"path": "/a", "method": "overlay", "writable": true}), "always writable"),
        (git("url", json!("file:///s3cret")), "git.url: expected an `https://`"),
        (git("url", json!("s3cret/app")), "or an absolute path on the worker's host"),
        (git("url", json!("https://me:s3cret/x@h/a")), "in a password, percent-encode"),
        (git("url", json!("ext::s3cret")), "git.url: expected"),
        (git("url", json!("ssh://-oProxyCommand=s3cret/a")), "git.url: expected"),
        (git("url", json!("https://h/a#s3cret")), "as `ref`"),
        (git("ref", json!("--upload-pack=s3cret")), "git.ref: expected a branch"),
        (git("ref", json!("main:refs/heads/x")), "git.ref: expected a branch"),
        (git("depth", json!(-1)), "git.depth: expected a whole number"),
        (git("submodule", json!(true)), "did you mean `submodules`?"),
        (json!({"archive": {"url": "http://h/a", "path": "/a"}}), "archive: expected exactly one"),
        (json!({"archive": {"url": "ssh://h/s3cret"}}), "archive.url: expected an `https://`"),
        (json!({"archive": {"base64": "s3cret!"}}), "archive.base64: is not valid base64"),
        (json!({"file": {"text": "s3cret", "sha256": "abc"}}), "file.sha256: expected 64"),
        (
            json!({"file": {"text": "", "mode": 644}}),
            "file.mode: expected octal digits in a string",
        ),
        (json!({"file": {"text": "", "mode": "rwx"}}), "file.mode: expected three or four"),
        (json!({"file": {"text": ""}, "into_directory": true}), "has no name"),
    ];
    for (mut source, expected) in cases {
        source["dest"] = json!("/d");
        let message =
            Job::parse(with("/sources", json!([source])).as_bytes()).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
    }
    let sources = json!([
        {"git": {"url": "git@h:s3cret.git", "depth": 2.0, "ref": null}, "path": null, "dest": "/a"},
        {"file": {"text": "s3cret"}, "dest": "/b"},
    ]);
    let job = Job::parse(with("/sources", sources).as_bytes()).unwrap();
    assert!(!format!("{job:?}").contains("s3cret"));
}

#[test]
fn an_error_in_a_batch_names_its_line() {
    let batch = |last: &str| Job::parse_all(format!("{0}\n\n{0}\n{last}\n", clean()).as_bytes());
    assert_eq!(batch("").unwrap().len(), 2);
    for broken in ["{", r#"{"idd": 1}"#, &clean().to_string().replace("/app", "app")] {
        let message = batch(broken).unwrap_err().to_string();
        assert!(message.contains("line 4") || message.contains("line 5, column 0"), "{message}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = prop_oneof![".*", "/[a/.]{0,6}", "[0-9:]{1,12}", "[0-9]{4}-12-31T23:59:60[+-]23:59"];
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        text.prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let key = prop_oneof![
            "image|env|user|path|dest|command|labels|url|ref|text|base64|mode|git|archive|file",
            ".{0,4}"
        ];
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map(key, inner, 0..3)
                .prop_map(|entries| entries.into_iter().collect()),
        ]
    })
}

/// Whatever is accepted can be sent on unchanged; whatever is not gets a short, printable reason.
fn judge(body: &[u8]) {
    let _ = Job::parse_all(body);
    match Job::parse(body) {
        Ok(job) => assert_eq!(Job::parse(&job.to_json().unwrap()).unwrap(), job),
        Err(invalid) => assert!(
            invalid.to_string().len() < 8000 && !invalid.to_string().contains(char::is_control)
        ),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_bytes_panic_the_parser(noise: Vec<u8>, at: prop::sample::Index) {
        judge(&noise);
        let mut body = clean().to_string().into_bytes();
        let at = at.index(body.len());
        body.splice(at..at, noise.into_iter().take(3));
        judge(&body);
    }

    #[test]
    fn no_value_panics_the_parser(
        pointer in "/(id|container|sources|owner|deadline|timeout_secs|create|metadata|version|sources/0/(path|dest|exclude|method)|[a-z\u{1b}`]{1,5})",
        value in any_json(),
    ) {
        judge(with(&pointer, value).as_bytes());
    }
}
