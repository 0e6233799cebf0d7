//! The rules that only the caller's own git knows. They go into the job, since a worker has none
//! of its producers' settings.

use std::{
    collections::{HashMap, HashSet},
    env,
    ffi::OsStr,
    fmt::Display,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use longshore_messages::{Origin, Source, Unreadable};
use tokio_util::sync::CancellationToken;

use crate::{
    cli::exit::CliError,
    printable,
    source::origin,
    source::tree::{
        self, Flow, Limits, Omission, Roots, Rules, Step, Tree, TreeError, TreeErrorKind, Walk,
    },
};

/// It asks git once for each directory, however many jobs a batch has.
#[derive(Default)]
pub struct GlobalIgnore(HashMap<PathBuf, Settings>);

/// What the caller's git has beside a repository's own config.
struct Settings {
    patterns: Vec<String>,
    /// Whether git may ignore more in some repository than `patterns` say.
    may_ignore_more: bool,
}

impl GlobalIgnore {
    pub fn apply_to(&mut self, source: &mut Source) -> Result<(), CliError> {
        if !source.gitignore || matches!(source.origin, Origin::Git(_) | Origin::File(_)) {
            return Ok(());
        }
        // An archive, or a path that only the worker has, lies in none of the caller's repositories.
        let here = source
            .origin
            .path()
            .and_then(|path| fs::canonicalize(path).ok())
            .filter(|path| path.is_dir());
        let directory = here.clone().unwrap_or("/".into());
        let settings = match self.0.get(&directory) {
            Some(known) => known,
            None => {
                let settings = Settings::in_directory(&directory)?;
                self.0.entry(directory).or_insert(settings)
            }
        };
        source.global_ignore.splice(..0, settings.patterns.iter().cloned());
        if let Some(top) = here.filter(|_| settings.may_ignore_more) {
            let missed = ignored_by_git_alone(source, top)?;
            source.exclude.extend(missed);
        }
        Ok(())
    }
}

impl Settings {
    fn in_directory(directory: &Path) -> Result<Self, CliError> {
        let files = global_values(directory, &["--path", "--get-all", "core.excludesFile"])?;
        let file = files.last().map(|file| OsStr::from_bytes(file).into()).or_else(default_file);
        let mut patterns = Vec::new();
        if let Some(file) = file.filter(|file| !file.as_os_str().is_empty()) {
            let work_tree = directory.ancestors().find(|above| above.join(".git").exists());
            patterns = read_patterns(&work_tree.unwrap_or(directory).join(file))?;
        }
        let query = ["--name-only", "--get-regexp", r"^includeif\.|^core\.ignorecase$"];
        Ok(Self { patterns, may_ignore_more: !global_values(directory, &query)?.is_empty() })
    }
}

fn default_file() -> Option<PathBuf> {
    let config = env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(config.or_else(|| Some(env::home_dir()?.join(".config")))?.join("git/ignore"))
}

/// What `git config` finds, without what the repository itself sets. Nothing, if there is no git.
fn global_values(directory: &Path, query: &[&str]) -> Result<Vec<Vec<u8>>, CliError> {
    let failed = |cause: &dyn Display| unusable("cannot read your git config", cause);
    let output = match git(directory, &[&["config", "-z", "--show-scope"], query].concat()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        output => output.map_err(|error| failed(&error))?,
    };
    // 1 means that nothing is set.
    if !matches!(output.status.code(), Some(0 | 1)) {
        return Err(failed(&String::from_utf8_lossy(output.stderr.trim_ascii())));
    }
    let words: Vec<_> = output.stdout.split(|&byte| byte == 0).collect();
    let entries = words.as_chunks().0.iter();
    let global = entries.filter(|[scope, _]| !matches!(*scope, b"local" | b"worktree"));
    Ok(global.map(|[_, value]| value.to_vec()).collect())
}

fn read_patterns(file: &Path) -> Result<Vec<String>, CliError> {
    let failed = |cause: &dyn Display| {
        unusable(&format!("cannot read your global ignore file {}", file.display()), cause)
    };
    let bytes = match fs::read(file) {
        Err(error) if tree::is_missing(&error) => return Ok(Vec::new()),
        bytes => bytes.map_err(|error| failed(&error))?,
    };
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines();
    // A job holds no carriage return, which the usual rule for macOS's folder icons has.
    Ok(lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| line.replace("[\r]", "\r").replace('\r', "[[:cntrl:]]"))
        .map(|line| line.replace(char::REPLACEMENT_CHARACTER, NOT_ASCII))
        .collect())
}

