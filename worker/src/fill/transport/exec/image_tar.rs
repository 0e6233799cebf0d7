//! The image's own tar: which one it is, whom it runs as, and how it is called.
//!
//! Sandboxed code may have planted it. So it gets no more privilege than the container's user
//! has, paths reach it only as arguments, and all that it prints is bounded.

use longshore_messages::Owner;

use super::{diagnostics, output};
use crate::{
    call::Transcript,
    engine::{Command, Container, Docker, Engine, EngineError, Process},
    fill::transport::{TarProbe, TransportError},
};

/// Its messages must be in English, and GNU tar would take further options from the image.
const ENVIRONMENT: &[&str] = &["LC_ALL=C", "TAR_OPTIONS="];
/// Unless it is root, busybox tar applies the umask whatever it is told.
const WITHOUT_UMASK: [&str; 4] = ["sh", "-c", r#"umask 0 && exec "$@""#, "sh"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    Gnu,
    Busybox,
}

#[derive(Clone, Copy, Debug)]
pub struct TarFacts {
    pub flavor: Flavor,
    /// The container's user.
    pub user: Owner,
    /// Whether that user may write anywhere, and give files away.
    pub is_privileged: bool,
    /// Whether there is a shell to clear the umask. It is asked only where busybox may need one.
    pub has_shell: bool,
}

/// Whom one run of tar is started as.
#[derive(Clone, Copy, Debug)]
pub(super) struct TarUser {
    /// `None` stands for the container's user.
    pub ids: Option<Owner>,
    pub is_privileged: bool,
}

impl TarFacts {
    /// A root without capabilities cannot give files away, so it does better as their owner. A
    /// user other than root never gets to act as someone else.
    pub(super) fn strongest_user(self, owner: Owner) -> TarUser {
        let acts_as_owner = self.user.uid == 0 && !self.is_privileged && self.user != owner;
        TarUser { ids: acts_as_owner.then_some(owner), is_privileged: self.is_privileged }
    }
}

#[derive(Clone)]
pub struct ImageTar {
    pub(super) engine: Docker,
    container_id: String,
    pub(super) facts: TarFacts,
    pub(super) owner: Owner,
    user: TarUser,
}

impl ImageTar {
    /// It runs with all the privilege that it may have.
    pub fn new(engine: &Docker, container_id: &str, facts: TarFacts, owner: Owner) -> Self {
        let (engine, container_id) = (engine.clone(), container_id.to_owned());
        Self { engine, container_id, facts, owner, user: facts.strongest_user(owner) }
    }

    pub(super) fn running_as(self, user: TarUser) -> Self {
        Self { user, ..self }
    }

    /// Finds out which tar a running container has. `user` is the container's own.
    pub async fn probe(
        engine: &Docker,
        container: &Container,
        user: Owner,
        owner: Owner,
    ) -> Result<TarProbe, TransportError> {
        let is_privileged = user.uid == 0 && container.root_has_file_capabilities;
        let mut facts = TarFacts { flavor: Flavor::Gnu, user, is_privileged, has_shell: false };
        let tar = Self::new(engine, &container.id, facts, user);
        let version = tar.run(&["tar", "--version"]).await?;
        let Some(flavor) = diagnostics::flavor(&version) else {
            // A cut connection, or a container that is stopping, says nothing about the image.
            if diagnostics::was_cut_short(&version) {
                return Err(output::failure(&version, facts.flavor, "/", "gave no answer"));
            }
            return Ok(TarProbe::Unusable(format!(
                "`tar --version` said: {}",
                output::excerpt(&version)
            )));
        };
        facts.flavor = flavor;
        if flavor == Flavor::Busybox && (user != owner || !is_privileged) {
            facts.has_shell = tar.run(&["sh", "-c", "umask 0"]).await?.exit_code == Some(0);
        }
        Ok(TarProbe::Found(facts))
    }

    /// Runs a command that reads no input, and prints little.
    pub(super) async fn run(&self, words: &[&str]) -> Result<Transcript, TransportError> {
        let (mut said, mut process) =
            (output::transcript(), self.spawn(self.command(words)).await?);
        said.follow(&mut process, |said| output::check_size(said, 0).is_ok()).await?;
        output::check_size(&said, 0).map(|()| said)
    }

    /// The words that run tar in `directory`, with the options that every call needs.
    pub(super) fn tar_words<'a>(&self, options: &[&'a str], directory: &'a str) -> Vec<&'a str> {
        let needs_shell = self.facts.has_shell && !self.user.is_privileged;
        let shell = if needs_shell { &WITHOUT_UMASK[..] } else { &[] };
        // GNU tar would read a backslash in a path as an escape.
        let literally = if self.facts.flavor == Flavor::Gnu { &["--no-unquote"][..] } else { &[] };
        [shell, &["tar"], options, literally, &["--numeric-owner", "-C", directory]].concat()
    }

    pub(super) fn command(&self, words: &[&str]) -> Command {
        command(words, self.user.ids)
    }

    pub(super) async fn spawn(&self, command: Command) -> Result<Process, EngineError> {
        self.engine.spawn(&self.container_id, command).await
    }
}

/// A command for one of the image's programs. A `user` of `None` stands for the container's.
pub(super) fn command(words: &[impl AsRef<str>], user: Option<Owner>) -> Command {
    Command {
        words: words.iter().map(|word| word.as_ref().to_owned()).collect(),
        user: user.map(|user| format!("{}:{}", user.uid, user.gid)),
        // The container's own working directory may be gone, or closed to this user.
        workdir: Some("/".to_owned()),
        env: ENVIRONMENT.iter().map(|&entry| entry.to_owned()).collect(),
        ..Command::default()
    }
}
