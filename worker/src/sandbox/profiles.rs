//! The operator's profiles for created containers.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::{
    engine::{InvalidProfile, Profile},
    printable,
    retry::{self, Retry, Retryable},
};

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("there is no profile `{0}`; ask the operator to put {0}.json into --profiles")]
    Missing(String),
    #[error("cannot use {} in --profiles: {}", printable::path(.0), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("cannot use {} in --profiles: {}", printable::path(.0), .1)]
    Invalid(PathBuf, InvalidProfile),
}

impl Retryable for ProfileError {
    fn retry(&self) -> Retry {
        match self {
            Self::Unreadable(_, error) if retry::is_shortage(error) => Retry::Shortage,
            _ => Retry::Permanent,
        }
    }
}

/// The directory of profiles, if there is one. They are read anew for each job.
#[derive(Clone, Default)]
pub struct Profiles(pub Option<PathBuf>);

impl Profiles {
    pub(super) fn load(&self, name: Option<&str>) -> Result<Profile, ProfileError> {
        let found = match &self.0 {
            Some(directory) => {
                // A directory that has gone must not pass for one without a default.
                fs::metadata(directory).map_err(unreadable(directory))?;
                read(&directory.join(format!("{}.json", name.unwrap_or("default"))))?
            }
            None => None,
        };
        match (found, name) {
            (None, Some(name)) => Err(ProfileError::Missing(name.to_owned())),
            (found, _) => Ok(found.unwrap_or_default()),
        }
    }

    /// Reads them all, and gives their number.
    pub fn check(&self) -> Result<usize, ProfileError> {
        let Some(directory) = &self.0 else { return Ok(0) };
        let mut count = 0;
        for entry in fs::read_dir(directory).map_err(unreadable(directory))? {
            let file = entry.map_err(unreadable(directory))?.path();
            if file.extension().is_some_and(|extension| extension == "json") {
                count += usize::from(read(&file)?.is_some());
            }
        }
        Ok(count)
    }
}

fn read(file: &Path) -> Result<Option<Profile>, ProfileError> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !file.is_symlink() => Ok(None),
        json => Profile::parse(&json.map_err(unreadable(file))?)
            .map(Some)
            .map_err(|error| ProfileError::Invalid(file.to_owned(), error)),
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> ProfileError {
    move |error| ProfileError::Unreadable(path.to_owned(), error)
}
