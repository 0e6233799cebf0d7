//! The walk and its rules, on real directories.

use std::{fs, os::unix::fs::symlink};

use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::{error::Limit, *};

fn directory_with(files: &[&str]) -> TempDir {
    let directory = TempDir::new().unwrap();
    for name in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    directory
}

fn open(directory: &TempDir, excludes: &[&str]) -> Tree {
    let source = excludes.iter().fold(Source::copy("/src", "/dest"), |s, each| s.exclude(*each));
    let path = directory.path().canonicalize().unwrap();
    Tree::open(
        source.origin.path().unwrap().to_owned(),
        path,
        Roots::anywhere(),
        Rules::of(&source),
    )
    .unwrap()
}

fn files_of(tree: &Tree, share: Share, limits: Limits) -> Result<Vec<String>, TreeError> {
    let (mut names, stop) = (Vec::new(), CancellationToken::new());
    Walk { share, ..Walk::counting(tree, limits, &stop) }.run::<TreeError>(|path, step| {
        names.extend(matches!(step, Step::File(..)).then(|| String::from_utf8_lossy(path).into()));
        Ok(Flow::Continue)
    })?;
    names.sort();
    Ok(names)
}

#[test]
fn a_pattern_reaches_inside_a_repository_only_if_it_names_it() {
    let directory = directory_with(&["build/out", ".git/refs/heads/build/fix", ".git/hooks/push"]);
    let tree = open(&directory, &["build/", ".git/hooks"]);
    assert_eq!(files_of(&tree, Share::WHOLE, Limits::NONE).unwrap(), [".git/refs/heads/build/fix"]);
}

#[test]
fn shares_cover_each_file_exactly_once() {
    let mut names: Vec<_> =
        (0..60).map(|index| format!("{}/{}/{index}", index % 3, index % 7)).collect();
    let directory = directory_with(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let tree = open(&directory, &[]);
    let mut found: Vec<_> =
        Share::each_of(4).flat_map(|share| files_of(&tree, share, Limits::NONE).unwrap()).collect();
    found.sort();
    names.sort();
    assert_eq!(found, names);
}

#[test]
fn a_walk_stops_past_a_limit_and_not_at_it() {
    let directory = directory_with(&["a", "bc"]);
    let walk =
        |files, bytes| files_of(&open(&directory, &[]), Share::WHOLE, Limits { files, bytes });
    assert!(walk(2, 3).is_ok());
    assert!(matches!(walk(1, 3).unwrap_err().kind, TreeErrorKind::Limit(Limit::Files)));
    assert!(matches!(walk(2, 2).unwrap_err().kind, TreeErrorKind::Limit(Limit::Bytes)));
}

#[test]
fn no_spelling_of_a_path_leaves_the_roots() {
    let directory = directory_with(&["root/file", "root-sibling/secret"]);
    let path = |name: &str| directory.path().join(name);
    symlink("../root-sibling", path("root/link")).unwrap();
    let roots = Roots::new(&[path("root")]).unwrap();
    for outside in ["root/..", "root-sibling/secret", "root/link/secret", "root/link/missing"] {
        assert_eq!(roots.resolve(&path(outside)).unwrap(), None, "{outside}");
    }
    assert!(roots.resolve(&path("root/file")).unwrap().is_some());
    assert!(is_missing(&roots.resolve(&path("root/missing")).unwrap_err()));
    assert_eq!(Roots::default().resolve(&path("root/file")).unwrap(), None);
}

#[test]
fn a_link_climbs_as_high_as_any_part_of_its_target() {
    for (depth, target, levels) in
        [(0, "a/b", 0), (1, "../a", 0), (0, "../../a/b/c", 2), (1, "a/../../..", 1)]
    {
        assert_eq!(climb(depth, target.as_bytes()), levels, "{target}");
    }
}
