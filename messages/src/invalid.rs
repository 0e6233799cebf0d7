//! Why a message is not a job.

use std::fmt;

use serde_json::Value;

use crate::{Metadata, text, validate};

/// Why a message is not a job. Shown, it names the field, the position and what to do.
#[derive(Clone, Debug, thiserror::Error)]
pub struct InvalidJob(Box<Details>);

#[derive(Clone, Debug, Default)]
struct Details {
    field: String,
    problem: String,
    position: Option<String>,
    job_id: Option<String>,
    metadata: Option<Metadata>,
}

impl InvalidJob {
    pub(crate) fn new(field: impl AsRef<str>, problem: impl AsRef<str>) -> Self {
        Self(Box::new(Details {
            field: text::excerpt(field.as_ref(), 100),
            problem: text::excerpt(problem.as_ref(), 500),
            ..Details::default()
        }))
    }

    /// Sets the position, unless a more exact one is known.
    pub(crate) fn at(mut self, position: String) -> Self {
        self.0.position.get_or_insert(position);
        self
    }

    /// Keeps what lets the sender recognise its message in the rejection.
    pub(crate) fn identified_by(mut self, message: &Value) -> Self {
        let id = message.get("id").and_then(Value::as_str);
        let metadata = message.get("metadata").and_then(Value::as_object);
        self.0.job_id = id.filter(|id| validate::id(id).is_ok()).map(str::to_owned);
        self.0.metadata = metadata.filter(|found| validate::metadata(found).is_ok()).cloned();
        self
    }

    pub(crate) fn about_job(mut self, valid_id: &str) -> Self {
        self.0.job_id = Some(valid_id.to_owned());
        self
    }

    /// The field at fault, such as `sources[0].dest`, if one is.
    pub fn field(&self) -> Option<&str> {
        Some(self.0.field.as_str()).filter(|field| !field.is_empty())
    }

    /// The message's id, if it had a usable one.
    pub fn job_id(&self) -> Option<&str> {
        self.0.job_id.as_deref()
    }

    /// The message's metadata, if it had usable metadata.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.0.metadata.as_ref()
    }
}

impl fmt::Display for InvalidJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(field) = self.field() {
            write!(f, "{field}: ")?;
        }
        f.write_str(&self.0.problem)?;
        match &self.0.position {
            Some(position) => write!(f, " ({position})"),
            None => Ok(()),
        }
    }
}
