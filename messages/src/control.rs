//! What a producer may ask of a pool about a job that it has sent.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::{
    InvalidJob,
    job::{is_default, whole_seconds},
    lenient::whole_number,
    text, validate,
};

const EXPECTED: &str = r#"expected {"cancel": "JOB_ID"}, {"release": "JOB_ID"}, {"renew": "JOB_ID", "ttl_secs": N} or {"verdict": "JOB_ID"}"#;

/// A message for [`Pool::control_queue`](crate::Pool::control_queue).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Control {
    /// Fail the job.
    Cancel(Cancel),
    /// Remove the job's container.
    Release(Release),
    /// Set when the job's container ends.
    Renew(Renew),
    /// Send the job's verdict again.
    Verdict(VerdictRequest),
}

impl Control {
    /// Reads a message's body. Unknown fields are ignored, but a release with `ttl_secs` is refused,
    /// since it may have been meant as a renewal.
    pub fn parse(body: &[u8]) -> Result<Self, InvalidJob> {
        validate::size(body.len(), crate::Job::MAX_BYTES)?;
        let message: Value = serde_json::from_str(&text::decode(body)?).unwrap_or_default();
        match ["cancel", "release", "renew", "verdict"].map(|name| message[name].as_str()) {
            [Some(job_id), ..] => Cancel::new(job_id).map(Self::Cancel),
            [None, Some(job_id), None, None] if message["ttl_secs"].is_null() => {
                Release::new(job_id).map(Self::Release)
            }
            [None, None, Some(job_id), None] if !message["ttl_secs"].is_null() => {
                let seconds = whole_number(&message["ttl_secs"]).ok().flatten().unwrap_or(0);
                let renewal = Renew::new(job_id, Duration::from_secs(seconds))?;
                Ok(Self::Renew(Renew { detach: message["detach"] == true, ..renewal }))
            }
            [None, None, None, Some(job_id)] => {
                let mut request = VerdictRequest::new(job_id)?;
                request.sha256 = message["sha256"].as_str().map(str::to_ascii_lowercase);
                request.sha256.iter().try_for_each(|digits| validate::sha256("sha256", digits))?;
                Ok(Self::Verdict(request))
            }
            _ => Err(InvalidJob::new("", EXPECTED)),
        }
    }

    /// The id of the job that this is about.
    pub fn job_id(&self) -> &str {
        match self {
            Self::Cancel(request) => request.job_id(),
            Self::Release(request) => request.job_id(),
            Self::Renew(request) => request.job_id(),
            Self::Verdict(request) => request.job_id(),
        }
    }

    /// The message's body.
    pub fn to_json(&self) -> Vec<u8> {
        text::to_json(self)
    }
}

/// Asks a pool to fail a queued or running job as `cancelled`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cancel {
    cancel: String,
}

impl Cancel {
    /// A request for the job with this id.
    pub fn new(job_id: impl Into<String>) -> Result<Self, InvalidJob> {
        let cancel = job_id.into();
        validate::id(&cancel)?;
        Ok(Self { cancel })
    }

    /// The id of the job to cancel.
    pub fn job_id(&self) -> &str {
        &self.cancel
    }

    /// The message's body.
    pub fn to_json(&self) -> Vec<u8> {
        text::to_json(self)
    }
}

/// Asks a pool to remove a job's container now. A job that has no verdict yet is cancelled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Release {
    release: String,
}

impl Release {
    /// A request for the job with this id.
    pub fn new(job_id: impl Into<String>) -> Result<Self, InvalidJob> {
        let release = job_id.into();
        validate::id(&release)?;
        Ok(Self { release })
    }

    /// The id of the job whose container is to go.
    pub fn job_id(&self) -> &str {
        &self.release
    }

    /// The message's body.
    pub fn to_json(&self) -> Vec<u8> {
        text::to_json(self)
    }
}

/// Asks a pool to end a job's container a given time from now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Renew {
    renew: String,
    ttl_secs: u64,
    #[serde(skip_serializing_if = "is_default")]
    detach: bool,
}

impl Renew {
    /// A request for the job with this id. `ttl` is rounded up to whole seconds.
    pub fn new(job_id: impl Into<String>, ttl: Duration) -> Result<Self, InvalidJob> {
        let (renew, ttl_secs) = (job_id.into(), whole_seconds(ttl));
        validate::id(&renew)?;
        validate::ttl("ttl_secs", ttl_secs).map_err(|invalid| invalid.about_job(&renew))?;
        Ok(Self { renew, ttl_secs, detach: false })
    }

    /// The id of the job whose container is meant.
    pub fn job_id(&self) -> &str {
        &self.renew
    }

    /// How long the container is to live from now.
    pub fn ttl(&self) -> Duration {
        Duration::from_secs(self.ttl_secs)
    }

    /// Whether the container is to outlive its program, in the pool of `longshore local`.
    pub fn detaches(&self) -> bool {
        self.detach
    }

    /// The message's body.
    pub fn to_json(&self) -> Vec<u8> {
        text::to_json(self)
    }
}

/// Asks a pool to reply with a job's verdict, as soon as there is one. Unlike the job itself, this
/// does not queue behind other jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct VerdictRequest {
    verdict: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
}

impl VerdictRequest {
    /// A request for the job with this id.
    pub fn new(job_id: impl Into<String>) -> Result<Self, InvalidJob> {
        let verdict = job_id.into();
        validate::id(&verdict)?;
        Ok(Self { verdict, sha256: None })
    }

    /// The id of the job whose verdict is wanted.
    pub fn job_id(&self) -> &str {
        &self.verdict
    }

    /// Sets [`Self::sha256`], in lower-case hexadecimal.
    #[must_use]
    pub fn of_message(self, sha256: String) -> Self {
        Self { sha256: Some(sha256), ..self }
    }

    /// With this, there is a reply only if the job's first message had that SHA-256.
    pub fn sha256(&self) -> Option<&str> {
        self.sha256.as_deref()
    }
}
