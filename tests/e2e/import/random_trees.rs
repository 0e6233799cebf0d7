//! Seeded random trees, imported and then compared from inside the container.

use std::{
    ffi::OsString,
    fs::File,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use longshore_tests::*;

use super::{every_way, overlay::Overlaid};

const TREES: u64 = 6;

pub fn first_seed() -> u64 {
    std::env::var("LONGSHORE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn bytes(rng: &mut Rng, banned: &[u8]) -> OsString {
    let length = if rng.u8(..8) == 0 { rng.usize(90..=255) } else { rng.usize(3..12) };
    let byte = || if rng.bool() { rng.alphanumeric() as u8 } else { rng.u8(1..) };
    OsString::from_vec(
        std::iter::repeat_with(byte).filter(|byte| !banned.contains(byte)).take(length).collect(),
    )
}

pub fn random_tree(seed: u64) -> Tree {
    let (tree, mut rng) = (Tree::empty(), Rng::with_seed(seed));
    let (mut directories, mut files) = (vec![PathBuf::new()], Vec::new());
    for _ in 0..rng.usize(20..80) {
        let path = rng.choice(&directories).unwrap().join(bytes(&mut rng, b"/"));
        match rng.u8(..10) {
            0..=1 if path.as_os_str().len() < 2000 => {
                tree.directory(&path).chmod(&path, 0o700 | rng.u32(..0o100));
                directories.push(path);
            }
            2 => {
                tree.symlink(&path, bytes(&mut rng, b""));
            }
            3 if !files.is_empty() => {
                tree.hard_link(&path, rng.choice(&files).unwrap());
            }
            _ => {
                let scale = rng.u32(..19);
                let mut content = vec![0; rng.usize(..1 << scale)];
                rng.fill(&mut content);
                let mtime = SystemTime::UNIX_EPOCH + Duration::from_secs(rng.u64(..1 << 32));
                File::open(tree.file(&path, content).place(&path))
                    .unwrap()
                    .set_modified(mtime)
                    .unwrap();
                tree.chmod(&path, 0o400 | rng.u32(..0o10000));
                files.push(path);
            }
        }
    }
    tree
}

#[test]
fn random_trees_arrive_identical() {
    let first_seed = first_seed();
    let trees: Vec<_> =
        (first_seed..first_seed + TREES).map(|seed| (seed, random_tree(seed))).collect();
    // On a volume, since fuse-overlayfs holds no name of more than 251 bytes.
    for way in every_way(&["--volume", "/data"]) {
        for (seed, tree) in &trees {
            println!("LONGSHORE_TEST_SEED={seed}");
            let (dest, id) = (format!("/data/{seed}"), seed % 2 * 1000);
            way.import(tree, &dest, &["--owner", &format!("{id}:{id}")]).assert_succeeded();
            way.assert_holds(&dest, tree.expected(id, id));
        }
    }
    for (seed, tree) in &trees {
        println!("LONGSHORE_TEST_SEED={seed}");
        for overlaid in Overlaid::both_ways(tree, "/data") {
            overlaid.assert_shows("/data", &tree.expected(1000, 1000));
        }
    }
}
