//! The one check that keeps a job's writes and deletions away from all that it reads.
//!
//! A container's path and a source can meet through a bind mount, a volume, a link, or a mount of
//! the host's. So both are traced back to their file systems, as far as this process can see.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Cause, Locator, PlanError, Refusal};
use crate::{
    blocking,
    engine::Container,
    fill::{
        rootfs::{MountTable, Place},
        transport::{Destination, Reach},
    },
    source::tree::{Limits, Tree, Walk},
};

/// Something on this host that a job reads.
#[derive(Clone, Debug)]
pub struct Input {
    /// What errors call it.
    pub label: String,
    /// Its directory has no symlinks.
    pub path: PathBuf,
    pub kind: InputKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputKind {
    /// A directory of the user's. Nothing is written in it, or in a directory that holds it.
    Directory,
    /// A file, or a tree in the cache. Other entries may be written beside it.
    Entry,
    /// The container reads it, and may be meant to write it. It is only kept from `replace`.
    Mount,
}

/// How a path that is written lies to one that is read.
#[derive(Debug, PartialEq)]
enum Meeting {
    /// It is the same, or lies in it.
    Within,
    /// It holds it, at this relative path.
    Around(PathBuf),
}

/// A directory in the container under which a copy writes: `dest`, or a mount below that.
struct Output {
    in_container: PathBuf,
    /// The paths that it has on the engine's host.
    on_host: Vec<PathBuf>,
}

/// The mounts through which the outputs and the inputs are seen.
#[derive(Default)]
struct Tables {
    own: MountTable,
    of_engine: Option<MountTable>,
    of_container: Option<MountTable>,
}

impl Locator {
    pub(super) async fn check_overlap(
        &self,
        container: &Container,
        inputs: &Arc<[Input]>,
        (tree, dest): (&Arc<Tree>, &Destination),
        replaces: bool,
    ) -> Result<(), PlanError> {
        let below = |reached: bool| {
            let mounts = dest.mounts_below.iter();
            let mounts = mounts.filter(move |below| (below.reach != Reach::Nothing) == reached);
            mounts.map(|below| dest.path.join(&below.mount.path))
        };
        let points = std::iter::once(dest.path.clone()).chain(below(true));
        let outputs: Vec<_> = points.map(|point| self.output(container, point)).collect();
        let is_private = |output: &Output| self.mount_of(&output.in_container).host_path.is_none();
        let meetings = if outputs.iter().all(is_private) && !container.can_mount {
            Tables::default().meetings(inputs, &outputs, &[])
        } else {
            let (engine_pid, container) = (self.engine.listener_pid().await, container.clone());
            let (inputs, spared) = (Arc::clone(inputs), Vec::from_iter(below(false)));
            blocking::run(move |_| {
                let tables = Tables {
                    own: MountTable::of_this_process(),
                    of_engine: engine_pid.and_then(MountTable::of_process),
                    of_container: MountTable::of_container(&container),
                };
                let outputs: Vec<_> = outputs.into_iter().map(Output::with_real_paths).collect();
                tables.meetings(&inputs, &outputs, &spared)
            })
            .await
        };

        for (input, point, meeting) in meetings {
            let is_harmed = match (input.kind, meeting) {
                _ if replaces => true,
                (InputKind::Mount, _) => false,
                (InputKind::Entry, Meeting::Around(relative)) => {
                    let inside = point.strip_prefix(&dest.path).unwrap_or(&point).join(relative);
                    has_entry_at(tree, inside).await?
                }
                _ => true,
            };
            if is_harmed {
                return Err(Refusal::new(point, Cause::OverlapsSource(input.label)).into());
            }
        }
        Ok(())
    }

    fn output(&self, container: &Container, in_container: PathBuf) -> Output {
        let mount = self.mount_of(&in_container);
        let below_mount = in_container.strip_prefix(&mount.path).unwrap_or(&in_container);
        let tops = match &mount.host_path {
            Some(top) => std::slice::from_ref(top),
            None if mount.path == "/" => &container.root_directories,
            None => &[],
        };
        let mut on_host: Vec<_> = tops.iter().map(|top| top.join(below_mount)).collect();
        on_host.extend(container.holds_this_process().then(|| in_container.clone()));
        Output { in_container, on_host }
    }
}

impl Output {
    /// The engine gives a bind mount's path as it was typed, and `dest` may not exist yet.
    fn with_real_paths(mut self) -> Self {
        let real = |path: &PathBuf| {
            path.ancestors().find_map(|above| {
                Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?))
            })
        };
        self.on_host.extend(Vec::from_iter(self.on_host.iter().filter_map(real)));
        self
    }
}

