//! Runs the git commands that talk to a repository's server, with its login and within the grants.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use tempfile::NamedTempFile;

use super::{
    Fault, Fetch, GitCause, Location,
    arrival::Arrival,
    diagnostics,
    layout::{self, Config},
    local::LocalRepository,
    program::Program,
};
use crate::{
    blocking,
    cache::InUse,
    origin::{Authority, credentials::FileOrText, http::Request, trust},
    remote_url::RemoteUrl,
};

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// ssh with no config, no agent, and no key but the operator's. The shell fills in the two files.
const SSH_COMMAND: &str = concat!(
    r#"ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none "#,
    r#"-o StrictHostKeyChecking=yes -o GlobalKnownHostsFile=/dev/null -o UpdateHostKeys=no "#,
    r#"-o "UserKnownHostsFile=\"$LONGSHORE_KNOWN_HOSTS\"" -o "IdentityFile=\"$LONGSHORE_SSH_KEY\"""#,
);

pub(super) struct Remote<'a> {
    fetch: &'a Fetch<'a>,
    /// `None` for a repository on this host, which git reads through a view in `scratch`.
    url: Option<RemoteUrl>,
    scratch: InUse,
    /// Keys that the credentials file holds as text. ssh reads only files.
    key_files: Vec<NamedTempFile>,
}

impl<'a> Remote<'a> {
    pub async fn open(fetch: &'a Fetch<'a>, location: &Location) -> Result<Self, Fault> {
        let scratch = fetch.origins.cache.scratch()?;
        layout::init(&scratch.path().join("empty"), &Config::for_commit(""), None)?;
        let url = match location {
            Location::Remote(url) => Some(url.clone()),
            Location::Local(path) => {
                let (roots, path, view) =
                    (fetch.origins.grants.roots.clone(), path.clone(), scratch.content());
                blocking::run(move |_| LocalRepository::find(&roots, &path)?.make_view(&view))
                    .await?;
                None
            }
        };
        Ok(Self { fetch, url, scratch, key_files: Vec::new() })
    }

    /// Runs `git COMMAND URL ARGUMENTS` in the repository `git_dir`, and shows `each` its lines.
    pub async fn run(
        &mut self,
        git_dir: Option<&Path>,
        command: &[&str],
        arguments: &[String],
        mut each: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let git_dir = git_dir.map_or_else(|| self.empty_repository(), Path::to_owned);
        let (fetch, mut tries, mut has_moved) = (self.fetch, self.fetch.tries(), false);
        loop {
            let (program, address) = self.git(&git_dir).await?;
            let program = program.args(command).args(["--", &address]).args(arguments);
            let (activity, mut arrival) = (AtomicU64::default(), Arrival::new(fetch, &git_dir));
            let result = tokio::select! {
                result = program.records(b'\n', &activity, &mut each) => result,
                fault = arrival.watch(&activity) => Err(fault),
            };
            let fault = match arrival.count().and(result) {
                Ok(()) => return Ok(()),
                Err(fault) if diagnostics::is(&fault, GitCause::Redirected) && !has_moved => {
                    match self.follow_redirect().await {
                        Ok(()) => {
                            has_moved = true;
                            continue;
                        }
                        Err(fault) => fault,
                    }
                }
                Err(fault) => fault,
            };
            arrival.remove_unfinished();
            tries.pause_after(fault).await?;
        }
    }

    /// Git would follow a redirect to any address, so it may follow none. This asks where the
    /// redirect leads, through the grant.
    async fn follow_redirect(&mut self) -> Result<(), Fault> {
        let Some(url) = &self.url else { return Ok(()) };
        let refs = url.below("info/refs?service=git-upload-pack").ok_or(Fault::UnusableUrl)?;
        let request = Request::get(&refs).headers([("Git-Protocol", "version=2")]);
        let (moved, _) = request.send(self.fetch).await?;
        let page = || Fault::LoginRefused(format!("it redirects to the page {moved}"));
        let moved = moved.with_path(moved.path().strip_suffix("/info/refs").ok_or_else(page)?);
        let allowed = self.fetch.origins.allow(&moved);
        allowed.map_err(|fault| fault.behind(format!("redirects to {moved}")))?;
        self.url = Some(moved);
        Ok(())
    }

