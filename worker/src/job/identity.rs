//! What makes two messages the same job.
//!
//! A job's canonical form is compact JSON without the fields that do not matter, and without those
//! that have their default. Ledgers store hashes of it, so that form can never change for an
//! existing job. A fingerprint is a row of such hashes, each with more [`Detail`] than the last, and
//! a job matches a record whose fingerprint is the start of its own.

use longshore_messages::{Job, OnFailure, Origin};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// The fields of format 1 come first, in these orders. Any others follow in alphabetical order.
const JOB: &[&str] = &[
    "id",
    "container",
    "sources",
    "owner",
    "on_failure",
    "timeout_secs",
    "deadline",
    "transport",
    "create",
    "start",
];
const SOURCE: &[&str] =
    &["path", "dest", "method", "writable", "exclude", "gitignore", "symlinks", "unreadable"];
const CREATE: &[&str] = &["image", "profile", "command", "env", "user", "workdir", "labels"];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Detail {
    /// Records of ledger schema 4 and earlier have no more than this.
    Basic,
    /// Also `into_directory`, `global_ignore`, an `on_failure` of `remove`, and a slash after a download's `dest`.
    Usual,
    /// Also a slash after a `path`'s `dest`. It counts once a path has turned out to be a file.
    Slashes,
}

pub(super) fn fingerprint(job: &Job, detail: Detail) -> Vec<u8> {
    let all = [Detail::Basic, Detail::Usual, Detail::Slashes].into_iter();
    let wanted = all.take_while(|each| *each <= detail);
    wanted.flat_map(|each| Sha256::digest(canonical_form(job, each))).collect()
}

pub(super) fn matches(job: &Job, recorded: &[u8]) -> bool {
    fingerprint(job, Detail::Slashes).starts_with(recorded)
}

/// What makes two jobs prepare the same snapshot. `inputs` stands for all that they take from outside.
pub(super) fn preparation(job: &Job, inputs: Value) -> String {
    let mut bare = Job::new("", "");
    (bare.sources, bare.setup, bare.create) =
        (job.sources.clone(), job.setup.clone(), job.create.clone());
    (bare.owner, bare.transport, bare.start_first) =
        (job.owner.clone(), job.transport, job.start_first);
    // Nothing in a container can see its labels, and no snapshot keeps them.
    bare.create.iter_mut().for_each(|create| create.labels.clear());
    let mut form = canonical_form(&bare, Detail::Slashes);
    write(&inputs, &[], &mut form);
    form
}

fn canonical_form(job: &Job, detail: Detail) -> String {
    let mut bare = job.clone();
    (bare.metadata, bare.results_queue, bare.version, bare.start) = (None, None, None, None);
    bare.start = job.start.filter(|start| *start != bare.starts());
    if detail == Detail::Basic {
        bare.on_failure = job.on_failure.filter(|action| *action != OnFailure::Remove);
    }
    if let Some(create) = bare.create.as_mut().filter(|create| create.image.is_some()) {
        create.idle.take_if(|is_idle| !*is_idle);
    }
    for source in &mut bare.sources {
        // It says how the tree travels, and not what is loaded.
        source.upload = None;
        source.into_directory &= detail > Detail::Basic;
        if detail
            < if matches!(source.origin, Origin::File(_)) { Detail::Usual } else { Detail::Slashes }
        {
            source.dest.truncate(source.dest.trim_end_matches('/').len());
        }
        if detail == Detail::Basic {
            source.global_ignore.clear();
        }
        // A checksum says what a URL serves, so a link that is signed again makes no other job.
        let url = match &mut source.origin {
            Origin::Archive(archive) if archive.sha256.is_some() => &mut archive.url,
            Origin::File(file) if file.sha256.is_some() => &mut file.url,
            _ => continue,
        };
        url.iter_mut().for_each(|url| url.truncate(url.find('?').unwrap_or(url.len())));
    }
    let mut form = String::new();
    write(&serde_json::to_value(bare).unwrap_or_default(), JOB, &mut form);
    form
}

