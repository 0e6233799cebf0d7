//! Containers that a job creates, and the labels by which they are known again.

use longshore_messages::{ContainerRef, ErrorCode, Job, Method};

use super::{Importer, Journal, RequiredLabel, name_taken, not_found, survey::Surveyed};
use crate::{
    engine::{Bind, Blueprint, Container, EngineError},
    failure::Failure,
};

const MANAGED_LABEL: &str = "longshore.managed";
const POOL_LABEL: &str = "longshore.pool";
const JOB_LABEL: &str = "longshore.job";

impl Importer {
    pub(super) async fn create(
        &self,
        job: &Job,
        sources: &[Surveyed],
        journal: &mut impl Journal,
    ) -> Result<ContainerRef, Failure> {
        let wishes = job.create.clone().ok_or_else(|| not_found(&job.container))?;
        let labels =
            [(MANAGED_LABEL, "true"), (POOL_LABEL, &self.policy.pool), (JOB_LABEL, &job.id)];
        // So that later jobs may use it.
        let opt_in = self.policy.required_label.as_ref().map(RequiredLabel::example);
        let mounts = sources.iter().filter(|each| each.tree.source().method == Method::Mount);
        let blueprint = Blueprint {
            name: job.container.clone(),
            profile: self.policy.profiles.load(wishes.profile.as_deref())?,
            wishes,
            own_labels: opt_in
                .into_iter()
                .chain(labels)
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
            binds: mounts.map(bind).collect::<Result<_, _>>()?,
        };
        journal.will_create().await;
        let id = match self.create_or_pull(&blueprint).await {
            Ok(id) => id,
            Err(error) => return Err(self.explain(job, error).await),
        };
        let reference = ContainerRef::new(id, &job.container);
        journal.created(reference.clone()).await;
        Ok(reference)
    }

    async fn create_or_pull(&self, blueprint: &Blueprint) -> Result<String, EngineError> {
        match self.engine.create(blueprint).await {
            Err(EngineError::Refused { status: 404, .. }) => {
                self.engine.pull(&blueprint.wishes.image).await?;
                self.engine.create(blueprint).await
            }
            created => created,
        }
    }

    async fn explain(&self, job: &Job, error: EngineError) -> Failure {
        match &error {
            EngineError::Refused { status, message }
                if *status == 409 || message.contains("already in use") =>
            {
                match self.engine.inspect(&job.container).await {
                    Ok(Some(holder)) if !self.was_created_by(&holder, &job.id) => {
                        name_taken(&job.container)
                    }
                    // An earlier attempt's request has only now landed; the next attempt adopts it.
                    _ => error.into(),
                }
            }
            EngineError::Refused { message, .. } => Failure::new(
                ErrorCode::CreateFailed,
                format!("the container was not created: {message}; check `create` and the profile"),
            ),
            _ => error.into(),
        }
    }

    pub(super) fn was_created_by(&self, container: &Container, job_id: &str) -> bool {
        container.label(POOL_LABEL) == Some(&self.policy.pool)
            && container.label(JOB_LABEL) == Some(job_id)
    }

    /// The container that a job asked for under `name`, though it may never have heard back.
    /// Labels alone would not do: an image committed from a sandbox passes them on.
    pub async fn find_created(
        &self,
        name: &str,
        job_id: &str,
    ) -> Result<Option<ContainerRef>, EngineError> {
        let found = self.engine.inspect(name).await?;
        let own = found.filter(|found| found.name == name && self.was_created_by(found, job_id));
        Ok(own.map(|own| own.reference()))
    }

    /// The ids of the jobs whose containers exist.
    pub async fn jobs_with_containers(&self) -> Result<Vec<String>, EngineError> {
        let listed = self
            .engine
            .labels_of_containers_with(format!("{POOL_LABEL}={}", self.policy.pool))
            .await?;
        Ok(listed.into_iter().filter_map(|mut labels| labels.remove(JOB_LABEL)).collect())
    }
}

fn bind(mount: &Surveyed) -> Result<Bind, Failure> {
    let source = mount.tree.source();
    let host_path = mount.tree.real_path().to_str().ok_or_else(|| {
        let rest =
            "leads to a path that is not UTF-8, which the engine cannot mount; copy it instead";
        Failure::at(ErrorCode::CreateFailed, &source.path, rest)
    })?;
    Ok(Bind {
        host_path: host_path.to_owned(),
        dest: source.dest.clone(),
        is_writable: source.writable,
    })
}
