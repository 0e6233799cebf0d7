//! What a snapshot consists of, and what a child inherits. Nothing here does any I/O.

use std::collections::BTreeMap;

use longshore_messages::{Create, Owner};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// Its sandbox's, without `env` and `labels`. The image is that of its first ancestor.
    pub create: Create,
    /// The image that has its root and its plain volumes. It is empty until the engine has that.
    pub image_id: String,
    /// The image that its first ancestor had.
    pub first_image_id: String,
    /// The size of each layer that snapshots have put on that, by the id of the snapshot.
    pub image_layers: BTreeMap<String, u64>,
    /// Where its sandbox had anonymous volumes that are no overlays.
    pub volumes: Vec<String>,
    pub overlays: Vec<Stack>,
    pub left_out: Vec<String>,
}

/// All that an overlay shows before its container writes to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    pub dest: String,
    /// The newest comes first, and the base last.
    pub layers: Vec<Layer>,
    pub top: Top,
    pub has_hard_links: bool,
}

/// A directory in a volume. It is never written again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Where it lies on the engine's host.
    pub directory: String,
    pub volume: String,
    /// That of a base, which must stay with it.
    pub marker: Option<String>,
    /// The size of the whole volume.
    pub bytes: u64,
}

/// The attributes of an overlay's top directory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Top {
    pub owner: Owner,
    pub mode: u32,
    pub mtime: i64,
}

impl Content {
    /// What a child is created with. It has both an image, for the grants, and a snapshot.
    pub fn inherited_by(&self, own: &Create) -> Create {
        let (parent, mut child) = (self.create.clone(), own.clone());
        let has_own_program = own.command.is_some() || own.entrypoint.is_some();
        child.idle = own.idle.or(parent.idle.filter(|_| !has_own_program));
        // As with an image, a new entrypoint does not get the earlier one's arguments.
        if !child.is_idle() && own.entrypoint.is_none() {
            child.entrypoint = parent.entrypoint;
            child.command = child.command.or(parent.command);
        }
        child.image = parent.image;
        child.profile = child.profile.or(parent.profile);
        child.user = child.user.or(parent.user);
        child.workdir = child.workdir.or(parent.workdir);
        child.memory = child.memory.or(parent.memory);
        child.cpus = child.cpus.or(parent.cpus);
        child.pids = child.pids.or(parent.pids);
        child.network = child.network.or(parent.network);
        child
    }
}

impl Stack {
    pub fn volume_names(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().flat_map(|layer| [&layer.volume].into_iter().chain(&layer.marker))
    }
}

/// The disk space that these take together. What they share counts once.
pub fn total_bytes<'a>(contents: impl IntoIterator<Item = &'a Content>) -> u64 {
    let mut parts = BTreeMap::new();
    for content in contents {
        parts.extend(&content.image_layers);
        let layers = content.overlays.iter().flat_map(|stack| &stack.layers);
        parts.extend(layers.map(|layer| (&layer.volume, &layer.bytes)));
    }
    parts.into_values().fold(0, |sum, bytes| sum.saturating_add(*bytes))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json, to_value};

    use super::*;

    #[test]
    fn a_child_runs_its_parents_program_unless_it_names_another() {
        let program = json!({"entrypoint": ["e"], "command": ["c"]});
        let cases = [
            (json!({"idle": true}), json!({}), json!({"idle": true})),
            (json!({"idle": true}), json!({"idle": false}), json!({"idle": false})),
            (json!({"idle": true}), json!({"command": ["x"]}), json!({"command": ["x"]})),
            (program.clone(), json!({}), program.clone()),
            (program.clone(), json!({"idle": true}), json!({"idle": true})),
            (program.clone(), json!({"entrypoint": []}), json!({"entrypoint": []})),
            (program, json!({"command": ["x"]}), json!({"entrypoint": ["e"], "command": ["x"]})),
        ];
        for (parent, own, expected) in cases {
            let content = Content { create: from_value(parent).unwrap(), ..Content::default() };
            let child: Value = to_value(content.inherited_by(&from_value(own).unwrap())).unwrap();
            assert_eq!(child, expected);
        }
    }
}
