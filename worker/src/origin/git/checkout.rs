//! Makes the tree that a sandbox gets: a commit's files, and a `.git` with only what it reaches.

use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
    time::Duration,
};

use longshore_messages::{Warning, WarningCode};

use super::{
    Fault, Fetch, GitCause, Location, Options, Pin, Store, diagnostics,
    layout::{self, Config},
    lfs,
    program::Program,
    submodules::{self, Gitlink},
};
use crate::{
    blocking,
    cache::{InUse, remove_tree},
    printable,
    tree::{self, Limit, Limits},
};

/// A repository can be its own submodule.
const MAX_SUBMODULE_LEVELS: usize = 16;
const MAX_SUBMODULES: usize = 2000;
const STORE_POLL: Duration = Duration::from_millis(50);

/// One checkout in the making, with all its submodules.
pub(super) struct Checkout<'a> {
    fetch: &'a Fetch<'a>,
    options: Options,
    label: PathBuf,
    top: PathBuf,
    /// What is left of the limits.
    left: Limits,
    submodule_count: usize,
    pub warnings: Vec<Warning>,
    pub has_transferred: bool,
}

/// What a commit has that takes more than a plain checkout.
#[derive(Default)]
struct Extras {
    gitlinks: Vec<Gitlink>,
    has_attributes: bool,
}

impl<'a> Checkout<'a> {
    pub fn new(fetch: &'a Fetch<'a>, options: Options, location: &Location) -> Self {
        Self {
            fetch,
            options,
            label: location.to_string().into(),
            top: PathBuf::new(),
            left: fetch.limits,
            submodule_count: 0,
            warnings: Vec::new(),
            has_transferred: false,
        }
    }

    pub async fn build(
        &mut self,
        store: Store,
        location: &Location,
        pin: &Pin,
        scratch: &InUse,
    ) -> Result<(), Fault> {
        layout::make_directory(&scratch.content())?;
        self.top = scratch.content().canonicalize()?;
        self.repository(store, location, pin, &self.top.clone(), 0).await
    }

    /// Fills the empty directory `work_tree`, which has no symlink in its path.
    async fn repository(
        &mut self,
        store: Store,
        location: &Location,
        pin: &Pin,
        work_tree: &Path,
        level: usize,
    ) -> Result<(), Fault> {
        let git_dir = work_tree.join(".git");
        layout::init(&git_dir, &config(location, pin), Some(&store.objects()))?;
        layout::write_shallow(&git_dir, &store.boundary)?;
        self.has_transferred |= store.was_fetched;
        if store.lacks_history {
            let message = "the repository is a shallow clone itself, and has less history than `depth` asks for";
            self.warn(WarningCode::HistoryIncomplete, message, work_tree);
        }
        let has_git_dir = self.options.has_git_dir;
        let history =
            async { if has_git_dir { write_history(&git_dir, pin).await } else { Ok(()) } };
        let written = tokio::try_join!(self.write_files(work_tree, pin), history);
        let extras = match written.map_err(diagnostics::blame_store) {
            Ok((extras, ())) => extras,
            Err(fault) if diagnostics::is(&fault, GitCause::Corrupt) => {
                store.discard();
                return Err(fault);
            }
            Err(fault) => return Err(fault),
        };
        if extras.has_attributes {
            self.large_files(&store, location, pin, work_tree).await?;
        }
        let config = self.submodules(extras.gitlinks, location, pin, work_tree, level).await?;
        if has_git_dir {
            config.write(&git_dir)?;
            Ok(fs::remove_file(git_dir.join(layout::ALTERNATES))?)
        } else {
            Ok(blocking::run(move |_| remove_tree(&git_dir)).await?)
        }
    }

