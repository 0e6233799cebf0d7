//! Makes the tree that a sandbox gets: a commit's files, and a `.git` with only what it reaches.

use std::{
    mem,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use longshore_messages::{Warning, WarningCode};

use super::{
    Fault, Fetch, GitCause, Location, Options, Pin, Store, Tags, diagnostics, dot_git,
    layout::{self, Config},
    lfs,
    pointers::Pointers,
    submodules::{self, Gitlink, MAX_SUBMODULES},
    work_tree,
};
use crate::{
    blocking, printable,
    source::{
        cache::{Entry, Key, Kind, Manifest, Space, remove_tree},
        tree::{self, Limit, Limits},
    },
};

/// A repository can be its own submodule.
const MAX_SUBMODULE_LEVELS: usize = 16;
const STORE_POLL: Duration = Duration::from_millis(50);

/// One checkout in the making, with all its submodules.
pub(super) struct Checkout<'a> {
    /// Its limit on bytes is what may still be fetched, by all the repositories together.
    fetch: Fetch<'a>,
    options: Options,
    label: PathBuf,
    top: PathBuf,
    /// What may still be written.
    left: Limits,
    submodule_count: usize,
    warnings: Vec<Warning>,
    pub has_transferred: bool,
}

/// A commit in its store. It has no `tags` if the checkout is to have no `.git`.
pub(super) struct History {
    store: Store,
    pub tags: Option<Tags>,
}

impl<'a> Checkout<'a> {
    pub fn new(fetch: &Fetch<'a>, options: Options, location: &Location) -> Self {
        Self {
            fetch: *fetch,
            options,
            label: location.to_string().into(),
            top: PathBuf::new(),
            left: fetch.limits,
            submodule_count: 0,
            warnings: Vec::new(),
            has_transferred: false,
        }
    }

    /// Fails as busy while another job fetches into the repository's store.
    pub async fn fetch_history(
        &mut self,
        location: &Location,
        pin: &Pin,
    ) -> Result<History, Fault> {
        let depth = self.options.depth;
        let mut store = Store::with_commit(&self.fetch, location, pin, depth).await?;
        self.count_fetched(&mut store)?;
        if !self.options.has_git_dir {
            return Ok(History { store, tags: None });
        }
        match Box::pin(Tags::reached_by(&self.fetch, &mut store, location, pin, depth)).await {
            Ok(tags) => {
                self.count_fetched(&mut store).map(|()| History { store, tags: Some(tags) })
            }
            Err(fault) => Err(discard_if_damaged(store, fault)),
        }
    }

    fn count_fetched(&mut self, store: &mut Store) -> Result<(), Fault> {
        self.has_transferred |= store.was_fetched;
        spend(&mut self.fetch.limits, mem::take(&mut store.fetched_bytes))
    }

    /// Makes the checkout, and puts it into the cache.
    pub async fn build(
        &mut self,
        history: History,
        location: &Location,
        pin: &Pin,
        key: Key,
    ) -> Result<Entry, Fault> {
        let cache = self.fetch.origins.cache.clone();
        let built = cache.scratch()?;
        layout::make_directory(&built.content())?;
        self.top = built.content().canonicalize()?;
        self.repository(history, location, pin, &self.top.clone(), 0).await?;

        // The repository may have more history next time, so no later job is to find such a checkout.
        let warnings = mem::take(&mut self.warnings);
        let is_short = warnings.iter().any(|each| each.code == WarningCode::HistoryIncomplete);
        let key = if is_short { Key::of(&[&uuid::Uuid::new_v4()]) } else { key };
        let manifest =
            Manifest::new(Kind::Checkout, &location.to_string(), Some(&pin.commit), warnings);
        Ok(blocking::run(move |_| cache.insert(&key, built, manifest)).await?)
    }

