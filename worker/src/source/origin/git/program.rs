//! Runs git so that nothing of it outlives its job or its worker.

use std::{
    env,
    ffi::OsStr,
    io,
    path::Path,
    process::Stdio,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use super::{Fault, diagnostics};

/// Older versions cannot be kept from reading the user's config.
const OLDEST_VERSION: (u32, u32) = (2, 32);
const MAX_RECORD_BYTES: u64 = 64 << 10;
const KEPT_STDERR_BYTES: usize = 8 << 10;

/// These hold for every command, also one that reads the caller's own config.
const SETTINGS: [&str; 9] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.logAllRefUpdates=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "fetch.writeCommitGraph=false",
    "fetch.unpackLimit=1",
    "checkout.workers=0",
    "pack.writeReverseIndex=false",
];

/// The variables by which a caller's own repository would take the place of ours.
const REPOSITORY_VARIABLES: [&str; 9] = [
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_QUARANTINE_PATH",
    "GIT_NAMESPACE",
    "GIT_SHALLOW_FILE",
    "GIT_GRAFT_FILE",
];

/// One run of git, or of ssh in git's stead.
pub(super) struct Program {
    command: Command,
    input: Vec<u8>,
    /// Whether it may ask the caller for a password, for which it must stay in the terminal's group.
    may_prompt: bool,
}

impl Program {
    /// Git in the repository `git_dir`, with no settings but ours, and with no way to a server.
    pub fn git(git_dir: &Path) -> Self {
        let mut program = Self::shell(r#"exec git "$@""#).isolated();
        program.in_repository(git_dir);
        program
    }

    /// The same with the caller's own environment and config.
    pub fn callers_git(git_dir: &Path) -> Self {
        let mut program = Self::shell(r#"exec git "$@""#).with_callers_settings();
        program.in_repository(git_dir);
        program
    }

    /// A line of shell, with the arguments as `"$@"`. The umask decides a checkout's modes.
    pub fn shell(line: &str) -> Self {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("umask 022; {line}"), "sh"]);
        Self { command, input: Vec::new(), may_prompt: false }
    }

    pub fn isolated(mut self) -> Self {
        self.command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).envs([
            ("LC_ALL", "C"),
            ("HOME", "/nonexistent"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_ATTR_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ALLOW_PROTOCOL", ""),
        ]);
        self.command.current_dir("/");
        self
    }

    pub fn with_callers_settings(mut self) -> Self {
        REPOSITORY_VARIABLES.iter().for_each(|name| _ = self.command.env_remove(name));
        self.may_prompt = std::fs::File::open("/dev/tty").is_ok();
        self.env("LC_ALL", "C")
    }

    fn in_repository(&mut self, git_dir: &Path) {
        self.command.env("GIT_DIR", git_dir);
        self.command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    }

    pub fn work_tree(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory).env("GIT_WORK_TREE", directory);
        self
    }

    pub fn args(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(words);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    /// It must be short, since it is written before any output is read.
    pub fn input(mut self, text: String) -> Self {
        self.input = text.into_bytes();
        self
    }

    pub async fn run(self) -> Result<(), Fault> {
        self.records(b'\n', &AtomicU64::default(), |_| Ok(())).await
    }

    /// Its output, which must be short.
    pub async fn text(self) -> Result<String, Fault> {
        let mut text = String::new();
        self.records(b'\n', &AtomicU64::default(), |line| {
            text += &format!("{}\n", String::from_utf8_lossy(line));
            if text.len() as u64 > MAX_RECORD_BYTES { Err(too_long()) } else { Ok(()) }
        })
        .await?;
        Ok(text.trim_end().to_owned())
    }

    /// Shows `each` the records of its output. `activity` goes up whenever it prints anything.
    /// Dropping the future kills it, with all its children.
    pub async fn records(
        mut self,
        separator: u8,
        activity: &AtomicU64,
        mut each: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let group = (!self.may_prompt).then(Group::new).transpose().map_err(not_started)?;
        if let Some(Group { id: Some(id), .. }) = group {
            self.command.process_group(id.as_raw_pid());
        }
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.command.kill_on_drop(true).spawn().map_err(not_started)?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            return Err(not_started(io::ErrorKind::BrokenPipe.into()));
        };
        // If it does not read its input, its exit status says why.
        let _ = stdin.write_all(&self.input).await;
        drop(stdin);

        let output = async {
            let (mut stdout, mut record) = (BufReader::new(stdout), Vec::new());
            while (&mut stdout).take(MAX_RECORD_BYTES).read_until(separator, &mut record).await? > 0
            {
                activity.fetch_add(1, Relaxed);
                if record.pop_if(|last| *last == separator).is_none()
                    && record.len() as u64 == MAX_RECORD_BYTES
                {
                    return Err(too_long());
                }
                each(&record)?;
                record.clear();
            }
            Ok(child.wait().await?)
        };
        let (status, stderr) = tokio::try_join!(output, end_of(stderr, activity))?;
        group.into_iter().for_each(Group::dissolve);
        if status.success() { Ok(()) } else { Err(diagnostics::read(status.code(), &stderr)) }
    }
}

async fn end_of(
    mut stream: impl AsyncRead + Unpin,
    activity: &AtomicU64,
) -> Result<Vec<u8>, Fault> {
    let mut end = Vec::with_capacity(2 * KEPT_STDERR_BYTES);
    while stream.read_buf(&mut end).await? > 0 {
        activity.fetch_add(1, Relaxed);
        end.drain(..end.len().saturating_sub(KEPT_STDERR_BYTES));
    }
    Ok(end)
}

fn too_long() -> Fault {
    Fault::Failed("git printed a name or a setting of more than 64 KiB".to_owned())
}

fn not_started(error: io::Error) -> Fault {
    match crate::retry::is_shortage(&error) {
        true => error.into(),
        false => Fault::unavailable(format!("/bin/sh cannot be started ({error})")),
    }
}

/// A process group that is killed when this is dropped. Its leader waits on a pipe from this
/// process, and so kills the group even if this process is killed itself.
struct Group {
    _leader: Child,
    id: Option<Pid>,
}

impl Group {
    fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "read _; kill -KILL 0"])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let id = leader.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self { _leader: leader, id })
    }

    /// Ends the leader alone. A daemon that the caller's credential helper has started stays.
    fn dissolve(mut self) {
        self.id = None;
        let _ = self._leader.start_kill();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // The leader has not been reaped yet, so no other group can have this id.
        self.id.into_iter().for_each(|id| _ = kill_process_group(id, Signal::KILL));
    }
}

/// The version of the git on the `PATH`, or why it cannot be used.
pub async fn git_version() -> Result<String, String> {
    let said = Program::shell("exec git --version").isolated().text().await;
    let said = said.map_err(|_| "git is not on the PATH; install it".to_owned())?;
    let mut numbers = said.split([' ', '.']).filter_map(|part| part.parse().ok());
    match numbers.next().zip(numbers.next()) {
        Some(version) if version >= OLDEST_VERSION => Ok(said),
        _ => Err(format!(
            "{said} is too old; install git {}.{} or later",
            OLDEST_VERSION.0, OLDEST_VERSION.1
        )),
    }
}
