//! One running command: how it starts, what passes through its streams, and how it is killed.

use std::{
    env,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use crate::{
    daemon::transfer,
    protocol::{End, Size, Start},
    sys::{self, READABLE, WRITABLE, Watch},
    table::Entry,
};

const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A command that outlives its kill by this many milliseconds is beyond this user's reach.
const KILL_TIME: u64 = 10_000;
const KILL_ROUNDS: u32 = 100;
/// No pipe holds more. What comes after that is not the command's.
const PIPE_BYTES: usize = 1 << 20;
/// What Ctrl-D sends.
const END_OF_FILE: u8 = 4;

pub struct Child {
    keeper: i32,
    /// Where no keeper inherits orphans, this entry of their environment gives them away.
    mark: Option<String>,
    report: File,
    input: Option<File>,
    /// Its output, and its errors.
    output: [Option<File>; 2],
    /// This stays open, or it would hang up on a command that has only closed its own streams.
    terminal: Option<File>,
    began: u64,
    timeout_at: u64,
    killed_at: Option<u64>,
    timed_out: bool,
    earlier_memory_kills: u64,
    pub attached_to: Option<u64>,
}

/// Our end and the command's end of one stream.
type Ends = (Option<File>, File);

impl Child {
    /// Fails with the exit code that a shell would give, and the reason.
    pub fn spawn(start: &Start, workdir: &Path, now: u64) -> Result<Self, (u8, String)> {
        let (program, cwd) =
            (start.words.first().map_or("", String::as_str), workdir.join(&start.cwd));
        if let Err(error) = fs::metadata(cwd.join(".")) {
            return Err((NOT_RUNNABLE, format!("cannot enter {}: {error}", cwd.display())));
        }
        Self::try_spawn(start, program, &cwd, now).map_err(|error| {
            let is_missing =
                error.kind() == ErrorKind::NotFound || !is_on_path(start, program, &cwd);
            let error = if is_missing {
                "it, or its interpreter, was not found".into()
            } else {
                error.to_string()
            };
            (
                if is_missing { NOT_FOUND } else { NOT_RUNNABLE },
                format!("cannot run {program}: {error}"),
            )
        })
    }

    fn try_spawn(start: &Start, program: &str, cwd: &Path, now: u64) -> io::Result<Self> {
        let [input, output, errors] = streams(start)?;
        let (report, keepers_end) = pipe()?;
        let mut command = Command::new(program);
        command.args(start.words.iter().skip(1)).current_dir(cwd);
        command.stdin(input.1).stdout(output.1).stderr(errors.1);
        if start.terminal.is_some() && env::var_os("TERM").is_none() {
            command.env("TERM", "xterm");
        }
        let mark = (!sys::has_subreapers())
            .then(|| format!("LONGSHORE_COMMAND={:x}", RandomState::new().hash_one(())));
        command.envs(start.env.iter().chain(&mark).filter_map(|entry| entry.split_once('=')));
        sys::add_keeper(&mut command, keepers_end.as_raw_fd(), start.terminal.is_some());
        let earlier_memory_kills = memory_kills();
        let keeper = command.spawn()?.id() as i32;
        [&input.0, &output.0, &errors.0].into_iter().flatten().for_each(sys::set_nonblocking);
        Ok(Self {
            keeper,
            mark,
            report,
            terminal: start
                .terminal
                .as_ref()
                .and(input.0.as_ref())
                .map(File::try_clone)
                .transpose()?,
            input: input.0,
            output: [output.0, errors.0],
            began: now,
            timeout_at: start.timeout_ms.map_or(u64::MAX, |limit| now.saturating_add(limit)),
            killed_at: None,
            timed_out: false,
            earlier_memory_kills,
            attached_to: None,
        })
    }

    /// Without an `entry`, nobody wants its output any more.
    pub fn watches(&self, entry: Option<&Entry>) -> [Watch; 4] {
        let watch = |file: &Option<File>, is_wanted: bool, events| match file {
            Some(file) if is_wanted => Watch::of(file, events),
            _ => Watch::of(&self.report, 0),
        };
        let has_input = entry.is_none_or(|entry| !entry.input.is_empty() || entry.is_input_closed);
        let [output, errors] = self
            .output
            .each_ref()
            .map(|file| watch(file, entry.is_none_or(Entry::has_room), READABLE));
        [output, errors, watch(&self.input, has_input, WRITABLE), Watch::of(&self.report, READABLE)]
    }

    pub fn deadline(&self) -> u64 {
        self.killed_at.map_or(self.timeout_at, |time| time + KILL_TIME)
    }

    /// Takes what has `happened` to its watches. Says whether it has ended.
    pub fn advance(
        &mut self,
        happened: [bool; 4],
        entry: Option<&mut Entry>,
        buffer: &mut [u8],
        now: u64,
    ) -> bool {
        let [has_output, has_errors, takes_input, has_ended] = happened;
        let mut unwanted = Entry::default();
        unwanted.refuse_input();
        let entry = entry.unwrap_or(&mut unwanted);
        let is_over = has_ended || (self.killed_at.is_some() && now >= self.deadline());
        for (index, has_some) in [has_output, has_errors].into_iter().enumerate() {
            let mut wanted = if is_over { PIPE_BYTES } else { has_some.into() };
            while let Some(pipe) = self.output[index].as_mut().filter(|_| wanted > 0) {
                match transfer(pipe.read(buffer)) {
                    None => self.output[index] = None,
                    Some(0) => break,
                    Some(count) => {
                        entry.print(index == 1, &buffer[..count], now);
                        wanted = wanted.saturating_sub(count);
                    }
                }
            }
        }
        if takes_input {
            self.feed(entry);
        }
        if is_over {
            let mut code = [0];
            let exit_code =
                (has_ended && self.report.read_exact(&mut code).is_ok()).then_some(code[0]);
            let out_of_memory =
                memory_kills() > self.earlier_memory_kills && self.killed_at.is_none();
            let duration_ms = now - self.began;
            entry.finish(
                End { exit_code, timed_out: self.timed_out, out_of_memory, duration_ms },
                now,
            );
        } else if now >= self.deadline() {
            self.timed_out = true;
            self.signal(sys::SIGKILL, now);
        }
        is_over
    }

    fn feed(&mut self, entry: &mut Entry) {
        let Some(pipe) = &mut self.input else { return };
        if entry.input.is_empty() {
            if self.terminal.is_some() {
                let _ = pipe.write(&[END_OF_FILE]);
            }
            self.input = None;
            return;
        }
        match transfer(pipe.write(entry.input.as_slices().0)) {
            Some(count) => drop(entry.input.drain(..count)),
            None => entry.refuse_input(),
        }
    }

    pub fn into_output(self) -> impl Iterator<Item = File> {
        self.output.into_iter().flatten()
    }

    pub fn resize(&self, size: &Size) {
        self.terminal
            .iter()
            .for_each(|master| sys::resize_terminal(master, size.rows, size.columns));
    }

    /// Signals the command and all that it has started.
    pub fn signal(&mut self, signal: i32, now: u64) {
        if signal != sys::SIGKILL {
            return descendants(self.keeper, self.mark.as_deref())
                .into_iter()
                .for_each(|pid| _ = sys::kill(pid, signal));
        }
        self.killed_at.get_or_insert(now);
        // The keeper would end with the command, and so let go of the others.
        sys::kill(self.keeper, sys::SIGSTOP);
        for _ in 0..KILL_ROUNDS {
            // A whole group goes at once, which a fork bomb cannot outrun.
            let kill = |pid: &i32| (sys::kill(-pid, signal) == 0) | (sys::kill(*pid, signal) == 0);
            if descendants(self.keeper, self.mark.as_deref()).into_iter().filter(kill).count() == 0
            {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        sys::kill(self.keeper, sys::SIGCONT);
    }
}

fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// Its input, its output and its errors.
fn streams(start: &Start) -> io::Result<[Ends; 3]> {
    if let Some(size) = &start.terminal {
        let open = |path: PathBuf| {
            File::options().read(true).write(true).custom_flags(sys::O_NOCTTY).open(path)
        };
        let master = open("/dev/ptmx".into())?;
        let slave = open(format!("/dev/pts/{}", sys::unlock_terminal(&master)?).into())?;
        sys::resize_terminal(&master, size.rows, size.columns);
        return Ok([
            (Some(master.try_clone()?), slave.try_clone()?),
            (Some(master), slave.try_clone()?),
            (None, slave),
        ]);
    }
    let (input, output) = (pipe()?, pipe()?);
    let errors = match start.merges_streams {
        true => (None, output.1.try_clone()?),
        false => pipe().map(|(ours, its)| (Some(ours), its))?,
    };
    Ok([(Some(input.1), input.0), (Some(output.0), output.1), errors])
}

/// The search for a missing program fails as "denied" if `PATH` has a directory that is closed to this user.
fn is_on_path(start: &Start, program: &str, cwd: &Path) -> bool {
    let own =
        start.env.iter().rev().find_map(|entry| entry.strip_prefix("PATH=").map(str::to_owned));
    let path = own.or(env::var("PATH").ok()).unwrap_or(DEFAULT_PATH.to_owned());
    program.contains('/')
        || path.split(':').any(|directory| cwd.join(directory).join(program).is_file())
}

/// The live processes below the keeper, those that have the mark, and those in their sessions.
fn descendants(keeper: i32, mark: Option<&str>) -> Vec<i32> {
    let describe = |entry: fs::DirEntry| {
        let pid: i32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name comes before the last bracket, and may hold anything.
        let fields: Vec<_> = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?)
            .ok()?
            .split_whitespace()
            .collect();
        let number = |index: usize| fields.get(index)?.parse::<i32>().ok();
        // A process whose first thread has ended looks dead, and is not.
        let is_alive = *fields.first()? != "Z" || number(17)? > 1;
        let is_marked = mark.is_some_and(|mark| {
            let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes())
        });
        Some((pid, [if is_marked { keeper } else { number(1)? }, number(3)?], is_alive))
    };
    let mut others: Vec<_> =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe).collect();
    let (mut unvisited, mut alive) = (vec![keeper], Vec::new());
    while let Some(above) = unvisited.pop() {
        for (pid, _, is_alive) in
            others.extract_if(.., |(_, parent_and_session, _)| parent_and_session.contains(&above))
        {
            unvisited.push(pid);
            alive.extend(is_alive.then_some(pid));
        }
    }
    alive
}

/// How often the kernel has killed in this container for want of memory.
fn memory_kills() -> u64 {
    let count = |file| {
        fs::read_to_string(file)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
        .into_iter()
        .find_map(count)
        .unwrap_or(0)
}
