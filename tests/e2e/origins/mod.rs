mod archives;
mod cache;
mod command_line;
mod downloads;
mod faults;
mod git;
mod git_changes;
mod git_limits;
mod git_servers;
mod git_tags;
mod grants;
mod lfs_servers;
mod local_repositories;
mod logins;
mod submodules_and_lfs;

use std::process::Command;

use longshore_tests::*;

pub use self::submodules_and_lfs::NESTED;

/// The repository `app` has three commits on `main`. The second is tagged `v1`, and only the third
/// has the file `answer`. `refs/pull/7/head` is a commit on no branch.
pub const HISTORY: &str = "
    git init -q -b main app; cd app
    mkdir src; echo 1 > src/n; echo 'echo run' > run; chmod +x run; ln -s src/n link
    echo 'src export-ignore' > .gitattributes; echo run > .gitignore
    git add -f .; git commit -qm one
    echo 2 > src/n; git commit -qam two; git tag -am v1 v1
    git checkout -q --detach; echo 7 > src/n; git commit -qam pull; git update-ref refs/pull/7/head HEAD
    git checkout -q main; echo 3 > src/n; echo 42 > answer; git add .; git commit -qm three; git tag later";

/// A web server, a pool that has no source root, and a sandbox that outlives failures.
pub struct Rig {
    pub web: WebServer,
    pub pool: Pool,
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn new() -> Self {
        Self::on(WebServer::start())
    }

    pub fn on(web: WebServer) -> Self {
        web.root.sh(&format!("({HISTORY}); tar -czf app.tgz -C app src run link"));
        Self { web, pool: Pool::declared(), sandbox: Sandbox::run(BUSYBOX, &[]) }
    }

    pub fn worker_command(&self, flags: &[&str]) -> Command {
        let mut command = self.pool.worker_command(flags);
        command.env_remove("LONGSHORE_SOURCE_ROOT").env("LONGSHORE_ALLOW_URL", &self.web.url);
        command
    }

    #[track_caller]
    pub fn worker(&self, flags: &[&str]) -> Worker {
        Worker::ready(&mut self.worker_command(flags))
    }

    /// A job with a dest of its own.
    pub fn job(&self, origin: &str, fields: Value) -> Value {
        job_from(&self.sandbox.name, origin, fields, &unique("/dest")).with("on_failure", "keep")
    }

    #[track_caller]
    pub fn run(&self, origin: &str, fields: Value) -> Value {
        self.pool.run(&self.job(origin, fields))
    }

    /// `longshore import` of one source, into a dest of its own.
    pub fn import(&self, source: &str, flags: &[&str]) -> Command {
        let target = format!("{}:{}", self.sandbox.name, unique("/dest"));
        let mut command = longshore(&["import", "--json", source, &target]);
        command.args(flags);
        command
    }

    #[track_caller]
    pub fn commit(&self, name: &str) -> String {
        self.web.root.sh(&format!("git -C app rev-parse '{name}^{{commit}}'"))
    }

    /// Runs a script in the dest of a job that has succeeded.
    #[track_caller]
    pub fn inside(&self, verdict: &Value, script: &str) -> String {
        self.sandbox.sh(&format!("cd {}; {script}", verdict.assert_succeeded().text("/dest")))
    }

    /// The same on a copy of that dest, where the script has git.
    #[track_caller]
    pub fn with_git(&self, verdict: &Value, script: &str) -> String {
        self.sandbox.copy_of(verdict.assert_succeeded().text("/dest")).sh(script)
    }

    /// What `longshore cache list` shows.
    #[track_caller]
    pub fn cached(&self) -> Vec<Value> {
        self.pool.command(&["cache", "list", "--json"]).run().json()["entries"]
            .as_array()
            .unwrap()
            .clone()
    }
}

/// Prints the number of commits, after checking that the repository is clean, whole, its own, and
/// without any object or tag that `HEAD` does not reach.
pub const AUDIT: &str = r#"
    test -z "$(git status --porcelain)"; git diff-index --quiet HEAD; git fsck --strict --no-progress
    test "$(git cat-file --batch-all-objects --batch-check | wc -l)" = "$(git rev-list --objects HEAD --tags | wc -l)"
    test "$(git tag)" = "$(git tag --merged HEAD)"
    if grep -rl -e /cache/ -e s3cret .git; then exit 1; fi
    for cut in $(cat .git/shallow 2>/dev/null); do git cat-file -e "$cut"; done
    git rev-list --count HEAD"#;
