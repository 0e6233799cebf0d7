//! Containers, through the docker command, so that no test trusts the product's own client.

use std::process::{Command, Stdio};

use crate::{Listing, Ran, Run, Tree, unique};

/// No `/etc/passwd`, no shell, no tar.
pub const BARE: &str = "longshore-test/bare";
/// Has the users agent (1000:1000) and other (1001:2000), and the group staff (2000).
pub const BUSYBOX: &str = "longshore-test/busybox";
/// The same with GNU tar.
pub const GNU: &str = "longshore-test/gnu";

#[derive(Clone, Default)]
pub struct Engine {
    /// `None` for the one that the environment names.
    pub(crate) host: Option<String>,
}

impl Engine {
    pub fn host(&self) -> String {
        let current = || {
            self.docker(&["context", "inspect", "-f", "{{.Endpoints.docker.Host}}"]).ok().to_owned()
        };
        self.host.clone().or_else(|| std::env::var("DOCKER_HOST").ok()).unwrap_or_else(current)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(arguments).envs(self.host.iter().map(|host| ("DOCKER_HOST", host)));
        command
    }

    pub fn docker(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).run()
    }

    /// The names of the volumes that have a pool's label.
    pub fn volumes_of(&self, pool: &str) -> Vec<String> {
        let filter = format!("label=longshore.pool={pool}");
        self.docker(&["volume", "ls", "-q", "--filter", &filter])
            .stdout
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn has_volume(&self, name: &str) -> bool {
        self.docker(&["volume", "inspect", name]).code == Some(0)
    }

    /// A name for a container that is yet to be made.
    pub fn reserve(&self) -> Sandbox {
        self.named(&unique("longshore-test"))
    }

    pub fn named(&self, name: &str) -> Sandbox {
        Sandbox { name: name.to_owned(), engine: self.clone() }
    }

    /// A running container that has opted in.
    pub fn run(&self, image: &str, flags: &[&str]) -> Sandbox {
        let sandbox = self.reserve();
        sandbox.make(&["run", "-d"], image, flags);
        sandbox
    }

    /// Like [`Self::run`], but never started.
    pub fn create(&self, image: &str, flags: &[&str]) -> Sandbox {
        let sandbox = self.reserve();
        sandbox.make(&["create"], image, flags);
        sandbox
    }
}

/// Removed when dropped.
pub struct Sandbox {
    pub name: String,
    engine: Engine,
}

impl Sandbox {
    pub fn run(image: &str, flags: &[&str]) -> Self {
        Engine::default().run(image, flags)
    }

    pub fn create(image: &str, flags: &[&str]) -> Self {
        Engine::default().create(image, flags)
    }

    pub fn reserve() -> Self {
        Engine::default().reserve()
    }

    #[track_caller]
    pub fn make(&self, verb: &[&str], image: &str, flags: &[&str]) {
        // On a private engine, the host has no network either, and a start takes a third less time.
        let network = std::env::var("LONGSHORE_TEST_NETWORK").unwrap_or("none".to_owned());
        let always =
            ["--name", &self.name, "--network", &network, "--label", "longshore.managed=true"];
        self.engine.docker(&[verb, &always, flags, &[image]].concat()).ok();
    }

    /// `docker VERB NAME`.
    #[track_caller]
    pub fn docker(&self, verb: &[&str]) -> String {
        self.engine.docker(&[verb, &[&self.name]].concat()).ok().to_owned()
    }

    #[track_caller]
    pub fn inspect(&self, template: &str) -> String {
        self.docker(&["container", "inspect", "-f", template])
    }

    #[track_caller]
    pub fn exists(&self) -> bool {
        !self
            .engine
            .docker(&["ps", "-aq", "--filter", &format!("name={}", self.name)])
            .ok()
            .is_empty()
    }

    /// The names of its volumes.
    pub fn volumes(&self) -> Vec<String> {
        let names =
            ["container", "inspect", "-f", "{{range .Mounts}}{{.Name}} {{end}}", &self.name];
        self.engine.docker(&names).stdout.split_whitespace().map(str::to_owned).collect()
    }

    /// Runs a script as root, with busybox's commands whatever the image has.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.sh_as("0", script)
    }

    #[track_caller]
    pub fn sh_as(&self, user: &str, script: &str) -> String {
        self.engine
            .docker(&["exec", "-u", user, &self.name, "/opt/busybox", "sh", "-ec", script])
            .ok()
            .to_owned()
    }

    /// Puts a script in front of the real tar, which it can call as `real`.
    #[track_caller]
    pub fn plant_tar(&self, script: &str) {
        self.sh(&format!("mv /bin/tar /bin/real; cat > /bin/tar <<'END'\n#!/bin/sh\n{script}\nEND\nchmod 755 /bin/tar"));
    }

    /// `uid:gid mode` of a path.
    #[track_caller]
    pub fn stat(&self, path: &str) -> String {
        self.sh(&format!("stat -c '%u:%g %a' '{path}'"))
    }

    /// A copy on the host of a directory in the container, for programs that the image lacks.
    #[track_caller]
    pub fn copy_of(&self, directory: &str) -> Tree {
        let copy = Tree::empty();
        let source = format!("{}:{directory}/.", self.name);
        self.engine.command(&["cp", &source]).arg(copy.path()).run().ok();
        copy
    }

    /// What a process in the container sees under `directory`.
    #[track_caller]
    pub fn listing(&self, directory: &str) -> Listing {
        let words = ["exec", &self.name, "/opt/busybox", "tar", "-c", "-C", directory, "."];
        let mut tar = self.engine.command(&words).stdout(Stdio::piped()).spawn().unwrap();
        let mut stream = tar.stdout.take().unwrap();
        let listing = Listing::of_archive(&mut stream);
        std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
        assert!(tar.wait().unwrap().success(), "cannot list {directory} in {}", self.name);
        listing
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.engine.docker(&["rm", "-f", "-v", &self.name]);
    }
}
