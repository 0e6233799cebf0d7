//! What a job holds in the engine, and what is still to be done about it.

use longshore_messages::ContainerRef;

#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    pub resource: Resource,
    pub duty: Duty,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Resource {
    /// The name of a container that the job is going to create.
    Name(String),
    /// One of the pool's places, until the verdict hands it on to the container.
    Place,
    /// A create request for this name. It may land even after the job has stopped waiting for it.
    Creation(String),
    /// The only container that the job ever writes to or removes.
    Container(ContainerRef),
    /// A command in the container, which may outlive its connection.
    Exec { id: String, container_id: String },
    /// A destination that an attempt has begun to write. It is new if that attempt made it.
    /// The empty path stands for all destinations, since ledgers of version 1 did not say which.
    Directory { path: String, is_new: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Duty {
    /// Nothing is to be done.
    Held,
    /// A container is to be removed. The sweep tries until that works.
    Owed,
    /// The sweep looks at it less and less often, until it no longer matters.
    Watched,
}

impl Resource {
    /// Its kind, key and detail, as the ledger stores them.
    pub fn to_columns(&self) -> (&'static str, &str, &str) {
        match self {
            Self::Name(name) => ("name", name, ""),
            Self::Place => ("place", "", ""),
            Self::Creation(name) => ("creation", name, ""),
            Self::Container(container) => ("container", &container.id, &container.name),
            Self::Exec { id, container_id } => ("exec", id, container_id),
            Self::Directory { path, is_new } => {
                ("directory", path, if *is_new { "new" } else { "" })
            }
        }
    }

    pub fn from_columns(kind: &str, key: String, detail: String) -> Option<Self> {
        Some(match kind {
            "name" => Self::Name(key),
            "place" => Self::Place,
            "creation" => Self::Creation(key),
            "container" => Self::Container(ContainerRef::new(key, detail)),
            "exec" => Self::Exec { id: key, container_id: detail },
            "directory" => Self::Directory { path: key, is_new: detail == "new" },
            _ => return None,
        })
    }
}
