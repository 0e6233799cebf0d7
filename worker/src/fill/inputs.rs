//! All that a job reads on this host, and so must never write.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use longshore_messages::{Method, Origin};

use super::Surveyed;
use crate::{
    blocking,
    fill::plan::{Input, InputKind},
};

/// Git follows no more levels of alternates than this.
const MAX_POINTERS: usize = 8;

pub(super) async fn of(sources: &[Surveyed<'_>]) -> Arc<[Input]> {
    let (mut inputs, mut named) = (Vec::new(), Vec::new());
    for Surveyed { source, opened, .. } in sources {
        let (label, tree) = (opened.tree.label().to_owned(), &opened.tree);
        let kind = match source.method {
            Method::Mount => InputKind::Mount,
            _ if tree.is_directory() && source.origin.path().is_some() => InputKind::Directory,
            _ => InputKind::Entry,
        };
        inputs.push(Input { label: label.clone(), path: tree.real_path().to_owned(), kind });

        let (path, kind) = match &source.origin {
            Origin::Git(git) if git.url.starts_with('/') => (&git.url, InputKind::Directory),
            Origin::Archive(archive) if let Some(path) = &archive.path => (path, InputKind::Entry),
            Origin::File(file) if let Some(path) = &file.path => (path, InputKind::Entry),
            // The producer may be on this host too.
            Origin::Path(path) if opened.is_uploaded() => (path, kind),
            Origin::Path(path) if Path::new(path) != tree.real_path() => {
                (path, if kind == InputKind::Mount { kind } else { InputKind::Entry })
            }
            _ => continue,
        };
        named.push(Input { label, path: path.into(), kind });
    }
    if !named.is_empty() {
        inputs.extend(blocking::run(move |_| Vec::from_iter(named.iter().flat_map(behind))).await);
    }
    inputs.into()
}

/// What a path as the job names it stands for: the links on its way, its end, and for a repository
/// the directories elsewhere that hold its data.
fn behind(named: &Input) -> Vec<Input> {
    let links = named.path.ancestors().filter(|path| path.is_symlink());
    let links =
        links.filter_map(|link| Some(link.parent()?.canonicalize().ok()?.join(link.file_name()?)));
    let link_kind = if named.kind == InputKind::Mount { named.kind } else { InputKind::Entry };
    let mut found: Vec<_> =
        links.map(|path| Input { path, kind: link_kind, ..named.clone() }).collect();

    let mut paths = vec![named.path.clone()];
    for _ in 0..MAX_POINTERS {
        paths = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
        found.extend(paths.iter().map(|path| Input { path: path.clone(), ..named.clone() }));
        paths = paths
            .iter()
            .filter(|_| named.kind == InputKind::Directory)
            .flat_map(|path| pointed_to(path))
            .collect();
    }
    found
}

/// The directories that git goes on to from this one.
fn pointed_to(directory: &Path) -> Vec<PathBuf> {
    let lines = |file: &str| {
        let file = Some(directory.join(file))
            .filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.len() < 4096));
        let text = file.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        Vec::from_iter(
            text.lines().map(|line| directory.join(line.trim_start_matches("gitdir:").trim())),
        )
    };
    let inner = [".git", "objects"]
        .map(|name| directory.join(name))
        .into_iter()
        .filter(|path| path.is_dir());
    [".git", "commondir", "info/alternates"].into_iter().flat_map(lines).chain(inner).collect()
}
