//! What the operator lets jobs do. The default allows nothing, so a forgotten field refuses.

use std::{collections::BTreeSet, fmt, str::FromStr};

use gix_ignore::glob::wildmatch;

use crate::{
    printable,
    source::{
        tree::Roots,
        url::{RemoteUrl, UrlPrefix},
    },
};

#[derive(Clone, Default)]
pub struct Grants {
    /// The directories that jobs may read and mount.
    pub roots: Roots,
    /// The URLs that jobs may fetch from.
    pub urls: Urls,
    /// The existing containers that jobs may write to and remove.
    pub containers: Containers,
    /// Patterns for the images that jobs may create containers of.
    pub images: Vec<String>,
    /// Whether jobs may mount a source writable, and copy into a bind mount.
    pub host_writes: bool,
    /// Whether this process may write into a container's file system by itself.
    pub direct: bool,
}

#[derive(Clone, Default)]
pub enum Containers {
    #[default]
    None,
    Labelled(RequiredLabel),
    Any,
}

#[derive(Clone)]
pub enum Urls {
    Under(Vec<UrlPrefix>),
    Any,
}

impl Default for Urls {
    fn default() -> Self {
        Self::Under(Vec::new())
    }
}

impl Urls {
    pub fn allow(&self, url: &RemoteUrl) -> bool {
        match self {
            Self::Under(prefixes) => prefixes.iter().any(|prefix| prefix.covers(url)),
            Self::Any => true,
        }
    }

    /// The prefixes in order, each once.
    pub fn listed(&self) -> BTreeSet<String> {
        match self {
            Self::Under(prefixes) => prefixes.iter().map(ToString::to_string).collect(),
            Self::Any => ["*".to_owned()].into(),
        }
    }
}

impl Grants {
    /// Allows everything, for a caller that acts on its own authority.
    pub fn unrestricted() -> Self {
        Self {
            roots: Roots::anywhere(),
            urls: Urls::Any,
            containers: Containers::Any,
            images: vec!["*".to_owned()],
            host_writes: true,
            direct: true,
        }
    }

    /// `NAME` and `NAME:latest` are one image, in a pattern as in a job.
    pub fn allow_image(&self, image: &str) -> bool {
        let untagged = image.strip_suffix(":latest").unwrap_or(image);
        let mut spellings = vec![image.to_owned()];
        if untagged.rsplit('/').next().is_some_and(|name| !name.contains([':', '@'])) {
            spellings = vec![untagged.to_owned(), format!("{untagged}:latest")];
        }
        self.images.iter().any(|pattern| {
            spellings.iter().any(|name| {
                wildmatch(pattern.as_str().into(), name.as_str().into(), wildmatch::Mode::empty())
            })
        })
    }
}

/// Shows the grants as a worker's flags. Equal grants give equal text, whatever their order was.
impl fmt::Display for Grants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let roots = self.roots.directories().iter();
        let mut flags: Vec<_> =
            roots.map(|root| format!("--source-root {}", printable::path(root))).collect();
        let images = self.images.iter().filter(|pattern| !pattern.is_empty());
        flags.extend(images.map(|pattern| format!("--allow-image {pattern}")));
        flags.extend(self.urls.listed().iter().map(|prefix| format!("--allow-url {prefix}")));
        if let Containers::Labelled(label) = &self.containers {
            flags.push(format!("--require-label {label}"));
        }
        flags.extend(self.host_writes.then(|| "--allow-host-writes".to_owned()));
        flags.extend(self.direct.then(|| "--allow-direct".to_owned()));
        flags.sort();
        flags.dedup();
        f.write_str(&printable::text(flags.join(" ")))
    }
}

/// The label by which a container opts in: `KEY` or `KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct RequiredLabel {
    pub key: String,
    value: Option<String>,
}

impl RequiredLabel {
    /// A value that satisfies it.
    pub fn example_value(&self) -> &str {
        self.value.as_deref().unwrap_or("true")
    }

    /// `found` is the container's value for the key.
    pub fn accepts(&self, found: Option<&str>) -> bool {
        found.is_some_and(|found| self.value.as_ref().is_none_or(|value| value == found))
    }
}

impl FromStr for RequiredLabel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) =
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        if key.is_empty() {
            return Err("expected KEY or KEY=VALUE");
        }
        Ok(Self { key: key.to_owned(), value: value.map(str::to_owned) })
    }
}

impl fmt::Display for RequiredLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_allows_nothing() {
        let grants = Grants::default();
        assert!(grants.roots.directories().is_empty() && !grants.host_writes && !grants.direct);
        assert!(matches!(grants.containers, Containers::None) && !grants.allow_image("debian"));
        assert!(!grants.urls.allow(&RemoteUrl::parse("https://git.example/a").unwrap()));
    }

    #[test]
    fn an_image_matches_with_or_without_latest() {
        let cases = [
            ("debian", "debian:latest", true),
            ("debian:latest", "debian", true),
            ("debian", "debian:12", false),
            ("sandbox/*", "sandbox/a/b:1", true),
            ("sandbox/*", "other/sandbox/a", false),
            ("host:5000/a", "host:5000/a:latest", true),
        ];
        for (pattern, image, is_allowed) in cases {
            let grants = Grants { images: vec![pattern.to_owned()], ..Grants::default() };
            assert_eq!(grants.allow_image(image), is_allowed, "{pattern} {image}");
        }
    }

    #[test]
    fn a_label_without_a_value_accepts_any() {
        let label = |text: &str| text.parse::<RequiredLabel>().unwrap();
        assert!(label("team").accepts(Some("")) && !label("team").accepts(None));
        assert!(label("team=a").accepts(Some("a")) && !label("team=a").accepts(Some("b")));
    }
}