impl Tables {
    /// Each meeting comes with the path in the container. Nothing is written on the `spared` mounts.
    fn meetings(
        &self,
        inputs: &[Input],
        outputs: &[Output],
        spared: &[PathBuf],
    ) -> Vec<(Input, PathBuf, Meeting)> {
        let mut found = Vec::new();
        for input in inputs {
            let read: Vec<_> = places(&self.own, &input.path).map(|(_, place)| place).collect();
            for output in outputs {
                let mut note = |point: &Path, meeting: Option<Meeting>| {
                    found.extend(meeting.map(|each| (input.clone(), point.to_owned(), each)));
                };
                for path in &output.on_host {
                    note(&output.in_container, meeting(path, &input.path));
                }
                for (point, written) in self.places_of(output, &read) {
                    let on_device = read.iter().filter(|read| read.device == written.device);
                    for read in on_device.filter(|_| !spared.iter().any(|it| point.starts_with(it)))
                    {
                        note(&point, meeting(&written.path, &read.path));
                    }
                }
            }
        }
        found
    }

    /// Where an output really lies, each place with its path in the container.
    fn places_of(&self, output: &Output, read: &[Place]) -> Vec<(PathBuf, Place)> {
        let top = &output.in_container;
        if let Some(table) = &self.of_container {
            return places(table, top).map(|(below, place)| (top.join(below), place)).collect();
        }
        let mut found = Vec::new();
        for path in &output.on_host {
            let on_host = places(self.of_engine.as_ref().unwrap_or(&self.own), path);
            found.extend(on_host.map(|(below, place)| (top.join(below), place)));
            if self.of_engine.is_none() {
                found.extend(self.guesses(path, read).map(|place| (top.clone(), place)));
            }
        }
        found
    }

    /// A process in a container cannot see where the host has mounted a file system. So any end of
    /// the host's path may be the path in a file system that was mounted into that container.
    fn guesses<'a>(
        &self,
        on_host: &'a Path,
        read: &'a [Place],
    ) -> impl Iterator<Item = Place> + 'a {
        let own_root = self.own.place_of(Path::new("/")).map(|root| root.device);
        let mounted = read.iter().filter(move |place| {
            Some(&place.device) != own_root.as_ref() && place.path.parent().is_some()
        });
        mounted.flat_map(move |place| {
            on_host.ancestors().skip(1).filter_map(move |point| {
                let path = Path::new("/").join(on_host.strip_prefix(point).ok()?);
                Some(Place { device: place.device.clone(), path })
            })
        })
    }
}

/// The place of a path and those of the mounts below it, each with its relative path.
fn places<'a>(table: &'a MountTable, top: &'a Path) -> impl Iterator<Item = (&'a Path, Place)> {
    let points = std::iter::once(top).chain(table.points_below(top));
    points.filter_map(move |point| Some((point.strip_prefix(top).ok()?, table.place_of(point)?)))
}

fn meeting(written: &Path, read: &Path) -> Option<Meeting> {
    if written.starts_with(read) {
        return Some(Meeting::Within);
    }
    read.strip_prefix(written).ok().map(|relative| Meeting::Around(relative.to_owned()))
}

pub(super) async fn has_entry_at(tree: &Arc<Tree>, path: PathBuf) -> Result<bool, PlanError> {
    let tree = Arc::clone(tree);
    let kind = blocking::run(move |stop| {
        Walk::counting(&tree, Limits::NONE, stop).kind_at(path.as_os_str().as_bytes())
    });
    Ok(kind.await?.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_in_a_container_recognises_its_sources_in_the_hosts_paths() {
        let own = MountTable::parse(
            b"1 0 0:9 / / rw - overlay overlay rw\n2 1 8:2 /me/code /sources ro - ext4 /dev/b rw",
        );
        let tables = Tables { own, ..Tables::default() };
        let path = PathBuf::from("/sources/app");
        let inputs = [Input { label: String::new(), path, kind: InputKind::Directory }];
        let cases = [
            ("/home/me/code/app", Some(Meeting::Within)),
            ("/home/me/code/app/src", Some(Meeting::Within)),
            ("/home/me", Some(Meeting::Around("code/app".into()))),
            ("/home/me/code/other", None),
            ("/home/you/code/app", None),
        ];
        for (on_host, expected) in cases {
            let output = Output { in_container: "/work".into(), on_host: vec![on_host.into()] };
            let found = tables.meetings(&inputs, &[output], &[]).pop();
            assert_eq!(found.map(|(.., meeting)| meeting), expected, "{on_host}");
        }
    }
}
