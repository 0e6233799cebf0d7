//! The create request for a job's container, and the labels by which that is known again.

use longshore_messages::{Create, Job};

use super::{ProfileError, Profiles, SandboxError};
use crate::{
    engine::{ContainerSpec, Profile},
    grants::{Containers, Grants},
};

pub const MANAGED_LABEL: &str = "longshore.managed";
pub const POOL_LABEL: &str = "longshore.pool";
pub(super) const JOB_LABEL: &str = "longshore.job";

/// What the operator has laid down for one pool's containers.
pub struct Specs {
    pool: String,
    grants: Grants,
    profiles: Profiles,
}

impl Specs {
    pub fn new(pool: &str, grants: Grants, profiles: Profiles) -> Self {
        Self { pool: pool.to_owned(), grants, profiles }
    }

    /// Refuses an image that the operator has not allowed, or a profile that there is not.
    pub fn check(&self, create: &Create) -> Result<(), SandboxError> {
        if let Some(image) = create.image.as_ref().filter(|it| !self.grants.allow_image(it)) {
            return Err(SandboxError::ImageNotAllowed(image.clone()));
        }
        match self.profiles.load(create.profile.as_deref()) {
            Err(missing @ ProfileError::Missing(_)) => Err(missing.into()),
            Ok(profile) => within_limits(profile, create).map(drop),
            Err(_) => Ok(()),
        }
    }

    /// It has no mounts yet.
    pub fn of(&self, job: &Job, create: &Create) -> Result<ContainerSpec, SandboxError> {
        let mut labels = Vec::new();
        if let Containers::Labelled(label) = &self.grants.containers {
            // Later jobs may use the container only if it has opted in.
            labels.push((label.key.as_str(), label.example_value()));
        }
        labels.extend([(MANAGED_LABEL, "true"), (POOL_LABEL, &self.pool), (JOB_LABEL, &job.id)]);
        Ok(ContainerSpec {
            profile: within_limits(self.profiles.load(create.profile.as_deref())?, create)?,
            own_labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            ..ContainerSpec::plain(&job.container, create)
        })
    }
}

fn within_limits(profile: Profile, create: &Create) -> Result<Profile, SandboxError> {
    match profile.exceeded_by(create) {
        Some((field, most)) => Err(SandboxError::LimitNotAllowed { field, most }),
        None => Ok(profile),
    }
}
