//! What the operator lets jobs do.

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use gix_ignore::glob::wildmatch;
use longshore_messages::{ErrorCode, Job};

use crate::{
    engine::{Container, Profile},
    failure::Failure,
    printable,
    source::{Limits, Roots},
};

pub struct Policy {
    /// For the label on created containers.
    pub pool: String,
    pub roots: Roots,
    pub required_label: Option<RequiredLabel>,
    pub allowed_images: Vec<String>,
    pub allows_host_writes: bool,
    pub profiles: Profiles,
    pub limits: Limits,
    /// The most exec streams for one large tree.
    pub streams: usize,
    pub job_timeout: Duration,
    pub stall_timeout: Duration,
}

impl Policy {
    pub(super) fn check_label(&self, container: &Container) -> Result<(), Failure> {
        match &self.required_label {
            Some(required) if !required.is_on(container) => Err(Failure::new(
                ErrorCode::ContainerNotManaged,
                format!(
                    "container `{}` has not opted in; create it with the label {required}",
                    container.name
                ),
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_grants(&self, job: &Job) -> Result<(), Failure> {
        if let Some(create) = job.create.as_ref().filter(|create| !self.allows_image(&create.image))
        {
            let message = format!(
                "this pool may not create containers of `{}`; ask its operator for an --allow-image",
                create.image
            );
            return Err(Failure::new(ErrorCode::NotAllowed, message));
        }
        match job.sources.iter().find(|source| source.writable && !self.allows_host_writes) {
            Some(source) => Err(Failure::at(
                ErrorCode::NotAllowed,
                &source.path,
                "may not be mounted writable; mount it read-only, or ask the operator for --allow-host-writes",
            )),
            None => Ok(()),
        }
    }

    /// `NAME` and `NAME:latest` are one image, in a pattern as in a job.
    fn allows_image(&self, image: &str) -> bool {
        let untagged = image.strip_suffix(":latest").unwrap_or(image);
        let mut spellings = vec![image.to_owned()];
        if untagged.rsplit('/').next().is_some_and(|name| !name.contains([':', '@'])) {
            spellings = vec![untagged.to_owned(), format!("{untagged}:latest")];
        }
        self.allowed_images.iter().any(|pattern| {
            spellings.iter().any(|name| {
                wildmatch(pattern.as_str().into(), name.as_str().into(), wildmatch::Mode::empty())
            })
        })
    }
}

/// `KEY` or `KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct RequiredLabel {
    key: String,
    value: Option<String>,
}

impl RequiredLabel {
    /// A key and a value that satisfy it.
    pub(super) fn example(&self) -> (&str, &str) {
        (&self.key, self.value.as_deref().unwrap_or("true"))
    }

    fn is_on(&self, container: &Container) -> bool {
        container
            .label(&self.key)
            .is_some_and(|found| self.value.as_ref().is_none_or(|value| value == found))
    }
}

impl FromStr for RequiredLabel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) =
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        if key.is_empty() {
            return Err("expected KEY or KEY=VALUE");
        }
        Ok(Self { key: key.to_owned(), value: value.map(str::to_owned) })
    }
}

impl fmt::Display for RequiredLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

/// The directory of profiles, if there is one. They are read anew for each job.
#[derive(Clone)]
pub struct Profiles(pub Option<PathBuf>);

impl Profiles {
    pub(super) fn load(&self, name: Option<&str>) -> Result<Profile, Failure> {
        let found = match &self.0 {
            Some(directory) => {
                // A directory that has gone must not pass for one without a default.
                fs::metadata(directory).map_err(|error| unusable(directory, error))?;
                read(&directory.join(format!("{}.json", name.unwrap_or("default"))))?
            }
            None => None,
        };
        match (found, name) {
            (None, Some(name)) => Err(Failure::new(
                ErrorCode::NotAllowed,
                format!(
                    "there is no profile `{name}`; ask the operator to put {name}.json into --profiles"
                ),
            )),
            (found, _) => Ok(found.unwrap_or_default()),
        }
    }

    /// Reads them all, and gives their number.
    pub fn check(&self) -> Result<usize, Failure> {
        let Some(directory) = &self.0 else { return Ok(0) };
        let mut count = 0;
        for entry in fs::read_dir(directory).map_err(|error| unusable(directory, error))? {
            let file = entry.map_err(|error| unusable(directory, error))?.path();
            if file.extension().is_some_and(|extension| extension == "json") {
                count += usize::from(read(&file)?.is_some());
            }
        }
        Ok(count)
    }
}

fn read(file: &Path) -> Result<Option<Profile>, Failure> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !file.is_symlink() => Ok(None),
        Err(error) => Err(unusable(file, error)),
        Ok(json) => Profile::parse(&json).map(Some).map_err(|error| unusable(file, error)),
    }
}

fn unusable(path: &Path, cause: impl fmt::Display) -> Failure {
    let message = format!("cannot use {} in --profiles: {cause}", printable::path(path));
    Failure::new(ErrorCode::CreateFailed, message)
}
