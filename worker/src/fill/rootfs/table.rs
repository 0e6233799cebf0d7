//! What some process has mounted, and so where its paths really lead.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    mounts::{self, LiveMount},
    process::Process,
};
use crate::engine::Container;

/// The mounts are in the order in which they were made.
#[derive(Debug, Default)]
pub struct MountTable(pub Vec<LiveMount>);

/// A directory or a file as its file system knows it, whichever mounts lead there.
#[derive(Debug, PartialEq)]
pub struct Place {
    pub device: String,
    pub path: PathBuf,
}

impl MountTable {
    /// Takes the text of a `mountinfo` file.
    pub fn parse(text: &[u8]) -> Self {
        Self(mounts::parse(text))
    }

    /// It is empty on a system that has no such table.
    pub fn of_this_process() -> Self {
        Self::parse(&fs::read("/proc/self/mountinfo").unwrap_or_default())
    }

    pub fn of_process(pid: i32) -> Option<Self> {
        fs::read(format!("/proc/{pid}/mountinfo")).ok().map(|text| Self::parse(&text))
    }

    /// `None` unless the container runs on this host, where this process can see it.
    pub fn of_container(container: &Container) -> Option<Self> {
        Process::of_container(container.pid, &container.id).ok()?.mounts().ok().map(Self)
    }

    pub fn points_below<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.0.iter().filter(|mount| mount.is_below(directory)).map(|mount| &*mount.point)
    }

    /// The path must have no symlinks.
    pub fn place_of(&self, path: &Path) -> Option<Place> {
        let holding = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        let mount = holding.max_by_key(|mount| mount.point.as_os_str().len())?;
        let below = path.strip_prefix(&mount.point).ok()?;
        Some(Place { device: mount.device.clone(), path: mount.root.iter().chain(below).collect() })
    }
}
