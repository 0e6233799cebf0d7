//! The origin `file`: one file, from the job itself, from a URL or from this host.

use std::io::Cursor;

use longshore_messages::{FileOrigin, Source, Warning, WarningCode};

use super::{
    Fault, Fetch, Opened, Origins,
    content::{Form, Wanted},
    label, path,
};
use crate::source::tree::{Rules, Stat, Tree, TreeErrorKind};

const SET_ID_BITS: u32 = 0o6000;

pub(super) async fn open(
    fetch: &Fetch<'_>,
    source: &Source,
    file: &FileOrigin,
) -> Result<Opened, Fault> {
    let (label, wanted) = (label(source), wanted(file));
    let content = match (&file.url, &file.path) {
        (Some(url), _) => wanted.download(fetch, &fetch.origins.allowed_url(url)?).await?,
        (_, Some(path)) => match path::open_stream(fetch, path).await? {
            Some(stream) => wanted.read(fetch, stream).await?,
            None => {
                let (file, opened_as) =
                    path::open_file(&fetch.origins.grants.roots, path.as_ref())?
                        .ok_or(TreeErrorKind::NotFile)?;
                let content = wanted.read(fetch, file.try_clone()?).await?;
                (Stat::of(&file)?.version == opened_as.version)
                    .then_some(content)
                    .ok_or(TreeErrorKind::Changed)?
            }
        },
        _ => wanted.read(fetch, Cursor::new(file.inline_bytes().unwrap_or_default())).await?,
    };
    let mode = file.mode_bits().unwrap_or_default();
    let tree = Tree::fetched(label.clone(), &content.path(), Rules::of(source))?.with_mode(mode);
    let mut opened = content.opened_as(tree);
    if mode & SET_ID_BITS != 0 {
        let message = "set-uid and set-gid are never set on a file; leave them out of `mode`";
        opened.warnings.push(Warning::new(WarningCode::ModeNotKept, message, label));
    }
    Ok(opened)
}

pub(super) fn is_being_fetched(origins: &Origins, file: &FileOrigin) -> bool {
    file.url.as_ref().is_some_and(|url| wanted(file).is_being_downloaded(origins, url))
}

fn wanted(file: &FileOrigin) -> Wanted<'_> {
    Wanted { form: Form::File, sha256: file.sha256.as_deref() }
}