fn write(value: &Value, order: &[&str], form: &mut String) {
    match value {
        Value::Array(items) => {
            form.push('[');
            for (index, item) in items.iter().enumerate() {
                form.push_str(if index == 0 { "" } else { "," });
                write(item, order, form);
            }
            form.push(']');
        }
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            let place = |name: &str| order.iter().position(|known| *known == name);
            fields.sort_by_key(|(name, _)| (place(name).unwrap_or(usize::MAX), *name));
            form.push('{');
            for (index, (name, inner)) in fields.into_iter().enumerate() {
                form.push_str(if index == 0 { "" } else { "," });
                form.push_str(&format!("{}:", Value::from(name.as_str())));
                let order = match name.as_str() {
                    "sources" => SOURCE,
                    "create" => CREATE,
                    _ => &[],
                };
                write(inner, order, form);
            }
            form.push('}');
        }
        scalar => form.push_str(&scalar.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(json: &str) -> Job {
        Job::parse(json.as_bytes()).unwrap()
    }

    #[test]
    fn the_form_is_the_one_that_released_ledgers_hashed() {
        let released = concat!(
            r#"{"id":"a","container":"b","sources":[{"path":"/é\n","dest":"/d","exclude":["x","\"y"],"#,
            r#""gitignore":true,"symlinks":"skip","unreadable":"skip"},"#,
            r#"{"path":"/p","dest":"/m","method":"mount","writable":true}],"owner":"1:2","#,
            r#""on_failure":"keep","timeout_secs":5,"deadline":"2030-01-01T00:00:00.000Z","#,
            r#""transport":"exec","create":{"image":"i","profile":"p","command":["z","a"],"#,
            r#""env":{"Z":"1","a":"2","image":"3"},"user":"u","workdir":"/w","labels":{"k":"v"}},"#,
            r#""start":false}"#,
        );
        assert_eq!(canonical_form(&job(released), Detail::Basic), released);
    }

    #[test]
    fn only_what_a_job_does_counts() {
        let with = |more: &str, dest: &str| {
            let source = format!(r#"{{"dest": "{dest}", "path": "/p"}}"#);
            fingerprint(
                &job(&format!(r#"{{{more} "sources": [{source}], "container": "b", "id": "a"}}"#)),
                Detail::Usual,
            )
        };
        let spelt_out = r#""metadata": {"n": 1}, "version": 1, "start": false,"#;
        assert_eq!(with(spelt_out, "//d/"), with("", "/d"));
        assert_ne!(with(r#""start": true,"#, "/d"), with("", "/d"));
        assert_ne!(with(r#""on_failure": "remove","#, "/d"), with("", "/d"));
        assert_ne!(with("", "/e"), with("", "/d"));
    }

    #[test]
    fn a_job_that_a_release_recorded_matches_itself() {
        let recorded =
            Sha256::digest(r#"{"id":"a","container":"b","sources":[{"path":"/p","dest":"/d"}]}"#);
        let sent = r#"{"id": "a", "container": "b", "on_failure": "remove",
            "sources": [{"path": "/p", "dest": "/d/", "into_directory": true}]}"#;
        assert!(matches(&job(sent), &recorded));
        assert!(!matches(&job(&sent.replace("/d/", "/e/")), &recorded));
    }

    #[test]
    fn an_origin_counts_without_its_defaults_and_without_a_signature() {
        let with = |origin: &str| {
            let origin = origin.replace("SUM", &format!(r#""sha256": "{}""#, "a".repeat(64)));
            fingerprint(
                &job(&format!(
                    r#"{{"sources": [{{{origin}, "dest": "/d"}}], "container": "b", "id": "a"}}"#
                )),
                Detail::Usual,
            )
        };
        let cases = [
            (
                r#""git": {"url": "/r"}"#,
                r#""git": {"url": "/r/", "depth": 1, "git_dir": true}"#,
                true,
            ),
            (r#""file": {"text": ""}"#, r#""file": {"text": "", "mode": "0644"}"#, true),
            (
                r#""file": {"url": "http://h/a?1", SUM}"#,
                r#""file": {"url": "http://h/a", SUM}"#,
                true,
            ),
            (
                r#""archive": {"url": "http://h/?1", SUM}"#,
                r#""archive": {"url": "http://h/?2", SUM}"#,
                true,
            ),
            (r#""archive": {"url": "http://h/?1"}"#, r#""archive": {"url": "http://h/?2"}"#, false),
            (r#""git": {"url": "/r"}"#, r#""git": {"url": "/r", "depth": 0}"#, false),
        ];
        for (one, other, is_same) in cases {
            assert_eq!(with(one) == with(other), is_same, "{other}");
        }
    }
}