/// A job holds only UTF-8. This pattern stands for a byte that is not.
const NOT_ASCII: &str = "[! -~]";

/// Patterns for the entries that the source selects although git ignores them. An `includeIf` can
/// give each nested repository another global file, and a job has no field for `core.ignoreCase`.
fn ignored_by_git_alone(source: &Source, top: PathBuf) -> Result<Vec<String>, CliError> {
    let (mut ignored, mut missed) = (HashSet::new(), Vec::new());
    let visit = |path: &[u8], step: Step<'_>| {
        let place = tree::join(&top, path);
        let is_left_out = matches!(step, Step::LeftOut(Omission::Excluded | Omission::Ignored));
        if !is_left_out && ignored.remove(&place) {
            missed.push(pattern_for(path));
            return Ok(Flow::Prune);
        }
        if matches!(step, Step::Enter(_)) && (path.is_empty() || place.join(".git").exists()) {
            ignored.extend(ignored_in(&place));
        }
        Ok::<_, TreeError>(if place.ends_with(".git") { Flow::Prune } else { Flow::Continue })
    };
    // A worker may be able to read what the caller, and so the caller's git, cannot.
    let mut source = source.clone();
    source.unreadable = Unreadable::Skip;
    let tree =
        Tree::open(origin::label(&source), top.clone(), Roots::anywhere(), Rules::of(&source));
    let stop = CancellationToken::new();
    let walked = tree.and_then(|tree| Walk::counting(&tree, Limits::NONE, &stop).run(visit));
    match walked {
        // The job's own walk fails in the same way, and gives a verdict.
        Err(TreeError {
            kind:
                TreeErrorKind::RulesOutOfReach(_)
                | TreeErrorKind::DamagedIndex(_)
                | TreeErrorKind::Limit(_),
            ..
        })
        | Ok(_) => Ok(missed),
        Err(error) => Err(CliError::usage(error)),
    }
}

/// Nothing, if git does not take `directory` for part of a repository, or ignores it as a whole.
fn ignored_in(directory: &Path) -> Vec<PathBuf> {
    let ask =
        |query: &[&str]| git(directory, query).map(|output| output.stdout).unwrap_or_default();
    if !directory.join(".git").exists() && !ask(&["check-ignore", "--no-index", "."]).is_empty() {
        return Vec::new();
    }
    let listing =
        ask(&["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]);
    let names = listing.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    let paths: Vec<_> = names.map(|name| tree::join(directory, name)).collect();
    // Git also lists a directory that merely holds nothing else than ignored entries.
    let parents: HashSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
    paths
        .iter()
        .filter(|path| *path != directory && !parents.contains(path.as_path()))
        .cloned()
        .collect()
}

fn pattern_for(path: &[u8]) -> String {
    let quote = |character: char| match character {
        '\n' | '\r' => "[[:cntrl:]]".to_owned(),
        '\\' | '*' | '?' | '[' | ' ' => format!("\\{character}"),
        _ => character.to_string(),
    };
    let mut pattern = "/".to_owned();
    for chunk in path.utf8_chunks() {
        pattern.extend(chunk.valid().chars().map(quote));
        pattern.push_str(&NOT_ASCII.repeat(chunk.invalid().len()));
    }
    pattern
}

fn git(directory: &Path, arguments: &[&str]) -> io::Result<Output> {
    let mut command = Command::new("git");
    // A hook has these set for its own repository.
    command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    // The monitor is a program that the tree's own config may name.
    command.arg("-C").arg(directory).args(["-c", "core.fsmonitor="]).args(arguments).output()
}

fn unusable(what: &str, cause: &dyn Display) -> CliError {
    let message = format!("{what}: {cause}; repair that, or import without `gitignore`");
    CliError::Usage(printable::text(message))
}
