//! Podman has states of a container that Docker lacks, and bollard refuses a whole answer over one.

use bollard::errors::Error;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Reads a refused inspection or list again, with those states in Docker's words.
pub(super) fn in_dockers_words<T: DeserializeOwned>(answer: Result<T, Error>) -> Result<T, Error> {
    answer.or_else(|error| match &error {
        Error::JsonDataError { contents, .. } => translated(contents).ok_or(error),
        _ => Err(error),
    })
}

fn translated<T: DeserializeOwned>(json: &str) -> Option<T> {
    let mut answer: Value = serde_json::from_str(json).ok()?;
    let states: Vec<_> = match &mut answer {
        Value::Array(list) => list.iter_mut().filter_map(|each| each.get_mut("State")).collect(),
        inspected => inspected.pointer_mut("/State/Status").into_iter().collect(),
    };
    for state in states {
        *state = Value::from(match state.as_str() {
            Some("stopped") => "exited",
            Some("configured" | "initialized") => "created",
            Some("unknown") => "",
            _ => continue,
        });
    }
    serde_json::from_value(answer).ok()
}

#[cfg(test)]
mod tests {
    use bollard::models::{ContainerInspectResponse, ContainerSummary};

    use super::translated;

    #[test]
    fn one_container_in_a_state_of_podmans_does_not_spoil_an_answer() {
        let list: Vec<ContainerSummary> =
            translated(r#"[{"State": "running"}, {"State": "initialized"}]"#).unwrap();
        let states: Vec<_> = list.iter().map(|each| each.state.unwrap().to_string()).collect();
        assert_eq!(states, ["running", "created"]);
        let inspected: ContainerInspectResponse =
            translated(r#"{"State": {"Status": "stopped"}}"#).unwrap();
        assert_eq!(inspected.state.unwrap().status.unwrap().to_string(), "exited");
    }
}
