//! What kind of engine this is. It is asked once for each connection, since Docker runs programs to answer.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{Docker, EngineError};

/// What the engine's version tells.
#[derive(Clone, Copy)]
pub(super) struct Make {
    pub is_docker: bool,
    /// Docker lists its init program only if that runs.
    pub has_docker_init: bool,
}

#[derive(Default)]
pub(super) struct Answers {
    make: Option<Make>,
    info: Option<Info>,
}

#[derive(Clone, Default)]
struct Info {
    is_rootless: bool,
    data_directory: Option<PathBuf>,
}

impl Docker {
    pub(super) async fn make(&self) -> Result<Make, EngineError> {
        if let Some(make) = self.answers.lock().await.make {
            return Ok(make);
        }
        let components = self.client().await?.version().await?.components.unwrap_or_default();
        let has = |name| components.iter().any(|component| component.name == name);
        let make = Make { is_docker: has("Engine"), has_docker_init: has("docker-init") };
        Ok(*self.answers.lock().await.make.insert(make))
    }

    /// Behind a proxy that forbids the question, the engine is taken to be an ordinary one.
    async fn info(&self) -> Result<Info, EngineError> {
        if let Some(info) = &self.answers.lock().await.info {
            return Ok(info.clone());
        }
        let info = match self.client().await?.info().await.map_err(EngineError::from) {
            Ok(info) => Info {
                is_rootless: info.security_options.iter().flatten().any(|it| it == "name=rootless"),
                data_directory: info.docker_root_dir.map(PathBuf::from),
            },
            Err(EngineError::Refused(refusal)) if refusal.status < 500 => Info::default(),
            Err(error) => return Err(error),
        };
        Ok(self.answers.lock().await.info.insert(info).clone())
    }

    pub async fn is_rootless(&self) -> Result<bool, EngineError> {
        Ok(self.info().await?.is_rootless)
    }

    /// Where it keeps its images and volumes, on its own host.
    pub async fn data_directory(&self) -> Result<Option<PathBuf>, EngineError> {
        Ok(self.info().await?.data_directory)
    }

    /// A path by which this process reaches the disk that holds one of the engine's directories.
    /// Only root may enter the engine's data, but anyone may look at its top.
    pub fn disk_of<'p>(&self, directory: &'p Path) -> Option<&'p Path> {
        let mut paths = directory.ancestors().filter(|_| self.is_local());
        paths.find_map(|path| match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            found => Some(found.ok().map(|_| path)),
        })?
    }
}
