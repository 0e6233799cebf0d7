//! What a `SRC` on the command line stands for: a path, a repository, an archive or a file.

use std::{
    ffi::OsStr,
    io::{self, IsTerminal},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use longshore_messages::{ArchiveOrigin, FileOrigin, GitOrigin, Job, Origin, Source};

use crate::{cli::exit::CliError, printable, source::origin::STDIN};

const ARCHIVE_ENDINGS: [&str; 7] = [".tar", ".tgz", ".gz", ".zst", ".xz", ".bz2", ".zip"];

#[derive(clap::Args)]
#[command(next_help_heading = "Repositories, archives and files")]
pub struct OriginArgs {
    /// Unpack each SRC that is a file, or a URL without #REF: a tar or a zip
    #[arg(long, conflicts_with = "job")]
    unpack: bool,
    /// Take -, a URL without #REF, or a local file as the content of the file DEST. Beside
    /// --unpack, this takes every SRC that is not named like an archive
    #[arg(long, conflicts_with = "job")]
    as_file: bool,
    /// The checksum that an archive or a file must have
    #[arg(long, value_name = "HEX", conflicts_with = "job")]
    sha256: Option<String>,
    /// Drop this many leading names from an archive's paths
    #[arg(long, value_name = "N", conflicts_with = "job")]
    strip_components: Option<u32>,
    /// The mode of a file given with --as-file, in octal [default: 644, or a local file's own]
    #[arg(long, requires = "as_file")]
    mode: Option<String>,
    /// Commits of history to load; 0 is all [default: 1]
    #[arg(long, value_name = "N")]
    depth: Option<u32>,
    /// Load a commit's files without a .git
    #[arg(long)]
    no_git_dir: bool,
    /// Fetch a repository's submodules too
    #[arg(long)]
    submodules: bool,
    /// Fetch a repository's files in Git LFS too
    #[arg(long)]
    lfs: bool,
}

impl OriginArgs {
    pub fn source(&self, src: &Path, dest: &str) -> Result<Source, CliError> {
        // A name that exists here is a path, whatever it looks like.
        let text = src.to_str().filter(|text| *text == "-" || src.symlink_metadata().is_err());
        match (text, text.and_then(|text| text.split_once('#'))) {
            (Some("-"), _) => self.standard_input(dest),
            (Some(text), _) if is_url(text) => self.url(text, dest),
            (_, Some((path, name))) if is_repository(path.as_ref()) => {
                Ok(repository(&absolute(path.as_ref())?, name, dest))
            }
            (_, Some((path, _))) if Path::new(path).is_dir() => Err(CliError::Usage(format!(
                "{} is not the top of a git repository; PATH#REF needs one",
                printable::path(path)
            ))),
            _ => self.path(src, dest),
        }
    }

    /// With both flags, the name decides.
    fn unpacks(&self, name: &str) -> bool {
        self.unpack && (!self.as_file || is_named_like_archive(name))
    }

    fn standard_input(&self, dest: &str) -> Result<Source, CliError> {
        if io::stdin().is_terminal() && !self.as_file {
            return Err(CliError::usage(
                "`-` reads a tar from stdin, which is a terminal; pipe one in",
            ));
        }
        Ok(match self.as_file {
            true => Source::file(FileOrigin::path(STDIN), dest),
            false => Source::archive(ArchiveOrigin::path(STDIN), dest),
        })
    }

    fn url(&self, text: &str, dest: &str) -> Result<Source, CliError> {
        let path = text.split('?').next().unwrap_or(text);
        Ok(match text.split_once('#') {
            None if path.trim_end_matches('/').ends_with(".git") || !text.starts_with("http") => {
                repository(text, "", dest)
            }
            None if self.unpacks(path) => Source::archive(ArchiveOrigin::url(text), dest),
            None if self.as_file => {
                let source = Source::file(FileOrigin::url(text), dest);
                into_directory(source, Path::new(path).file_name())
            }
            None if path != text || is_named_like_archive(path) => {
                let problem = "a URL is taken for a git repository; add --unpack for an archive, or --as-file for a file";
                return Err(CliError::usage(problem));
            }
            None => repository(text, "", dest),
            Some((url, name)) => repository(url, name, dest),
        })
    }

    fn path(&self, src: &Path, dest: &str) -> Result<Source, CliError> {
        let (path, shown) = (absolute(src)?, printable::path(src));
        if src.is_dir() || !(self.unpack || self.as_file) {
            let name = src.file_name().filter(|_| src.is_file());
            return Ok(into_directory(Source::copy(path, dest), name));
        }
        if self.unpacks(&path) {
            return Ok(Source::archive(ArchiveOrigin::path(path), dest));
        }
        let found = src
            .metadata()
            .map_err(|error| CliError::Usage(format!("cannot read {shown}: {error}")))?;
        let mut origin = FileOrigin::path(path);
        origin.mode =
            found.is_file().then(|| format!("{:03o}", found.permissions().mode() & 0o777));
        let mut source = into_directory(Source::file(origin, dest), src.file_name());
        // A file that travels inside its job has no name.
        source.into_directory = false;
        Ok(source)
    }

    /// Sets the fields that the flags name, on the sources that have them.
    pub fn apply_to(&self, source: &mut Source) {
        match &mut source.origin {
            Origin::Git(git) => {
                git.depth = self.depth.or(git.depth);
                git.git_dir = if self.no_git_dir { Some(false) } else { git.git_dir };
                git.submodules |= self.submodules;
                git.lfs |= self.lfs;
            }
            Origin::Archive(archive) => {
                archive.sha256 = self.sha256.clone().or(archive.sha256.take());
                archive.strip_components = self.strip_components.or(archive.strip_components);
            }
            Origin::File(file) => {
                file.sha256 = self.sha256.clone().or(file.sha256.take());
                file.mode = self.mode.clone().or(file.mode.take());
            }
            _ => {}
        }
    }

    /// Refuses a flag that fits no source. A checksum that is passed over would be a false comfort.
    pub fn check_use(&self, jobs: &[Job]) -> Result<(), CliError> {
        let count = |has: fn(&Origin) -> bool| {
            jobs.iter().flat_map(|job| &job.sources).filter(|source| has(&source.origin)).count()
        };
        let (archives, files) = (
            count(|it| matches!(it, Origin::Archive(_))),
            count(|it| matches!(it, Origin::File(_))),
        );
        let wants_git = self.depth.is_some() || self.no_git_dir || self.submodules || self.lfs;
        let misuses = [
            (
                self.unpack && archives == 0,
                "--unpack needs a SRC that is a file, or a URL without #REF",
            ),
            (
                self.as_file && files == 0,
                "--as-file needs a SRC that is -, a file, or a URL without #REF",
            ),
            (
                self.sha256.is_some() && archives + files != 1,
                "--sha256 needs exactly one SRC that is an archive (--unpack or -) or a file (--as-file)",
            ),
            (
                self.strip_components.is_some() && archives == 0,
                "--strip-components needs an archive; add --unpack",
            ),
            (
                wants_git && count(|it| matches!(it, Origin::Git(_))) == 0,
                "--depth, --no-git-dir, --submodules and --lfs need a SRC such as URL#REF, or PATH#REF for a local repository",
            ),
        ];
        let misuse = misuses.into_iter().find(|(applies, _)| *applies);
        misuse.map_or(Ok(()), |(_, problem)| Err(CliError::usage(problem)))
    }
}

/// A URL with a scheme, or git's `user@host:path`.
fn is_url(text: &str) -> bool {
    text.split_once(':').is_some_and(|(start, rest)| {
        !start.contains('/') && (rest.starts_with("//") || start.contains('@'))
    })
}

fn is_named_like_archive(name: &str) -> bool {
    ARCHIVE_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn is_repository(path: &Path) -> bool {
    !path.as_os_str().is_empty() && (path.join(".git").exists() || path.join("HEAD").is_file())
}

fn repository(url: &str, reference: &str, dest: &str) -> Source {
    let git = GitOrigin::new(url.strip_prefix("file://").unwrap_or(url));
    Source::git(if reference.is_empty() { git } else { git.reference(reference) }, dest)
}

/// As with `cp`, a file goes inside a DEST that ends in a slash or is a directory already.
fn into_directory(mut source: Source, file_name: Option<&OsStr>) -> Source {
    match file_name {
        Some(name) if source.dest.ends_with('/') || source.dest.ends_with("/.") => {
            source.dest = format!("{}/{}", source.dest, name.to_string_lossy());
        }
        name => source.into_directory = name.is_some(),
    }
    source
}

fn absolute(path: &Path) -> Result<String, CliError> {
    let path = std::path::absolute(path).map_err(CliError::usage)?;
    path.into_os_string().into_string().map_err(|path| {
        CliError::Usage(format!(
            "{} is not UTF-8, which a job cannot hold; make a symlink to it",
            printable::path(path)
        ))
    })
}
