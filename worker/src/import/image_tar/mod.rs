//! The image's own tar: which one it is, whom it runs as, and how it is called.
//!
//! Sandboxed code may have planted it. So it gets no more privilege than the container's user
//! has, paths reach it only as arguments, and all that it prints is bounded.

mod listing;
mod output;
mod unpack;

use longshore_messages::{ErrorCode, Owner, Warning, WarningCode};

use self::output::Transcript;
pub(super) use self::unpack::Receipt;
use crate::{
    archive::Unpacker,
    engine::{Command, Container, Engine},
    failure::Failure,
    printable,
};

/// Its complaints must be in English, and GNU tar would take further options from the image.
const ENVIRONMENT: &[&str] = &["LC_ALL=C", "TAR_OPTIONS="];
/// Unless it is root, busybox tar applies the umask whatever it is told.
const WITHOUT_UMASK: [&str; 4] = ["sh", "-c", r#"umask 0 && exec "$@""#, "sh"];

#[derive(Clone, Copy, PartialEq)]
enum Flavor {
    Gnu,
    Busybox,
}

#[derive(Clone)]
pub(super) struct ImageTar {
    engine: Engine,
    container_id: String,
    flavor: Flavor,
    /// Set where it runs as the owner instead of as the container's root.
    lesser_user: Option<Owner>,
    /// Whether the container's user may write anywhere and give files away.
    user_is_privileged: bool,
    user_is_owner: bool,
    has_shell: bool,
    /// Whether what it makes is the owner's already, without being given away.
    needs_no_chown: bool,
}

impl ImageTar {
    /// Fails as `dest_not_writable` if there is no tar that can give files to `owner`.
    pub async fn find(
        engine: &Engine,
        container: &Container,
        user: Owner,
        owner: Owner,
        has_symlinks: bool,
    ) -> Result<Self, Failure> {
        let unusable = |obstacle: String| Failure::new(ErrorCode::DestNotWritable, obstacle);
        if user.uid != 0 && user != owner {
            return Err(unusable(format!(
                "that runs as the container's user {}:{}, who cannot give files to {}:{}; leave out `owner`",
                user.uid, user.gid, owner.uid, owner.gid
            )));
        }
        let mut tar = Self {
            engine: engine.clone(),
            container_id: container.id.clone(),
            flavor: Flavor::Gnu,
            lesser_user: None,
            user_is_privileged: user.uid == 0 && container.root_rules_files,
            user_is_owner: user == owner,
            has_shell: false,
            needs_no_chown: false,
        };
        // A tar that is not there shows as a refusal on some engines, and as output on others.
        let version = tar.ask(&["tar", "--version"]).await?;
        tar.flavor = match version.to_lowercase() {
            text if text.contains("gnu tar") => Flavor::Gnu,
            text if text.contains("busybox") => Flavor::Busybox,
            _ => {
                return Err(unusable(format!(
                    "it has neither GNU nor busybox tar (`tar --version` said: {version}); add one to the image"
                )));
            }
        };
        // Busybox does not set the owner of a symlink, so it has to make them as their owner.
        let is_busybox = tar.flavor == Flavor::Busybox;
        if user != owner && (!tar.user_is_privileged || (is_busybox && has_symlinks)) {
            tar.lesser_user = Some(owner);
        }
        if is_busybox && tar.traits().is_unprivileged {
            tar.has_shell = tar.ask(&["sh", "-c", "umask 0 && echo yes"]).await? == "yes";
        }
        Ok(tar)
    }

    /// Whether its result is the same as the engine's own unpacker's.
    pub fn is_faithful(&self) -> bool {
        self.flavor == Flavor::Gnu
    }

    pub fn traits(&self) -> Unpacker {
        let is_unprivileged = !self.user_is_privileged || self.lesser_user.is_some();
        Unpacker { is_unprivileged, is_hasty: self.flavor == Flavor::Busybox }
    }

    /// The same tar, for a directory that is new and belongs to the owner. If it runs as the owner,
    /// it can spare two system calls a file: no set-gid directory there passes on another group.
    pub fn for_new_directory(&self) -> Self {
        Self { needs_no_chown: self.user_is_owner || self.lesser_user.is_some(), ..self.clone() }
    }

    /// The same tar with all the privilege that it may have, where that is of use.
    pub fn as_containers_user(&self) -> Self {
        Self { lesser_user: self.lesser_user.filter(|_| !self.user_is_privileged), ..self.clone() }
    }

    /// What the producer should know about anything that this tar unpacks into `directory`.
    pub fn warning(&self, directory: &str) -> Option<Warning> {
        let traits = self.traits();
        (traits.is_hasty && traits.is_unprivileged && !self.has_shell).then(|| {
            let message = "busybox tar applied its umask, and the image has no `sh` to clear that; write permission for group and others may be lost";
            Warning::new(WarningCode::ModeNotKept, message, printable::path(directory))
        })
    }

    /// What a short command prints, or why it cannot run.
    async fn ask(&self, words: &[&str]) -> Result<String, Failure> {
        let exec_id =
            self.engine.create_exec(&self.container_id, self.command(words, false)).await?;
        let exec = match self.engine.start_exec(&exec_id).await {
            Err(error) if error.to_string().contains("executable") => return Ok(error.to_string()),
            exec => exec?,
        };
        let transcript = Transcript::record(exec.output, || 0).await;
        transcript.check_size()?;
        // A cut connection, or an engine that is stopping, says nothing about the image.
        let words = transcript.words();
        if words.is_empty() || words.contains("stopped") || words.contains("not running") {
            let message = format!(
                "the container gave no answer about its tar ({words}); check the container and the engine's log"
            );
            return Err(Failure::new(ErrorCode::EngineError, message));
        }
        Ok(words)
    }

    /// `tar` with the options that every call needs, working in `directory`.
    fn tar_command(
        &self,
        options: &[&str],
        directory: &str,
        names: &[&str],
        reads_input: bool,
    ) -> Command {
        let shell = if self.has_shell { &WITHOUT_UMASK[..] } else { &[] };
        // GNU tar would read a backslash in a path as an escape.
        let literally = if self.flavor == Flavor::Gnu { &["--no-unquote"][..] } else { &[] };
        let always = ["--numeric-owner", "-f", "-", "-C", directory];
        self.command(&[shell, &["tar"], options, literally, &always, names].concat(), reads_input)
    }

    fn command(&self, words: &[&str], reads_input: bool) -> Command {
        Command {
            words: words.iter().map(|&word| word.to_owned()).collect(),
            user: self.lesser_user.map(|user| format!("{}:{}", user.uid, user.gid)),
            env: ENVIRONMENT,
            reads_input,
        }
    }
}
