//! Brokers and engines that a test has to itself, to stop, kill or configure.

use std::process::Command;

use crate::{Engine, Run, Running, Tree, repository};

fn script(name: &str) -> Command {
    Command::new(repository().join("scripts/services").join(name))
}

pub struct PrivateBroker {
    pub url: String,
    pub directory: Tree,
    epmd_port: Option<String>,
}

impl PrivateBroker {
    /// `files` are as `scripts/services/broker` takes them.
    pub fn start(files: &[(&str, &str)]) -> Self {
        Self::launch(files, None)
    }

    fn launch(files: &[(&str, &str)], epmd_port: Option<String>) -> Self {
        let mut broker = Self { url: String::new(), directory: Tree::empty(), epmd_port };
        for (name, content) in files {
            broker.directory.file(name, content).chmod(name, 0o600);
        }
        broker.url = broker.act("start");
        broker
    }

    /// Another node in this one's cluster.
    pub fn add_node(&self) -> Self {
        let cookie = std::fs::read_to_string(self.directory.path().join(".erlang.cookie")).unwrap();
        let node = Self::launch(&[(".erlang.cookie", &cookie)], Some(self.port(1)));
        node.ctl(&["stop_app"]);
        node.ctl(&["join_cluster", &format!("node{}@localhost", self.port(0))]);
        node.ctl(&["start_app"]);
        node
    }

    fn port(&self, index: usize) -> String {
        let ports = std::fs::read_to_string(self.directory.path().join("ports")).unwrap();
        ports.split_whitespace().nth(index).unwrap().to_owned()
    }

    fn command(&self, action: &str) -> Command {
        let mut command = script("broker");
        command
            .arg(action)
            .arg(self.directory.path())
            .envs(self.epmd_port.iter().map(|port| ("RABBITMQ_EPMD_PORT", port)));
        command
    }

    /// `start`, `stop` or `kill`.
    #[track_caller]
    pub fn act(&self, action: &str) -> String {
        self.command(action).run().ok().to_owned()
    }

    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        self.command("ctl").args(arguments).run().ok().to_owned()
    }
}

impl Drop for PrivateBroker {
    fn drop(&mut self) {
        self.command("kill").run();
        self.command("stop").run();
    }
}

pub struct PrivateEngine {
    pub engine: Engine,
    directory: Tree,
}

impl PrivateEngine {
    /// A Docker engine with the test images. `LONGSHORE_TEST_DOCKER` may name another kind of Docker.
    pub fn start(flags: &[&str]) -> Self {
        Self::start_in(Tree::empty(), flags)
    }

    /// An engine, and the directory in which it alone looks for the sockets of plugins.
    pub fn start_with_plugins() -> (Self, std::path::PathBuf) {
        let directory = Tree::empty();
        let plugins = directory.path().join("plugins");
        std::fs::create_dir(&plugins).unwrap();
        (Self::start_in(directory, &[]), plugins)
    }

    fn start_in(directory: Tree, flags: &[&str]) -> Self {
        let mut private = Self { engine: Engine::default(), directory };
        let kind = std::env::var("LONGSHORE_TEST_DOCKER").unwrap_or("docker".to_owned());
        let started = private.command("start").arg(kind).args(flags).run();
        private.engine.host = Some(started.ok().to_owned());
        script("images").env("DOCKER_HOST", private.engine.host()).run().ok();
        private
    }

    fn command(&self, action: &str) -> Command {
        let mut command = script("engine");
        command.arg(action).arg(self.directory.path());
        command
    }

    /// `start`, `stop` or `kill`.
    #[track_caller]
    pub fn act(&self, action: &str) {
        self.command(action).run().ok();
    }

    pub fn network_namespace(&self) -> String {
        format!(
            "/proc/{}/ns/net",
            std::fs::read_to_string(self.directory.path().join("pid")).unwrap().trim()
        )
    }
}

impl Drop for PrivateEngine {
    fn drop(&mut self) {
        self.command("remove").run();
    }
}

/// An image registry that a private engine reaches on its own loopback.
pub struct Registry {
    directory: Tree,
    network_namespace: String,
}

impl Registry {
    pub const ADDRESS: &str = "127.0.0.1:5000";

    /// The user and the password that it demands. At any offset, the password's end
    /// differs between base64 and base64url.
    pub const LOGIN: [&str; 2] = ["worker", "registry-secret~~~???>>>"];

    pub fn beside(engine: &PrivateEngine) -> Self {
        let registry =
            Self { directory: Tree::empty(), network_namespace: engine.network_namespace() };
        let [user, password] = Self::LOGIN;
        registry.directory.sh(&format!("htpasswd -Bbc htpasswd {user} '{password}'"));
        registry.start();
        registry
    }

    #[track_caller]
    pub fn start(&self) {
        script("registry")
            .arg("start")
            .arg(self.directory.path())
            .args(["5000", &self.network_namespace])
            .run()
            .ok();
    }

    pub fn stop(&self) {
        script("registry").arg("stop").arg(self.directory.path()).run();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A private CA (`ca.pem`), a server on loopback (`server.pem`, `server-key.pem`) and a client
/// (`cert.pem`, `key.pem`).
pub struct Certificates(pub Tree);

impl Certificates {
    pub fn issue() -> Self {
        let directory = Tree::empty();
        directory.sh(
            "new() { openssl req -x509 -newkey rsa:2048 -nodes -days 2 \"$@\"; }
             leaf() { new -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE \"$@\"; }
             new -subj /CN=test-ca -out ca.pem -keyout ca-key.pem
             leaf -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1,DNS:localhost -out server.pem -keyout server-key.pem
             leaf -subj /CN=worker -out cert.pem -keyout key.pem",
        );
        Self(directory)
    }

    pub fn file(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}

/// An sshd on loopback that lets root in with the key `key`. Its own key is in `known_hosts`.
pub struct SshServer {
    pub port: u16,
    _process: Running,
    pub files: Tree,
}

impl SshServer {
    /// `settings` are more lines for its config.
    pub fn start(settings: &str) -> Self {
        let (files, port) = (Tree::empty(), free_port());
        files.sh(&format!(
            "for name in host key other; do ssh-keygen -q -t ed25519 -N '' -f $name; done
             echo \"[127.0.0.1]:{port} $(cat host.pub)\" > known_hosts
             echo \"[127.0.0.1]:{port} $(cat other.pub)\" > wrong_hosts
             mkdir -p /run/sshd"
        ));
        let directory = files.path().display();
        let config = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nPidFile none\nStrictModes no\n\
             AuthorizedKeysFile {directory}/key.pub\nPasswordAuthentication no\nUsePAM yes\n{settings}\n"
        );
        files.file("config", config);
        let process = Command::new("/usr/sbin/sshd")
            .args(["-D", "-e", "-f"])
            .arg(files.place("config"))
            .start();
        process.wait_until_it_says("Server listening");
        Self { port, _process: process, files }
    }
}

/// Below the kernel's ephemeral range, so that no client takes it first.
pub fn free_port() -> u16 {
    let candidates = std::iter::repeat_with(|| fastrand::u16(30_000..32_000));
    candidates
        .into_iter()
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}
