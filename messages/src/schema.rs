//! JSON Schemas, generated from the types.

use schemars::{JsonSchema, generate::SchemaSettings};

use crate::{Answer, Call, Event, Job};

/// The JSON Schema of a [`Job`], as text.
pub fn job_schema() -> String {
    schema::<Job>()
}

/// The JSON Schema of an [`Event`], as text.
pub fn event_schema() -> String {
    schema::<Event>()
}

/// The JSON Schema of a [`Call`]'s first line, as text.
pub fn call_schema() -> String {
    schema::<Call>()
}

/// The JSON Schema of an [`Answer`]'s first line, as text.
pub fn answer_schema() -> String {
    schema::<Answer>()
}

/// Draft 7 is the one that AsyncAPI 3 tools must understand.
fn schema<T: JsonSchema>() -> String {
    let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<T>();
    serde_json::to_string_pretty(&schema).unwrap_or_default()
}
