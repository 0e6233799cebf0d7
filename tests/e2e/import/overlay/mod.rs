//! The method `overlay`, through `import`. `bases` covers what a pool does over many jobs, and
//! `scripts/test` leaves that out on Podman, where every overlay is a copy.

mod bases;
mod destinations;

use std::path::Path;

use longshore_tests::*;

use super::is_podman;

/// A sandbox with an overlay. Dropping it removes its base too.
pub struct Overlaid {
    pub sandbox: Sandbox,
    pub event: Value,
}

/// A job for a new sandbox of the user `agent`.
pub fn overlay_job(sandbox: &Sandbox, tree: impl AsRef<Path>, dest: &str) -> Value {
    let create = json!({"image": BUSYBOX, "user": "agent"});
    job(&sandbox.name, tree, dest).with_source("method", "overlay").with("create", create)
}

impl Overlaid {
    /// `change` gets the plain job, and `host` is the profile's `HostConfig`.
    pub fn new(
        tree: impl AsRef<Path>,
        dest: &str,
        host: Value,
        change: impl Fn(Value) -> Value,
    ) -> Self {
        let (sandbox, profiles) = (Sandbox::reserve(), Tree::empty());
        profiles.file(
            "default.json",
            json!({"HostConfig": host.with("NetworkMode", "none")}).to_string(),
        );
        let mut import =
            longshore_at_full_privilege(&["import", "--json", "--job", "-", "--profiles"]);
        let job = change(overlay_job(&sandbox, tree, dest));
        Self { event: import.arg(profiles.path()).run_with(job.to_string()).json(), sandbox }
    }

    /// Once through the engine alone, and once from the host where that can be done.
    pub fn both_ways(tree: &Tree, dest: &str) -> impl Iterator<Item = Self> {
        ["archive", "auto"].into_iter().map(move |transport| {
            println!("as an overlay, filled by {transport}");
            Self::new(tree, dest, json!({}), |job| job.with("transport", transport))
        })
    }

    #[track_caller]
    pub fn assert_shows(&self, dest: &str, expected: &Listing) {
        let report = self.event.assert_succeeded();
        assert_eq!(report["transport"] == "overlay", !is_podman(), "{}", self.event);
        assert_eq!(self.event.warning_codes().contains(&"overlay_unavailable"), is_podman());
        self.sandbox.listing(dest).assert_is(expected);
    }
}

impl Drop for Overlaid {
    fn drop(&mut self) {
        let (engine, volumes) = (Engine::default(), self.sandbox.volumes());
        engine.docker(&["rm", "-f", "-v", &self.sandbox.name]);
        let (named, anonymous): (Vec<_>, Vec<_>) =
            volumes.iter().partition(|name| name.starts_with("longshore-"));
        engine.command(&["volume", "rm", "-f"]).args(named).run();
        let is_left = anonymous.iter().any(|name| engine.has_volume(name));
        assert!(!is_left || std::thread::panicking(), "`docker rm -v` left what the sandbox wrote");
    }
}

#[test]
fn a_view_behaves_like_a_directory_of_its_own() {
    let tree = Tree::small();
    tree.hard_link("twin", "README.md");
    let overlaid = Overlaid::new(&tree, "/work", json!({"ReadonlyRootfs": true}), |job| job);
    overlaid.assert_shows("/work", &tree.expected(1000, 1000));
    let sandbox = &overlaid.sandbox;
    let inode = sandbox.sh("stat -c %i /work/src");
    sandbox.sh_as("agent", "cd /work; echo more >> twin; mv src moved; rm .hidden; touch new");
    // After a copy, which is what `mv` falls back to, it would be another directory.
    assert_eq!(sandbox.sh("stat -c %i /work/moved"), inode);
    sandbox.docker(&["restart", "-t", "0"]);
    let found = sandbox.sh("cd /work; echo $(ls -A) $(cat README.md)");
    assert_eq!(found, "README.md moved new twin hello more");
    // What the sandbox has deleted must be out of its reach, as after a copy.
    assert_eq!(
        sandbox.sh("find / -path /proc -prune -o -path /sys -prune -o -name .hidden -print"),
        ""
    );
}

#[test]
fn the_flag_makes_an_overlay_of_each_directory_and_copies_files_into_it() {
    let (tree, sandbox) = (Tree::small(), Sandbox::reserve());
    let profiles = Tree::empty();
    profiles.file("default.json", r#"{"HostConfig": {"NetworkMode": "none"}}"#);
    let mut import =
        longshore(&["import", "--json", "--overlay", "--image", BUSYBOX, "--exclude", "src"]);
    import
        .arg("--profiles")
        .arg(profiles.path())
        .arg(tree.path())
        .arg(format!("{}:/work", sandbox.name));
    import.arg(tree.place("src/main.rs")).arg(format!("{}:/work/README.md", sandbox.name));
    let overlaid = Overlaid { event: import.run().json(), sandbox };
    assert_eq!(overlaid.event.assert_succeeded()["excluded"], 1);
    assert_eq!(overlaid.sandbox.sh("cd /work; ls; cat README.md"), "README.md\nfn main() {}");
}
