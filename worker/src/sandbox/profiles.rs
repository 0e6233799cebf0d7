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

const SETTINGS_ENDINGS: [&str; 6] = ["json", "json5", "jsonc", "toml", "yaml", "yml"];

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("there is no profile `{0}`; ask the operator to put {0}.json into --profiles")]
    Missing(String),
    #[error("cannot use {} in --profiles: {}", printable::path(.0), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("cannot use {} in --profiles: {}", printable::path(.0), .1)]
    Invalid(PathBuf, InvalidProfile),
    #[error(
        "{} in --profiles looks like a profile, but would not be applied; write it as JSON in a file NAME.json, or move it away",
        printable::path(.0)
    )]
    Misnamed(PathBuf),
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
                read(&directory.join(format!("{}.json", name.unwrap_or("default"))))?
            }
            None => None,
        };
        match (found, name) {
            (Some(profile), _) => Ok(profile),
            (None, Some(name)) => self.files().and(Err(ProfileError::Missing(name.to_owned()))),
            // Neither a directory that has gone nor a misnamed file may pass for no default.
            (None, None) => self.files().map(|_| Profile::default()),
        }
    }

    /// Reads them all, and gives their number.
    pub fn check(&self) -> Result<usize, ProfileError> {
        let files = self.files()?;
        files.iter().try_for_each(|file| read(file).map(drop)).map(|()| files.len())
    }

    /// The profiles' files. Fails if another file seems meant to be one.
    fn files(&self) -> Result<Vec<PathBuf>, ProfileError> {
        let Some(directory) = &self.0 else { return Ok(Vec::new()) };
        let listed = fs::read_dir(directory).and_then(|all| all.map(|it| Ok(it?.path())).collect());
        let mut files: Vec<PathBuf> = listed.map_err(unreadable(directory))?;
        if let Some(file) = files.iter().find(|file| is_misnamed(file)) {
            return Err(ProfileError::Misnamed(file.clone()));
        }
        files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
        Ok(files)
    }
}

/// Whether it is named like the default or like settings, and has no proper profile beside it.
fn is_misnamed(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let (stem, ending) = name.split_once('.').unwrap_or((&name, ""));
    let has = |stem: &str| file.with_file_name(format!("{stem}.json")).symlink_metadata().is_ok();
    if stem.trim().eq_ignore_ascii_case("default") {
        // `default.gpu.json` is a profile of another name.
        return !has("default")
            && (ending == "json" || !ending.ends_with(".json") || ending == "json.json");
    }
    let is_settings = |part: &str| SETTINGS_ENDINGS.contains(&part.to_lowercase().as_str());
    !stem.is_empty() && !name.ends_with(".json") && ending.split('.').any(is_settings) && !has(stem)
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
