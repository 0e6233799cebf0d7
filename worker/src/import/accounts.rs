//! From a user's and a group's name to their numbers, as the container's own files give them.

use std::{
    collections::HashMap,
    io::Read,
    sync::{Mutex, MutexGuard, PoisonError},
};

use longshore_messages::{ErrorCode, Owner};

use crate::{
    engine::{Container, Engine, PathStat},
    failure::Failure,
};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_REMEMBERED: usize = 1024;

/// The third and fourth field of a line: a uid and gid, or a group's gid alone.
type Ids = (u32, Option<u32>);

/// Remembers answers, since reading a file costs older engines as much as a small upload.
#[derive(Default)]
pub(super) struct Accounts(Mutex<HashMap<Question, Answer>>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    image_id: String,
    file: &'static str,
    stat: PathStat,
    name: String,
}

struct Answer {
    ids: Ids,
    trust: Trust,
}

/// Root in a sandbox can edit the file and put back its size and mtime. So what one container
/// says holds for that container only, until a second one has said the same.
#[derive(PartialEq)]
enum Trust {
    OnlyFor(String),
    Confirmed,
    Disputed,
}

impl Accounts {
    /// Resolves `USER[:GROUP]` as `docker exec --user` does: a number needs no entry, and a user
    /// without one has the group 0.
    pub async fn look_up(
        &self,
        engine: &Engine,
        container: &Container,
        spec: &str,
    ) -> Result<Owner, Failure> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let missing = |what: &str, name: &str, file: &str| {
            let message = format!(
                "the container has no {what} `{name}` in {file}; name one that it has, or give `uid:gid` as numbers"
            );
            Failure::new(ErrorCode::OwnerNotFound, message)
        };
        let number = if user.is_empty() { Some(0) } else { user.parse().ok() };
        let (uid, own_gid) = match number {
            Some(uid) if uid == 0 || !group.is_empty() => (uid, None),
            _ => match self.entry(engine, container, "/etc/passwd", user).await? {
                Some(ids) => ids,
                None => (
                    number
                        .or((user == "root").then_some(0))
                        .ok_or_else(|| missing("user", user, "/etc/passwd"))?,
                    None,
                ),
            },
        };
        let gid = match group.parse() {
            Ok(gid) => gid,
            Err(_) if group.is_empty() => own_gid.unwrap_or(0),
            Err(_) => match self.entry(engine, container, "/etc/group", group).await? {
                Some((gid, _)) => gid,
                None => (group == "root")
                    .then_some(0)
                    .ok_or_else(|| missing("group", group, "/etc/group"))?,
            },
        };
        Ok(Owner { uid, gid })
    }

    async fn entry(
        &self,
        engine: &Engine,
        container: &Container,
        file: &'static str,
        name: &str,
    ) -> Result<Option<Ids>, Failure> {
        let mut path = file.to_owned();
        let mut stat = engine.stat(&container.id, file).await?;
        if let Some(target) = stat.as_ref().and_then(|stat| stat.link_target.as_ref()) {
            path = if target.starts_with('/') { target.clone() } else { format!("/etc/{target}") };
            stat = engine.stat(&container.id, &path).await?;
        }
        let Some(stat) = stat.filter(|stat| !stat.is_directory) else { return Ok(None) };
        if stat.size > MAX_FILE_BYTES as u64 {
            let rest =
                "in the container is larger than 1 MiB; give the owner as `uid:gid` in numbers";
            return Err(Failure::at(ErrorCode::LimitExceeded, file, rest));
        }
        let question =
            Question { image_id: container.image_id.clone(), file, stat, name: name.to_owned() };
        if let Some(ids) = self.recall(&question, &container.id) {
            return Ok(Some(ids));
        }
        let archive = engine.download(&container.id, &path, 2 * MAX_FILE_BYTES).await?;
        let content = only_file(&archive, question.stat.size).ok_or_else(|| {
            Failure::at(
                ErrorCode::EngineError,
                file,
                "in the container changed or broke off while it was read; try again",
            )
        })?;
        let ids = find(&String::from_utf8_lossy(&content), name);
        if let Some(ids) = ids {
            self.remember(question, ids, &container.id);
        }
        Ok(ids)
    }

    fn answers(&self) -> MutexGuard<'_, HashMap<Question, Answer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recall(&self, question: &Question, container_id: &str) -> Option<Ids> {
        let answers = self.answers();
        let answer = answers.get(question)?;
        let holds = answer.trust == Trust::Confirmed
            || answer.trust == Trust::OnlyFor(container_id.to_owned());
        holds.then_some(answer.ids)
    }

    fn remember(&self, question: Question, ids: Ids, container_id: &str) {
        let mut answers = self.answers();
        if answers.len() >= MAX_REMEMBERED {
            answers.clear();
        }
        let answer = answers
            .entry(question)
            .or_insert(Answer { ids, trust: Trust::OnlyFor(container_id.to_owned()) });
        if answer.ids != ids {
            answer.trust = Trust::Disputed;
        } else if matches!(&answer.trust, Trust::OnlyFor(first) if first != container_id) {
            answer.trust = Trust::Confirmed;
        }
    }
}

/// The content of the archive's first entry, if it has the expected size.
fn only_file(archive: &[u8], size: u64) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    tar::Archive::new(archive).entries().ok()?.next()?.ok()?.read_to_end(&mut content).ok()?;
    (content.len() as u64 == size).then_some(content)
}

/// The first line with this name, or, if `name` is a number, with this id.
fn find(content: &str, name: &str) -> Option<Ids> {
    let number: Option<u32> = name.parse().ok();
    content.lines().find_map(|line| {
        let mut fields = line.trim().split(':');
        let (found_name, id) = (fields.next()?, fields.nth(1)?.parse().ok()?);
        let matches = number.map_or(found_name == name, |number| number == id);
        matches.then(|| (id, fields.next().and_then(|gid| gid.parse().ok())))
    })
}
