//! Seeded random containers. Whichever transport fills one, the result must be the same.

use std::path::PathBuf;

use fastrand::Rng;
use longshore_tests::*;

use super::{
    has_direct, is_gvisor,
    random_trees::{first_seed, random_tree},
};

const DEFAULT_CASES: u64 = 8;

#[derive(Debug)]
struct Case {
    flags: Vec<&'static str>,
    dest: &'static str,
    owner: u64,
    /// A script that puts something into `dest` first. It runs there, as the owner.
    content: Option<&'static str>,
    /// Whether the tree is imported a second time, after a change.
    is_repeated: bool,
}

fn random_case(rng: &mut Rng) -> Case {
    let user = rng.choice(["root", "agent"]).unwrap();
    let capabilities: [&[&str]; 3] = [&[], &["--cap-drop", "ALL"], &["--cap-drop", "FOWNER"]];
    let mounts: [&[&str]; 3] = [&[], &["--read-only"], &["--tmpfs", "/data/app/unreached"]];
    // All of it is on a volume, since fuse-overlayfs holds no name of more than 251 bytes.
    let flags = [
        &["--user", user, "--volume", "/data"],
        rng.choice(capabilities).unwrap(),
        rng.choice(mounts).unwrap(),
    ];
    let contents = [
        "echo mine > extra; mkdir fixed; echo old > fixed/file",
        "mkdir fixed; echo old > fixed/file; chmod 400 fixed/file; chmod 555 fixed",
        "mkdir fixed; ln -s /etc/passwd fixed/file",
        "echo x > fixed; chmod 200 fixed",
        "mkdir -p fixed/file",
        "ln -s /tmp fixed",
    ];
    Case {
        flags: flags.concat(),
        dest: rng.choice(["/data/app", "/data/new/parents/app"]).unwrap(),
        owner: if user == "root" && rng.bool() { 0 } else { 1000 },
        content: rng.choice(contents).filter(|_| rng.u8(..3) > 0),
        is_repeated: rng.bool(),
    }
}

/// The tree that arrived, or the error's code.
fn outcome(case: &Case, trees: &[Tree], transport: &str) -> Result<Listing, String> {
    let (sandbox, owner) = (Sandbox::run(GNU, &case.flags), format!("{0}:{0}", case.owner));
    let import = |tree: &Tree, transport| {
        import(tree, &sandbox, case.dest, &["--owner", &owner, "--transport", transport])
    };
    if let Some(script) = case.content {
        import(&Tree::empty(), "archive").assert_succeeded();
        sandbox.sh_as(&owner, &format!("cd {}; {script}", case.dest));
    }
    for tree in &trees[..1 + usize::from(case.is_repeated)] {
        if let Some(code) = import(tree, transport)["data"]["error"]["code"].as_str() {
            return Err(code.to_owned());
        }
    }
    // The engine reads it, since the container's root may lack the capabilities for that.
    let archive = Engine::default()
        .command(&["cp", &format!("{}:{}", sandbox.name, case.dest), "-"])
        .output();
    let mut listing = Listing::of_archive(archive.unwrap().stdout.as_slice());
    // These were made just now, so their times differ from one container to the next.
    for made in ["extra", "unreached"] {
        listing.0.entry(PathBuf::from(made)).and_modify(|entry| entry.mtime = 0);
    }
    Ok(listing)
}

#[test]
fn every_transport_gives_the_same_tree_or_the_same_code() {
    // While a gVisor sandbox runs, only one transport reaches it.
    let cases =
        std::env::var("LONGSHORE_TEST_CASES").map_or(DEFAULT_CASES, |count| count.parse().unwrap());
    for seed in (first_seed()..).take(if is_gvisor() { 0 } else { cases as usize }) {
        let mut rng = Rng::with_seed(seed);
        let case = random_case(&mut rng);
        println!("LONGSHORE_TEST_SEED={seed}: {case:?}");
        let trees = ["first", "second"].map(|content| {
            let tree = random_tree(seed);
            tree.file("fixed/file", content)
                .chmod("fixed", rng.choice([0o755, 0o555, 0o2770]).unwrap());
            tree
        });
        let by_archive = outcome(&case, &trees, "archive");
        for transport in ["exec"].into_iter().chain(has_direct().then_some("direct")) {
            match (&by_archive, outcome(&case, &trees, transport)) {
                (Ok(expected), Ok(found)) => found.assert_is(expected),
                (expected, found) => assert_eq!(expected.as_ref().err(), found.as_ref().err()),
            }
        }
    }
}
