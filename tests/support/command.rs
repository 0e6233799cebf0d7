//! Running programs, above all the real binary.

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Sandbox, wait_for, wait_until};

/// The binary that was built beside the tests.
pub fn binary() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let binary = tests.ancestors().nth(2).unwrap().join("longshore");
    assert!(binary.exists(), "{} is missing: run scripts/test", binary.display());
    binary
}

/// Root's `import` would take `direct` wherever it can, and leave the other ways untested. So it
/// runs without one of the capabilities for that, as any other user's would.
pub fn longshore(arguments: &[&str]) -> Command {
    let command = longshore_at_full_privilege(arguments);
    match arguments.first() == Some(&"import") && is_root() {
        true => wrapped(&["setpriv", "--bounding-set", "-sys_ptrace"], &command),
        false => command,
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn longshore_at_full_privilege(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    command
}

/// The same command, run through `wrapper`: a program and its first arguments.
pub fn wrapped(wrapper: &[&str], inner: &Command) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(inner.get_program()).args(inner.get_args());
    command.envs(inner.get_envs().map(|(name, value)| (name, value.unwrap())));
    command
}

/// The terminal event of `longshore import --job`.
#[track_caller]
pub fn import_job(job: &Value) -> Value {
    let command =
        if job["transport"] == "direct" { longshore_at_full_privilege } else { longshore };
    command(&["import", "--json", "--job", "-"]).run_with(job.to_string()).json()
}

/// The terminal event of `longshore import SRC CONTAINER:DEST`.
#[track_caller]
pub fn import(source: impl AsRef<Path>, sandbox: &Sandbox, dest: &str, flags: &[&str]) -> Value {
    let target = format!("{}:{dest}", sandbox.name);
    let command = if flags.contains(&"direct") { longshore_at_full_privilege } else { longshore };
    command(&["import", "--json"]).arg(source.as_ref()).arg(target).args(flags).run().json()
}

#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(json) = serde_json::from_str(&self.stdout) else { panic!("not JSON: {self:#?}") };
        json
    }

    /// Gives its stdout.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout.trim_end()
    }

    #[track_caller]
    pub fn assert_exit(&self, code: i32, saying: &str) {
        assert!(
            self.code == Some(code)
                && (self.stderr.contains(saying) || self.stdout.contains(saying)),
            "{self:#?}"
        );
    }
}

pub trait Run {
    fn start(&mut self) -> Running;

    /// Like [`Self::start`], for a program that is to wait for input that never comes.
    fn start_with_open_input(&mut self) -> Running;

    #[track_caller]
    fn run(&mut self) -> Ran {
        self.run_with("")
    }

    fn run_with(&mut self, input: impl AsRef<[u8]>) -> Ran;
}

impl Run for Command {
    fn start(&mut self) -> Running {
        Running::new(self.stdin(Stdio::null()))
    }

    fn start_with_open_input(&mut self) -> Running {
        Running::new(self.stdin(Stdio::piped()))
    }

    #[track_caller]
    fn run_with(&mut self, input: impl AsRef<[u8]>) -> Ran {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).unwrap();
        file.rewind().unwrap();
        let mut running = Running::new(self.stdin(file));
        running.child.wait().unwrap();
        running.finish()
    }
}

/// Killed when dropped. If a test is failing, its stderr is shown then.
pub struct Running {
    child: Child,
    outputs: TempDir,
    is_finished: bool,
}

impl Running {
    fn new(command: &mut Command) -> Self {
        let outputs = TempDir::new().unwrap();
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(outputs.path().join(name)).unwrap());
        let child = command
            .stdout(stdout)
            .stderr(stderr)
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, outputs, is_finished: false }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.outputs.path().join(name)).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.output("stdout")
    }

    pub fn stderr(&self) -> String {
        self.output("stderr")
    }

    #[track_caller]
    pub fn wait_until_it_says(&self, words: &str) {
        wait_until(words, || self.stderr().contains(words));
    }

    /// Writes to an input that was left open.
    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        self.is_finished = true;
        Ran { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() && !self.is_finished {
            let stderr = self.stderr();
            let last: Vec<_> = stderr.lines().rev().take(15).collect();
            last.iter().rev().for_each(|line| eprintln!("[{}] {line}", self.pid()));
        }
    }
}
