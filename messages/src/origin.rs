//! Where a source comes from, if it is not a path on the worker's host.
//!
//! URLs and content may hold secrets, so `Debug` shows neither.

use std::fmt;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    job::is_default,
    lenient::{octal_text, or_default, small_number},
};

/// A commit of a git repository.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `url`")]
#[non_exhaustive]
pub struct GitOrigin {
    /// An `https`, `http` or `ssh` URL, or the absolute path of a repository under a source root.
    pub url: String,
    /// A branch, a tag, a name that begins with `refs/`, or a full commit id. By default `HEAD`.
    #[serde(rename = "ref", default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// How many commits of history come along; 0 is all of it. By default 1.
    #[serde(default, deserialize_with = "small_number", skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
    /// Whether a working `.git` comes along. By default it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_dir: Option<bool>,
    /// Whether to fetch the submodules too.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub submodules: bool,
    /// Whether to fetch the content of files in Git LFS too.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<bool>")]
    pub lfs: bool,
}

/// A tar or zip archive, which is unpacked. It has exactly one of `url`, `path` and `base64`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `url`, `path` or `base64`")]
#[non_exhaustive]
pub struct ArchiveOrigin {
    /// An `https` or `http` URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The absolute path of the archive, as the worker sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^/"))]
    pub path: Option<String>,
    /// The archive itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// The SHA-256 that the archive must have, in hexadecimal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[0-9a-fA-F]{64}$"))]
    pub sha256: Option<String>,
    /// How many leading names to drop from the path of each entry, as in tar.
    #[serde(default, deserialize_with = "small_number", skip_serializing_if = "Option::is_none")]
    pub strip_components: Option<u32>,
}

/// A single file. It has exactly one of `text`, `base64`, `url` and `path`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `text`, `base64`, `url` or `path`")]
#[non_exhaustive]
pub struct FileOrigin {
    /// The content, which is written as UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The content, for any bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// An `https` or `http` URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The absolute path of the file, as the worker sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^/"))]
    pub path: Option<String>,
    /// The SHA-256 that the content must have, in hexadecimal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[0-9a-fA-F]{64}$"))]
    pub sha256: Option<String>,
    /// The permission bits, in octal. By default `"644"`.
    #[serde(default, deserialize_with = "octal_text", skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^0?[0-7]{3,4}$"))]
    pub mode: Option<String>,
}

const DEFAULT_MODE: u32 = 0o644;

impl GitOrigin {
    /// The remote's `HEAD`, with one commit of history.
    pub fn new(url: impl Into<String>) -> Self {
        let url = url.into();
        Self { url, reference: None, depth: None, git_dir: None, submodules: false, lfs: false }
    }

    /// Chooses a branch, a tag, a name that begins with `refs/`, or a full commit id.
    #[must_use]
    pub fn reference(mut self, name: impl Into<String>) -> Self {
        self.reference = Some(name.into());
        self
    }

    /// Drops the defaults that are spelt out, so that equal jobs have equal JSON.
    pub(crate) fn tidy(&mut self) {
        self.reference.take_if(|name| name == "HEAD");
        self.depth.take_if(|depth| *depth == 1);
        self.git_dir.take_if(|comes_along| *comes_along);
    }
}

impl ArchiveOrigin {
    const EMPTY: Self =
        Self { url: None, path: None, base64: None, sha256: None, strip_components: None };

    /// The archive that the worker downloads from `url`.
    pub fn url(url: impl Into<String>) -> Self {
        Self { url: Some(url.into()), ..Self::EMPTY }
    }

    /// The archive at `path` on the worker's host.
    pub fn path(path: impl Into<String>) -> Self {
        Self { path: Some(path.into()), ..Self::EMPTY }
    }

    /// An archive that travels inside the job.
    pub fn bytes(archive: impl AsRef<[u8]>) -> Self {
        Self { base64: Some(STANDARD.encode(archive)), ..Self::EMPTY }
    }

    /// The archive, if it travels inside the job.
    pub fn inline_bytes(&self) -> Option<Vec<u8>> {
        decode(self.base64.as_ref()?)
    }

    pub(crate) fn tidy(&mut self) {
        self.sha256.iter_mut().for_each(|digits| digits.make_ascii_lowercase());
        self.strip_components.take_if(|count| *count == 0);
    }
}

impl FileOrigin {
    const EMPTY: Self =
        Self { text: None, base64: None, url: None, path: None, sha256: None, mode: None };

    /// A file with this text.
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..Self::EMPTY }
    }

    /// A file with these bytes.
    pub fn bytes(content: impl AsRef<[u8]>) -> Self {
        Self { base64: Some(STANDARD.encode(content)), ..Self::EMPTY }
    }

    /// The file that the worker downloads from `url`.
    pub fn url(url: impl Into<String>) -> Self {
        Self { url: Some(url.into()), ..Self::EMPTY }
    }

    /// The file at `path` on the worker's host.
    pub fn path(path: impl Into<String>) -> Self {
        Self { path: Some(path.into()), ..Self::EMPTY }
    }

    /// The content, if it travels inside the job.
    pub fn inline_bytes(&self) -> Option<Vec<u8>> {
        self.text.clone().map(String::into_bytes).or_else(|| decode(self.base64.as_ref()?))
    }

    /// The mode as a number; `None` if it is not valid.
    pub fn mode_bits(&self) -> Option<u32> {
        let Some(digits) = &self.mode else { return Some(DEFAULT_MODE) };
        let is_plain =
            (3..=5).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit());
        u32::from_str_radix(digits, 8).ok().filter(|bits| is_plain && *bits <= 0o7777)
    }

    pub(crate) fn tidy(&mut self) {
        self.sha256.iter_mut().for_each(|digits| digits.make_ascii_lowercase());
        if let Some(bits) = self.mode_bits() {
            self.mode = (bits != DEFAULT_MODE).then(|| format!("{bits:03o}"));
        }
    }
}

/// Takes either alphabet, with or without padding, and the line breaks that many encoders add.
pub(crate) fn decode(text: &str) -> Option<Vec<u8>> {
    let digits: Vec<_> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let decoded = STANDARD_PAD_INDIFFERENT.decode(&digits);
    decoded.or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&digits)).ok()
}

impl fmt::Debug for GitOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GitOrigin").field("reference", &self.reference).finish_non_exhaustive()
    }
}

impl fmt::Debug for ArchiveOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArchiveOrigin").field("sha256", &self.sha256).finish_non_exhaustive()
    }
}

impl fmt::Debug for FileOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileOrigin").field("sha256", &self.sha256).finish_non_exhaustive()
    }
}