    /// Fills the empty directory `work_tree`, which has no symlink in its path.
    async fn repository(
        &mut self,
        History { mut store, tags }: History,
        location: &Location,
        pin: &Pin,
        work_tree: &Path,
        level: usize,
    ) -> Result<(), Fault> {
        let (git_dir, mut config) = (work_tree.join(".git"), dot_git::config(location, pin));
        layout::init(&git_dir, &config, Some(&store.objects()))?;
        layout::write_shallow(&git_dir, &store.boundary)?;
        if store.lacks_history {
            let message = "the repository is a shallow clone itself, and has less history than `depth` asks for";
            self.warn(WarningCode::HistoryIncomplete, message, work_tree);
        }
        let history = async {
            let Some(tags) = &tags else { return Ok(0) };
            dot_git::write_history(&git_dir, pin, tags).await
        };
        let files = work_tree::write(&self.fetch, work_tree, pin, &mut self.left);
        let (extras, history_bytes) = match tokio::try_join!(files, history) {
            Ok(written) => written,
            Err(fault) => return Err(discard_if_damaged(store, diagnostics::blame_store(fault))),
        };
        spend(&mut self.left, history_bytes)?;

        if extras.has_attributes {
            let pointers = Pointers::find(&self.fetch, work_tree).await?;
            config =
                Box::pin(self.large_files(&mut store, location, pin, pointers, config)).await?;
        }
        let config =
            self.submodules(extras.gitlinks, location, pin, work_tree, level, config).await?;
        match self.options.has_git_dir {
            true => Ok(dot_git::finish(&git_dir, &config)?),
            false => Ok(blocking::run(move |_| remove_tree(&git_dir)).await?),
        }
    }

    /// Adds to the repository's config what git needs for the files that were filled.
    async fn large_files(
        &mut self,
        store: &mut Store,
        location: &Location,
        pin: &Pin,
        mut pointers: Pointers,
        config: Config,
    ) -> Result<Config, Fault> {
        let first_batch = pointers.next_batch().await?;
        let Some(first) = first_batch.into_iter().flatten().next() else { return Ok(config) };
        let work_tree = pointers.work_tree.clone();
        if !self.options.has_lfs {
            let message = "this file is in Git LFS and holds only its pointer, as do any others like it; set `lfs` to fetch their content";
            self.warn(WarningCode::LfsSkipped, message, &tree::join(&work_tree, &first.path));
            return Ok(config);
        }
        let bytes = pointers.total_size().await?;
        spend(&mut self.left, bytes)?;
        self.fetch.make_room(Space::of_bytes(bytes)).await?;
        let filled = async {
            while let Some(batch) = pointers.next_batch().await? {
                lfs::fill(&self.fetch, store, location, pin, &work_tree, batch.clone()).await?;
                self.count_fetched(store)?;
                if self.options.has_git_dir {
                    spend(&mut self.left, lfs::keep_objects(&work_tree, batch).await?)?;
                }
            }
            Ok::<_, Fault>(())
        };
        let filled = filled.await;
        // What has arrived stays in the store, even after a failure.
        store.remeasure().await?;
        filled?;
        match self.options.has_git_dir {
            true => lfs::set_up_filter(&work_tree.join(".git"), pin, config).await,
            false => Ok(config),
        }
    }

    /// Adds the submodules that were checked out to the repository's config.
    async fn submodules(
        &mut self,
        gitlinks: Vec<Gitlink>,
        parent: &Location,
        parent_pin: &Pin,
        work_tree: &Path,
        level: usize,
        mut config: Config,
    ) -> Result<Config, Fault> {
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
        let declared = submodules::declared(&work_tree.join(".git"), parent_pin, &gitlinks).await?;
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
                .location(self.fetch.origins, parent, upstream.as_deref())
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
        work_tree::check_own(directory)?;
        // Giving up the slot here would throw away the checkout that is half made.
        let history = loop {
            match self.fetch_history(location, pin).await {
                Err(Fault::Busy) => tokio::time::sleep(STORE_POLL).await,
                history => break history?,
            }
        };
        self.repository(history, location, pin, directory, level).await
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

fn spend(left: &mut Limits, bytes: u64) -> Result<(), Fault> {
    left.bytes = left.bytes.checked_sub(bytes).ok_or(Limit::Bytes)?;
    Ok(())
}

/// The next attempt then fetches anew.
fn discard_if_damaged(store: Store, fault: Fault) -> Fault {
    if diagnostics::is(&fault, GitCause::Corrupt) {
        store.discard();
    }
    fault
}