    /// Counts the files against the limits first, since a tiny pack can hold a vast tree.
    async fn write_files(&mut self, work_tree: &Path, pin: &Pin) -> Result<Extras, Fault> {
        let git = || Program::git(&work_tree.join(".git")).work_tree(work_tree);
        let (mut extras, mut directories_left) = (Extras::default(), self.fetch.limits.files);
        let count = |record: &[u8]| {
            // A record is `MODE TYPE ID SIZE\tPATH`.
            let mut halves = record.splitn(2, |&byte| byte == b'\t');
            let fields = String::from_utf8_lossy(halves.next().unwrap_or_default());
            let path = halves.next().unwrap_or_default();
            let fields: Vec<_> = fields.split_ascii_whitespace().collect();
            let [_, kind, id, size] = fields[..] else { return Ok(()) };
            let left = if kind == "tree" { &mut directories_left } else { &mut self.left.files };
            *left = left.checked_sub(1).ok_or(Limit::Files)?;
            self.left.bytes =
                self.left.bytes.checked_sub(size.parse().unwrap_or(0)).ok_or(Limit::Bytes)?;
            extras.has_attributes |= path.ends_with(b".gitattributes");
            if kind == "commit" && extras.gitlinks.len() <= MAX_SUBMODULES {
                extras
                    .gitlinks
                    .extend(Pin::of_commit(id).map(|pin| Gitlink { path: path.to_vec(), pin }));
            }
            Ok(())
        };
        let listing = git().args(["ls-tree", "-r", "-t", "-l", "-z", &pin.commit]);
        listing.records(0, &AtomicU64::default(), count).await?;
        git().args(["read-tree", "--reset", "-u", &pin.commit]).run().await?;
        Ok(extras)
    }

    async fn large_files(
        &mut self,
        store: &Store,
        location: &Location,
        pin: &Pin,
        work_tree: &Path,
    ) -> Result<(), Fault> {
        let pointers = lfs::pointers(work_tree).await?;
        let Some(first) = pointers.first() else { return Ok(()) };
        if !self.options.has_lfs {
            let message = "this file is in Git LFS and holds only its pointer, as do any others like it; set `lfs` to fetch their content";
            self.warn(WarningCode::LfsSkipped, message, &tree::join(work_tree, &first.path));
            return Ok(());
        }
        let bytes = pointers.iter().map(|pointer| pointer.size).fold(0, u64::saturating_add);
        self.left.bytes = self.left.bytes.checked_sub(bytes).ok_or(Limit::Bytes)?;
        let fill = lfs::fill(self.fetch, store, location, pin, work_tree, pointers);
        self.has_transferred |= Box::pin(fill).await?;
        Ok(())
    }

    /// Gives the repository's config, which lists the submodules that were checked out.
    async fn submodules(
        &mut self,
        gitlinks: Vec<Gitlink>,
        parent: &Location,
        parent_pin: &Pin,
        work_tree: &Path,
        level: usize,
    ) -> Result<Config, Fault> {
        let mut config = config(parent, parent_pin);
        let Some(first) = gitlinks.first() else { return Ok(config) };
        if !self.options.has_submodules {
            let message = "this is a submodule and is left empty, as are any others; set `submodules` to fetch them";
            self.warn(WarningCode::SubmodulesSkipped, message, &tree::join(work_tree, &first.path));
            return Ok(config);
        }
        self.submodule_count += gitlinks.len();
        if level >= MAX_SUBMODULE_LEVELS || self.submodule_count > MAX_SUBMODULES {
            return Err(Limit::Submodules(MAX_SUBMODULES, MAX_SUBMODULE_LEVELS).into());
        }
        let declared = submodules::declared(&work_tree.join(".git"), parent_pin).await?;
        let upstream = submodules::upstream(&self.fetch.origins.grants.roots, parent).await?;
        for Gitlink { path, pin } in gitlinks {
            let directory = tree::join(work_tree, &path);
            let Some(submodule) = declared.iter().find(|each| each.path == path && each.is_wanted)
            else {
                let message = "this submodule is left empty, since `.gitmodules` gives it no URL, or says not to update it";
                self.warn(WarningCode::SubmodulesSkipped, message, &directory);
                continue;
            };
            let link = format!(
                "has the submodule {}",
                printable::path(std::ffi::OsStr::from_bytes(&path))
            );
            let location = submodule
                .location(parent, upstream.as_deref())
                .map_err(|fault| fault.behind(link.clone()))?;
            let filled = Box::pin(self.submodule(&location, &pin, &directory, level + 1)).await;
            filled.map_err(|fault| fault.behind(format!("{link} at {location}")))?;
            let settings = [("active", "true"), ("url", &location.origin_url())];
            config = config.section("submodule", Some(&submodule.name), &settings);
        }
        Ok(config)
    }

