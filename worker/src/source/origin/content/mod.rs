//! The bytes of an archive or a file: get them, check them, and keep the result in the cache.

mod download;

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use tokio_util::sync::CancellationToken;

use super::{
    Fault, Fetch, INLINE, Opened, Origins, archive,
    spool::{Spool, check_sha256},
};
use crate::{
    blocking,
    source::{
        cache::{Entry, Findings, InUse, Key, Kind, Manifest},
        tree::{Limits, Stat, Tree, TreeErrorKind},
    },
    telemetry::metrics,
};

/// The name of the bytes in a scratch directory, until they have their form.
const SPOOLED: &str = "spooled";

/// What is made of the bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    File,
    Unpacked { strip_components: u32 },
}

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub form: Form,
    pub sha256: Option<&'a str>,
}

/// A file or an unpacked tree on this host.
pub(super) struct Content {
    in_use: InUse,
    sha256: Option<String>,
    findings: Findings,
    was_cached: bool,
}

impl Content {
    fn of(Entry { in_use, manifest }: Entry, was_cached: bool) -> Self {
        metrics::looked_in_cache(was_cached);
        let findings = Findings { warnings: manifest.warnings, skipped: manifest.skipped };
        Self { in_use, sha256: manifest.version, findings, was_cached }
    }

    pub fn path(&self) -> PathBuf {
        self.in_use.content()
    }

    pub fn opened_as(self, tree: Tree) -> Opened {
        let Self { in_use, sha256, findings: Findings { warnings, skipped }, was_cached } = self;
        Opened {
            sha256,
            warnings,
            skipped,
            cached: Some(was_cached),
            ..Opened::new(tree, Some(in_use))
        }
    }
}

impl Wanted<'_> {
    /// Takes bytes that belong to this job alone, so they do not stay in the cache.
    pub async fn read(
        self,
        fetch: &Fetch<'_>,
        reader: impl Read + Send + 'static,
    ) -> Result<Content, Fault> {
        let (in_use, limits) = (fetch.origins.cache.scratch()?, fetch.limits);
        let (form, expected) = (self.form, self.sha256.map(str::to_owned));
        blocking::run(move |stop| {
            let file = File::create(in_use.path().join(SPOOLED))?;
            let sha256 =
                Spool::new(Some(file), limits.bytes).within(in_use.cache()).drain(reader, stop)?;
            check_sha256(expected.as_deref(), &sha256)?;
            let findings = form.make_of_spooled(&in_use, INLINE, limits, stop)?;
            Ok(Content { in_use, sha256: Some(sha256), findings, was_cached: false })
        })
        .await
    }

    /// Unpacks an archive of this host. It is hashed for every job, and unpacked once.
    pub async fn unpack_local(
        self,
        fetch: &Fetch<'_>,
        path: &str,
        open: impl FnOnce(&Path) -> Result<(File, Stat), Fault> + Send + 'static,
    ) -> Result<Content, Fault> {
        let (cache, limits, lock_key) =
            (fetch.origins.cache.clone(), fetch.limits, self.local_key(path));
        let (form, expected, path) = (self.form, self.sha256.map(str::to_owned), path.to_owned());
        blocking::run(move |stop| {
            let (file, opened_as) = open(path.as_ref())?;
            let sha256 = Spool::new(None, limits.bytes).drain(&file, stop)?;
            let unless_changed = |result| match Stat::of(&file).map_err(TreeErrorKind::Io)? {
                now if now.version == opened_as.version => result,
                _ => Err(Fault::from(TreeErrorKind::Changed)),
            };
            unless_changed(
                check_sha256(expected.as_deref(), &sha256).map(|()| Findings::default()),
            )?;
            let key = Key::of(&[&lock_key, &sha256]);
            let lock = cache.try_lock(&lock_key)?;
            if let Some(entry) = cache.get(&key)? {
                return Ok(Content::of(entry, true));
            }
            let (_lock, in_use) = (lock.ok_or(Fault::Busy)?, cache.scratch()?);
            let findings = unless_changed(form.unpack(&file, &in_use, &path, limits, stop))?;
            let manifest = Manifest::new(Kind::Archive, &path, Some(&sha256), findings);
            Ok(Content::of(cache.insert(&key, in_use, manifest)?, false))
        })
        .await
    }

    pub fn is_being_unpacked(self, origins: &Origins, path: &str) -> bool {
        origins.cache.is_locked(&self.local_key(path))
    }

    fn local_key(self, path: &str) -> Key {
        Key::of(&[&self.form.name(), &path])
    }
}

impl Form {
    /// This is part of the key of an entry, and of a base.
    pub fn name(self) -> String {
        match self {
            Self::File => "file".to_owned(),
            Self::Unpacked { strip_components } => {
                format!("archive {strip_components} by rules {}", archive::RULES)
            }
        }
    }

    fn kind(self) -> Kind {
        match self {
            Self::File => Kind::File,
            Self::Unpacked { .. } => Kind::Archive,
        }
    }

    /// Turns the spooled bytes into the directory's content.
    fn make_of_spooled(
        self,
        in_use: &InUse,
        label: &str,
        limits: Limits,
        stop: &CancellationToken,
    ) -> Result<Findings, Fault> {
        let spooled = in_use.path().join(SPOOLED);
        if let Self::File = self {
            fs::rename(spooled, in_use.content())?;
            return Ok(Findings::default());
        }
        let findings = self.unpack(&File::open(&spooled)?, in_use, label, limits, stop)?;
        fs::remove_file(spooled)?;
        Ok(findings)
    }

    fn unpack(
        self,
        file: &File,
        in_use: &InUse,
        label: &str,
        limits: Limits,
        stop: &CancellationToken,
    ) -> Result<Findings, Fault> {
        let strip =
            if let Self::Unpacked { strip_components } = self { strip_components } else { 0 };
        archive::unpack(file, in_use, label, strip, limits, stop)
    }
}
