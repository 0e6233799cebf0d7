//! Containers that a job creates, and the labels by which they are known again.

use longshore_messages::{Activity, ContainerRef, Create, Job, Source, Transport};

use super::{ProfileError, SandboxError, Sandboxes};
use crate::{
    engine::{Bind, Container, ContainerSpec, EngineError, Listed, Reason},
    fill::rootfs::MountTable,
    grants::Containers,
    progress::Progress,
    source::tree::Tree,
};

pub const MANAGED_LABEL: &str = "longshore.managed";
pub const POOL_LABEL: &str = "longshore.pool";
const JOB_LABEL: &str = "longshore.job";

impl Sandboxes {
    /// Refuses a job whose image, transport or mounts the operator has not allowed.
    pub fn check_grants(&self, job: &Job) -> Result<(), SandboxError> {
        if let Some(create) = &job.create
            && !self.grants.allow_image(&create.image)
        {
            return Err(SandboxError::ImageNotAllowed(create.image.clone()));
        }
        if job.transport == Transport::Direct {
            self.check_direct(job.transport).map_err(SandboxError::DirectNotAllowed)?;
        }
        match job.sources.iter().find(|source| source.writable && !self.grants.host_writes) {
            Some(source) => Err(SandboxError::WritableMountNotAllowed(source.path.clone().into())),
            None => Ok(()),
        }
    }

    /// Whether a `create` job is sure to be refused, for its grants or for its profile's name.
    pub fn will_refuse(&self, job: &Job, create: &Create) -> bool {
        self.check_grants(job).is_err()
            || matches!(
                self.profiles.load(create.profile.as_deref()),
                Err(ProfileError::Missing(_))
            )
    }

    /// Works out the create request. Nothing is made yet, so the caller can record it first.
    pub async fn spec(
        &self,
        job: &Job,
        create: &Create,
        mounts: Vec<(&Source, &str, &Tree)>,
    ) -> Result<ContainerSpec, SandboxError> {
        let mut labels = Vec::new();
        if let Containers::Labelled(label) = &self.grants.containers {
            // Later jobs may use the container only if it has opted in.
            labels.push((label.key.as_str(), label.example_value()));
        }
        labels.extend([(MANAGED_LABEL, "true"), (POOL_LABEL, &self.pool), (JOB_LABEL, &job.id)]);
        let mut binds = Vec::new();
        for (source, dest, tree) in mounts {
            binds.push(self.bind(source, dest, tree).await?);
        }
        Ok(ContainerSpec {
            name: job.container.clone(),
            profile: self.profiles.load(create.profile.as_deref())?,
            create: create.clone(),
            own_labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            binds,
            volumes: Vec::new(),
            inherits: None,
        })
    }

    async fn bind(&self, source: &Source, dest: &str, tree: &Tree) -> Result<Bind, SandboxError> {
        let host_path = tree.real_path().to_str();
        let host_path = host_path.ok_or_else(|| SandboxError::MountNotUtf8(tree.label().into()))?;
        let has_submounts =
            MountTable::of_this_process().points_below(tree.real_path()).next().is_some();
        if has_submounts
            && !source.writable
            && !self.engine.has_recursive_read_only_mounts().await?
        {
            return Err(SandboxError::MountNotReadOnly(tree.label().into()));
        }
        Ok(Bind {
            host_path: host_path.to_owned(),
            dest: dest.to_owned(),
            is_writable: source.writable,
            is_recursive: source.writable || has_submounts,
        })
    }

    /// Fails with [`SandboxError::ImageMissing`] if the image has to be pulled first.
    pub async fn create(
        &self,
        job_id: &str,
        spec: &ContainerSpec,
    ) -> Result<ContainerRef, SandboxError> {
        if let Some(path) = self.engine.misread_path(spec).await? {
            return Err(SandboxError::MountMisread(path.into()));
        }
        match self.engine.create(spec).await {
            Ok(id) => Ok(ContainerRef::new(id, &spec.name)),
            Err(EngineError::Refused(refusal)) if refusal.reason == Reason::NotFound => {
                Err(SandboxError::ImageMissing(refusal.message))
            }
            Err(error) if error.reason() == Some(&Reason::Conflict) => {
                match self.engine.inspect(&spec.name).await {
                    Ok(Some(holder)) if !self.was_created_by(&holder, job_id) => {
                        Err(SandboxError::NameTaken(spec.name.clone()))
                    }
                    // An earlier attempt's request has only now landed. The next attempt finds it.
                    _ => Err(error.into()),
                }
            }
            Err(error) if error.is_out_of_space() => Err(error.into()),
            Err(EngineError::Refused(refusal)) => Err(SandboxError::CreateRefused(refusal.message)),
            Err(error) => Err(error.into()),
        }
    }

    /// If the login cannot be read, this tries without one, since the image may be public.
    pub async fn pull(&self, image: &str, progress: &Progress) -> Result<(), SandboxError> {
        progress.begin(Activity::Pulling);
        let (login, login_error) = match self.engine.login_for(image).await {
            Ok(login) => (login, None),
            Err(error) => {
                tracing::warn!(%error, "pulling without a login");
                (None, Some(error))
            }
        };
        let had_login = login.is_some();
        tracing::info!(image, had_login, "pulling");
        let pulled = self.engine.pull(image, login, |bytes| progress.fetched(bytes)).await;
        progress.begin(Activity::Preparing);
        pulled.map_err(|error| match (error, login_error) {
            (error, _) if error.is_out_of_space() => error.into(),
            (EngineError::Refused(refusal), _) if refusal.reason != Reason::ImageUnavailable => {
                SandboxError::RegistryFailed(refusal.message)
            }
            (EngineError::Refused(refusal), None) => {
                SandboxError::PullRefused { answer: refusal.message, had_login }
            }
            (EngineError::Refused(refusal), Some(cause)) => {
                SandboxError::NoLogin { answer: refusal.message, cause }
            }
            (other, _) => other.into(),
        })
    }

    /// The job that a listed container says it was created by, if that was in this pool.
    pub fn claimed_creator<'a>(&self, container: &'a Listed) -> Option<&'a String> {
        let labels = &container.labels;
        labels.get(JOB_LABEL).filter(|_| labels.get(POOL_LABEL) == Some(&self.pool))
    }

    pub(super) fn was_created_by(&self, container: &Container, job_id: &str) -> bool {
        container.label(POOL_LABEL) == Some(&self.pool)
            && container.label(JOB_LABEL) == Some(job_id)
    }

    /// The container that a job asked for under `name`, though it may never have heard back.
    /// Labels alone would not do, because an image committed from a sandbox passes them on.
    pub async fn find_created(
        &self,
        name: &str,
        job_id: &str,
    ) -> Result<Option<ContainerRef>, EngineError> {
        let found = self.engine.inspect(name).await?;
        let own = found.filter(|found| found.name == name && self.was_created_by(found, job_id));
        Ok(own.map(|own| own.reference()))
    }
}