    /// Runs one command on the ssh server, and gives its output.
    pub async fn ssh(&mut self, url: &RemoteUrl, remote_command: &str) -> Result<String, Fault> {
        let program = match self.has_own_ssh(url)? {
            false => self.with_ssh_login(
                Program::shell(&format!(r#"{SSH_COMMAND} "$@""#)).isolated(),
                url,
            )?,
            true => {
                let configured = self.callers_setting(&["--get", "core.sshCommand"]).await;
                let ssh = env::var("GIT_SSH_COMMAND").ok().or(configured);
                let line = format!(r#"{} "$@""#, ssh.as_deref().unwrap_or(r#""${GIT_SSH:-ssh}""#));
                Program::shell(&line).with_callers_settings()
            }
        };
        let port = url.port().into_iter().flat_map(|port| ["-p".to_owned(), port.to_string()]);
        let user = if url.user().is_empty() { String::new() } else { format!("{}@", url.user()) };
        let host = format!("{user}{}", url.host().trim_matches(['[', ']']));
        self.fetch.unless_stalled(program.args(port).args([&host, remote_command]).text()).await?
    }

    /// The user and the password that the caller's own credential helper has for a URL.
    pub async fn callers_login(&self, url: &RemoteUrl) -> Option<(String, String)> {
        if self.fetch.origins.authority != Authority::Caller {
            return None;
        }
        let asking = Program::callers_git(&self.empty_repository()).args(["credential", "fill"]);
        let answer = asking.input(format!("url={}\n", url.without_login())).text().await.ok()?;
        let field =
            |name| answer.lines().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
        field("username=").zip(field("password="))
    }

    async fn callers_setting(&self, query: &[&str]) -> Option<String> {
        Program::callers_git(&self.empty_repository())
            .args(["config"])
            .args(query)
            .text()
            .await
            .ok()
    }

    /// Commands that need no repository run in this one, or git would look for one around them.
    fn empty_repository(&self) -> PathBuf {
        self.scratch.path().join("empty")
    }

    /// Git as it is set up to reach the repository, and the address to give it.
    async fn git(&mut self, git_dir: &Path) -> Result<(Program, String), Fault> {
        let Some(url) = self.url.clone() else {
            let view = self.scratch.content().display().to_string();
            return Ok((Program::git(git_dir).env("GIT_ALLOW_PROTOCOL", "file"), view));
        };
        let is_caller = self.fetch.origins.authority == Authority::Caller;
        let mut program = if is_caller {
            Program::callers_git(git_dir)
        } else {
            let program = Program::git(git_dir).env("GIT_ALLOW_PROTOCOL", url.scheme());
            with_proxies(program).args(["-c", "http.followRedirects=false"])
        };
        if url.is_ssh() {
            let program =
                if self.has_own_ssh(&url)? { program } else { self.with_ssh_login(program, &url)? };
            return Ok((program, url.without_login()));
        }
        // Git prefers these variables to its config, which must not cost the caller their own CA.
        let has_own_ca = is_caller
            && env::var_os("GIT_SSL_CAINFO").is_none()
            && self.callers_setting(&["--get-regexp", r"^http\..*sslca"]).await.is_some();
        if url.scheme() == "https" && !has_own_ca {
            for (name, path) in trust::git_variables(self.scratch.path())? {
                program = program.env(name, path);
            }
        }
        let address = url.without_login();
        if let Some((user, _)) = url.login().filter(|(_, password)| password.is_empty())
            && is_caller
            && self.callers_setting(&["--get-regexp", r"^credential\..*helper"]).await.is_some()
        {
            // A name alone tells the caller's credential helper which login is meant.
            program = with_secret_setting(program, is_caller, "credential.username", &user);
        } else if let Some(login) = self.fetch.origins.credentials.authorization(&url)? {
            let key = format!("http.{address}.extraHeader");
            program =
                with_secret_setting(program, is_caller, &key, &format!("Authorization: {login}"));
        }
        Ok((program, address))
    }

    /// Whether ssh is to run with the caller's own settings.
    fn has_own_ssh(&self, url: &RemoteUrl) -> Result<bool, Fault> {
        let origins = self.fetch.origins;
        Ok(origins.authority == Authority::Caller && origins.credentials.ssh(url)?.is_none())
    }

    fn with_ssh_login(&mut self, program: Program, url: &RemoteUrl) -> Result<Program, Fault> {
        let lacking = || Fault::LoginRefused("--credentials has no `ssh_key` for it".to_owned());
        let login = self.fetch.origins.credentials.ssh(url)?.ok_or_else(lacking)?;
        Ok(program
            .env("GIT_SSH_COMMAND", SSH_COMMAND)
            .env("GIT_SSH_VARIANT", "ssh")
            .env("LONGSHORE_SSH_KEY", self.file_of(login.key)?)
            .env("LONGSHORE_KNOWN_HOSTS", self.file_of(login.known_hosts)?))
    }

    /// A path as ssh's options take it.
    fn file_of(&mut self, value: FileOrText) -> Result<String, Fault> {
        let path = match value {
            FileOrText::File(path) => path,
            FileOrText::Text(text) => {
                let mut file = NamedTempFile::new_in(self.scratch.path())?;
                file.write_all(text.as_bytes())?;
                let path = file.path().to_owned();
                self.key_files.push(file);
                path
            }
        };
        Ok(path.display().to_string().replace('%', "%%"))
    }
}

/// Curl reads only some of these names in capitals, and the HTTP client all of them.
fn with_proxies(program: Program) -> Program {
    PROXY_VARIABLES.iter().fold(program, |program, name| {
        let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
        match set(&name.to_uppercase()).or_else(|| set(name)) {
            Some(value) => program.env(name, value),
            None => program,
        }
    })
}

/// Sets it through the environment, since every user of the host can read a command line.
fn with_secret_setting(program: Program, is_caller: bool, key: &str, value: &str) -> Program {
    let callers_own = env::var("GIT_CONFIG_COUNT").ok().filter(|_| is_caller);
    let index: u16 = callers_own.and_then(|count| count.parse().ok()).unwrap_or(0);
    program
        .env("GIT_CONFIG_COUNT", (u32::from(index) + 1).to_string())
        .env(&format!("GIT_CONFIG_KEY_{index}"), key)
        .env(&format!("GIT_CONFIG_VALUE_{index}"), value)
}