    async fn submodule(
        &mut self,
        location: &Location,
        pin: &Pin,
        directory: &Path,
        level: usize,
    ) -> Result<(), Fault> {
        if let Location::Remote(url) = location {
            self.fetch.origins.allow(url)?;
        }
        location.check_path(self.fetch.origins).await?;
        check_own(directory)?;
        // Giving up the slot here would throw away the checkout that is half made.
        let store = loop {
            match Store::with_commit(self.fetch, location, pin, self.options.depth).await {
                Err(Fault::Busy) => tokio::time::sleep(STORE_POLL).await,
                store => break store?,
            }
        };
        self.repository(store, location, pin, directory, level).await
    }

    /// Warns once for each code, at the first path that earns it.
    fn warn(&mut self, code: WarningCode, message: &str, path: &Path) {
        if self.warnings.iter().all(|warning| warning.code != code) {
            let shown = tree::join(
                &self.label,
                path.strip_prefix(&self.top).unwrap_or(path).as_os_str().as_bytes(),
            );
            self.warnings.push(Warning::new(code, message, printable::path(shown)));
        }
    }
}

/// A crafted commit can give a symlink and a directory one name, and so lead a write out of the tree.
pub(super) fn check_own(path: &Path) -> Result<(), Fault> {
    match path.canonicalize()? == path {
        true => Ok(()),
        false => Err(Fault::Failed("its commit has two entries with one name".to_owned())),
    }
}

fn branch_of(pin: &Pin) -> Option<&str> {
    pin.name.as_deref()?.strip_prefix("refs/heads/")
}

fn config(location: &Location, pin: &Pin) -> Config {
    // A copy changes every file's inode, owner and ctime. Without the last two settings git would
    // take the whole index for stale, and commands such as `git apply --index` would refuse.
    let core = [
        ("fileMode", "true"),
        ("bare", "false"),
        ("logAllRefUpdates", "true"),
        ("checkStat", "minimal"),
        ("trustCtime", "false"),
    ];
    let origin =
        [("url", &*location.origin_url()), ("fetch", "+refs/heads/*:refs/remotes/origin/*")];
    let config = Config::for_commit(&pin.commit).section("core", None, &core).section(
        "remote",
        Some("origin"),
        &origin,
    );
    match branch_of(pin).zip(pin.name.as_deref()) {
        Some((branch, name)) => {
            config.section("branch", Some(branch), &[("remote", "origin"), ("merge", name)])
        }
        None => config,
    }
}

/// Packs what the commit reaches into the repository's own objects, and sets its refs.
async fn write_history(git_dir: &Path, pin: &Pin) -> Result<(), Fault> {
    let commit = &pin.commit;
    // Without a window git reuses the deltas that it has, and looks for no new ones.
    let packing = ["pack-objects", "--revs", "--quiet", "--window=0", "--delta-base-offset"];
    let git = Program::git(git_dir).args(packing).args([git_dir.join("objects/pack/pack")]);
    git.input(format!("{commit}\n")).run().await?;

    let (head, names) = match (branch_of(pin), &pin.name) {
        (Some(branch), Some(name)) => {
            (format!("ref: {name}"), vec![name.clone(), format!("refs/remotes/origin/{branch}")])
        }
        (_, Some(name)) if name.starts_with("refs/tags/") => (commit.clone(), vec![name.clone()]),
        _ => (commit.clone(), Vec::new()),
    };
    if !names.is_empty() {
        let updates = names.iter().map(|name| format!("update {name} {commit}\n")).collect();
        Program::git(git_dir).args(["update-ref", "--stdin"]).input(updates).run().await?;
    }
    // Git is running in this repository meanwhile, and must never find `HEAD` empty.
    layout::write(&git_dir.join("HEAD.new"), head + "\n")?;
    Ok(fs::rename(git_dir.join("HEAD.new"), git_dir.join("HEAD"))?)
}
