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
    source::{
        cache::InUse,
        origin::{
            Authority,
            credentials::FileOrText,
            http::{self, Refusal, Request, proxy},
            trust,
        },
        url::RemoteUrl,
    },
};

/// Runs git with its trace of HTTP as its output. No file gets that trace, which may hold secrets.
const HTTP_TRACED: &str =
    r#"alias.http-traced=!f() { GIT_TRACE_CURL=2 GIT_TRACE_CURL_NO_DATA=1 git "$@" 2>&1; }; f"#;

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
        let (fetch, mut tries, mut redirects) = (self.fetch, self.fetch.tries(), 0);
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
                Err(fault)
                    if diagnostics::is(&fault, GitCause::Redirected)
                        && self.follows_redirects() =>
                {
                    redirects += 1;
                    if redirects > http::MAX_REDIRECTS {
                        return Err(http::too_many_redirects());
                    }
                    match self.follow_redirect().await {
                        Ok(()) => continue,
                        Err(fault) => fault,
                    }
                }
                Err(fault) => fault,
            };
            arrival.remove_unfinished();
            tries.pause_after(fault).await?;
        }
    }

    /// Git would follow a redirect to any address, and take our login along. So it follows none,
    /// and this takes one step in its stead.
    async fn follow_redirect(&mut self) -> Result<(), Fault> {
        let url = self.url.clone().ok_or(Fault::UnusableUrl)?;
        // Only git knows all of its caller's proxies, CAs and logins, so git asks.
        let (program, address) = self.git(&self.empty_repository()).await?;
        let program = program.args(["-c", HTTP_TRACED, "http-traced", "ls-remote", "--", &address]);
        let (activity, mut link) = (AtomicU64::default(), None);
        let asking = program.records(b'\n', &activity, |line| {
            link = diagnostics::traced_location(line).map(str::to_owned).or(link.take());
            Ok(())
        });
        let _ = self.fetch.unless_stalled(asking).await?;
        let refs = url.below("info/refs?service=git-upload-pack").ok_or(Fault::UnusableUrl)?;
        let link = link.ok_or_else(|| Fault::unavailable("it redirects only some requests"))?;
        let mut moved = http::follow(&refs, &link)?;
        if !moved.path().ends_with("/info/refs") {
            // Git cannot be sent to such an address, which may still lead on to a repository.
            let sent = Request::get(&moved).send(self.fetch).await;
            moved = sent.map_err(|fault| fault.behind(format!("redirects to {moved}")))?.0;
        }
        let page = || Refusal::Login(format!("it redirects to the page {moved}"));
        let moved = moved.with_path(moved.path().strip_suffix("/info/refs").ok_or_else(page)?);
        let allowed = self.fetch.origins.allow(&moved);
        allowed.map_err(|fault| fault.behind(format!("redirects to {moved}")))?;
        self.url = Some(moved);
        Ok(())
    }

    /// Where there is neither a grant nor a login of ours to guard, the caller's git does as it likes.
    fn follows_redirects(&self) -> bool {
        let origins = self.fetch.origins;
        let is_guarded =
            origins.authority == Authority::Operator || origins.credentials.0.is_some();
        self.url.as_ref().is_some_and(|url| !url.is_ssh() && (is_guarded || url.login().is_some()))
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
            without_empty_proxies(Program::callers_git(git_dir))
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
        // Settings for the whole address win over the caller's own, and hold only there.
        let mut settings = Vec::new();
        if self.follows_redirects() {
            settings.push((format!("http.{address}.followRedirects"), "false".to_owned()));
        }
        if let Some((user, _)) = url.login().filter(|(_, password)| password.is_empty())
            && is_caller
            && self.fetch.origins.credentials.http(&url)?.is_none()
            && self.callers_setting(&["--get-regexp", r"^credential\..*helper"]).await.is_some()
        {
            // A name alone tells the caller's credential helper which login is meant.
            settings.push((format!("credential.{}.username", url.server()), user));
        } else if let Some(login) = self.fetch.origins.credentials.authorization(&url)? {
            let header = format!("Authorization: {login}");
            settings.push((format!("http.{address}.extraHeader"), header));
        }
        Ok((with_secret_settings(program, is_caller, &settings), address))
    }

    /// Whether ssh is to run with the caller's own settings.
    fn has_own_ssh(&self, url: &RemoteUrl) -> Result<bool, Fault> {
        let origins = self.fetch.origins;
        Ok(origins.authority == Authority::Caller && origins.credentials.ssh(url)?.is_none())
    }

    fn with_ssh_login(&mut self, program: Program, url: &RemoteUrl) -> Result<Program, Fault> {
        let lacking = || Refusal::Login("--credentials has no `ssh_key` for it".to_owned());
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
    let set = proxy::VARIABLES.iter().filter_map(|name| Some((name, proxy::setting(name)?)));
    set.fold(program, |program, (name, value)| program.env(name, value))
}

/// Git would let an empty variable hide the one with the other spelling.
fn without_empty_proxies(program: Program) -> Program {
    let is_empty = |name: &str| env::var_os(name).is_some_and(|value| value.is_empty());
    proxy::VARIABLES.into_iter().filter(|name| is_empty(name)).fold(program, |program, name| {
        match proxy::setting(name) {
            Some(value) => program.env(name, value),
            None => program.without_env(name).without_env(&name.to_uppercase()),
        }
    })
}

/// Sets them through the environment, since every user of the host can read a command line.
fn with_secret_settings(
    mut program: Program,
    is_caller: bool,
    settings: &[(String, String)],
) -> Program {
    let callers_own = env::var("GIT_CONFIG_COUNT").ok().filter(|_| is_caller);
    let first: u16 = callers_own.and_then(|count| count.parse().ok()).unwrap_or(0);
    for (index, (key, value)) in (u32::from(first)..).zip(settings) {
        program = program
            .env("GIT_CONFIG_COUNT", (index + 1).to_string())
            .env(&format!("GIT_CONFIG_KEY_{index}"), key)
            .env(&format!("GIT_CONFIG_VALUE_{index}"), value);
    }
    program
}
